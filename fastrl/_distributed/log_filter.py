"""Rank 0 alone logs. What only another rank warns of, rank 0 says for it."""

import logging

from fastrl._utils.errors import log

Warnings = dict[str, int]
"""Each message, and the first rank that gave it."""


class RankLogFilter(logging.Filter):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._said: set[str] = set()
        self._held: Warnings = {}
        log.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:  # Whoever shows the cause of a failure is the only one.
            return True
        if record.levelno >= logging.WARNING:
            if self._rank:
                self._held[record.getMessage()] = self._rank
            else:
                self._said.add(record.getMessage())
        return self._rank == 0

    def take(self) -> Warnings:
        held, self._held = self._held, {}
        return held

    def repeat(self, warnings: Warnings) -> None:
        for message, rank in warnings.items():
            if message not in self._said:
                self._said.add(message)
                log.warning("rank %d: %s", rank, message)
