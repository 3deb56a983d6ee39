"""The worker process of `SubprocVecEnv`. It answers with nothing, a value or an exception."""

import contextlib
import mmap
import pickle
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from fastrl._envs.global_generators import seed_global_generators
from fastrl._envs.gym.registrations import Registrations, install_registrations
from fastrl._envs.vec_env import Info, StepBuffers, VecEnv
from fastrl._utils.errors import RunError


class Command:
    RESET, STEP, STEP_WITH_INFOS, STATISTICS, CLOSE = b"r", b"s", b"i", b"w", b"c"


class Answer:
    VALUE, FAILURE = b"v", b"f"


class Assignment(NamedTuple):
    """The first message, which says which rows of the shared buffers this worker fills."""

    pickled_functions: bytes
    """The function that makes an environment, and the one that vectorises several."""
    registrations: Registrations
    seed: int
    """The seed of `random` and `np.random`, which is combined with the worker's first row."""
    shape: tuple[int, int]
    agents: int
    rows: slice


def _make_envs(assignment: Assignment, memory_fd: int) -> VecEnv:
    shared = StepBuffers.allocate(*assignment.shape, mmap.mmap(memory_fd, 0))
    make, vectorize = pickle.loads(assignment.pickled_functions)
    # This comes after the imports that unpickling causes, as it did in the user's script.
    install_registrations(assignment.registrations)
    seed_global_generators(f"{assignment.seed} {assignment.rows.start}")
    envs = [make() for _ in range(assignment.rows.start, assignment.rows.stop, assignment.agents)]
    buffers = StepBuffers(*(array[assignment.rows] for array in shared))
    vec_env: VecEnv = vectorize(
        envs, buffers=buffers, first_index=assignment.rows.start // assignment.agents
    )
    return vec_env


def _step(envs: VecEnv, actions: Any, *, keeps_infos: bool) -> bytes:
    """If episodes have ended, the answer has their infos and their scores."""
    infos: list[Info] = []
    envs.keep_final_infos(infos if keeps_infos else None)
    envs.step(actions)
    scores = [] if envs.scorekeeper is None else envs.scorekeeper.take()
    if not infos:
        return Answer.VALUE + pickle.dumps((infos, scores)) if scores else b""
    try:
        return Answer.VALUE + bytes(cloudpickle.dumps((infos, scores)))
    except Exception as error:
        raise RunError(f"a worker cannot send an episode's info to a callback: {error}") from None


def _run_commands(connection: Connection, memory_fd: int) -> None:
    assignment: Assignment = pickle.loads(connection.recv_bytes())
    with contextlib.closing(_make_envs(assignment, memory_fd)) as envs:
        answer = b""
        while True:
            try:
                connection.send_bytes(answer)
                message = connection.recv_bytes()
            except (EOFError, OSError):
                return
            command, payload, answer = message[:1], message[1:], b""
            if command in (Command.STEP, Command.STEP_WITH_INFOS):
                keeps_infos = command == Command.STEP_WITH_INFOS
                answer = _step(envs, pickle.loads(payload), keeps_infos=keeps_infos)
            elif command == Command.RESET:
                envs.reset(int(payload))
            elif command == Command.STATISTICS:
                answer = Answer.VALUE + pickle.dumps(envs.wrapper_statistics())
            else:
                return


def serve(connection_fd: int, memory_fd: int) -> None:
    connection = Connection(connection_fd)
    try:
        _run_commands(connection, memory_fd)
    except Exception as error:
        pickled = b""
        with contextlib.suppress(Exception):  # If this fails, the parent raises the summary.
            pickled = cloudpickle.dumps(error)
        report = (pickled, f"{type(error).__name__}: {error}", traceback.format_exc())
        try:
            connection.send_bytes(Answer.FAILURE + pickle.dumps(report))
        except OSError:
            raise error from None
