"""Follows docs/tutorial.md from top to bottom, and checks what the page promises."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from fastrl._cli.main import main

from support.commands import read_json
from support.toy_envs import same_tensors

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
SOLVED_LANDER = 200


def follow_the_page():
    """Runs the `sh` and `python` blocks in order.

    Returns the Python blocks' variables, and the summary of `runs/paused` after each command that
    trains it. The page tags a block `console` if a test cannot run it.
    """
    variables, paused_summaries = {}, []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "python":
            exec(code, variables)
            continue
        for line in code.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "fastrl"
            assert main(arguments) == 0, line
            if "runs/paused" in arguments:
                paused_summaries.append(read_json("runs/paused/summary.json"))
    return variables, paused_summaries


def last_checkpoint(run):
    return load_file(f"{run}/checkpoints/last.safetensors")


@pytest.mark.usefixtures("scratch_folder", "one_thread")
def test_every_step_of_the_tutorial_works(monkeypatch):
    # `fastrl play` would otherwise set these for the rest of the process.
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    variables, (stopped, finished) = follow_the_page()

    # Train, watch and plot.
    assert read_json("runs/lander/summary.json")["eval_return_mean"] > SOLVED_LANDER
    assert Path("landing.gif").read_bytes().startswith(b"GIF")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")

    # The reader's own environment.
    assert variables["before"].mean < -10
    assert variables["after"].mean > -3

    # Stop and resume.
    assert (stopped["ended_by"], finished["ended_by"]) == ("stop_at_return", "total_timesteps")
    assert stopped["timesteps"] < finished["timesteps"]
    assert same_tensors(last_checkpoint("runs/paused"), last_checkpoint("runs/lander"))
    assert variables["agent"].num_timesteps < variables["resumed"].num_timesteps == 24_576

    # Deploy.
    assert variables["episode_return"] > 0  # A random policy scores about -180.
    predicted, _ = variables["lander"].predict(np.stack(variables["observations"]))
    assert len(set(predicted)) > 1
    np.testing.assert_array_equal(variables["onnx_actions"], predicted)
