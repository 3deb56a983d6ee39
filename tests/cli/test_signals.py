"""Signals that arrive in a run, and in the middle of its saves."""

import os
import pty
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fastrl
from fastrl._cli.main import main
from fastrl._models.optim import Adam
from fastrl._training.checkpoint.format import Snapshot
from fastrl._training.runs.run_dir import snapshot_steps

from support.commands import COMMAND, assert_same_run, read_json, train

pytestmark = pytest.mark.usefixtures("scratch_folder")
FLAGS = "--env Pendulum-v1 --n-envs 2 --n-steps 32 --batch-size 64 --n-epochs 1 --net-arch 8"
FLAGS += " --eval-episodes 0 --total-timesteps 640"


@pytest.fixture(autouse=True)
def _not_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def signal_in_calls(monkeypatch, owner, name, number, is_due):
    function = getattr(owner, name)

    def signalled(*arguments):
        if is_due(*arguments):
            signal.raise_signal(number)
        return function(*arguments)

    monkeypatch.setattr(owner, name, signalled)


def signal_in_update(monkeypatch, number, update):
    calls = iter(range(1, 1000))
    signal_in_calls(monkeypatch, Adam, "step", number, lambda *_: next(calls) == update)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_waits_for_the_save_that_it_arrives_in(number, monkeypatch):
    def is_saving_256(snapshot, *_):
        return snapshot.record["counters"]["timesteps"] == 256

    assert train(f"{FLAGS} --run-dir whole") == 0
    with monkeypatch.context() as patch:
        signal_in_calls(patch, Snapshot, "save", number, is_saving_256)
        assert train(f"{FLAGS} --run-dir run") == 128 + number
    assert snapshot_steps(Path("run")) == [128, 256] and fastrl.load("run").num_timesteps == 256
    assert train("--resume run") == 0
    assert snapshot_steps(Path("run")) == snapshot_steps(Path("whole"))
    assert_same_run("run", "whole")


def test_a_second_signal_does_not_stop_the_last_save(monkeypatch):
    monkeypatch.setattr("fastrl._training.runs.checkpointer._SECONDS_BETWEEN_COPIES", 0)
    monkeypatch.setattr("fastrl._utils.signals._SECONDS_OF_REPEATS", -1)
    signal_in_update(monkeypatch, signal.SIGTERM, 4)
    signal_in_calls(
        monkeypatch,
        Snapshot,
        "save",
        signal.SIGTERM,
        lambda snapshot, *_: snapshot.record["counters"]["timesteps"] == 192,
    )
    assert train(f"{FLAGS} --run-dir run") == 128 + signal.SIGTERM
    assert fastrl.load("run").num_timesteps == read_json("run/summary.json")["timesteps"] == 192


def test_under_nohup_a_hangup_is_ignored(monkeypatch):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal_in_update(monkeypatch, signal.SIGHUP, 2)
    assert train(f"{FLAGS} --run-dir run") == 0
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


@pytest.mark.parametrize("folder", ["my run's $HOME; 100%s", "-dash"])
def test_the_printed_command_resumes_the_run(folder, monkeypatch, capsys):
    signal_in_update(monkeypatch, signal.SIGINT, 2)
    assert main(["train", *FLAGS.split(), f"--run-dir={folder}"]) == 130
    command = capsys.readouterr().err.splitlines()[0].partition("steps: ")[2]
    assert main(shlex.split(command)[1:]) == 0
    assert fastrl.load(folder).num_timesteps == 640


def test_train_leaves_the_scripts_own_handler_alone():
    heard = []
    signal.signal(signal.SIGHUP, lambda number, frame: heard.append(number))
    agent = fastrl.PPO("CartPole-v1", n_envs=1, n_steps=64, n_epochs=1, total_timesteps=128)
    before = signal.getsignal(signal.SIGTERM)
    summary = fastrl.train(agent, lambda *_: signal.raise_signal(signal.SIGHUP), eval_episodes=0)
    assert summary["timesteps"] == 128 and heard == [signal.SIGHUP] * 2
    assert signal.getsignal(signal.SIGTERM) == before


@pytest.mark.slow
def test_a_script_saves_and_then_dies_of_the_signal():
    script = """if True:
        import signal, time, fastrl

        def on_update(run, report):
            if report["updates"] == 3:
                time.sleep(0.3)  # The run keeps a copy of this state.
            if report["updates"] == 4:
                signal.raise_signal(signal.SIGTERM)

        agent = fastrl.PPO("CartPole-v1", n_envs=1, n_steps=64, n_epochs=1, total_timesteps=1e6)
        fastrl.train(agent, on_update, run_dir="run")"""
    job = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert job.returncode == -signal.SIGTERM and b"Traceback" not in job.stderr
    assert fastrl.load("run").num_timesteps == 192


@pytest.mark.slow
def test_closing_the_terminal_saves():
    terminal, device = pty.openpty()
    # A session's leader takes the first terminal that it opens, and gets SIGHUP when that closes.
    command = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(device), *COMMAND, "train"]
    command += [*FLAGS.split(), "--total-timesteps=1e9", "--run-dir=run"]
    with subprocess.Popen(command, start_new_session=True) as job:
        try:
            shown = b""
            while b"steps/s" not in shown:
                assert select.select([terminal], [], [], 120)[0], shown
                shown += os.read(terminal, 4096)
            os.close(device)
            os.close(terminal)
            assert job.wait(60) == 128 + signal.SIGHUP
        finally:
            job.kill()
    summary = read_json("run/summary.json")
    assert summary["ended_by"] == "interruption"
    assert summary["timesteps"] == fastrl.load("run").num_timesteps > 0
