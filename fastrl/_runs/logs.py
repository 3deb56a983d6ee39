"""A run's metrics as JSON lines, which are the record, and as CSV and TensorBoard events."""

import contextlib
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fastrl._callbacks import Report
from fastrl._extras import import_extra
from fastrl._files import cannot_write, write_atomically
from fastrl._run_files import METRICS, metric_lines
from fastrl._runs.tags import tagged


def tensorboard_writer_type() -> Any:
    module = import_extra("torch.utils.tensorboard", "tensorboard", "tensorboard", "tensorboard")
    return module.SummaryWriter


def _append(path: Path, line: str) -> None:
    """Whole or not at all, even on a full disk."""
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


class Logs:
    """They start from `timesteps`: whatever the folder has beyond that is dropped."""

    def __init__(self, run: Path, timesteps: int, *, as_csv: bool, as_events: bool) -> None:
        self._run = run
        table, events = run / "progress.csv", run / "tensorboard"
        # A table that an earlier part of the run began must not keep rows that are dropped.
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
        """Before a checkpoint, so that no crash leaves the logs behind it."""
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
