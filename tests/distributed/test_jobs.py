"""The command line under a launcher, and how jobs end."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import fastrl
from fastrl._config.files import read_config
from fastrl._experiments.results import group_runs

from support.commands import COMMAND, assert_same_run, read_json, read_rows, train
from support.internals import shared_tensors_of
from support.launchers import (
    Launcher,
    finished,
    launch,
    mpich,
    open_mpi,
    script_command,
    started,
    wait_for,
)

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("scratch_folder")]
SMALL = "--n-envs 2 --n-steps 32 --batch-size 32 --n-epochs 2 --net-arch 8 --eval-episodes 0"
PENDULUM = f"--env Pendulum-v1 {SMALL} --normalize-reward --learning-rate 1e-3"


def command(flags):
    return [*COMMAND, "train", *flags.split()]


def train_on(launcher, ranks, flags):
    return launch(launcher, [*launcher.ranks(ranks), *command(flags)])


def on_separate_disks(launcher, flags):
    """Rank 1 works in a folder where none of the run's files are."""
    Path("elsewhere").mkdir(exist_ok=True)
    second = ["-n", "1", "-wdir", str(Path("elsewhere").resolve()), *command(flags)]
    job = launch(launcher, [*launcher.ranks(1), *command(flags), ":", *second])
    assert job.returncode == 0, job.stderr
    assert not list(Path("elsewhere").iterdir())
    return job


def has_rows(count):
    metrics = Path("run/metrics.jsonl")
    return lambda: metrics.exists() and metrics.read_text().count("\n") >= count


def test_workers_launches_the_main_job_and_a_resume_launches_them_again():
    pytest.importorskip("Box2D")
    flags = "--algo ppo --env LunarLander-v2 --total-timesteps 8192 --eval-episodes 3"
    job = launch(mpich(), command(f"{flags} --workers 2 --run-dir run"))
    assert job.returncode == 0
    (retired,) = job.stderr.splitlines()
    assert "retired" in retired and job.stdout.count("evaluation on gymnasium") == 1
    config = read_config(Path("run/config.toml"))
    assert (config["workers"], config["n_envs"], config["batch_size"]) == (2, 64, 64)
    job = launch(mpich(), command("--resume run --total-timesteps 12288"))
    assert job.returncode == 0 and "restart" not in job.stderr
    assert [row["timesteps"] for row in read_rows("run")] == [4096, 8192, 12288]
    assert read_json("run/summary.json")["workers"] == 2


@pytest.mark.parametrize(
    ("launcher", "number"),
    [(mpich, signal.SIGINT), (mpich, signal.SIGTERM), (open_mpi, signal.SIGTERM)],
)
def test_a_signal_to_the_launcher_saves(launcher, number):
    launcher = launcher()
    flags = f"{PENDULUM} --total-timesteps 1e9 --run-dir run"
    with started(launcher, [*launcher.ranks(2), *command(flags)]) as job:
        wait_for(job, has_rows(20))
        job.send_signal(number)
        job = finished(job)
    assert job.returncode == 128 + number or (job.returncode and "--oversubscribe" in job.args)
    assert job.stderr.count("stopped by") == job.stderr.count("--resume run") == 1
    stored, summary = fastrl.load("run").num_timesteps, read_json("run/summary.json")
    assert stored == summary["timesteps"] == read_rows("run")[-1]["timesteps"] > 128
    if number == signal.SIGINT:
        assert not on_separate_disks(
            launcher, f"--resume run --total-timesteps {stored + 512}"
        ).stderr
        Path("config.toml").write_text(f"total_timesteps = {stored + 512}")
        on_separate_disks(launcher, f"{PENDULUM} --config config.toml --run-dir whole")
        assert_same_run("run", "whole")


def test_a_version_1_run_of_two_ranks_resumes_with_its_episodes():
    """Later releases must keep this test, and the run that it reads, as they are."""
    shutil.copytree(Path(__file__).parents[1] / "data/run_v1_ranks", "run")
    job = train_on(mpich(), 2, "--resume run --total-timesteps 384")
    assert job.returncode == 0 and not job.stderr
    stored = load_file("run/checkpoints/last.safetensors")
    assert (
        stored["episodes.lengths"].tolist() == stored["episodes.rank1.lengths"].tolist() == [96, 96]
    )


def test_a_run_goes_on_with_another_number_of_ranks(capsys):
    assert train(f"{PENDULUM} --total-timesteps 128 --run-dir run") == 0
    job = train_on(mpich(), 3, "--resume run --total-timesteps 512")
    assert job.returncode == 0 and job.stderr.count("ranks goes from 1 to 3") == 1
    shutil.copytree("run", "of_three")
    assert train("--resume run --total-timesteps 576") == 0
    assert "ranks goes from 3 to 1" in capsys.readouterr().err
    assert all("workers=" in group.label for group in group_runs([Path("run"), Path("of_three")]))
    assert [row["timesteps"] for row in read_rows("run")] == [64, 128, 320, 512, 576]
    tensors = shared_tensors_of(fastrl.load("run"))
    assert (tensors["obs_normalizer.count"], tensors["algorithm.optimizer.steps"]) == (576, 20)

    on_separate_disks(
        mpich(), "--init-from of_three --total-timesteps 128 --run-dir tuned --eval-episodes 0"
    )
    assert fastrl.load("tuned").state_dict()["obs_normalizer.count"] == 512 + 128


