"""Only rank 0 logs. The other ranks hold their warnings, and rank 0 logs them later."""

import logging

from fastrl._utils.errors import log

Warnings = dict[str, int]
"""Maps each warning's message to the first rank that gave it."""


class RankLogFilter(logging.Filter):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._logged: set[str] = set()
        self._held: Warnings = {}
        log.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR:  # Only one rank logs the cause of a failure.
            return True
        if record.levelno >= logging.WARNING:
            if self._rank:
                self._held[record.getMessage()] = self._rank
            else:
                self._logged.add(record.getMessage())
        return self._rank == 0

    def take(self) -> Warnings:
        held, self._held = self._held, {}
        return held

    def repeat(self, warnings: Warnings) -> None:
        for message, rank in warnings.items():
            if message not in self._logged:
                self._logged.add(message)
                log.warning("rank %d: %s", rank, message)
