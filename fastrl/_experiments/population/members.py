"""What a `Population` needs of the place where its members train."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fastrl._training.agent import Agent
from fastrl._training.callbacks import Report
from fastrl._utils.errors import log


class Results:
    """What the members have to tell: their reports, their errors and their warnings."""

    def __init__(self, members: int) -> None:
        self.reports: list[Report | None] = [None] * members
        self.errors: dict[int, Exception] = {}
        self.advance: Callable[[int, Report], None] | None = None
        """A progress bar, if there is one. It takes some new timesteps, and a recent report."""
        self._warned: set[str] = set()

    def fail(self, member: int, error: Exception) -> None:
        self.errors[member] = error
        log.warning("member %d failed, and the others go on: %s", member, error)

    @contextmanager
    def warnings_of(self, member: int | None) -> Iterator[None]:
        """Inside the block, a warning names the member, or is dropped if it has come before."""

        def is_new(record: logging.LogRecord) -> bool:
            if record.levelno != logging.WARNING:
                return True
            if (text := record.getMessage()) in self._warned:
                return False
            self._warned.add(text)
            if member is not None:
                record.msg, record.args = f"member {member}: {text}", ()
            return True

        log.addFilter(is_new)
        try:
            yield
        finally:
            log.removeFilter(is_new)


class Members(ABC):
    @abstractmethod
    def learn(self, timesteps: int) -> None:
        """Trains every member, from wherever the user has left the agents that `agent` gave."""

    @abstractmethod
    def agent(self, member: int) -> Agent:
        """Returns the same object every time, which `learn` keeps up to date."""

    @abstractmethod
    def close(self) -> None:
        """Frees environments and processes, and keeps every member."""
