"""fastrl tune. Only one test starts worker processes; in the others, the trials run in the test."""

import csv
import json
import re
import sys
from collections import deque
from pathlib import Path

import pytest

import fastrl
from fastrl._cli import tune as tune_command
from fastrl._config.files import read_config
from fastrl._experiments import worker
from fastrl._experiments.pool import Done, Failed
from fastrl._experiments.search import trial
from fastrl._experiments.search.problem import Problem, TrialResult
from fastrl._experiments.search.space import parse_space
from fastrl._utils.errors import Signalled

from support.commands import fastrl_command, read_json, refusal, train

optuna = pytest.importorskip("optuna")
from fastrl._experiments.search.study import Study  # noqa: E402

pytestmark = pytest.mark.usefixtures("scratch_folder")
TINY = "--n-envs 2 --n-steps 32 --total-timesteps 128 --net-arch 8 --max-episode-steps 10"
PENDULUM = f"--env Pendulum-v1 {TINY} --trial-episodes 2 --seeds-per-trial 2 --run-dir search"


class PoolInThisProcess:
    """It runs one task at a time. A task cannot ask it anything, so no trial is pruned."""

    def __init__(self, size, preload):
        self.size, self._tasks = size, deque()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def submit(self, key, function, *arguments):
        self._tasks.append((key, function, arguments))

    def events(self):
        while self._tasks:
            key, function, arguments = self._tasks.popleft()
            try:
                yield Done(key, function(*arguments))
            except Exception as error:
                yield Failed(key, worker.as_fastrl_error(error))


@pytest.fixture
def checked(monkeypatch):
    """Runs searches without processes, and gives the settings of each check of a winner."""
    groups = []

    def train_group(flags, comm):
        groups.append(flags)
        summary = {"seeds": [0], "returns": [1], "mean": 1, "iqm": 1, "ci95": None, "failed": {}}
        (folder := Path(flags.run.get("resume") or flags.run["run_dir"])).mkdir(exist_ok=True)
        (folder / "group.toml").touch()
        (folder / "summary.json").write_text(json.dumps(summary))

    monkeypatch.setattr(tune_command, "WorkerPool", PoolInThisProcess)
    monkeypatch.setattr(tune_command, "train_group", train_group)
    monkeypatch.setattr(worker, "ask", lambda value: False)
    return groups


def tune(flags, space=None):
    if space is not None:
        Path("space.toml").write_text(space)
        flags += " --space space.toml"
    return fastrl_command(f"tune {flags}")


