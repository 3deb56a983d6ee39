"""How ranks tell each other that they have failed or ended. All of it goes through rank 0.

Rank 0 shows a failure's cause and then lets everyone exit. Where a rank does not answer in time,
the one that waits for it shows the cause and aborts the job.
"""

import atexit
import contextlib
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn

from fastrl._distributed.log_filter import RankLogFilter, Warnings
from fastrl._utils.errors import FastRLError, RunError, Signalled, exit_status, log

Show = Callable[[BaseException], None]

FAILURE_TAG = 32_700  # The standard guarantees tags up to 32,767.
_SECONDS_TO_ANSWER = 4.0
_SECONDS_TO_SAVE = 60.0
_SECONDS_BETWEEN_POLLS = 0.002
_SECONDS_FOR_A_SIGNAL = 0.2
_SECONDS_FOR_OUTPUT = 0.2


def turn_of(rank: int) -> float:
    """Seconds to hold back, so that a lower rank with the same news ends the job first."""
    return min(0.7 * rank, 2 + 0.002 * rank)


class _Message(NamedTuple):
    kind: Literal["failed", "left", "dismissed"]
    rank: int
    position: tuple[int, int]
    """The sender's failures, and its exchanges since the last of them."""
    error: BaseException | None
    warnings: Warnings


def _portable(error: BaseException, rank: int) -> BaseException:
    """As the other ranks raise it."""
    if getattr(error, "from_a_rank", False):
        return error
    portable: BaseException
    if isinstance(error, KeyboardInterrupt):
        portable = error if isinstance(error, Signalled) else Signalled()
    elif isinstance(error, FastRLError):
        portable = (RunError if isinstance(error, RunError) else FastRLError)(
            f"rank {rank}: {error}"
        )
    else:
        portable = RunError(
            f"rank {rank} failed:\n{''.join(traceback.format_exception(error)).rstrip()}"
        )
    vars(portable)["from_a_rank"] = True
    return portable


def _log_cause(error: BaseException) -> None:
    log.error("fastrl: %s", error)


class FailurePropagator:
    def __init__(self, mpi: Any, log_filter: RankLogFilter) -> None:
        self._mpi, self._log_filter, self._everyone = mpi, log_filter, mpi.COMM_WORLD
        self._rank = self._everyone.rank
        self._size = self._everyone.size
        self._process = os.getpid()
        self._received: list[_Message] = []
        self._sent: list[Any] = []
        self.failures = 0
        self.exchanges = 0
        self.all_have_joined = self.has_left = False
        # MPI deletes this first when it is finalized, which a caller may do before exit.
        self._finalizer = mpi.Comm.Create_keyval(delete_fn=lambda *_: self.leave())
        mpi.COMM_SELF.Set_attr(self._finalizer, None)
        atexit.register(self._at_exit)

    def announce(self, error: BaseException) -> None:
        self._send("failed", _portable(error, self._rank))
        self.failures, self.exchanges = self.failures + 1, 0

    def check(self) -> None:
        """Raises if the exchange that this rank waits in can never finish."""
        position = (self.failures, self.exchanges)
        for message in self._receive():
            if message.kind == "failed" and message.position[0] != self.failures:
                continue
            if isinstance(message.error, KeyboardInterrupt):
                # This rank's own signal is likely on its way, and must not cut into a save.
                time.sleep(_SECONDS_FOR_A_SIGNAL)
            if message.error is not None:
                raise message.error
            if message.position <= position:
                raise _portable(RunError("it ended while the others were training"), message.rank)

    def leave(self, error: BaseException | None = None, show: Show = _log_cause) -> int:
        """The last word of this process. Returns the job's exit status."""
        if self.has_left or os.getpid() != self._process:
            if error is not None:
                show(error)
            return exit_status(error)
        self.has_left = True
        if self._rank == 0 and error is not None:
            show(error)
        self._send("left", error and _portable(error, self._rank))
        if error is None and not self.all_have_joined:  # Some may never answer.
            return 0
        return exit_status((self._await_dismissal if self._rank else self._dismiss)(error, show))

    def _dismiss(self, cause: BaseException | None, show: Show) -> BaseException | None:
        deadline = math.inf
        while True:
            departures = [message for message in self._receive() if message.kind == "left"]
            if cause is None and (cause := next((n.error for n in departures if n.error), None)):
                show(cause)
                self._send("failed", cause)
            if len(departures) == self._size - 1:
                break
            if cause is not None:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_ANSWER)
                if time.monotonic() > deadline:
                    self._abort(cause)
            if interruption := _pause():
                cause = cause or interruption
        if cause is None:
            for message in departures:
                self._log_filter.repeat(message.warnings)
        self._send("dismissed", cause and _portable(cause, 0))
        self._mpi.Request.Waitall(self._sent)
        return cause

    def _await_dismissal(self, error: BaseException | None, show: Show) -> BaseException | None:
        since = time.monotonic()
        while True:
            messages = self._receive()
            if messages and messages[-1].kind == "dismissed":
                self._mpi.Request.Waitall(self._sent)
                return messages[-1].error
            root_knows = any(n.error and n.position[0] >= self.failures - 1 for n in messages)
            patience = _SECONDS_TO_SAVE if root_knows else _SECONDS_TO_ANSWER
            if error is not None and time.monotonic() > since + patience + turn_of(self._rank - 1):
                show(_portable(error, self._rank) if isinstance(error, FastRLError) else error)
                self._abort(error)
            if (interruption := _pause()) and error is None:
                error, since = interruption, time.monotonic()

    def _send(self, kind: Any, error: BaseException | None) -> None:
        warnings = self._log_filter.take() if kind == "left" else {}
        message = _Message(kind, self._rank, (self.failures, self.exchanges), error, warnings)
        for rank in [0] if self._rank else range(1, self._size):
            self._sent.append(self._everyone.isend(message, rank, FAILURE_TAG))

    def _receive(self) -> list[_Message]:
        while message := self._everyone.improbe(tag=FAILURE_TAG):
            self._received.append(message.recv())
        return self._received

    def _abort(self, cause: BaseException) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        time.sleep(_SECONDS_FOR_OUTPUT)  # A launcher drops what it has not yet passed on.
        self._everyone.Abort(exit_status(cause))
        os._exit(exit_status(cause))

    def _at_exit(self) -> None:
        if os.getpid() == self._process and not self._mpi.Is_finalized():
            self._mpi.COMM_SELF.Delete_attr(self._finalizer)


def _pause() -> KeyboardInterrupt | None:
    try:
        time.sleep(_SECONDS_BETWEEN_POLLS)
    except KeyboardInterrupt as interruption:
        return interruption
    return None
