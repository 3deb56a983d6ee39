import json
import os
import pty
import sys
from pathlib import Path

import pytest

import fastrl
from fastrl._cli.main import main
from fastrl._config.files import read_config
from fastrl._utils.extension import core

from support.commands import QUICK, read_json, train
from support.toy_envs import same_tensors

TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("scratch_folder")


def test_training_the_lander_writes_a_whole_run_folder(capsys, monkeypatch):
    pytest.importorskip("Box2D")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert train(f"--algo ppo --env LunarLander-v2 --device cuda --batch-size 64 {QUICK}") == 0
    out, err = capsys.readouterr()
    retired, no_gpu = err.splitlines()
    assert "LunarLander-v3" in retired and "using the CPU" in no_gpu
    assert "actor 8-64-64-4 tanh, critic 8-64-64-1 tanh; 9,797 trainable" in out
    assert "net_backend native" in out and "steps/s" in out and "\x1b" not in out

    (run,) = Path("runs").iterdir()
    summary = read_json(run / "summary.json")
    expected = {"algo": "ppo", "env": "LunarLander-v3", "net_backend": "native", "device": "cpu"}
    expected |= {
        "env_backend": "native",
        "workers": 1,
        "timesteps": 256,
        "eval_episodes": 2,
        "eval_env_backend": "gymnasium",
    }
    assert expected.items() <= summary.items()
    assert summary["steps_per_second"] == pytest.approx(256 / summary["train_seconds"])
    assert summary["eval_return_mean"] == fastrl.evaluate(fastrl.load(run), episodes=2).mean
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["timesteps"] for row in rows] == [128, 256]
    assert {"seconds", "episode_return", "episode_length", "approx_kl"} <= rows[0].keys()
    assert fastrl.load(run / "checkpoints/best.safetensors").num_timesteps in (128, 256)
    assert "mpi4py.MPI" not in sys.modules


def test_a_runs_config_repeats_the_run():
    flags = "--net_arch 8 4 --no-normalize-obs --env-kwargs g=3.5 --clip-range=lin_0.3 --seed 5"
    assert train(f"--env Pendulum-v1 --run-dir a {flags} --log-std-init -1 {QUICK}") == 0
    config = read_config(Path("a/config.toml"))
    assert (config["net_arch"], config["normalize_obs"]) == ([8, 4], False)
    assert (config["env_kwargs"], config["log_std_init"]) == ({"g": 3.5}, -1)
    assert train("--config a/config.toml --run-dir b") == 0
    assert same_tensors(fastrl.load("a").state_dict(), fastrl.load("b").state_dict())


def test_a_version_1_config_still_runs():
    assert train(f"--config {TESTS}/data/run_v1/config.toml --run-dir run") == 0
    assert read_json("run/summary.json")["timesteps"] == 4096


def test_flags_override_the_file_which_overrides_the_preset(capsys):
    Path("c.toml").write_text('env = "Pendulum-v1"\ngamma = 0.5\nn_epochs = 3\nquiet = true')
    assert train(f"--config c.toml --n-epochs 10 --batch-size 64 --run-dir run {QUICK}") == 0
    config = read_config(Path("run/config.toml"))
    assert (config["n_epochs"], config["gamma"], config["normalize_value"]) == (10, 0.5, True)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "did you mean train"),
        ("train", "pass --env"),
        ("train --env CartPole-v1 --gama 0.9", "did you mean --gamma"),
        ("train --env CartPole-v1 --gamma 2", "gamma must be"),
        ("train --env CartPole-v1 --algo iqn", "algo must be one of"),
        ("train --env CartPol-v1", "did you mean CartPole-v1"),
        ("train --env LunarLander-v2 --strict", "LunarLander-v3"),
        ("train --env CartPole-v1 --device cuda:99 --strict", "no usable GPU"),
        ("train --env CartPole-v1 --n-steps 1e12", "PiB of memory"),
        ("train --config missing.toml", "cannot read missing.toml"),
        ("train --env CartPole-v1 --run-dir /dev/null/run", "cannot use /dev/null/run"),
    ],
)
def test_a_wrong_call_prints_a_one_line_error_and_writes_nothing(arguments, message, capsys):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(Path().iterdir())


@pytest.mark.parametrize("word", ["--gamma", "extra"])
def test_words_that_do_not_parse_are_named(word, capsys):
    with pytest.raises(SystemExit, match="2"):
        train(f"--env CartPole-v1 {word}")
    assert word in capsys.readouterr().err


def test_a_run_is_never_overwritten(capsys):
    assert train(f"--env CartPole-v1 --run-dir run {QUICK}") == 0
    before = Path("run/metrics.jsonl").read_text()
    assert train(f"--env CartPole-v1 --run-dir run {QUICK}") == 2
    assert (
        "not empty" in capsys.readouterr().err and Path("run/metrics.jsonl").read_text() == before
    )


def test_failures_while_running(capsys):
    assert train(f"--env support.toy_envs:NotFinite-v0 {QUICK}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "environment 0, step 7: the reward holds NaN" in line
    with pytest.raises(ZeroDivisionError):
        train(f"--env support.toy_envs:Exploding-v0 {QUICK}")


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert fastrl.__version__ in out and core.isa() in out and "CUDA" in out


def test_a_terminal_shows_a_progress_bar(monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert train(f"--env CartPole-v1 {QUICK}") == 0
        shown = os.read(reader, 1 << 16).decode()
    os.close(reader)
    assert "━" in shown and "256/256" in shown and "steps/s" in shown
