"""Resuming a run whose checkpoints are lost or damaged, or whose config has been edited."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fastrl
from fastrl import FastRLError
from fastrl._config.files import format_config, read_config
from fastrl._training.runs.run_dir import checkpoint_path, snapshot_steps

from support.commands import assert_same_run, read_json, read_rows, refusal, train, untimed
from support.internals import settings_of
from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("scratch_folder")
DATA = Path(__file__).parents[1] / "data"
RUN, CONFIG = Path("run"), Path("run/config.toml")
LAST, BEST = checkpoint_path(RUN, "last"), checkpoint_path(RUN, "best")
SMALL = "--n-envs 2 --n-steps 32 --n-epochs 1 --net-arch 8 --eval-episodes 0 --threads 1"
PENDULUM = f"--env Pendulum-v1 {SMALL} --batch-size 64 --max-episode-steps 8 --learning-rate 1e-3"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery") / "whole"
    assert train(f"{PENDULUM} --total-timesteps 640 --run-dir {folder}") == 0
    return folder


@pytest.fixture(autouse=True)
def _run(whole, scratch_folder, capsys):
    shutil.copytree(whole, RUN)
    capsys.readouterr()


def tear(path):
    path.write_bytes(path.read_bytes()[:-100])


def zero_a_part(path):
    content = path.read_bytes()
    path.write_bytes(content[:-600] + bytes(500) + content[-100:])


def files_here():
    return {path: path.read_bytes() for path in Path().rglob("*.*")}


def edit(**changes):
    CONFIG.write_text(format_config(read_config(CONFIG) | changes))


@pytest.mark.parametrize("spoil", [Path.unlink, tear, zero_a_part])
def test_a_run_goes_on_from_its_newest_whole_checkpoint(spoil, whole, capsys):
    spoil(LAST)
    assert train("--resume run") == 0
    assert "goes on from run/checkpoints/step_000000000640" in capsys.readouterr().err
    assert read_rows("run") == read_rows(whole)
    spoil(LAST)
    spoil(checkpoint_path(RUN, 640))
    assert train("--resume run") == 0
    assert "goes on from" in capsys.readouterr().err
    assert_same_run("run", whole)
    assert fastrl.load(checkpoint_path(RUN, 640)).num_timesteps == 640


def test_best_serves_if_it_is_all_that_is_left(whole, capsys):
    steps = fastrl.load(BEST).num_timesteps
    for path in set(LAST.parent.iterdir()) - {BEST}:
        path.unlink()
    assert train("--resume run") == 0
    assert f"best.safetensors, at {steps} steps" in capsys.readouterr().err
    assert_same_run("run", whole)


@pytest.mark.parametrize("kept", ["metrics.jsonl", "summary.json", "checkpoints/best.safetensors"])
def test_results_without_a_whole_checkpoint_are_never_overwritten(kept, capsys):
    for path in set(RUN.rglob("*.*")) - {CONFIG, RUN / kept}:
        path.unlink()
    if BEST.exists():
        tear(BEST)
    before = files_here()
    assert "holds results but no whole checkpoint" in refusal("train --resume run", capsys)
    with pytest.raises(FastRLError, match="holds results"):
        fastrl.train(fastrl.PPO("Pendulum-v1", total_timesteps=64), resume="run")
    assert files_here() == before


def test_best_is_kept_though_the_metrics_are_lost():
    before = BEST.read_bytes()
    assert fastrl.load(BEST).num_timesteps < 640
    Path("run/metrics.jsonl").unlink()
    assert train("--resume run") == 0
    assert BEST.read_bytes() == before


def test_a_damaged_best_is_replaced_aloud(capsys):
    zero_a_part(BEST)
    assert train("--resume run") == 0
    assert "the best state from here on replaces it" in capsys.readouterr().err
    assert fastrl.load(BEST).num_timesteps == 640


def test_a_snapshot_that_a_killed_save_owes_is_written_on_resuming(whole):
    checkpoint_path(RUN, 640).unlink()
    assert train("--resume run --total-timesteps 704 --save-freq 128") == 0
    assert snapshot_steps(RUN) == [128, 256, 384, 512, 640]
    owed, original = (load_file(checkpoint_path(run, 640)) for run in (RUN, whole))
    assert same_tensors(owed, original)


def test_python_is_told_which_checkpoint_to_load(whole, caplog):
    tear(LAST)
    with pytest.raises(FastRLError, match="load run/checkpoints/step_000000000640"):
        fastrl.train(fastrl.load(checkpoint_path(RUN, 128)), resume="run")
    fastrl.train(fastrl.load(checkpoint_path(RUN, 640)), resume="run")
    assert "goes on from" in caplog.text
    assert_same_run("run", whole)


def test_edits_are_applied_and_stay(whole, capsys):
    changes = {"learning_rate": 0.02, "gamma": 0.5, "env_kwargs": {"g": 3}, "n_envs": 4}
    edit(**changes, total_timesteps=768, threads=3)
    assert train("--resume run") == 0
    assert "learning_rate from 0.001 to 0.02" in capsys.readouterr().err
    expected = fastrl.load(whole, **changes)
    assert untimed(next(expected.iterate(128))) == untimed(read_rows("run")[-1])
    assert same_tensors(fastrl.load("run").state_dict(), expected.state_dict())
    assert train("--resume run --total-timesteps 896") == 0
    assert not capsys.readouterr().err
    assert read_config(CONFIG).items() >= changes.items()
    assert read_json("run/summary.json")["threads"] == 3


def test_default_threads_and_n_steps_are_told_from_edited_ones(monkeypatch):
    shutil.rmtree(RUN)
    flags = "--env CartPole-v1 --no-preset --n-epochs 1 --net-arch 4 --eval-episodes 0"
    torch.set_num_threads(2)
    monkeypatch.setattr("fastrl._models.device_choice.usable_cpus", lambda *_: 2)
    assert train(f"{flags} --total-timesteps 1 --run-dir run") == 0
    steps = read_config(CONFIG)["n_steps"]
    Path("run/summary.json").unlink()
    monkeypatch.setattr("fastrl._models.device_choice.usable_cpus", lambda *_: 1)
    edit(n_envs=2)
    assert train("--resume run") == 0
    assert (read_config(CONFIG)["threads"], read_config(CONFIG)["n_steps"]) == (1, steps)
    edit(threads=3)
    assert train("--resume run") == 0
    assert read_config(CONFIG)["threads"] == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algo": "a2c"}, "algo from ppo to a2c"),
        ({"env": "MountainCarContinuous-v0"}, "env from Pendulum-v1 to Mount"),
        ({"net_arch": [9]}, r"net_arch from \(8,\) to \(9,\), but that is settled"),
        ({"activation": "relu", "gamma": 0.5}, "changes activation from tanh to relu, but"),
        ({"log_std_init": -1}, "log_std_init from"),
        ({"n_critic_updates": 2}, "n_critic_updates from"),
        ({"tau": 0.1}, "config.toml: ppo has no setting tau"),
    ],
)
def test_an_edit_that_cannot_apply_is_refused(changes, message, capsys):
    edit(**changes)
    before = files_here()
    assert re.search(message, refusal("train --resume run --total-timesteps 704", capsys))
    with pytest.raises(FastRLError, match=message):
        fastrl.train(fastrl.load("run"), resume="run")
    assert files_here() == before


def test_a_deleted_setting_is_not_put_back_in_silence(capsys):
    CONFIG.write_text(CONFIG.read_text().replace("learning_rate = 0.001\n", ""))
    assert "no longer sets learning_rate, which was 0.001" in refusal("train --resume run", capsys)


@pytest.mark.parametrize("changes", [{"gamma": 0.5}, {"total_timesteps": 704}, {"threads": 3}])
def test_python_refuses_to_undo_an_edit(changes):
    edit(**changes)
    with pytest.raises(FastRLError, match=f"changes {next(iter(changes))} from .* fastrl.load"):
        fastrl.train(fastrl.load("run", threads=1), resume="run")
    fastrl.train(fastrl.load("run", **changes), resume="run")
    assert read_config(CONFIG).items() >= changes.items()


@pytest.mark.parametrize("name", ["run_v1", "run_v1_native"])
def test_a_version_1_run_has_no_edits_until_one_is_made(name, capsys):
    shutil.rmtree(RUN)
    shutil.copytree(DATA / name, RUN)
    edit(ent_coef=0.125, eval_episodes=0, algo="PPO")
    assert train("--resume run") == 0
    assert re.search(r"changes ent_coef from [\d.]+ to 0.125\n", capsys.readouterr().err)
    assert settings_of(fastrl.load("run")).ent_coef == 0.125
