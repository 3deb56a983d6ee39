"""Failure propagation: how ranks tell each other that they have failed or are exiting.

Every message goes to or from rank 0, which prints the cause of a failure and then lets all ranks
exit. If a rank does not answer in time, the rank that waits for it prints the cause and aborts the
job.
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

ShowError = Callable[[BaseException], None]

FAILURE_TAG = 32_700  # The standard guarantees tags up to 32,767.
_SECONDS_TO_ANSWER = 4.0
_SECONDS_TO_SAVE = 60.0
_SECONDS_BETWEEN_POLLS = 0.002
_SECONDS_FOR_A_SIGNAL = 0.2
_SECONDS_FOR_OUTPUT = 0.2


def stagger_seconds(rank: int) -> float:
    """How long a rank waits, so that a lower rank with the same error ends the job first."""
    return min(0.7 * rank, 2 + 0.002 * rank)


class _Message(NamedTuple):
    kind: Literal["failed", "left", "released"]
    rank: int
    position: tuple[int, int]
    """The sender's number of failures, and its number of collectives since the last failure."""
    error: BaseException | None
    warnings: Warnings


def _for_other_ranks(error: BaseException, rank: int) -> BaseException:
    """Returns the picklable exception that the other ranks raise when `rank` raises `error`."""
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
        self._mpi, self._log_filter, self._world = mpi, log_filter, mpi.COMM_WORLD
        self._rank = self._world.rank
        self._size = self._world.size
        self._pid = os.getpid()
        self._received: list[_Message] = []
        self._sent: list[Any] = []
        self.failures = 0
        self.exchanges = 0
        self.all_have_joined = self.has_left = False
        # The user may finalize MPI before exit. That deletes this attribute first, calling `leave`.
        self._finalizer = mpi.Comm.Create_keyval(delete_fn=lambda *_: self.leave())
        mpi.COMM_SELF.Set_attr(self._finalizer, None)
        atexit.register(self._at_exit)

    def announce(self, error: BaseException) -> None:
        self._send("failed", _for_other_ranks(error, self._rank))
        self.failures, self.exchanges = self.failures + 1, 0

    def check(self) -> None:
        """Raises if the collective that this rank is waiting in can never finish."""
        position = (self.failures, self.exchanges)
        for message in self._receive():
            if message.kind == "failed" and message.position[0] != self.failures:
                continue
            if isinstance(message.error, KeyboardInterrupt):
                # This rank probably gets the signal too. Wait, so that it cannot interrupt a save.
                time.sleep(_SECONDS_FOR_A_SIGNAL)
            if message.error is not None:
                raise message.error
            if message.position <= position:
                error = RunError("it ended while the others were training")
                raise _for_other_ranks(error, message.rank)

    def leave(self, error: BaseException | None = None, show: ShowError = _log_cause) -> int:
        """Tells the other ranks that this one is exiting, and returns the job's exit status."""
        if self.has_left or os.getpid() != self._pid:
            if error is not None:
                show(error)
            return exit_status(error)
        self.has_left = True
        if self._rank == 0 and error is not None:
            show(error)
        self._send("left", error and _for_other_ranks(error, self._rank))
        if error is None and not self.all_have_joined:  # Some ranks may never answer.
            return 0
        if self._rank == 0:
            return exit_status(self._release_ranks(error, show))
        return exit_status(self._await_release(error, show))

    def _release_ranks(self, cause: BaseException | None, show: ShowError) -> BaseException | None:
        """On rank 0, waits until all ranks have left, and lets them exit. Returns any failure."""
        deadline = math.inf
        while True:
            departures = [message for message in self._receive() if message.kind == "left"]
            if cause is None and (cause := next((m.error for m in departures if m.error), None)):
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
        self._send("released", cause and _for_other_ranks(cause, 0))
        self._mpi.Request.Waitall(self._sent)
        return cause

    def _await_release(self, error: BaseException | None, show: ShowError) -> BaseException | None:
        """On the other ranks, waits until rank 0 lets this one exit. Returns any failure."""
        since = time.monotonic()
        while True:
            messages = self._receive()
            if messages and messages[-1].kind == "released":
                self._mpi.Request.Waitall(self._sent)
                return messages[-1].error
            root_knows = any(m.error and m.position[0] >= self.failures - 1 for m in messages)
            # Rank 0 does not answer a signal until it has finished any save that it is in.
            may_be_saving = root_knows or isinstance(error, KeyboardInterrupt)
            timeout = _SECONDS_TO_SAVE if may_be_saving else _SECONDS_TO_ANSWER
            deadline = since + timeout + stagger_seconds(self._rank - 1)
            if error is not None and time.monotonic() > deadline:
                is_ours = isinstance(error, FastRLError)
                show(_for_other_ranks(error, self._rank) if is_ours else error)
                self._abort(error)
            if (interruption := _pause()) and error is None:
                error, since = interruption, time.monotonic()

    def _send(self, kind: Any, error: BaseException | None) -> None:
        warnings = self._log_filter.take() if kind == "left" else {}
        message = _Message(kind, self._rank, (self.failures, self.exchanges), error, warnings)
        for rank in [0] if self._rank else range(1, self._size):
            self._sent.append(self._world.isend(message, rank, FAILURE_TAG))

    def _receive(self) -> list[_Message]:
        while message := self._world.improbe(tag=FAILURE_TAG):
            self._received.append(message.recv())
        return self._received

    def _abort(self, cause: BaseException) -> NoReturn:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        time.sleep(_SECONDS_FOR_OUTPUT)  # A launcher drops output that it has not forwarded.
        self._world.Abort(exit_status(cause))
        os._exit(exit_status(cause))

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and not self._mpi.Is_finalized():
            self._mpi.COMM_SELF.Delete_attr(self._finalizer)


def _pause() -> KeyboardInterrupt | None:
    try:
        time.sleep(_SECONDS_BETWEEN_POLLS)
    except KeyboardInterrupt as interruption:
        return interruption
    return None
