"""Writes a run's metrics as JSON lines, as CSV and for TensorBoard."""

import contextlib
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastrl._training.callbacks import EVALUATION_METRICS, Report
from fastrl._training.runs.run_dir import METRICS, metric_lines
from fastrl._utils.errors import log
from fastrl._utils.files import cannot_write, write_atomically
from fastrl._utils.optional import import_extra
from fastrl._utils.text import printable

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
# The final evaluation has other episodes than the periodic ones, so it stays out of their curves.
_FINAL_TAGS = ("eval/final_mean_reward", "eval/final_std_reward", "eval/final_mean_ep_length")
# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@")


def _preferred_tag(name: str) -> str:
    if name in _TAGS:
        return _TAGS[name]
    text = printable(name)
    is_a_tag = "/" in text and not text.lstrip().startswith(_FORMULA_STARTS)
    return text if is_a_tag else f"train/{text}"


def _tags_of(names: Iterable[str]) -> dict[str, str]:
    """Gives each metric its own tag. A built-in metric, which has no slash, gets first choice."""
    owners: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (name not in _TAGS, "/" in name)):
        tag = _preferred_tag(name)
        if tag in owners:
            tag = f"custom/{printable(name)}"
        while tag in owners:
            tag = f"custom/{tag}"
        owners[tag] = name
    return {name: tag for tag, name in owners.items()}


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
    """It goes on from `timesteps`, and drops whatever the run folder has logged beyond that.

    `evaluates` says that periodic evaluations will come, so that their tags are kept free.
    """

    def __init__(
        self, run: Path, timesteps: int, *, as_csv: bool, as_events: bool, evaluates: bool = False
    ) -> None:
        self._run = run
        self._tags = _tags_of(EVALUATION_METRICS if evaluates else ())
        """The tag of each metric that the run has had so far."""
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
        has_new_metrics = self._assign_tags(report)
        row = self._tagged(report)
        if self._table is not None:
            if row.keys() <= self._columns.keys() and not has_new_metrics:
                _append(self._table, self._as_csv([row]))
            else:
                self._rewrite_table(self._table)
        if self._events is not None:
            with self._writing_events():
                for tag, value in row.items():
                    if value is not None:
                        self._events.add_scalar(tag, value, report["timesteps"])

    def write_settings(self, config: Mapping[str, Any]) -> None:
        """Gives the run a row in TensorBoard's HPARAMS tab, with its returns as the metrics."""
        if self._events is None:
            return
        from torch.utils.tensorboard.summary import hparams

        values = {
            name: value if type(value) in (int, float) else printable(str(value))
            for name, value in config.items()
        }
        metrics = dict.fromkeys((*_FINAL_TAGS, _TAGS["eval_return_mean"], _TAGS["episode_return"]))
        with self._writing_events():
            # `add_hparams` would put them in a run of their own, apart from the curves.
            for summary in hparams(values, metrics):
                self._events.file_writer.add_summary(summary)

    def write_final_evaluation(self, values: Iterable[float], timesteps: int) -> None:
        """`values` are the mean and the deviation of the returns, and the mean length."""
        if self._events is not None:
            with self._writing_events():
                for tag, value in zip(_FINAL_TAGS, values, strict=True):
                    self._events.add_scalar(tag, value, timesteps)

    def rewind(self, timesteps: int) -> None:
        """Drops the reports of updates that no checkpoint holds, and any torn line."""
        size = kept = 0
        for length, report in metric_lines(self._run):
            size += length
            if report is not None and report["timesteps"] > timesteps:
                break
            if report is not None:
                kept = size
                self._assign_tags(report)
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

    def _assign_tags(self, report: Report) -> bool:
        """Returns whether the report has a metric that no earlier one had."""
        if report.keys() <= self._tags.keys():
            return False
        earlier, self._tags = self._tags, _tags_of(self._tags | report)
        for name, tag in self._tags.items():
            preferred = _preferred_tag(name)
            if tag not in (preferred, earlier.get(name)):
                log.warning(
                    "the metric %r is logged as %s, since another metric has the tag %s",
                    name,
                    tag,
                    preferred,
                )
        return True

    def _tagged(self, report: Report) -> dict[str, float | None]:
        """Renames the metrics to their tags. Stable-Baselines3's entropy_loss is minus the entropy.

        Anything but a number, which only an edited file can hold, is left out of the row.
        """
        row: dict[str, float | None] = {}
        for name, value in report.items():
            if not isinstance(value, int | float):
                row[self._tags[name]] = None
            else:
                row[self._tags[name]] = -value if name == "entropy" else value
        return row

    def _rewrite_table(self, table: Path) -> None:
        reports = (report for _, report in metric_lines(self._run) if report is not None)
        rows = [self._tagged(report) for report in reports]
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
