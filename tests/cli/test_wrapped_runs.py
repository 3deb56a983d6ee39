"""`--env-wrapper`, and which modules a run's wrappers may have imported."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from fastrl._config.files import read_config

from support.commands import fastrl_command, read_rows, refusal, train

pytestmark = pytest.mark.usefixtures("scratch_folder")
TINY = "--env CartPole-v1 --n-envs 1 --n-steps 64 --n-epochs 1 --net-arch 4 --total-timesteps 64"
MODULE = """
import gymnasium

class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor
"""
FLAG = "--env-wrapper my_wrappers.Scaled(factor=3)"
COMMANDS = [
    "eval run --episodes 1",
    "train --resume run --total-timesteps 128",
    "train --init-from run --eval-episodes 0 --run-dir new",
    "train --config run/config.toml --run-dir new",
]


@pytest.fixture(autouse=True)
def _trained(scratch_folder, capsys):
    search_path = list(sys.path)
    Path("my_wrappers.py").write_text(MODULE)
    assert train(f"{TINY} {FLAG} --eval-episodes 0 --run-dir run") == 0
    assert "importing" not in capsys.readouterr().err
    del sys.modules["my_wrappers"]
    sys.path[:] = search_path
    yield
    sys.modules.pop("my_wrappers", None)


def reward_per_step(arguments, capsys):
    assert fastrl_command(f"eval {arguments} --episodes 1 --json") == 0
    result = json.loads(capsys.readouterr().out)
    return result["returns"][0] / result["lengths"][0]


def test_a_run_remembers_its_wrappers_and_a_flag_replaces_them(capsys):
    assert reward_per_step("run", capsys) == 3
    assert reward_per_step("run --env-wrapper none", capsys) == 1
    twice = "--env-wrapper my_wrappers.Scaled factor=2 --seed 1 --env-wrapper=my_wrappers.Scaled(5)"
    assert reward_per_step(f"run {twice}", capsys) == 10
    assert train("--resume run --total-timesteps 128") == 0
    report = read_rows("run")[-1]
    assert report["episode_return"] == pytest.approx(3 * report["episode_length"])
    assert "no flag can change it" in refusal("train --resume run --env-wrapper none", capsys)


def test_play_wraps_too(capsys):
    assert fastrl_command("play run --video out.gif --max-episode-steps 2") == 0
    assert "return 6.0 in 2 steps" in capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_a_module_outside_the_run_is_imported_aloud(command, capsys):
    assert fastrl_command(command) == 0
    assert capsys.readouterr().err.count("importing my_wrappers, which run/config.toml names") == 1
    if "new" in command:
        stored = read_config(Path("new/config.toml"))["env_wrapper"]
        assert stored == ["my_wrappers.Scaled(factor=3)"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_module_inside_the_run_needs_the_flag(command, monkeypatch, capsys):
    shutil.move("my_wrappers.py", "run")
    monkeypatch.chdir("run")
    command = command.replace(" run", " .").replace("new", "../new")
    line = refusal(command, capsys)
    assert "inside the run folder" in line and "pass --env-wrapper 'my_wrappers.Scaled" in line
    assert "my_wrappers" not in sys.modules
    assert fastrl_command(f"{command} {FLAG}") == 0


@pytest.mark.parametrize("command", ["eval", "train --eval-episodes 0 --init-from"])
def test_a_checkpoint_alone_imports_nothing(command, capsys):
    command += " run/checkpoints/last.safetensors"
    assert "never imports a module that a checkpoint names" in refusal(command, capsys)
    assert "my_wrappers" not in sys.modules
    assert fastrl_command(f"{command} {FLAG}") == 0
