"""How fastrl refuses things, and how it says what it changed."""

import difflib
import logging
import signal
from collections.abc import Iterable

log = logging.getLogger("fastrl")


class FastRLError(ValueError):
    """Input that fastrl cannot use. The message names the cause."""

    __module__ = "fastrl"


class RunError(FastRLError):
    """A failure that showed only while running, such as NaN from an environment."""


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int = signal.SIGINT) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.number).name}"


def exit_status(error: BaseException | None) -> int:
    """0 done, 1 a failure while running, 2 a wrong call or input, 128 + n for signal n."""
    if error is None:
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 128 + (error.number if isinstance(error, Signalled) else signal.SIGINT)
    return 2 if isinstance(error, FastRLError) and not isinstance(error, RunError) else 1


def fall_back(problem: str, replacement: str, *, strict: bool) -> None:
    """Announces that one thing stands in for another, or refuses it when `strict`."""
    if strict:
        raise FastRLError(f"{problem}, and strict rules out using {replacement} instead")
    log.warning("%s; using %s instead", problem, replacement)


def suggest(word: str, known: Iterable[str]) -> str:
    """A "did you mean" to end a message with, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[close[0]]}?" if close else ""


def counted(count: int, noun: str) -> str:
    """Such as "1 episode" or "2,000 episodes"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
