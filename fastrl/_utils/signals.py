"""The signals that stop a run: turning them into exceptions, and holding them back in a save."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from fastrl._utils.errors import Signalled

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A closing terminal and its shell each send SIGHUP, and a launcher may repeat a signal too. The
# repeat must not interrupt the code that is on its way to saving.
_SECONDS_OF_REPEATS = 1.0


@contextmanager
def _handled_by(
    handler: Callable[[int, FrameType | None], None], numbers: Iterable[int]
) -> Iterator[None]:
    """It does nothing outside the main thread, where Python runs no handlers."""
    is_main = threading.current_thread() is threading.main_thread()
    # A handler that was installed outside Python shows as None, and could not be put back.
    previous = {n: h for n in numbers if is_main and (h := signal.getsignal(n)) is not None}
    try:
        for number in previous:
            signal.signal(number, handler)
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextmanager
def raising_on(numbers: Iterable[int]) -> Iterator[None]:
    """Inside the block, each of these signals raises `Signalled`."""
    raised_at = -math.inf

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal raised_at
        if number == signal.SIGHUP:
            _discard_output_to_closed_terminal()
        if time.monotonic() - raised_at > _SECONDS_OF_REPEATS:
            raised_at = time.monotonic()
            raise Signalled(number)

    with _handled_by(stop, numbers):
        yield


@contextmanager
def deferring_signals() -> Iterator[None]:
    """A stop signal that arrives inside the block takes effect when the block has ended."""
    arrived: list[int] = []
    heeded = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    try:
        with _handled_by(lambda number, frame: arrived.append(number), heeded):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def _discard_output_to_closed_terminal() -> None:
    """Printing to a closed terminal fails, and that error would take the place of the signal."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def die_by(number: int) -> None:
    """Ends the process as this signal does by default, so that its parent sees the cause."""
    try:
        sys.stdout.flush()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
