"""A pool of worker processes that each start once, and that outlives a failing or killed task.

The standard library's pools give up on every task when one worker dies, and their workers either
fork, which is unsafe beside threads, or run the user's script again. This module loads no torch.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import cloudpickle

from fastrl._distributed.launch import child_environment
from fastrl._experiments.worker import TERMINAL_SIGNALS, Kind
from fastrl._utils.errors import FastRLError, RunError, log
from fastrl._utils.resources import usable_memory
from fastrl._utils.signals import deferring_signals

_SECONDS_BETWEEN_CHECKS = 0.25
_SECONDS_TO_SAVE = 60
_BYTES_PER_WORKER = 400 << 20  # Most of this is torch.
# By default, idle threads of torch and of NumPy's BLAS spin, on cores that other workers need.
_IDLE_THREADS_SLEEP = {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
# The worker finds modules where this process does, fastrl among them.
_START = (
    "import sys; given = sys.argv[1:4]; sys.path[:] = sys.argv[4:]; del sys.argv[1:];"
    "from fastrl._experiments.worker import serve; serve(*given)"
)


class Sent(NamedTuple):
    """A running task has called `worker.send(value)`."""

    key: Any
    value: Any


class Asked(NamedTuple):
    """A running task has called `worker.ask(value)`, and waits for `WorkerPool.answer`."""

    key: Any
    value: Any


class Done(NamedTuple):
    key: Any
    value: Any


class Failed(NamedTuple):
    """A task has raised, or its worker has died. Only bad input is not a `RunError`."""

    key: Any
    error: FastRLError


Event = Sent | Asked | Done | Failed


class _Task(NamedTuple):
    key: Any
    call: bytes


@dataclass
class _Worker:
    process: "subprocess.Popen[bytes]"
    connection: Connection
    task: _Task | None = None


def most_workers(cores: int) -> int:
    """One for each core, as far as the memory allows."""
    return max(1, min(cores, usable_memory() // _BYTES_PER_WORKER))


class WorkerPool:
    """Runs functions in `size` processes, which begin at once to import the modules `preload`.

    The tasks' warnings go to `on_warning(key, text)`, and by default to the log. A text that has
    come before is dropped. Closing the pool raises `Signalled` in the running tasks, and waits for
    them to save. If this process is killed, the workers do the same on their own.
    """

    def __init__(
        self,
        size: int,
        preload: Sequence[str] = (),
        on_warning: Callable[[Any, str], None] | None = None,
    ) -> None:
        self._preload, self._on_warning = ",".join(preload), on_warning
        self._warned: set[str] = set()
        self._queue: deque[_Task] = deque()
        self._pinned: list[deque[_Task]] = [deque() for _ in range(size)]
        self._workers: dict[int, _Worker] = {}
        self._kill_at_exit = weakref.finalize(self, _kill, self._workers, os.getpid())
        for index in range(size):
            self._start(index)

    @property
    def size(self) -> int:
        return len(self._pinned)

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self, key: Any, function: Callable[..., Any], *arguments: Any, worker: int | None = None
    ) -> None:
        """Queues `function(*arguments)` for any worker, or for the one with the index `worker`."""
        task = _Task(key, cloudpickle.dumps((function, arguments)))
        (self._queue if worker is None else self._pinned[worker]).append(task)

    def events(self) -> Iterator[Event]:
        """Runs the queued tasks, and those submitted meanwhile. Each ends in `Done` or `Failed`."""
        while self.has_tasks:
            yield from self.poll()

    @property
    def has_tasks(self) -> bool:
        return bool(self._busy() or self._queue or any(self._pinned))

    def poll(self, seconds: float = _SECONDS_BETWEEN_CHECKS) -> list[Event]:
        """Starts the tasks that can start, and waits at most that long for some events."""
        self._hand_out_tasks()
        return list(self._receive(seconds))

    def answer(self, key: Any, value: Any) -> None:
        """Answers the task `key`, which has `Asked`."""
        for worker in self._workers.values():
            if worker.task is not None and worker.task.key == key:
                with contextlib.suppress(OSError):  # `events` will say that it has died.
                    worker.connection.send_bytes(cloudpickle.dumps(value))

    def shrink(self, size: int) -> None:
        """Ends all but the first `size` workers. No task may be running or queued."""
        del self._pinned[size:]
        _kill({i: self._workers.pop(i) for i in list(self._workers) if i >= size}, os.getpid())

    def drop_queued_tasks(self) -> None:
        for queue in (self._queue, *self._pinned):
            queue.clear()

    def close(self) -> None:
        self.drop_queued_tasks()
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        try:
            for worker in self._workers.values():
                worker.process.terminate()
            while self._busy() and time.monotonic() < deadline:
                self.poll()
        finally:  # A second Ctrl-C comes here too.
            self._kill_at_exit()

    def _start(self, index: int) -> _Worker:
        parent_end, child_end = socket.socketpair()
        given = (child_end.fileno(), os.getpid(), self._preload, *sys.path)
        # The worker inherits the mask, so Ctrl-C cannot reach it before it has begun to ignore it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, TERMINAL_SIGNALS)
        try:
            with parent_end, child_end:
                process = subprocess.Popen(
                    [sys.executable, "-c", _START, *map(str, given)],
                    pass_fds=[child_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    env=_IDLE_THREADS_SLEEP | child_environment(),
                )
                self._workers[index] = _Worker(process, Connection(parent_end.detach()))
        except OSError as error:
            raise RunError(f"cannot start a worker process: {error.strerror}") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return self._workers[index]

    def _busy(self) -> dict[int, _Worker]:
        return {index: w for index, w in self._workers.items() if w.task is not None}

    def _hand_out_tasks(self) -> None:
        for index, pinned in enumerate(self._pinned):
            worker, queue = self._workers.get(index), pinned or self._queue
            if not queue or (worker is not None and worker.task is not None):
                continue
            if worker is not None and worker.process.poll() is not None:
                self._remove(index)
            worker = self._workers.get(index) or self._start(index)
            worker.task = queue.popleft()
            with contextlib.suppress(OSError):  # `_receive` will find that it has died.
                worker.connection.send_bytes(worker.task.call)

    def _receive(self, seconds: float) -> Iterator[Event]:
        busy = self._busy()
        wait([worker.connection for worker in busy.values()], seconds)
        for index, worker in busy.items():
            assert worker.task is not None
            key, has_ended = worker.task.key, worker.process.poll() is not None
            try:
                if not worker.connection.poll():
                    # A child of the worker may hold the connection open after the worker has died.
                    if has_ended:
                        raise EOFError
                    continue
                with deferring_signals():  # After half a message, `close` could read no more.
                    kind, value = pickle.loads(worker.connection.recv_bytes())
            except (EOFError, OSError):
                yield Failed(key, RunError(f"its worker process {self._remove(index)}"))
                continue
            if kind == Kind.WARNING:
                self._warn(key, value)
            elif kind in (Kind.SENT, Kind.ASKED):
                yield Sent(key, value) if kind == Kind.SENT else Asked(key, value)
            else:
                worker.task = None
                yield Done(key, value) if kind == Kind.DONE else Failed(key, value)

    def _warn(self, key: Any, text: str) -> None:
        if text in self._warned:
            return
        self._warned.add(text)
        if self._on_warning is None:
            log.warning("%s", text)
        else:
            self._on_warning(key, text)

    def _remove(self, index: int) -> str:
        """Forgets a worker that has closed its connection, and says how it ended."""
        worker = self._workers.pop(index)
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(1)
        _kill({index: worker}, os.getpid())
        if (status := worker.process.returncode) >= 0:
            return f"exited with status {status}"
        return f"was killed by {signal.Signals(-status).name}"


def _kill(workers: dict[int, _Worker], owner: int) -> None:
    if os.getpid() != owner:  # A fork of the user's must not end its parent's workers.
        return
    for worker in workers.values():
        worker.connection.close()
        worker.process.kill()
    for worker in workers.values():
        worker.process.wait()
    workers.clear()
