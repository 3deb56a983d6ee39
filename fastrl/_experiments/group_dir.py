"""A group's folder: its `group.toml`, a run folder for each seed, and its summary."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastrl._config.files import format_config, read_config
from fastrl._experiments.results import as_number, read_summary
from fastrl._experiments.statistics import summarize
from fastrl._training.runs.run_dir import (
    CONFIG,
    GROUP_CONFIG,
    SUMMARY,
    lock_folder,
    new_folder,
    read_metrics,
)
from fastrl._utils.errors import FastRLError
from fastrl._utils.files import write_atomically
from fastrl._utils.signals import deferring_signals

# A run has finished only if it ran with the group's present values of these.
_DECIDE_THE_END = (
    "total_timesteps",
    "total_episodes",
    "stop_at_return",
    "eval_episodes",
    "eval_env",
)
_LOCK = ".lock"
_SECONDS_BETWEEN_SUMMARIES = 10


class Outcome(NamedTuple):
    """How a member has ended: with an `error`, or else with its return, if it has one."""

    episode_return: float | None = None
    error: str | None = None


def member_path(group: Path, seed: int) -> Path:
    return group / f"seed_{seed}"


def _finite(value: Any) -> float | None:
    return None if math.isnan(number := as_number(value)) else number


def finished_outcome(run: Path, settings: Mapping[str, Any]) -> Outcome | None:
    """Returns None if the run has training or its evaluation left to do under these settings."""
    summary = read_summary(run)
    if summary.get("ended_by") in (None, "error", "interruption"):
        return None
    try:
        config = read_config(run / CONFIG)
        for name in _DECIDE_THE_END:
            stored = None if config.get(name) == "none" else config.get(name)
            if settings.get(name, stored) != stored:
                return None
        if config.get("eval_episodes"):
            is_evaluated = summary.get("eval_episodes")
            return Outcome(_finite(summary.get("eval_return_mean"))) if is_evaluated else None
        reports = read_metrics(run)
    except FastRLError:
        return None  # Resuming the run will say what is wrong with it.
    return Outcome(_finite(reports[-1].get("episode_return")) if reports else None)


def finished_outcomes(
    group: Path, seeds: Sequence[int], settings: Mapping[str, Any]
) -> dict[int, Outcome]:
    outcomes = {seed: finished_outcome(member_path(group, seed), settings) for seed in seeds}
    return {seed: outcome for seed, outcome in outcomes.items() if outcome is not None}


class GroupFolder:
    """An existing group's folder, which is locked until `close`.

    `started` is when this command began, by `time.perf_counter`.
    """

    def __init__(self, path: Path, started: float) -> None:
        self.path, self._lock = path, lock_folder(path, _LOCK)
        self._started = self._summarized_at = started
        self._earlier_seconds = _finite(read_summary(path).get("wall_seconds")) or 0.0

    @classmethod
    def create(cls, path: Path | None, label: str, started: float) -> "GroupFolder":
        return cls(new_folder(path, label, _LOCK), started)

    def write_config(self, values: Mapping[str, Any]) -> None:
        write_atomically(self.path / GROUP_CONFIG, format_config(values).encode())

    def keep_summary_fresh(self, seeds: Sequence[int], outcomes: Mapping[int, Outcome]) -> None:
        """So that a killed group's summary still tells how long it has trained.

        It leaves out the statistics, since the bootstrap would take time from the workers.
        """
        if (now := time.perf_counter()) > self._summarized_at + _SECONDS_BETWEEN_SUMMARIES:
            self._summarized_at = now
            self._write_summary(seeds, outcomes, [], now - self._started)

    @deferring_signals()
    def write_final_summary(
        self, seeds: Sequence[int], outcomes: Mapping[int, Outcome], *, has_run: bool
    ) -> dict[str, Any]:
        """Without `has_run`, no member had anything left to do, so the group's time stays."""
        returns = (outcomes[seed].episode_return for seed in seeds if seed in outcomes)
        scores = [value for value in returns if value is not None]
        seconds = time.perf_counter() - self._started if has_run else 0.0
        return self._write_summary(seeds, outcomes, scores, seconds)

    def _write_summary(
        self,
        seeds: Sequence[int],
        outcomes: Mapping[int, Outcome],
        scores: list[float],
        seconds: float,
    ) -> dict[str, Any]:
        summary = {
            "seeds": list(seeds),
            "returns": [outcomes.get(seed, Outcome()).episode_return for seed in seeds],
            **summarize(scores),
            "wall_seconds": self._earlier_seconds + seconds,
            "failed": {str(s): o.error for s, o in sorted(outcomes.items()) if o.error},
            "unfinished": [seed for seed in seeds if seed not in outcomes],
        }
        write_atomically(self.path / SUMMARY, (json.dumps(summary, indent=2) + "\n").encode())
        return summary

    def close(self) -> None:
        self._lock.close()