@pytest.mark.parametrize(
    ("launcher", "ranks", "env", "cause", "saves"),
    [
        (mpich, 3, "Explodes", "the simulator broke", True),
        (open_mpi, 2, "Explodes", "the simulator broke", True),
        (mpich, 2, "ExplodesUnheard", "the simulator broke", False),
        (mpich, 2, "IsKilled", "signal 9", False),
    ],
)
def test_a_failing_rank_ends_the_job(launcher, ranks, env, cause, saves):
    flags = f"--env support.mpi_failures:{env}-v0 {SMALL} --total-timesteps 1e9 --run-dir run"
    job = train_on(launcher(), ranks, flags)
    lines = (job.stdout + job.stderr).splitlines()
    assert job.returncode and sum(cause in line and "raise" not in line for line in lines) == 1
    assert fastrl.load("run").num_timesteps >= 64 * ranks
    if saves:
        assert job.returncode == 1 and read_json("run/summary.json")["ended_by"] == "error"


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("--gama 1", "--gama 1", "unknown setting --gama"),
        ("", "--gamma 5", "rank 1: gamma must be"),
        ("--config nowhere", "--config nowhere", "nowhere"),
        ("", "--resume run", "resume is run here and not given on rank 0"),
        ("--workers 3", "--workers 3", "the launcher has started 2"),
        ("", "--eval-episodes 1", "eval_episodes is 1 here and 100 on rank 0"),
    ],
)
def test_a_wrong_call_prints_one_error_line_and_writes_nothing(first, second, cause):
    launcher, (first, second) = (
        mpich(),
        (command(f"--env CartPole-v1 {f}") for f in (first, second)),
    )
    job = launch(launcher, [*launcher.ranks(1), *first, ":", "-n", "1", *second])
    (line,) = job.stderr.splitlines()
    assert job.returncode == 2 and cause in line and not list(Path().iterdir())


def test_help_and_the_parsers_errors_are_printed_once():
    assert train_on(mpich(), 2, "--help").stdout.count("usage:") == 1
    job = train_on(mpich(), 2, "--env CartPole-v1 --seed")
    assert job.returncode == 2 and job.stderr.count("cannot be read") == 1


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("raise_in_the_loop", "ZeroDivisionError: the simulator broke"),
        ("raise_before_mpi_starts", "ZeroDivisionError: the simulator broke"),
        ("raise_everywhere", "did you mean gamma"),
        ("exit_early", "rank 1: it ended while the others were training"),
    ],
)
def test_a_script_that_fails_does_not_hang(scenario, cause):
    launcher = mpich()
    job = launch(launcher, [*launcher.ranks(2), *script_command("mpi_failures", scenario)])
    assert job.returncode and job.stderr.count(cause) == 1


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "launcher does not belong to the MPI library"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "launcher does not belong to the MPI library"),
        ({"PMI_SIZE": "2", "MPI4PY_LIBMPI": "/nowhere/libmpi.so"}, "several ranks need MPI"),
    ],
)
def test_processes_that_mpi_does_not_join_are_refused(variables, cause):
    mpich()
    job = launch(Launcher([], variables), command("--env CartPole-v1"))
    (line,) = job.stderr.splitlines()
    assert job.returncode == 2 and cause in line and not list(Path().iterdir())


@pytest.mark.parametrize("launcher", [mpich, open_mpi])
def test_another_librarys_launcher_is_refused(launcher):
    mpich()
    variables = open_mpi().variables
    if launcher is open_mpi:
        del variables["MPI4PY_LIBMPI"]
    job = train_on(launcher()._replace(variables=variables), 2, "--env CartPole-v1")
    assert job.returncode and job.stderr.count("does not belong") == 1
    assert "Warning" not in job.stderr
    assert not list(Path().iterdir())


def test_ranks_can_opt_out_and_loading_starts_no_mpi():
    fastrl.PPO("CartPole-v1").save("agent")
    script = """if True:
        import os, sys, fastrl
        fastrl.load("agent").predict([0, 0, 0, 0])
        os.environ["FASTRL_MPI"] = "0"
        agent = fastrl.PPO("CartPole-v1", n_envs=1, n_steps=64).learn(64)
        assert agent.num_timesteps == 64 and "mpi4py.MPI" not in sys.modules"""
    launcher = mpich()
    job = launch(launcher, [*launcher.ranks(2), sys.executable, "-c", script])
    assert job.returncode == 0, job.stderr
