import csv
import sys
from pathlib import Path

import pytest
from torch import nn

import fastrl
from fastrl import PPO, FastRLError
from fastrl._training.runs.run_dir import snapshot_steps

from support.commands import read_json, read_rows, refusal, train
from support.toy_envs import Counter, same_tensors

pytestmark = pytest.mark.usefixtures("scratch_folder")
CARTPOLE = (
    "--env CartPole-v1 --n-envs 4 --n-steps 32 --batch-size 64 --eval-episodes 0 --run-dir run"
)


def steps_in(name):
    return fastrl.load(f"run/checkpoints/{name}.safetensors").num_timesteps


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ("", [256, 512, 768, 1024, 1280]),
        ("--save-freq 300 --keep-snapshots 2", [1024, 1280]),
        ("--keep-snapshots 0", []),
    ],
)
def test_snapshots_are_numbered_and_the_oldest_are_deleted(flags, kept):
    assert train(f"{CARTPOLE} --total-timesteps 1280 {flags}") == 0
    assert snapshot_steps(Path("run")) == kept
    assert [steps_in(f"step_{steps:012}") for steps in kept] == kept


@pytest.mark.parametrize(("seconds", "stored"), [(0, [1, 2, 3]), (1000, [1, 1, 1])])
def test_last_is_written_after_the_first_update_and_then_every_save_seconds(seconds, stored):
    seen = []

    def look(run, report):
        if report["updates"] > 1:
            seen.append(steps_in("last") // 64)

    agent = PPO(Counter, n_steps=8, total_timesteps=256)
    fastrl.train(agent, look, run_dir="run", save_seconds=seconds, keep_snapshots=0)
    assert seen == stored and steps_in("last") == 256


@pytest.mark.parametrize(
    ("flags", "score"), [("", "episode_return"), ("--eval-freq 200", "eval_return_mean")]
)
def test_best_is_the_update_with_the_highest_score(flags, score):
    assert train(f"{CARTPOLE} --total-timesteps 3072 --learning-rate 0.3 --seed 1 {flags}") == 0
    scored = [row for row in read_rows("run") if row.get(score) is not None]
    assert steps_in("best") == max(scored, key=lambda row: row[score])["timesteps"] < 3072


def test_periodic_evaluation_does_not_disturb_training():
    assert train(f"{CARTPOLE} --total-timesteps 640 --eval-freq 200") == 0
    assert train(f"{CARTPOLE} --total-timesteps 640 --run-dir plain") == 0
    assert same_tensors(fastrl.load("run").state_dict(), fastrl.load("plain").state_dict())
    rows = [row for row in read_rows("run") if "eval_return_mean" in row]
    assert [row["timesteps"] for row in rows] == [256, 512, 640]
    assert rows[-1]["eval_return_mean"] == fastrl.evaluate(fastrl.load("run"), episodes=20).mean


@pytest.mark.parametrize(
    ("flags", "score"), [("", "episode_return"), ("--eval-freq 512", "eval_return_mean")]
)
def test_a_run_stops_at_the_first_update_that_reaches_the_return(flags, score):
    assert train(f"{CARTPOLE} --total-timesteps 1e6 --stop-at-return 60 {flags}") == 0
    *earlier, last = read_rows("run")
    assert last[score] >= 60 and all((row.get(score) or 0) < 60 for row in earlier)
    summary = read_json("run/summary.json")
    assert (summary["ended_by"], summary["timesteps"]) == ("stop_at_return", last["timesteps"])
    assert train("--resume run") == 0 and read_rows("run")[-1] == last


def test_a_few_lucky_episodes_do_not_stop_a_run():
    assert train(f"{CARTPOLE} --total-timesteps 1e6 --stop-at-return 1") == 0
    rows = read_rows("run")
    assert rows[-2]["episodes"] < 20 <= rows[-1]["episodes"]


def test_csv_has_stable_baselines_names_and_columns_that_appear_late():
    assert train(f"{CARTPOLE} --total-timesteps 384 --eval-freq 256") == 0
    with Path("run/progress.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [bool(row["eval/mean_reward"]) for row in table] == [False, True, False]
    for row, report in zip(table, read_rows("run"), strict=True):
        assert float(row["rollout/ep_rew_mean"]) == report["episode_return"]
        assert float(row["train/entropy_loss"]) == -report["entropy"] < 0
        assert float(row["train/policy_gradient_loss"]) == report["policy_loss"]
        parts = (report["collect_seconds"], report["update_seconds"])
        assert min(parts) > 0 and sum(parts) == pytest.approx(float(row["time/time_elapsed"]))


def test_tensorboard_shows_each_step_once_after_a_resume():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert train(f"{CARTPOLE} --total-timesteps 640 --tensorboard") == 0
    Path("run/checkpoints/step_000000000256.safetensors").replace(
        "run/checkpoints/last.safetensors"
    )
    assert train("--resume run") == 0
    scalars = events.EventAccumulator("run/tensorboard").Reload().Scalars("train/approx_kl")
    assert [event.step for event in scalars] == [128, 256, 384, 512, 640]
    assert [e.value for e in scalars] == pytest.approx([r["approx_kl"] for r in read_rows("run")])


def test_a_missing_extra_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in refusal(f"train {CARTPOLE} --tensorboard", capsys)
    assert not Path("run").exists()


def test_a_failure_saves_the_last_good_state():
    flags = (
        "--env support.toy_envs:NotFinite-v0 --n-envs 2 --n-steps 2 --batch-size 4 --run-dir run"
    )
    assert train(f"{flags} --save-seconds 0") == 1
    assert steps_in("last") == 12 and read_json("run/summary.json")["ended_by"] == "error"


def test_from_python_with_functions_modules_and_callbacks(capsys):
    def custom_arguments():
        return {"actor": nn.Linear(1, 2), "learning_rate": lambda left: 1e-3 * left}

    def stop_early(run, report):
        run.record("mine/double", 2 * report["updates"])
        if report["updates"] == 2:
            run.stop()

    agent = PPO(Counter, n_steps=8, total_timesteps=256, **custom_arguments())
    summary = fastrl.train(agent, stop_early, run_dir=Path("run"), eval_episodes=3)
    assert summary["ended_by"] == "callback" and summary["eval_return_mean"] == 3
    assert "resume it with fastrl.train" in refusal("train --resume run", capsys)
    with pytest.raises(FastRLError, match="load its last checkpoint"):
        fastrl.train(PPO(Counter, total_timesteps=256), resume="run")
    assert (
        fastrl.train(fastrl.load("run", Counter, **custom_arguments()), resume="run")["timesteps"]
        == 256
    )
    rows = read_rows("run")
    assert [row.get("mine/double") for row in rows] == [2, 4, None, None]
    assert [row["learning_rate"] for row in rows] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "needs a budget"), ({"gamma": 0.9}, "setting of the agent"), ({"rundir": 1}, "run_dir")],
)
def test_wrong_calls_from_python(settings, message):
    with pytest.raises(FastRLError, match=message):
        fastrl.train(PPO(Counter), **settings)
