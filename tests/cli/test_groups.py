"""`fastrl train --seeds`, and resuming a group."""

import os
import signal
from pathlib import Path

import pytest

from fastrl._cli import group_member
from fastrl._cli.group_flags import group_settings
from fastrl._cli.train_flags import read_train_flags
from fastrl._config.group import SEEDS, format_seeds
from fastrl._distributed.base import SINGLE_PROCESS

from support import launchers
from support.commands import COMMAND, assert_same_run, read_json, read_rows, refusal, train

pytestmark = pytest.mark.usefixtures("scratch_folder")
TINY = "--no-preset --n-envs 2 --n-steps 32 --n-epochs 1 --net-arch 4 --total-timesteps 192"
# Each worker imports this. The file `fates` says what befalls a run at its second update.
FATED = """
import json, os, pathlib, signal, time
from fastrl._training.runs.logger import MetricLogger

write = MetricLogger.write

def write_or_fail(self, report):
    fate = json.loads(pathlib.Path("fates").read_text()).get(self._run.name)
    if report["updates"] == 2 and fate == "raise":
        raise KeyError("a bug")
    if report["updates"] == 2 and fate == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if report["updates"] == 2 and fate == "interrupt":
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    write(self, report)

MetricLogger.write = write_or_fail
"""


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.mark.slow
def test_members_are_ordinary_runs_whatever_befalls_the_group(capsys, caplog):
    Path("fated.py").write_text(FATED)
    Path("fates").write_text('{"seed_1": "raise", "seed_2": "kill", "seed_4": "interrupt"}')
    flags = f"{TINY} --eval-episodes 2 --learning-rate lin_0.01 --normalize-obs"
    command = f"--env fated:CartPole-v1 {flags} --seeds 0-5 --workers 1 --run-dir group"
    assert train(command) == 128 + signal.SIGINT
    errors = capsys.readouterr().err
    assert "seed 1 failed: KeyError: 'a bug'" in errors and "--resume group\n" in errors
    assert "seed 2 failed: its worker process was killed by SIGKILL" in errors
    summary = read_json("group/summary.json")
    assert list(summary["failed"]) == ["1", "2"] and summary["unfinished"] == [4, 5]
    assert [value is not None for value in summary["returns"]] == [1, 0, 0, 1, 0, 0]
    assert read_json("group/seed_4/summary.json")["ended_by"] == "interruption"

    finished = files_of("group/seed_0") | files_of("group/seed_3")
    Path("fates").write_text('{"seed_9": "raise"}')
    assert train("--resume group --seeds 9 --workers 1") == 1
    errors = capsys.readouterr().err
    assert "1 of 7 runs failed, with the seeds 9" in errors and "differ from" not in errors
    assert finished == files_of("group/seed_0") | files_of("group/seed_3")
    returns = []
    for seed in range(6):
        assert train(f"--env CartPole-v1 {flags} --seed {seed} --run-dir alone_{seed}") == 0
        assert_same_run(f"group/seed_{seed}", f"alone_{seed}")
        returns.append(read_json(f"alone_{seed}/summary.json")["eval_return_mean"])
    later = read_json("group/summary.json")
    assert later["seeds"] == [0, 1, 2, 3, 4, 5, 9] and later["returns"] == [*returns, None]
    assert later["mean"] == pytest.approx(sum(returns) / 6)
    assert later["ci95"][0] <= later["mean"] <= later["ci95"][1]
    assert later["wall_seconds"] > summary["wall_seconds"]

    Path("group/group.toml").write_text(Path("group/group.toml").read_text() + "gamma = 0.5")
    given = group_settings(read_train_flags(["--resume", "group"], SINGLE_PROCESS), SINGLE_PROCESS)
    group_member.plan(given._replace(task={"env": "CartPole-v1"}), 10, 1, 1, 0)
    assert caplog.messages[-1].endswith(" in gamma")

    assert "is a group of runs" in refusal("eval group", capsys)
    assert "no flag can change it" in refusal("train --resume group --gamma 0.6", capsys)
    assert "name its seed_N folder" in refusal("train --resume group --seed 1", capsys)
    assert "no other run_dir" in refusal("train --resume group --run-dir other", capsys)
    assert "no group to add seeds to" in refusal("train --resume alone_0 --seeds 0-1", capsys)


@pytest.mark.slow
@pytest.mark.mpi
def test_ranks_share_the_members_and_a_finished_group_starts_no_worker(capsys, monkeypatch):
    launcher = launchers.mpich()
    flags = "--algo dqn --env CartPole-v1 --no-preset --total-timesteps 200 --eval-episodes 0"
    command = [*launcher.ranks(2), *COMMAND, "train", *flags.split(), "--seeds=0-2", "--run-dir=g"]
    job = launchers.launch(launcher, command)
    assert job.returncode == 0 and job.stdout.count("trained 3 runs") == 1, job
    assert train(f"{flags} --seed 1 --run-dir alone") == 0
    assert_same_run("g/seed_1", "alone")
    summary = read_json("g/summary.json")
    assert summary["returns"] == [read_rows(f"g/seed_{n}")[-1]["episode_return"] for n in range(3)]

    monkeypatch.setattr("subprocess.Popen", None)
    assert train("--resume g") == 0 and read_json("g/summary.json") == summary


@pytest.mark.slow
def test_bad_input_is_one_error_and_writes_nothing(capsys):
    command = "train --env CartPol-v1 --seeds 0-9 --workers 1 --run-dir group"
    assert "did you mean CartPole-v1" in refusal(command, capsys) and not os.listdir()


@pytest.mark.parametrize("seeds", ["9-0", "1,1", "0-3,2", "a", "1-", "0.5", "0-99999999999", ","])
def test_malformed_seeds_are_refused(seeds, capsys):
    assert "as in 0-9" in refusal(f"train --env CartPole-v1 --seeds {seeds}", capsys)


def test_seeds_are_lists_and_ranges_and_exclude_seed(capsys):
    assert SEEDS.parse("seeds", "7, 0 - 2 4") == SEEDS.parse("seeds", [4, 7, 0, 1, 2])
    assert format_seeds(SEEDS.parse("seeds", "7,0-2,4,5")) == "0-2,4-5,7"
    assert "only one of them" in refusal("train --env CartPole-v1 --seeds 0-1 --seed 2", capsys)
    Path("file.toml").write_text('env = "CartPole-v1"\nseeds = [0, 1]')
    assert train(f"--config file.toml {TINY} --eval-episodes 0 --seed 5 --run-dir run") == 0
    assert read_json("run/summary.json")["seed"] == 5
