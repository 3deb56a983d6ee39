"""Environments that are stepped in worker processes, which write into shared memory.

Workers are fresh interpreters: a fork is unsafe beside threads, and multiprocessing's spawn would
run the user's script again.
"""

import contextlib
import mmap
import pickle
import random
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from fastrl._distributed.launch import child_environment
from fastrl._envs.gym.registrations import pack_registrations
from fastrl._envs.gym.worker import Answer, Assignment, Command
from fastrl._envs.scores import Scorekeeper
from fastrl._envs.spaces.trees import take
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._envs.wrapper_statistics import Statistics, pooled
from fastrl._utils.errors import FastRLError, RunError

_SECONDS_TO_CLOSE = 2
_SECONDS_BETWEEN_CHECKS = 1
# The worker finds modules where this process does, fastrl among them.
_START = (
    "import sys; fds = sys.argv[1:3]; sys.path[:] = sys.argv[3:]; del sys.argv[1:];"
    "from fastrl._envs.gym.worker import serve; serve(*map(int, fds))"
)


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker, shown as that exception's cause."""


@dataclass
class _Worker:
    process: "subprocess.Popen[bytes]"
    connection: Connection
    rows: slice


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        with contextlib.suppress(OSError):
            worker.connection.send_bytes(Command.CLOSE)
        worker.connection.close()
    for worker in workers:
        try:
            worker.process.wait(_SECONDS_TO_CLOSE)
        except subprocess.TimeoutExpired:
            worker.process.kill()
            worker.process.wait()
    workers.clear()


class SubprocVecEnv(VecEnv):
    """Each worker makes its environments with `make`, and passes them to `vectorize`.

    `shape` is that of all the workers' encoded steps: `(instances * agents, size)`.
    """

    scorekeeper: Scorekeeper

    def __init__(
        self,
        name: str,
        make: Callable[[], Any],
        vectorize: Callable[..., VecEnv],
        shape: tuple[int, int],
        agents: int,
        workers: int,
    ) -> None:
        try:
            functions = cloudpickle.dumps((make, vectorize))
        except Exception as error:
            raise FastRLError(f"env_workers cannot send {name} to a process: {error}") from error
        registrations = pack_registrations()
        # The trainer makes environments under its `GlobalGenerators`, so this follows its seed.
        seed = random.getrandbits(64)
        self.agents, count = agents, shape[0] // agents
        self.scorekeeper = Scorekeeper()
        self._workers: list[_Worker] = []
        self._close = weakref.finalize(self, _stop, self._workers)
        with tempfile.TemporaryFile() as file:
            file.truncate(StepBuffers.nbytes(*shape))
            super().__init__(name, StepBuffers.allocate(*shape, mmap.mmap(file.fileno(), 0)))
            for index in range(workers):
                rows = slice(*(count * i // workers * agents for i in (index, index + 1)))
                self._workers.append(_start_worker(file.fileno(), rows))
        assignment = partial(Assignment, functions, registrations, seed, shape, agents)
        self._exchange(lambda rows: pickle.dumps(assignment(rows)))

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._exchange(lambda rows: Command.RESET + str(seed + rows.start).encode())

    def step(self, actions: Any) -> None:
        command = Command.STEP if self._final_infos is None else Command.STEP_WITH_INFOS
        answers = self._exchange(lambda rows: command + pickle.dumps(take(actions, rows)))
        for infos, scores in answers:
            self.scorekeeper.scores += scores
            if self._final_infos is not None:
                self._final_infos += infos

    def wrapper_statistics(self) -> Statistics:
        return pooled(self._exchange(lambda _: Command.STATISTICS) if self._workers else [])

    def close(self) -> None:
        self._close()

    def _exchange(self, message: Callable[[slice], bytes]) -> list[Any]:
        """Returns the values that the workers answer with.

        Any failure ends all workers, since their answers would be out of step from then on.
        """
        if not self._workers:
            raise RunError(f"the workers of {self.name} have ended")
        try:
            for worker in self._workers:
                with contextlib.suppress(OSError):  # Its answer will say what happened.
                    worker.connection.send_bytes(message(worker.rows))
            return [pickle.loads(value) for value in map(self._await, self._workers) if value]
        except BaseException:
            self.close()
            raise

    def _await(self, worker: _Worker) -> bytes:
        try:
            # A child of the worker may hold the connection open after the worker has died.
            while not worker.connection.poll(_SECONDS_BETWEEN_CHECKS):
                if worker.process.poll() is not None:
                    raise EOFError
            answer = worker.connection.recv_bytes()
        except (EOFError, OSError):
            self.close()
            first, last = worker.rows.start // self.agents, worker.rows.stop // self.agents - 1
            raise RunError(
                f"the worker process for environments {first} to {last}"
                f" of {self.name} died with status {worker.process.returncode}"
            ) from None
        if answer.startswith(Answer.FAILURE):
            raise _rebuilt_exception(*pickle.loads(answer[1:]))
        return answer[1:]


def _start_worker(memory_fd: int, rows: slice) -> _Worker:
    parent_end, child_end = socket.socketpair()
    with parent_end, child_end:
        fds = (child_end.fileno(), memory_fd)
        command = [sys.executable, "-c", _START, *map(str, fds), *map(str, sys.path)]
        # With the worker in its own session, Ctrl-C reaches only this process, which closes it.
        process = subprocess.Popen(
            command,
            pass_fds=fds,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            env=child_environment(),
        )
        return _Worker(process, Connection(parent_end.detach()), rows)


def _rebuilt_exception(pickled: bytes, summary: str, traceback: str) -> BaseException:
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(summary)
    if not isinstance(error, FastRLError):
        error.__cause__ = WorkerTraceback(f"\n{traceback}")
    return error
