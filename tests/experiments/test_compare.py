"""fastrl compare."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from fastrl._experiments.statistics import summarize

from support.commands import fastrl_command, refusal
from support.written_runs import mark_as_group, write_run, write_runs

pytestmark = pytest.mark.usefixtures("scratch_folder")
GOOD, POOR = [480, 500, 490, 120, 495, 470], [100, 130, 90, 300, 110, 120]


@pytest.fixture
def compare(capsys):
    def run(arguments):
        """Returns the table or the parsed JSON, and the warnings."""
        assert fastrl_command(f"compare {arguments}") == 0
        printed, warnings = capsys.readouterr()
        return json.loads(printed) if "--json" in arguments else printed, warnings

    return run


@pytest.fixture
def two_groups(scratch_folder):
    write_runs("runs/good", GOOD)
    write_runs("runs/poor", POOR, algo="a2c")
    mark_as_group("runs/good", range(6))


def test_json_has_an_entry_for_each_group_in_the_given_order(two_groups, compare):
    (poor, good), warnings = compare("runs/poor runs/good --json")
    assert not warnings and (poor["label"], good["label"]) == ("poor", "good")
    assert (good["seeds"], good["returns"]) == ([0, 1, 2, 3, 4, 5], GOOD)
    assert good["mean"] == pytest.approx(np.mean(GOOD))
    assert good["iqm"] == pytest.approx(stats.trim_mean(GOOD, 0.25))
    assert good["ci95"] == list(summarize(GOOD)["ci95"])
    assert (good["wall_seconds"], poor["wall_seconds"]) == (7.0, 9.0)
    won, lost = (
        good["probability_of_improvement"]["poor"],
        poor["probability_of_improvement"]["good"],
    )
    assert won["probability"] == pytest.approx(stats.mannwhitneyu(GOOD, POOR).statistic / 36)
    assert lost["probability"] == pytest.approx(1 - won["probability"])
    assert lost["ci95"] == pytest.approx([1 - won["ci95"][1], 1 - won["ci95"][0]])
    assert (won["verdict"], lost["verdict"]) == ("better", "worse")


def test_the_table_shows_the_same_figures(two_groups, compare):
    table, _ = compare("runs")
    low, high = summarize(GOOD)["ci95"]
    assert re.search(rf"good +6 +200 +425\.8 \[{low:.1f}, {high:.1f}\] +483\.8 .* 4 of 6", table)
    assert re.search(r"good +poor +0\.93 \[.*\] +better", table)
    assert "Good (runs/good)" in compare("runs --labels Good,Poor")[0]


def test_groups_with_the_same_settings_stay_apart_and_do_not_differ(compare):
    write_runs("a", [1, 5, 3, 8, 6])
    write_runs("b", [2, 4, 7, 3, 6])
    assert "no clear difference" in compare("a b")[0]


def test_a_folder_is_split_by_its_runs_settings(compare):
    for number, gamma in enumerate([0.9, 0.99, 0.9]):
        write_run(f"runs/{number}", number, seed=number, gamma=gamma)
    entries, _ = compare("runs --json")
    assert {e["label"]: e["seeds"] for e in entries} == {
        "ppo, gamma=0.9": [0, 2],
        "ppo, gamma=0.99": [1],
    }
    entries, warnings = compare("runs/0 runs/2 --json")
    assert [(e["label"], e["mean"], e["ci95"]) for e in entries] == [("0", 0, None), ("2", 2, None)]
    assert "name the folder they are in" in warnings


def test_a_run_that_never_reaches_the_threshold_counts_as_the_slowest(compare):
    for seed, curve in enumerate([[-9, -5, -9], [-9, -9, -4], [-9, -9, -6]]):
        write_run(f"group/{seed}", 0, seed=seed, curve=curve, env="Pendulum-v1")
    keys = ("threshold", "reached_threshold", "steps_to_threshold", "seconds_to_threshold")
    for flag, expected in {
        "--threshold -5": [-5, 2, 300, 6.0],
        "--threshold Pendulum-v1=-4.5": [-4.5, 1, None, None],
        "": [None] * 4,
    }.items():
        (entry,), _ = compare(f"{flag} group --json")
        assert [entry[key] for key in keys] == expected


def test_the_threshold_goes_by_periodic_evaluations_only_if_every_run_has_them(compare):
    write_run("with", 1, curve=[0, 480])
    write_run("without", 1, curve=[0, 480], gamma=0.5)
    file = Path("with/metrics.jsonl")
    file.write_text(file.read_text().replace("}", ', "eval_return_mean": 500}'))
    assert compare("with --json")[0][0]["steps_to_threshold"] == 100
    assert compare("with without --json")[0][0]["steps_to_threshold"] == 200


def test_failed_and_unfinished_members_are_named_and_left_out(compare):
    write_runs("group", [10, 20])
    write_run("group/seed_2", -1e30, seed=2, ended_by="error")
    write_run("group/seed_3", 0, seed=3, ended_by=None)
    write_run("group/seed_4", 0, seed=4, ended_by="interruption")
    write_run("group/seed_5", None, seed=5)  # It was stopped during its evaluation.
    mark_as_group("group", range(7), failed=[2, 3])
    (entry,), warnings = compare("group --json")
    assert entry["returns"] == [10, 20, *[None] * 5] and entry["mean"] == 15
    assert (entry["failed_seeds"], entry["unfinished_seeds"]) == ([2, 3], [4, 5, 6])
    assert "seeds 2, 3 failed" in warnings and "unfinished seeds 4, 5, 6" in warnings
    assert "2 of 7" in compare("group")[0]


def test_a_clear_gap_between_few_seeds_gets_no_verdict(compare):
    write_runs("a", [10, 11, 12])
    write_runs("b", [1, 2, 3, 4, 5])
    table, warnings = compare("a b")
    assert re.search(r"a +b +1\.00 \[1\.00, 1\.00\] +too few seeds to tell", table)
    assert "too few seeds to tell: a has 3 seeds." in warnings


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"curve": [0, 1, 2]}, "budgets differ.*a 200, b 300"),
        ({"curve": [0, 1, 2], "total_timesteps": 200}, "budgets differ"),
        ({"eval_episodes": 0}, "runs of b had no final evaluation"),
        ({"env_kwargs": {"g": 2}}, "differ in env_kwargs"),
        ({"eval_env": "Other-v0"}, "differ in eval_env"),
    ],
)
def test_unlike_groups_get_a_warning(compare, other, warning):
    write_runs("a", range(5), env_kwargs={}, eval_env=None)
    write_runs("b", range(5), **other)
    (line,) = compare("a b")[1].splitlines()
    assert re.search(warning, line)


def test_a_group_whose_runs_are_not_independent_or_alike_gets_a_warning(compare):
    write_runs("group", range(5), gamma=0.9)
    write_run("group/copy", 0, seed=0, gamma=0.5)
    mark_as_group("group", range(5))
    _, warnings = compare("group")
    assert "seed 0 more than once" in warnings and "ppo, gamma=0.5; ppo, gamma=0.9" in warnings


@pytest.fixture
def two_envs(scratch_folder):
    write_runs("ppo/pole", GOOD, gamma=0.9)
    write_runs("ppo/arm", [-80, -90, -100, -85, -95, -99], env="Acrobot-v1", gamma=0.8)
    write_runs("a2c/pole", POOR, algo="a2c")
    write_runs("a2c/arm", [-500, -90, -300, -200, -400, -70], env="Acrobot-v1", algo="a2c")


@pytest.mark.parametrize("folders", ["ppo a2c", "ppo/arm a2c/arm ppo/pole a2c/pole", "."])
def test_environments_are_normalised_and_pooled(two_envs, compare, folders):
    entries, warnings = compare(f"{folders} --json --score-range CartPole-v1=0:500")
    by_label = {entry["label"]: entry for entry in entries}
    scores = {
        algo: [
            (np.array(by_label[f"{algo}/arm"]["returns"]) + 500) / 430,
            np.array(by_label[f"{algo}/pole"]["returns"]) / 500,
        ]
        for algo in ("ppo", "a2c")
    }
    overall = by_label["ppo/pole"]["overall"]
    assert not warnings and overall == by_label["ppo/arm"]["overall"]
    assert overall["iqm"] == pytest.approx(stats.trim_mean(np.concatenate(scores["ppo"]), 0.25))
    assert overall["ci95"] == pytest.approx(summarize(*scores["ppo"])["ci95"], abs=0.005)
    chances = [
        stats.mannwhitneyu(*both).statistic / 36 for both in zip(*scores.values(), strict=True)
    ]
    found = overall["probability_of_improvement"]["a2c"]["probability"]
    assert found == pytest.approx(np.mean(chances))


def test_a_method_that_lacks_an_environment_is_left_out_of_the_summary(two_envs, compare):
    table, warnings = compare("ppo a2c/arm")
    assert "leaves out a2c/arm" in warnings and "a2c" not in table.partition("All 2")[2]
    entries, warnings = compare("ppo/pole a2c/arm --labels mixed,mixed --json")
    assert not warnings and entries[0]["overall"]["label"] == "mixed"


@pytest.mark.slow
def test_the_figure_names_every_group_and_environment(two_envs, compare):
    matplotlib = pytest.importorskip("matplotlib")
    write_run("_$dead$", 0, ended_by="error", algo="sac")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        entries, _ = compare("ppo a2c _$dead$ --json -o figures/out.svg")
    texts = {node.text for node in ElementTree.parse("figures/out.svg").iterfind(".//{*}text")}
    assert entries[-1]["mean"] is None
    assert {"Acrobot-v1", "All 2 environments", "ppo/arm", "> a2c", "_$dead$", "(n = 0)"} <= texts


@pytest.mark.parametrize("summary", ["", "[]", '{"ended_by": "x", "eval_return_mean": NaN}'])
def test_a_damaged_summary_makes_an_unfinished_run(compare, summary):
    write_runs("group", [1, 2])
    Path("group/seed_1/summary.json").write_text(summary)
    (entry,), _ = compare("group --json")
    assert (entry["returns"], entry["unfinished_seeds"]) == ([1, None], [1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "needs the folder of a group"),
        ("nowhere", "nowhere is not a run: it does not exist"),
        ("runs runs/good", "runs/good are named twice"),
        ("runs --labels one", "needs one for each of good, poor"),
        ("runs --labels same,same", "gives the name same to 2 groups"),
        ("runs --threshold high", "threshold must be a number"),
        ("runs --threshold CartPole-v0=5", "did you mean CartPole-v1"),
        ("runs --score-range 5:1", "with LOW below HIGH"),
        ("runs -o out.doc", "must end in .png"),
        ("runs -o out.png", "pip install matplotlib"),
    ],
)
def test_wrong_calls_are_one_line_errors(two_groups, arguments, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert message in refusal(f"compare {arguments}", capsys)
