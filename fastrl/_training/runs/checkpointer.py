"""Decides which states of a run become checkpoints, and when.

Training can be interrupted anywhere, but only the state between two updates can be resumed exactly.
So that state is copied to memory several times a second, and the copy is what gets written.
"""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastrl._config.run import RunSettings
from fastrl._config.schedules import Budget
from fastrl._training.callbacks import Report
from fastrl._training.checkpoint.format import Snapshot, read_checkpoint
from fastrl._training.checkpoint.replay import StoredReplay
from fastrl._training.runs.run_dir import checkpoint_path, read_metrics, snapshot_steps
from fastrl._utils.errors import FastRLError

_SECONDS_BETWEEN_COPIES = 0.25
_DEFAULT_SNAPSHOTS = 5


def timesteps_of(snapshot: Snapshot) -> int:
    return int(snapshot.record["counters"]["timesteps"])


class SavePlan(NamedTuple):
    best_score: float | None
    """The update's score, if it is the best so far."""
    saves: bool
    numbered: bool


class CheckpointManager:
    def __init__(
        self,
        run: Path,
        settings: RunSettings,
        total: Budget,
        take: Callable[[], Snapshot],
        replay: StoredReplay,
    ) -> None:
        self._run, self._settings, self._take_snapshot = run, settings, take
        unit, goal = total.shown
        self._unit = "timesteps" if settings.save_freq else unit
        self._period = settings.save_freq or math.ceil(goal / _DEFAULT_SNAPSHOTS)
        self._replay = replay
        self.latest, self._buffers = take(), replay.snapshot() or dict
        """The latest state that can be resumed, and its replay buffers."""
        self._copied_at, self._saved_at = time.monotonic(), -math.inf
        self._count: int = self.latest.record["counters"][self._unit]
        self._best_score = self._stored_best_score()
        self._unsaved_best: Snapshot | None = None

    def plan(self, report: Report) -> SavePlan | None:
        """Says what to do with the state after this update, or returns None if it is not needed."""
        now, score = time.monotonic(), report.get(self._settings.score)
        earlier, self._count = self._count, report[self._unit]
        numbered = self._count // self._period > earlier // self._period
        numbered &= self._settings.keep_snapshots > 0
        due = numbered or now - self._saved_at >= self._settings.save_seconds
        improved = score is not None and (self._best_score is None or score > self._best_score)
        # A snapshot of a replay buffer is valid for one logging interval only.
        if (
            due
            or improved
            or self._replay.is_saved
            or now - self._copied_at >= _SECONDS_BETWEEN_COPIES
        ):
            return SavePlan(score if improved else None, due, numbered)
        return None

    def keep(self, plan: SavePlan, before_saving: Callable[[], None]) -> None:
        snapshot = self.copy()
        if plan.best_score is not None:
            self._unsaved_best, self._best_score = snapshot, plan.best_score
        if plan.saves:
            before_saving()
            self.save(numbered=plan.numbered)

    def copy(self) -> Snapshot:
        snapshot, self._copied_at = self._take_snapshot(), time.monotonic()
        if (buffers := self._replay.snapshot()) is not None:
            self.latest, self._buffers = snapshot, buffers
        return snapshot

    def save(self, *, numbered: bool = False) -> None:
        """Writes `last` first, so that a crash never leaves another checkpoint ahead of it."""
        self.latest.save(checkpoint_path(self._run, "last"), self._buffers())
        best = self.latest if self._best_score is None else self._unsaved_best
        if best is not None and timesteps_of(best) <= timesteps_of(self.latest):
            best.save(checkpoint_path(self._run, "best"))
            self._unsaved_best = None
        if numbered:
            self.latest.save(checkpoint_path(self._run, timesteps_of(self.latest)))
            for steps in snapshot_steps(self._run)[: -self._settings.keep_snapshots]:
                checkpoint_path(self._run, steps).unlink(missing_ok=True)
        self._saved_at = time.monotonic()

    def _stored_best_score(self) -> float | None:
        with contextlib.suppress(FastRLError):  # A new run has none.
            steps = timesteps_of(read_checkpoint(checkpoint_path(self._run, "best")))
            for report in read_metrics(self._run):
                if report["timesteps"] == steps:
                    return report.get(self._settings.score)
        return None