def trials_of(folder="search"):
    with Path(folder, "trials.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_search_prunes_checks_its_winner_and_writes_a_config_that_repeats_the_check(capsys):
    flags = f"{PENDULUM} --trials 8 --workers 1 --check-seeds 2 --eval-episodes 3"
    assert tune(flags) == 0
    trials, summary = trials_of(), read_json("search/summary.json")
    assert len(trials) == 8 and {row["state"] for row in trials} == {"complete", "pruned"}
    scores = [float(row["score"]) for row in trials if row["state"] == "complete"]
    assert summary["search_score"] == max(scores)
    assert (summary["search_seeds"], summary["seeds"]) == ([1000, 1001], [0, 1])
    assert f"on 2 unseen seeds: mean return {summary['mean']:.1f}" in capsys.readouterr().out

    assert train("--config search/best.toml --seed 1 --eval-episodes 3 --run-dir again") == 0
    assert read_json("again/summary.json")["eval_return_mean"] == summary["returns"][1]
    assert summary["best_settings"].items() <= read_config(Path("again/config.toml")).items()
    capsys.readouterr()
    assert fastrl_command("compare search/best --json") == 0
    (entry,), group = json.loads(capsys.readouterr().out), read_json("search/best/summary.json")
    for key in ("seeds", "returns", "mean", "iqm", "ci95", "wall_seconds"):
        assert entry[key] == group[key]


def test_a_score_is_the_mean_over_the_seeds_and_looking_halfway_does_not_change_it(checked):
    assert tune(f"{PENDULUM} --trials 1 --no-preset", "learning_rate = 'lin_0.01'") == 0
    returns = []
    for seed in (1000, 1001):
        settings = read_config(Path("search/best.toml"))
        del settings["algo"]
        agent = fastrl.PPO(**settings, seed=seed).learn(128)
        returns.append(fastrl.evaluate(agent, episodes=2, seed=seed).mean)
    assert float(trials_of()[0]["score"]) == pytest.approx(sum(returns) / 2, rel=1e-4)


@pytest.mark.parametrize("storage", ["", "--storage sqlite:///shared.db", "--storage a/journal"])
def test_a_search_resumes_and_repeats_no_trial(checked, storage, capsys):
    assert tune(f"{PENDULUM} --trials 2 {storage}") == 0
    first = trials_of()
    other_folder = "elsewhere" if storage else "search"
    assert tune(f"{PENDULUM} --trials 4 {storage} --run-dir {other_folder}") == 0
    trials = trials_of(other_folder)
    assert "resuming after 2 trials" in capsys.readouterr().out
    assert trials[:2] == first and len({row["gamma"] for row in trials}) == len(trials) == 4
    changed = f"tune {PENDULUM} {storage} --run-dir {'third' if storage else 'search'} --gamma 0.5"
    assert re.search("another search, whose gamma is 0.9 to .* is 0.5", refusal(changed, capsys))


def test_an_interrupted_trial_does_not_count(checked, monkeypatch, capsys):
    endings = iter([1.0, Signalled(), 3.0, 2.0])

    def run_trial(*arguments):
        if isinstance(ending := next(endings), Signalled):
            raise ending
        return TrialResult("complete", ending, [])

    monkeypatch.setattr(trial, "run_trial", run_trial)
    assert tune(f"{PENDULUM} --trials 3 --workers 1") == 130
    assert "repeat the command with --run-dir search" in capsys.readouterr().err
    assert len(trials_of()) == 1
    assert tune(f"{PENDULUM} --trials 3 --workers 1") == 0
    assert [row["trial"] for row in trials_of()] == ["0", "2", "3"]
    assert read_json("search/summary.json")["best_trial"] == 2


def test_a_new_winner_replaces_the_check_of_the_old_one(checked, monkeypatch):
    scores = iter([2.0, 1.0, 3.0])
    monkeypatch.setattr(trial, "run_trial", lambda *_: TrialResult("complete", next(scores), []))
    assert tune(f"{PENDULUM} --trials 1") == 0
    Path("search/best/old").touch()
    assert tune(f"{PENDULUM} --trials 2") == 0 and Path("search/best/old").exists()
    assert tune(f"{PENDULUM} --trials 3") == 0 and not Path("search/best/old").exists()


def test_diverged_and_refused_trials_are_bad_scores(checked, capsys):
    space = "learning_rate = [1e-3, 1e30]\ncritic_sees_actions = [false, true]"
    assert tune(f"{PENDULUM} --trials 10 --algo a2c --total-timesteps 1024", space) == 0
    by_state = {row["state"]: row for row in trials_of()}
    assert by_state["diverged"]["score"] == by_state["failed"]["score"] == "-inf"
    assert any("NaN" in row["messages"] for row in trials_of())
    assert "failed: critic_sees_actions needs central_critic" in capsys.readouterr().err
    assert read_config(Path("search/best.toml"))["learning_rate"] == 1e-3


def test_settings_that_are_drawn_again_are_not_trained_again(checked, monkeypatch):
    trained = []

    def run_trial(problem, settings, prune):
        trained.append(settings["gamma"])
        return TrialResult("complete", settings["gamma"], [])

    monkeypatch.setattr(trial, "run_trial", run_trial)
    assert tune(f"{PENDULUM} --trials 6 --workers 1", "gamma = [0.5, 0.9]") == 0
    assert sorted(trained) == [0.5, 0.9]
    assert [row["score"] for row in trials_of()] == [row["gamma"] for row in trials_of()]


@pytest.mark.parametrize(("trials", "message"), [(2, "2 failed"), (50, "first 10 trials")])
def test_a_search_in_which_nothing_trains_is_an_error(checked, trials, message, capsys):
    assert tune(f"{PENDULUM} --trials {trials}", "critic_sees_actions = true") == 1
    assert message in capsys.readouterr().err and not Path("search/best.toml").exists()


def test_flags_pin_settings_and_the_space_overrides_a_config_file(checked, capsys):
    Path("base.toml").write_text("env = 'CartPole-v1'\nvf_coef = 2\nn_epochs = 99\nseed = 4")
    assert tune(f"--config base.toml {TINY} --gamma 0.5 --trials 1 --threads 1 --run-dir s") == 0
    best, searched = read_config(Path("s/best.toml")), trials_of("s")[0]
    assert (best["gamma"], best["vf_coef"]) == (0.5, 2) and best["n_epochs"] < 99
    assert not {"gamma", "n_steps", "log_std_init"} & set(searched)
    assert not {"seed", "threads"} & set(best)
    assert "does not use these settings of base.toml: seed" in capsys.readouterr().err
    assert (checked[0].seeds, checked[0].agent["threads"]) == ((0, 1, 2, 3, 4), 1)


@pytest.mark.parametrize(
    ("algo", "env", "steps"),
    [("ppo", "Pendulum-v1", 204_800), ("dqn", "FrozenLake-v1", 100_000)],
)
def test_the_default_budget_is_the_presets_even_without_it(checked, monkeypatch, algo, env, steps):
    monkeypatch.setattr(trial, "run_trial", lambda *_: TrialResult("complete", 0.0, []))
    assert tune(f"--algo {algo} --env {env} --no-preset --trials 1 --run-dir search") == 0
    best = read_config(Path("search/best.toml"))
    assert (best["total_timesteps"], best["preset"]) == (steps, False)


@pytest.mark.parametrize("prune", [True, False])
def test_a_trial_goes_on_only_in_the_best_third_of_the_latest_ones(prune):
    problem = Problem("ppo", "Any-v0", {}, parse_space("ppo", {"gamma": 0.9}), 1, 1)
    study, stopped = Study(problem, "journal", "name", 0, prune), []
    for score in [*[0] * 12, *range(10, 21), 16.5, 17.5, 99, 99]:
        number, _ = study.begin()
        stopped.append(study.should_stop(number, 1, score))
    assert stopped == [*[False] * 23, prune, False, False, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "tune needs an environment"),
        ("--env Pendulum-v1 --trials 0", "trials must be"),
        ("--env Pendulum-v1 --trails 5", "did you mean --trials"),
        ("--env Pendulum-v1 --tau 0.1", "ppo has no setting tau"),
        ("--env Pendulm-v1", "did you mean Pendulum-v1"),
        ("--env Pendulum-v1 --algo dqn", "Discrete"),
        ("--env Pendulum-v1 --space nowhere.toml", "cannot read nowhere.toml"),
        ("--env Pendulum-v1 --space space.toml --gamma 0.5", "both a flag and in space.toml"),
        ("--env Pendulum-v1 --run-dir .", "is not empty"),
        ("--env Pendulum-v1 --storage nonesuch:///x", "cannot open the storage"),
        ("--env Pendulum-v1 --storage search.db", "sqlite:///search.db"),
        ("--env Pendulum-v1 --storage space.toml", "is not a journal file"),
    ],
)
def test_wrong_calls_are_one_line_errors_that_write_nothing(checked, flags, message, capsys):
    Path("space.toml").write_text(space := "gamma = [0.9]\n")
    assert message in refusal(f"tune {flags}", capsys)
    assert [path.read_text() for path in Path().iterdir()] == [space]


def test_without_optuna_the_error_names_the_extra(checked, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "pip install '.[tune]'" in refusal("tune --env Pendulum-v1", capsys)
