"""The vector interface that collection and evaluation use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastrl._spaces import Array

_ALIGNMENT = 64


class StepBuffers(NamedTuple):
    """The latest step, a row for each environment. The arrays are overwritten, never replaced."""

    observations: Array
    """What to act on next: after an episode's end, the first observation of the next one."""
    final_observations: Array
    """Where either flag is set, the observation that ended the episode."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where the step only reset the environment, as it does under next-step autoreset."""

    @staticmethod
    def _layout(count: int, size: int) -> Iterator[tuple[tuple[int, ...], type, int]]:
        tables, flags = [((count, size), np.float32)] * 2, [((count,), np.bool_)] * 3
        for shape, dtype in (*tables, ((count,), np.float64), *flags):
            used = math.prod(shape) * np.dtype(dtype).itemsize
            yield shape, dtype, used + -used % _ALIGNMENT

    @classmethod
    def nbytes(cls, count: int, size: int) -> int:
        return sum(room for _, _, room in cls._layout(count, size))

    @classmethod
    def carve(cls, count: int, size: int, memory: Any = None) -> "StepBuffers":
        """Buffers for `count` environments, in `memory` of `nbytes` bytes if that is given."""
        if memory is None:
            memory = np.zeros(cls.nbytes(count, size), np.uint8)
        arrays: list[Array] = []
        offset = 0
        for shape, dtype, room in cls._layout(count, size):
            arrays.append(np.ndarray(shape, dtype, memory, offset))
            offset += room
        return cls(*arrays)

    def clear_outcomes(self) -> None:
        self.rewards[:] = 0
        self.terminated[:] = self.truncated[:] = False
        self.valid[:] = True


class VecEnv(ABC):
    """`count` environments that reset themselves when their episodes end."""

    def __init__(self, name: str, buffers: StepBuffers) -> None:
        self.name = name
        self.buffers = buffers
        self.count = len(buffers.rewards)

    @abstractmethod
    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        """Starts new episodes, environment i from the seed `seed + i`.

        `one_episode` says that nobody reads a row after its episode, so it may stop there.
        """

    @abstractmethod
    def step(self, actions: Array) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Releases what was made for it. What the caller made stays open."""
