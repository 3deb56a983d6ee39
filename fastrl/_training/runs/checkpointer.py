"""Decides which states of a run become checkpoints, and when.

Training can be interrupted anywhere, but only the state between two updates can be resumed exactly.
So that state is copied to memory several times a second, and the copy is what gets written.
"""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastrl._collect.base import RolloutCounters
from fastrl._config.run import RunSettings
from fastrl._config.schedules import Budget
from fastrl._training.callbacks import Report
from fastrl._training.checkpoint.format import Snapshot, read_checkpoint
from fastrl._training.checkpoint.load import reading
from fastrl._training.checkpoint.replay import StoredReplay
from fastrl._training.runs.run_dir import checkpoint_path, read_metrics, snapshot_steps
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.signals import deferring_signals
from fastrl._utils.state_dict import StateDict

_SECONDS_BETWEEN_COPIES = 0.25
_DEFAULT_SNAPSHOTS = 5


def timesteps_of(snapshot: Snapshot) -> int:
    return int(snapshot.record["counters"]["timesteps"])


class SavePlan(NamedTuple):
    best_score: float | None
    """The update's score, if it is the best so far."""
    saves: bool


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
        self._saved: Snapshot | None = None
        self._unsaved_best: Snapshot | None = None
        self._owed_snapshot: int | None = None
        """The timesteps of a state that is due as a numbered snapshot, until that is written."""
        reports = read_metrics(run)
        self._best_score = self._stored_best_score(reports)
        if reports and reports[-1]["timesteps"] == timesteps_of(self.latest):
            self._finish_killed_save(reports)

    def _finish_killed_save(self, reports: list[Report]) -> None:
        """A process that was killed just after writing `last` may still owe the other two files."""
        if self._improves(score := reports[-1].get(self._settings.score)):
            self._unsaved_best, self._best_score = self.latest, score
        earlier = reports[-2].get(self._unit, 0) if len(reports) > 1 else 0
        steps = timesteps_of(self.latest)
        if self._is_snapshot_due(earlier) and steps not in snapshot_steps(self._run):
            self._save_numbered()

    def _improves(self, score: float | None) -> bool:
        return score is not None and (self._best_score is None or score > self._best_score)

    def _is_snapshot_due(self, earlier_count: int) -> bool:
        in_new_period = self._count // self._period > earlier_count // self._period
        return in_new_period and self._settings.keep_snapshots > 0

    def plan(self, report: Report) -> SavePlan | None:
        """Says what to do with the state after this update, or returns None if it is not needed."""
        now, score = time.monotonic(), report.get(self._settings.score)
        earlier, self._count = self._count, report[self._unit]
        if numbered := self._is_snapshot_due(earlier):
            self._owed_snapshot = report["timesteps"]
        due = numbered or now - self._saved_at >= self._settings.save_seconds
        improved = self._improves(score)
        # A snapshot of a replay buffer is valid for one logging interval only.
        if (
            due
            or improved
            or self._replay.is_saved
            or now - self._copied_at >= _SECONDS_BETWEEN_COPIES
        ):
            return SavePlan(score if improved else None, due)
        return None

    @deferring_signals()
    def keep(self, plan: SavePlan, before_saving: Callable[[], None]) -> None:
        snapshot = self.copy()
        if plan.best_score is not None:
            self._unsaved_best, self._best_score = snapshot, plan.best_score
        if plan.saves:
            before_saving()
            self.save()

    def copy(self) -> Snapshot:
        snapshot, self._copied_at = self._take_snapshot(), time.monotonic()
        if (buffers := self._replay.snapshot()) is not None:
            self.latest, self._buffers = snapshot, buffers
        return snapshot

    def save(self) -> None:
        """Writes `last` first, so that a crash never leaves another checkpoint ahead of it."""
        if self._saved is not self.latest:  # A signal may ask for a save just after one.
            self.latest.save(checkpoint_path(self._run, "last"), self._buffers())
            self._saved = self.latest
        best = self.latest if self._best_score is None else self._unsaved_best
        if best is not None and timesteps_of(best) <= timesteps_of(self.latest):
            best.save(checkpoint_path(self._run, "best"))
            self._unsaved_best = None
        if self._owed_snapshot == timesteps_of(self.latest):
            self._save_numbered()
        self._saved_at = time.monotonic()

    def _save_numbered(self) -> None:
        self.latest.save(checkpoint_path(self._run, timesteps_of(self.latest)))
        self._owed_snapshot = None
        for steps in snapshot_steps(self._run)[: -self._settings.keep_snapshots]:
            checkpoint_path(self._run, steps).unlink(missing_ok=True)

    def _stored_best_score(self, reports: list[Report]) -> float | None:
        """The score that a resumed run must beat. Without one, `best` is about to be replaced."""
        file, name = checkpoint_path(self._run, "best"), self._settings.score
        if not file.exists():
            return None
        counters = RolloutCounters()
        try:
            record = read_checkpoint(file).record
            with reading(file):
                counters.load_state_dict(StateDict(counters=record["counters"]))
        except FastRLError as error:
            log.warning("%s; the best state from here on replaces it", error)
            return None
        # The checkpoint itself has its training return, even if the metrics have been lost.
        logged = (report for report in reports if report["timesteps"] == counters.timesteps)
        score: float | None = next(logged, counters.metrics()).get(name)
        if score is None and counters.timesteps != timesteps_of(self.latest):
            log.warning("%s has no %s, so the best state from here on replaces it", file, name)
        return score
