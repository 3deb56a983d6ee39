"""What a run shows on standard output: a bar on a terminal, and plain lines elsewhere."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastrl._distributed.base import Communicator
from fastrl._utils.errors import log

Show = Callable[[Mapping[str, Any]], None]
_SECONDS_BETWEEN_LINES = 2


def _status(report: Mapping[str, Any]) -> str:
    mean = report["episode_return"]
    shown = "-" if mean is None else f"{mean:.1f}" if abs(mean) >= 10 else f"{mean:.3g}"
    return f"return {shown:>7}  {report['steps_per_second']:>9,.0f} steps/s"


class Display:
    def __init__(self, comm: Communicator, *, quiet: bool) -> None:
        self._quiet = quiet or comm.rank > 0
        # Open MPI gives a rank a terminal, even if the job's output goes to a file.
        self._may_draw = comm.size == 1 and not quiet

    def say(self, line: str) -> None:
        if self._quiet:
            return
        try:
            print(line, flush=True)
        except OSError as error:
            # A closed terminal, or a reader such as `head`, is no reason to lose the run.
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            log.warning("standard output was closed; the run goes on")

    @contextmanager
    def progress(self, unit: str, done: int, total: int) -> Iterator[Show]:
        """Yields a function that shows a report. `unit` is the metric that measures progress."""
        if not (self._may_draw and sys.stdout.isatty()):
            yield self._lines(unit, total)
            return
        from rich import progress

        columns = (
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.completed:,.0f}/{task.total:,.0f}"),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        # Each redraw takes the GIL from the environments for a few milliseconds.
        with progress.Progress(*columns, expand=True, refresh_per_second=2) as bar:
            task = bar.add_task("", total=total, completed=done)
            yield lambda report: bar.update(
                task,
                completed=report[unit],
                total=max(total, report[unit]),
                description=_status(report),
            )

    def _lines(self, unit: str, total: int) -> Show:
        due, label = 0.0, unit.removeprefix("time")

        def show(report: Mapping[str, Any]) -> None:
            nonlocal due
            done = report[unit]
            if time.monotonic() >= due or done >= total:
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
                self.say(f"{done:>{len(f'{total:,}')},}/{total:,} {label}  {_status(report)}")

        return show
