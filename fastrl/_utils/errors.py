"""fastrl's exceptions and logger, and functions that word its messages."""

import difflib
import logging
import signal
from collections.abc import Iterable

log = logging.getLogger("fastrl")


class FastRLError(ValueError):
    """The error that fastrl raises for input that it cannot use. It is a `ValueError`.

    The message names the cause, such as a setting that is out of range, an environment that returns
    NaN, or a damaged checkpoint.
    """

    __module__ = "fastrl"


class RunError(FastRLError):
    """A failure that showed only while running, such as NaN from an environment."""


class Signalled(KeyboardInterrupt):
    """A signal, such as SIGINT or SIGTERM, has stopped the run."""

    def __init__(self, number: int = signal.SIGINT) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.number).name}"


def exit_status(error: BaseException | None) -> int:
    """0 for success, 1 for a failure while running, 2 for bad input, and 128 + n for signal n."""
    if error is None:
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 128 + (error.number if isinstance(error, Signalled) else signal.SIGINT)
    return 2 if isinstance(error, FastRLError) and not isinstance(error, RunError) else 1


def fall_back(problem: str, replacement: str, *, strict: bool) -> None:
    """Logs a warning that `replacement` is used as a fallback, or raises if `strict`."""
    if strict:
        raise FastRLError(f"{problem}, and strict rules out using {replacement} instead")
    log.warning("%s; using %s instead", problem, replacement)


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a "did you mean" to end a message with, or an empty string if nothing is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""


def counted(count: int, noun: str) -> str:
    """Such as "1 episode" or "2,000 episodes"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
