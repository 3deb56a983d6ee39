"""Writes a run's metrics as JSON lines, as CSV and for TensorBoard."""

import contextlib
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastrl._training.callbacks import Report
from fastrl._training.runs.run_dir import METRICS, metric_lines
from fastrl._utils.files import cannot_write, write_atomically
from fastrl._utils.optional import import_extra

_TAGS = {
    "timesteps": "time/total_timesteps",
    "seconds": "time/time_elapsed",
    "collect_seconds": "time/collect_seconds",
    "update_seconds": "time/update_seconds",
    "communication_seconds": "time/communication_seconds",
    "steps_per_second": "time/fps",
    "updates": "time/iterations",
    "episodes": "time/episodes",
    "episode_return": "rollout/ep_rew_mean",
    "episode_length": "rollout/ep_len_mean",
    "policy_loss": "train/policy_gradient_loss",
    "entropy": "train/entropy_loss",
    "surrogate": "train/policy_objective",
    "kl": "train/kl_divergence_loss",
    "eval_return_mean": "eval/mean_reward",
    "eval_return_std": "eval/std_reward",
    "eval_length_mean": "eval/mean_ep_length",
}


def tag_of(name: str) -> str:
    return _TAGS.get(name) or (name if "/" in name else f"train/{name}")


def tagged(report: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the metrics to Stable-Baselines3's tags, where entropy_loss is minus the entropy."""
    return {
        tag_of(name): -value if name == "entropy" and value is not None else value
        for name, value in report.items()
    }


def tensorboard_writer_type() -> Any:
    module = import_extra("torch.utils.tensorboard", "tensorboard", "tensorboard", "tensorboard")
    return module.SummaryWriter


def _append(path: Path, line: str) -> None:
    """Appends the whole line or none of it, even on a full disk."""
    try:
        with path.open("ab", buffering=0) as file:
            size, rest = file.tell(), line.encode()
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except BaseException:
                file.truncate(size)
                raise
    except OSError as error:
        raise cannot_write(path, error) from None


class MetricLogger:
    """It goes on from `timesteps`, and drops whatever the run folder has logged beyond that."""

    def __init__(self, run: Path, timesteps: int, *, as_csv: bool, as_events: bool) -> None:
        self._run = run
        table, events = run / "progress.csv", run / "tensorboard"
        # A CSV file from an earlier part of the run must lose the dropped reports too.
        self._table = table if as_csv or table.exists() else None
        self._columns: dict[str, None] = {}
        self._events: Any = None
        self.rewind(timesteps)
        if as_events:
            self._events = tensorboard_writer_type()(str(events), purge_step=timesteps + 1)

    def write(self, report: Report) -> None:
        _append(self._run / METRICS, json.dumps(report) + "\n")
        row = tagged(report)
        if self._table is not None:
            if row.keys() <= self._columns.keys():
                _append(self._table, self._as_csv([row]))
            else:
                self._rewrite_table(self._table)
        if self._events is not None:
            with self._writing_events():
                for tag, value in row.items():
                    if value is not None:
                        self._events.add_scalar(tag, value, report["timesteps"])

    def rewind(self, timesteps: int) -> None:
        """Drops the reports of updates that no checkpoint holds, and any torn line."""
        size = kept = 0
        for length, report in metric_lines(self._run):
            size += length
            if report is not None and report["timesteps"] > timesteps:
                break
            kept = kept if report is None else size
        try:
            os.truncate(self._run / METRICS, kept)
        except OSError as error:
            raise cannot_write(self._run / METRICS, error) from None
        if self._table is not None and (kept or self._table.exists()):
            self._rewrite_table(self._table)

    def flush(self) -> None:
        """Call this before saving a checkpoint, so that a crash never leaves the logs behind it."""
        if self._events is not None:
            with self._writing_events():
                self._events.flush()

    def close(self) -> None:
        if self._events is not None:
            with self._writing_events():
                self._events.close()

    def _rewrite_table(self, table: Path) -> None:
        rows = [tagged(report) for _, report in metric_lines(self._run) if report is not None]
        self._columns = {tag: None for row in rows for tag in row}
        header = [{tag: tag for tag in self._columns}] if rows else []
        write_atomically(table, self._as_csv(header + rows).encode())

    def _as_csv(self, rows: Iterable[Report]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()

    @contextlib.contextmanager
    def _writing_events(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._run / "tensorboard", error) from None
