"""The worker's side of `workers`. It answers each message with nothing, infos or an exception."""

import contextlib
import mmap
import pickle
import traceback
from multiprocessing.connection import Connection
from typing import NamedTuple

import cloudpickle
import numpy as np

from fastrl._envs.base import Info, StepBuffers
from fastrl._envs.local import LocalEnvs, require_matching
from fastrl._errors import RunError
from fastrl._spaces import ObservationCodec, Space


class Command:
    RESET, STEP, STEP_WITH_INFOS, CLOSE = b"r", b"s", b"i", b"c"


class Answer:
    INFOS, FAILURE = b"i", b"f"


class Assignment(NamedTuple):
    """The first message: which of all the environments this worker runs."""

    name: str
    pickled_make: bytes
    spaces: tuple[Space, Space]
    total_envs: int
    rows: slice


def _open(job: Assignment, memory_fd: int) -> LocalEnvs:
    size = ObservationCodec(job.spaces[0]).size
    shared = StepBuffers.carve(job.total_envs, size, mmap.mmap(memory_fd, 0))
    make = pickle.loads(job.pickled_make)
    envs = [make() for _ in range(job.rows.start, job.rows.stop)]
    require_matching(job.name, envs, *job.spaces)
    buffers = StepBuffers(*(array[job.rows] for array in shared))
    return LocalEnvs(job.name, envs, buffers=buffers, first_index=job.rows.start)


def _pickled(infos: list[Info]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(infos))
    except Exception as error:
        raise RunError(f"a worker cannot send an episode's info to a callback: {error}") from None


def _obey(connection: Connection, memory_fd: int) -> None:
    job: Assignment = pickle.loads(connection.recv_bytes())
    action_space = job.spaces[1]
    with contextlib.closing(_open(job, memory_fd)) as envs:
        action_shape = (envs.count, *(action_space.shape or ()))
        infos: list[Info] = []
        while True:
            try:
                connection.send_bytes(Answer.INFOS + _pickled(infos) if infos else b"")
                infos.clear()
                message = connection.recv_bytes()
            except (EOFError, OSError):
                return
            command, payload = message[:1], message[1:]
            if command in (Command.STEP, Command.STEP_WITH_INFOS):
                envs.keep_final_infos(infos if command == Command.STEP_WITH_INFOS else None)
                envs.step(np.frombuffer(payload, action_space.dtype).reshape(action_shape).copy())
            elif command == Command.RESET:
                envs.reset(int(payload))
            else:
                return


def serve(connection_fd: int, memory_fd: int) -> None:
    connection = Connection(connection_fd)
    try:
        _obey(connection, memory_fd)
    except Exception as error:
        pickled = b""
        with contextlib.suppress(Exception):  # The summary stands in for it.
            pickled = cloudpickle.dumps(error)
        report = (pickled, f"{type(error).__name__}: {error}", traceback.format_exc())
        try:
            connection.send_bytes(Answer.FAILURE + pickle.dumps(report))
        except OSError:
            raise error from None
