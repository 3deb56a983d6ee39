"""What training shows: a bar on a terminal or in a notebook, and plain lines elsewhere."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastrl._distributed.base import Communicator
from fastrl._utils.errors import log
from fastrl._utils.notebook import notebook_display

Show = Callable[[Mapping[str, Any]], None]
_SECONDS_BETWEEN_LINES = 2
_SECONDS_BETWEEN_REDRAWS = 0.25


def _status(report: Mapping[str, Any]) -> str:
    mean = report["episode_return"]
    shown = "-" if mean is None else f"{mean:.1f}" if abs(mean) >= 10 else f"{mean:.3g}"
    return f"return {shown:>7}  {report['steps_per_second']:>9,.0f} steps/s"


def _count(unit: str, done: int, total: int) -> str:
    return f"{done:>{len(f'{total:,}')},}/{total:,} {unit.removeprefix('time')}"


def _notebook_bar(display: Any, unit: str, done: int, total: int) -> Iterator[Show]:
    """It is plain HTML, since rich's bar would need widgets, which a saved notebook loses."""
    text, due = _count(unit, done, total), 0.0

    def bar() -> dict[str, str]:
        return {
            "text/html": f'<progress value="{done}" max="{total}" style="width: 40%"></progress>'
            f' <code style="white-space: pre">{text}</code>',
            "text/plain": text,
        }

    def show(report: Mapping[str, Any]) -> None:
        nonlocal done, text, due
        done = report[unit]
        text = f"{_count(unit, done, max(total, done))}  {_status(report)}"
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_BETWEEN_REDRAWS
            handle.update(bar(), raw=True)

    handle = display.display(bar(), raw=True, display_id=True)
    try:
        yield show
    finally:
        handle.update(bar(), raw=True)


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
        if self._may_draw and (display := notebook_display()) is not None:
            yield from _notebook_bar(display, unit, done, total)
            return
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
        due = 0.0

        def show(report: Mapping[str, Any]) -> None:
            nonlocal due
            done = report[unit]
            if time.monotonic() >= due or done >= total:
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
                self.say(f"{_count(unit, done, total)}  {_status(report)}")

        return show
