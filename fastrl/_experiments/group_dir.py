"""A group's folder: its `group.toml`, a run folder for each seed, and its summary."""

import json
import math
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

# A run has finished only if it ran with the group's present values of these.
_DECIDE_THE_END = (
    "total_timesteps",
    "total_episodes",
    "stop_at_return",
    "eval_episodes",
    "eval_env",
)
_LOCK = ".lock"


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


class GroupFolder:
    """An existing group's folder. It is locked until `close`."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, lock_folder(path, _LOCK)
        self.earlier_seconds = _finite(read_summary(path).get("wall_seconds")) or 0.0
        """How long the group has trained before it was resumed."""

    @classmethod
    def create(cls, path: Path | None, label: str) -> "GroupFolder":
        return cls(new_folder(path, label, _LOCK))

    def write_config(self, values: Mapping[str, Any]) -> None:
        write_atomically(self.path / GROUP_CONFIG, format_config(values).encode())

    def write_summary(
        self,
        seeds: Sequence[int],
        outcomes: Mapping[int, Outcome],
        seconds: float,
        *,
        is_final: bool,
    ) -> dict[str, Any]:
        """A seed without an outcome is unfinished. The statistics are over those with a return.

        Only a final summary has them, since the bootstrap takes time from the workers.
        """
        returns = [outcomes.get(seed, Outcome()).episode_return for seed in seeds]
        summary = {
            "seeds": list(seeds),
            "returns": returns,
            **summarize([value for value in returns if value is not None and is_final]),
            "wall_seconds": self.earlier_seconds + seconds,
            "failed": {str(s): o.error for s, o in sorted(outcomes.items()) if o.error},
            "unfinished": [seed for seed in seeds if seed not in outcomes],
        }
        write_atomically(self.path / SUMMARY, (json.dumps(summary, indent=2) + "\n").encode())
        return summary

    def close(self) -> None:
        self._lock.close()
