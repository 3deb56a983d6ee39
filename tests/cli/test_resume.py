import re
import resource
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import fastrl
from fastrl._config.files import format_config, read_config

from support.commands import COMMAND, assert_same_run, read_json, read_rows, refusal, train
from support.internals import shared_tensors_of

pytestmark = pytest.mark.usefixtures("scratch_folder")
DATA = Path(__file__).parents[1] / "data"
SMALL = "--n-envs 4 --n-steps 32 --batch-size 64 --n-epochs 2 --net-arch 8 --eval-episodes 0"
PENDULUM = f"--env Pendulum-v1 {SMALL} --normalize-reward --learning-rate 1e-3"


@contextmanager
def running(flags, rows):
    """Yields a training process once it has logged `rows` updates."""
    command = [*COMMAND, "train", *flags.split(), "--run-dir=run", "--quiet"]
    metrics = Path("run/metrics.jsonl")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 120
            while not metrics.exists() or metrics.read_text().count("\n") < rows:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield process
        finally:
            process.kill()


def test_a_longer_budget_continues_exactly_on_any_thread_count(capsys):
    assert train(f"{PENDULUM} --total-timesteps 2048 --run-dir whole --threads 1") == 0
    assert train(f"{PENDULUM} --total-timesteps 640 --run-dir run --threads 1") == 0
    assert train("--resume run --total-timesteps 2048 --threads 3") == 0
    out, err = capsys.readouterr()
    assert "resuming at 640" in out and not err
    assert_same_run("run", "whole")
    assert read_json("run/summary.json")["timesteps"] == 2048
    assert read_config(Path("run/config.toml"))["total_timesteps"] == 2048


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_run_that_a_signal_ended_continues_exactly(number, capsys):
    with running(f"{PENDULUM} --total-timesteps 1e9", rows=20) as process:
        assert "in use by another process" in refusal("train --resume run", capsys)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    stored, rows = fastrl.load("run").num_timesteps, Path("run/metrics.jsonl")
    if number == signal.SIGKILL:
        assert stored == 128
        rows.write_text("".join(rows.read_text().splitlines(True)[:9]) + '{"timesteps": 12')
    else:
        assert process.returncode == 128 + number and "Traceback" not in errors
        assert "fastrl train --resume run" in errors
        summary = read_json("run/summary.json")
        assert stored == summary["timesteps"] == read_rows("run")[-1]["timesteps"] > 128
        assert summary["ended_by"] == "interruption"
    assert train(f"--resume run --total-timesteps {stored + 512}") == 0
    assert train(f"{PENDULUM} --total-timesteps {stored + 512} --run-dir whole") == 0
    assert_same_run("run", "whole")


def test_ctrl_c_in_the_middle_of_an_update_keeps_the_state_before_it(monkeypatch):
    flags = f"{PENDULUM} --learning-rate lin_1e-2 --total-timesteps 1024 --eval-freq 256"
    assert train(f"{flags} --run-dir whole") == 0
    step, calls = fastrl._models.optim.Adam.step, iter(range(10**6))

    def interrupted(*arguments):
        if next(calls) == 22:
            signal.raise_signal(signal.SIGINT)
        return step(*arguments)

    monkeypatch.setattr(fastrl._models.optim.Adam, "step", interrupted)
    assert train(f"{flags} --run-dir run") == 130
    assert train("--resume run") == 0
    assert_same_run("run", "whole")


def test_a_full_disk_leaves_the_last_checkpoint_and_whole_rows(capsys):
    assert train(f"{PENDULUM} --total-timesteps 1024 --run-dir run") == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = Path("run/metrics.jsonl").stat().st_size + 900
    assert room < Path("run/checkpoints/last.safetensors").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        status = train("--resume run --total-timesteps 2048")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "cannot write run/checkpoints/last" in capsys.readouterr().err
    assert fastrl.load("run").num_timesteps == 1024 <= read_rows("run")[-1]["timesteps"]
    assert not list(Path("run").rglob(".*"))
    assert train("--resume run") == 0
    assert train(f"{PENDULUM} --total-timesteps 2048 --run-dir whole") == 0
    assert_same_run("run", "whole")


