"""fastrl's exceptions and logger, and functions that word its messages."""

import difflib
import logging
import re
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


def _could_mean(word: str, name: str) -> bool:
    """Whether `word` is `name` with a typing error or two, or with something left out or added.

    Sharing a part, as `use_sde` and `use_masks` do, is not enough.
    """
    if name.startswith(word) or word.startswith(name):
        return True
    word_parts, name_parts = (set(re.split("[-_/]", text)) for text in (word, name))
    if word_parts <= name_parts or name_parts <= word_parts:
        return True
    blocks = difflib.SequenceMatcher(None, word, name).get_matching_blocks()
    errors = max(len(word), len(name)) - sum(block.size for block in blocks)
    return errors <= (1 if len(word) < 8 else 2)


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a "did you mean" to end a message with, or an empty string if nothing is close."""
    by_bare_name = {name.lower().lstrip("-"): name for name in known}
    word = word.lower().lstrip("-")
    for name in difflib.get_close_matches(word, by_bare_name):
        if _could_mean(word, name):
            return f"; did you mean {by_bare_name[name]}?"
    return ""


def counted(count: int, noun: str) -> str:
    """Such as "1 episode" or "2,000 episodes"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
