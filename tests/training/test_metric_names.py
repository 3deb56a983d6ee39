"""A recorded metric's name stays text, and never takes a built-in metric's column."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import fastrl

from support.commands import fastrl_command, read_rows
from support.on_policy import ROWS, make

pytestmark = pytest.mark.usefixtures("scratch_folder", "one_thread")


def train_recording(values, **settings):
    def record(run, report):
        for name, value in values.items():
            run.record(name, value)

    settings = {"run_dir": "run", "quiet": True, "eval_episodes": 0, **settings}
    if "resume" in settings:
        agent = fastrl.load("run", total_timesteps=4 * ROWS)
    else:
        agent = make("ppo", total_timesteps=3 * ROWS)
    fastrl.train(agent, record, **settings)
    with Path("run/progress.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_no_name_becomes_a_formula_or_a_line_break():
    tags = {
        "=1/2": "train/=1/2",
        " +1/2": "train/ +1/2",
        "-a/b": "train/-a/b",
        "@a/b": "train/@a/b",
        "\t=a/b": r"\t=a/b",
        "two\r\nlines": r"train/two\r\nlines",
        r"two\r\nlines": r"custom/two\r\nlines",
        "a\u2028b\udc80": r"train/a\u2028b\udc80",
        'größe/"a", b': 'größe/"a", b',
    }
    values = {name: float(index) for index, name in enumerate(tags)}
    table = train_recording(values)
    assert len(Path("run/progress.csv").read_text().splitlines()) == 4
    assert {name: float(table[-1][tag]) for name, tag in tags.items()} == values
    assert values.items() <= read_rows("run")[-1].items()


def test_built_in_columns_keep_their_values_also_after_resuming(caplog):
    names = ["rollout/ep_rew_mean", "entropy_loss", "train/loss", "time/total_timesteps"]
    values = dict.fromkeys(names, -7.0) | {"custom/train/loss": -8.0}
    train_recording(values)
    assert sum("is logged as custom/" in message for message in caplog.messages) == 5
    table = train_recording(values, resume="run")
    for row, report in zip(table, read_rows("run"), strict=True):
        assert float(row["rollout/ep_rew_mean"]) == report["episode_return"]
        assert float(row["train/entropy_loss"]) == -report["entropy"]
        assert float(row["train/loss"]) == report["loss"]
        assert int(row["time/total_timesteps"]) == report["timesteps"]
        assert [float(row[f"custom/{name}"]) for name in values] == list(values.values())


def test_the_evaluations_tags_are_free_unless_the_run_evaluates():
    assert train_recording({"eval/mean_reward": -7})[0]["eval/mean_reward"] == "-7.0"
    Path("run").rename("first")
    table = train_recording({"eval/mean_reward": -7}, eval_freq=2 * ROWS, periodic_eval_episodes=1)
    evaluated = str(read_rows("run")[1]["eval_return_mean"])
    assert [row["eval/mean_reward"] for row in table] == ["", evaluated, ""]
    assert {row["custom/eval/mean_reward"] for row in table} == {"-7.0"}


def test_a_recorded_metric_does_not_mix_with_the_evaluations(caplog):
    train_recording({"eval_return_mean": -7}, eval_freq=2 * ROWS, periodic_eval_episodes=1)
    before, during, _ = read_rows("run")
    assert "eval_return_mean" not in before and during["custom/eval_return_mean"] == -7
    assert during["eval_return_mean"] == during["eval_length_mean"]  # CartPole pays 1 a step.
    assert caplog.text.count("reported as custom/eval_return_mean") == 1


def test_a_formula_in_the_stored_metrics_does_not_reach_the_table():
    train_recording({})
    rows = [row | {"entropy": "=1+1"} for row in read_rows("run")]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert train_recording({}, resume="run")[0]["train/entropy_loss"] == ""


@pytest.mark.slow
def test_a_plot_shows_names_as_they_are():
    matplotlib = pytest.importorskip("matplotlib")
    train_recording({r"$\nonsense$": 1})
    config = Path("run/config.toml")
    edited = config.read_text().replace('"ppo"', '"_$a$"').replace("CartPole-v1", r"$^$\u0001")
    config.write_text(edited)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert fastrl_command(r"plot run -o out.svg --y $\nonsense$") == 0
    texts = {element.text for element in ElementTree.parse("out.svg").iterfind(".//{*}text")}
    assert {r"$\nonsense$", "_$a$", r"$^$\x01"} <= texts
