"""Finds the runs in folders, reads what they achieved, and sorts them into groups of seeds."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.fields import names_of
from fastrl._config.run import RunSettings
from fastrl._experiments.statistics import Scores
from fastrl._training.runs.run_dir import CONFIG, SUMMARY, read_metrics, read_run_config

# Runs that differ only in these are the same experiment.
_IGNORED_SETTINGS = {"seed", "preset", *MACHINE_SETTINGS, *names_of(RunSettings)}
_IGNORED_SETTINGS -= {"init_from", "eval_env", "eval_env_kwargs"}
# This is deep enough for METHOD/ENV/SEED below the folder that is named.
_DEEPEST_FOLDER = 3


def as_number(value: Any) -> float:
    """NaN for whatever a file holds that is not a finite number."""
    with suppress(OverflowError):
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    return math.nan


def read_summary(folder: Path) -> dict[str, Any]:
    """The summary of a run or a group, which is empty while that is training or if it is torn."""
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(summary := json.loads((folder / SUMMARY).read_bytes()), dict):
            return summary
    return {}


class RunResult:
    def __init__(self, path: Path) -> None:
        self.path, self.config, self.summary = path, read_run_config(path), read_summary(path)
        self.env, self.seed = str(self.config.get("env", "")), self.config.get("seed")
        # Under mpirun, only the summary has the number of ranks.
        self.settings = {n: str(v) for n, v in self.config.items() if n not in _IGNORED_SETTINGS}
        """What makes the experiment on its environment, as text."""
        self.settings.pop("env", None)
        self.settings.pop("workers", None)
        if "workers" in self.summary:
            self.settings["workers"] = str(self.summary["workers"])

    @cached_property
    def metrics(self) -> dict[str, Scores]:
        """A column for each key of `metrics.jsonl`, with NaN in the lines that have no value."""
        rows = read_metrics(self.path)
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: np.array([as_number(row.get(name)) for row in rows]) for name in names}

    def series(self, *names: str) -> Scores:
        """A row for each metric, with a column for each line that has them all."""
        if any(name not in self.metrics for name in names):
            return np.empty((len(names), 0))
        table = np.array([self.metrics[name] for name in names])
        return table[:, ~np.isnan(table).any(0)]

    @property
    def has_failed(self) -> bool:
        return self.summary.get("ended_by") == "error"

    @property
    def was_evaluated(self) -> bool:
        return not math.isnan(as_number(self.summary.get("eval_return_mean")))

    @property
    def has_finished(self) -> bool:
        if self.summary.get("ended_by") in (None, "error", "interruption"):
            return False
        return self.was_evaluated or not self.config.get("eval_episodes")

    @property
    def final_return(self) -> float | None:
        """The final evaluation's mean or, without one, that of the last training episodes."""
        if not self.has_finished:
            return None
        if self.was_evaluated:
            return float(self.summary["eval_return_mean"])
        (returns,) = self.series("episode_return")
        return float(returns[-1]) if len(returns) else None


class Group(NamedTuple):
    """Runs of the same experiment."""

    env: str
    label: str
    runs: list[RunResult]


def is_run(path: Path) -> bool:
    return os.path.exists(path / CONFIG)


def folders_of_runs(path: Path, depth: int = _DEEPEST_FOLDER) -> Iterator[tuple[Path, list[Path]]]:
    """Yields `path` and each folder below it that holds runs, with those runs."""
    # With the shorter name first, seed_2 comes before seed_10.
    inside = sorted(filter(os.path.isdir, path.glob("*")), key=lambda p: (len(p.name), p.name))
    if runs := [folder for folder in inside if is_run(folder)]:
        yield path, runs
    for folder in sorted(inside):
        if depth > 1 and not is_run(folder):
            yield from folders_of_runs(folder, depth - 1)


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Each run once. A path that holds no run is kept, so that reading it says what is wrong."""
    runs: dict[Path, Path] = {}
    for path in paths:
        inside = [] if is_run(path) else [run for _, own in folders_of_runs(path) for run in own]
        for run in inside or [path]:
            runs.setdefault(run.resolve(), run)
    return list(runs.values())


def describe_differences(runs: Sequence[RunResult]) -> list[str]:
    """For each run, its algorithm and the settings in which it differs from the other runs.

    A run is compared only with those that have the same algorithm and environment.
    """
    values: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    kinds = [(run.env, run.settings.get("algo", "?")) for run in runs]
    for run, kind in zip(runs, kinds, strict=True):
        for name, value in run.settings.items():
            values[kind][name].add(value)
    labels = []
    for run, kind in zip(runs, kinds, strict=True):
        # A setting that an older release did not record cannot tell runs apart.
        names = [name for name, seen in values[kind].items() if len(seen) > 1]
        labels.append(", ".join([kind[1], *(f"{n}={run.settings.get(n, '?')}" for n in names)]))
    return labels


def group_runs(paths: Sequence[Path]) -> list[Group]:
    """Groups the runs that have the same settings, and labels each group by its differences."""
    runs = [RunResult(path) for path in paths]
    by_env: dict[str, dict[str, list[RunResult]]] = defaultdict(lambda: defaultdict(list))
    for run, label in zip(runs, describe_differences(runs), strict=True):
        by_env[run.env][label].append(run)
    return [Group(env, label, own) for env in by_env for label, own in by_env[env].items()]
