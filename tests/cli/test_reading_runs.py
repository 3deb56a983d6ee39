"""eval, play, plot and export."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastrl
from fastrl._experiments.curves import curve
from fastrl._experiments.results import find_runs, group_runs

from support.commands import COMMAND, QUICK, fastrl_command, read_rows, refusal, train

pytestmark = pytest.mark.usefixtures("scratch_folder")
SMALL = "--n-envs 2 --n-steps 32 --batch-size 64 --total-timesteps 320 --eval-episodes 0 --quiet"
PENDULUM = f"--env Pendulum-v1 --env-kwargs g=5 --max-episode-steps 12 {SMALL}"


@pytest.fixture
def run(scratch_folder):
    assert train(f"{PENDULUM} --run-dir run") == 0


def evaluated(arguments, capsys):
    assert fastrl_command(f"eval {arguments} --json") == 0
    return json.loads(capsys.readouterr().out)


def test_eval_scores_any_checkpoint(run, capsys):
    found = evaluated("run --episodes 9 --seed 3", capsys)
    expected = fastrl.evaluate(fastrl.load("run"), episodes=9, seed=3)
    assert found["returns"] == expected.returns.tolist() and found["lengths"] == [12] * 9
    assert (found["mean"], found["std"]) == (expected.mean, expected.std)
    assert found["ci95"] == list(expected.confidence_interval)
    assert found["env_backend"] == "gymnasium"
    for change in ("--no-deterministic", "--env-kwargs g=9", "--checkpoint 64"):
        assert evaluated(f"run --episodes 9 --seed 3 {change}", capsys)["mean"] != found["mean"]
    by_file = evaluated("run/checkpoints/step_000000000128.safetensors --episodes 1", capsys)
    assert by_file["timesteps"] == 128 and by_file["ci95"] is None
    assert fastrl_command("eval run --episodes 9 --seed 3") == 0
    assert f"mean return {expected.mean:.1f} (95% interval" in capsys.readouterr().out


@pytest.mark.slow
def test_a_runs_config_may_import_its_module_and_a_checkpoint_may_not():
    assert train(f"--env support.toy_envs:Counter-v0 {SMALL} --run-dir run") == 0
    file = "run/checkpoints/last.safetensors"
    by_run, by_file = (
        subprocess.run([*COMMAND, "eval", source], capture_output=True, text=True)
        for source in ("run", file)
    )
    assert "mean return 3.0" in by_run.stdout
    assert by_file.returncode == 2 and "pass --env support.toy_envs:Counter-v0" in by_file.stderr


def test_play_writes_a_gif_with_every_frame_at_the_right_speed(run, capsys):
    image = pytest.importorskip("PIL.Image")
    pytest.importorskip("pygame")
    assert fastrl_command("play run --video out.gif --episodes 2") == 0
    assert "episode 2: return" in capsys.readouterr().out
    with image.open("out.gif") as gif:
        durations = [gif.seek(n) or gif.info["duration"] for n in range(gif.n_frames)]
        assert gif.size == (500, 500) and gif.n_frames > 20
    assert sum(durations) == pytest.approx(26 / 30 * 1000, abs=10)


def test_play_writes_an_mp4(run):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    pytest.importorskip("pygame")
    assert fastrl_command("play run --video films/out.mp4") == 0
    metadata, *frames = ffmpeg.read_frames("films/out.mp4")
    assert (metadata["size"], metadata["fps"], len(frames)) == ((500, 500), 30, 13)
    assert frames[0] != frames[-1]


def test_play_opens_a_window(run, monkeypatch):
    pygame = pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface()))
    assert fastrl_command("play run") == 0
    assert len(shown) == 13 and None not in shown


def test_runs_are_grouped_by_their_settings(run):
    for name, flags in {
        "a": "--seed 1 --threads 1",
        "b": "--gamma 0.5",
        "c": "--env-kwargs",
    }.items():
        assert train(f"{PENDULUM} {flags} --run-dir more/{name}") == 0
    assert train(f"--env CartPole-v1 {SMALL} --gamma 0.1 --run-dir more/d") == 0
    groups = group_runs(find_runs([Path("run"), Path("more"), Path("more/a")]))
    assert [(g.env[0], len(g.runs)) for g in groups] == [("P", 2), ("P", 1), ("P", 1), ("C", 1)]
    assert "gamma=0.5" in groups[1].label and "seed" not in groups[0].label
    assert groups[3].label == "ppo"
    assert train(f"--env CartPole-v1 --algo a2c {QUICK} --run-dir other") == 0
    assert [group.label for group in group_runs([Path("more/d"), Path("other")])] == ["ppo", "a2c"]
    returns = np.array([[row["episode_return"] for row in read_rows(r)] for r in ("run", "more/a")])
    line = curve(groups[0].runs, "timesteps", "episode_return", "mean", "range")
    np.testing.assert_allclose(line[1:4], [returns.mean(0), returns.min(0), returns.max(0)])


@pytest.mark.slow
def test_plot_draws_without_torch_even_while_a_line_is_half_written(run):
    pytest.importorskip("matplotlib")
    shutil.copytree("run", "copy")
    with Path("copy/metrics.jsonl").open("a") as file:
        file.write('{"timesteps": 38')
    Path("torch.py").write_text("raise ImportError")
    arguments = "plot run copy -o out.svg --x seconds --y episode_return approx_kl"
    done = subprocess.run(
        [*COMMAND, *arguments.split()], capture_output=True, text=True, check=True
    )
    drawn = Path("out.svg").read_text()
    assert "fastrl" not in done.stderr and "mean and 95% interval of 2 runs" in drawn
    assert "seconds of training" in drawn and "approx kl" in drawn
    assert fastrl_command("plot run") == 0 and Path("curves.png").read_bytes()[1:4] == b"PNG"


def test_npz_and_mat_hold_the_weights_the_settings_and_the_logs(run):
    matlab = pytest.importorskip("scipy.io")
    assert fastrl_command("export run -o out.npz") == 0
    assert fastrl_command("export run/checkpoints/last.safetensors --format mat -o out") == 0
    mat = matlab.loadmat("out", simplify_cells=True, appendmat=False)
    with np.load("out.npz", allow_pickle=False) as file:
        npz = dict(file)
    for name, tensor in fastrl.load("run").state_dict().items():
        assert np.array_equal(npz[f"weights/{name}"], tensor)
        assert np.array_equal(mat["weights"][name.replace(".", "_")], tensor.squeeze())
    assert npz["settings/env"] == mat["settings"]["env"] == "Pendulum-v1"
    assert npz["settings/n_steps"] == mat["settings"]["n_steps"] == 32
    returns = [row["episode_return"] for row in read_rows("run")]
    assert npz["metrics/episode_return"].tolist() == returns
    assert mat["metrics"]["episode_return"].tolist() == returns


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval nowhere", "nowhere does not exist"),
        ("eval run/config.toml", "not a checkpoint"),
        ("eval run --checkpoint 7", "the run has last, best, 64, 128"),
        ("eval run --checkpoint first", "checkpoint must be last, best or"),
        ("eval run/config.toml --checkpoint best", "is a file"),
        ("eval run --env CartPole-v1", "CartPole-v1 has the observation space"),
        ("eval run --episodes 0", "episodes must be"),
        ("eval run --episods 1", "did you mean --episodes"),
        ("play run", "no display .* --video"),
        ("play run --video out.avi", "must end in .gif or .mp4"),
        ("play run --video out.gif", "pip install pillow"),
        ("play run --video out.mp4", "pip install imageio-ffmpeg"),
        ("plot run", "pip install matplotlib"),
        ("plot nowhere", "nowhere is not a run"),
        ("plot run --y episode_retrun", "did you mean episode_return"),
        ("plot run -o out.doc", "must end in .png"),
        ("export run", "pass -o"),
        ("export run -o out.bin", "name a format"),
        ("export run --format npz -o out.onnx", "the format is npz"),
        ("export run --format npz -o run/checkpoints/last.safetensors", "the checkpoint itself"),
        ("export run -o out.onnx", "pip install onnx"),
        ("export run -o out.mat", "pip install scipy"),
    ],
)
def test_wrong_calls_and_missing_extras_are_one_line_errors(
    run, arguments, message, capsys, monkeypatch
):
    for module in ("PIL.Image", "imageio_ffmpeg", "matplotlib.figure", "onnx", "scipy.io"):
        monkeypatch.setitem(sys.modules, module, None)
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    assert re.search(message, refusal(arguments, capsys))
    assert [path.name for path in Path().iterdir()] == ["run"]