def test_resuming_on_a_python_environment_warns_that_episodes_restart(capsys):
    assert (
        train(f"--env support.toy_envs:Counter-v0 {SMALL} --total-timesteps 128 --run-dir run") == 0
    )
    assert train("--resume run --total-timesteps 256") == 0
    assert "episodes restart" in capsys.readouterr().err
    assert [row["timesteps"] for row in read_rows("run")] == [128, 256]


def test_a_gpu_run_resumes_with_the_native_network_if_there_is_no_gpu(capsys):
    assert train(f"{PENDULUM} --total-timesteps 128 --run-dir run") == 0
    config = Path("run/config.toml")
    as_on_a_gpu = read_config(config) | {"device": "cuda", "net_backend": "torch"}
    config.write_text(format_config(as_on_a_gpu))
    assert train("--resume run --total-timesteps 256") == 0
    assert "no usable GPU" in capsys.readouterr().err
    assert read_json("run/summary.json")["net_backend"] == "native"


def test_a_finished_run_and_one_without_a_checkpoint(capsys):
    assert train(f"{PENDULUM} --total-timesteps 256 --run-dir whole") == 0
    shutil.copytree("whole", "run")
    assert train(f"{PENDULUM} --resume run --run-dir run") == 0
    assert "has reached its total_timesteps" in capsys.readouterr().err
    shutil.rmtree("run/checkpoints")
    Path("run/summary.json").unlink()
    metrics = Path("run/metrics.jsonl")
    metrics.write_text(metrics.read_text().splitlines(True)[0])
    assert train("--resume run") == 0
    assert "starts again" in capsys.readouterr().err
    assert_same_run("run", "whole")


@pytest.mark.parametrize(("name", "total"), [("run_v1", 5120), ("run_v1_native", 384)])
def test_a_version_1_run_resumes(name, total):
    shutil.copytree(DATA / name, "run")
    assert train(f"--resume run --total-timesteps {total} --eval-episodes 0") == 0
    *earlier, last = read_rows("run")
    assert earlier == read_rows(DATA / name) and last["timesteps"] == total


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resume run --gamma 0.5", "gamma is .* --init-from run"),
        ("--resume run --env CartPole-v1", "env is Pendulum-v1"),
        ("--resume run --run-dir other", "no other run_dir"),
        ("--resume run --init-from run", "no init_from"),
        ("--resume nowhere", "nowhere is not a run: it does not exist"),
        ("--resume run/checkpoints/last.safetensors", "is no folder"),
        (
            "--init-from run --env MountainCarContinuous-v0",
            r"its spaces are Box.* environment's are",
        ),
        ("--init-from run --net-arch 9", r"actor.layers.0.weight is .* \[8, 3\] in the file"),
        ("--init-from run --no-normalize-obs", "obs_normalizer"),
    ],
)
def test_an_invalid_resume_or_init_from_is_refused_and_changes_nothing(flags, message, capsys):
    assert train(f"{PENDULUM} --total-timesteps 128 --run-dir run") == 0
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert re.search(message, refusal(f"train {flags}", capsys))
    assert before == {path: path.read_bytes() for path in Path().rglob("*.*")}


def test_fine_tuning_takes_weights_and_settings_and_starts_its_own_counters(capsys):
    assert train(f"{PENDULUM} --total-timesteps 512 --run-dir run") == 0
    changes = "--env-kwargs g=3 max_torque=3 --learning-rate 0 --no-normalize-reward"
    assert (
        train(f"--init-from run {changes} --total-timesteps 128 --eval-episodes 0 --run-dir b") == 0
    )
    assert "reward_normalizer is on in only one" in capsys.readouterr().err
    source, tuned = fastrl.load("run"), fastrl.load("b")
    before, after = source.state_dict(), tuned.state_dict()
    assert all(after[name].equal(before[name]) for name in after if "normalizer" not in name)
    assert tuned.num_timesteps == 128 and after["obs_normalizer.count"] == 512 + 128
    assert shared_tensors_of(tuned)["algorithm.optimizer.steps"] == 4
    assert train("--resume b --total-timesteps 256") == 0
    assert fastrl.load("b").state_dict()["obs_normalizer.count"] == 512 + 256
