"""The vector interface that collection and evaluation use."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastrl._envs.spaces import Array
from fastrl._utils.errors import FastRLError

Info = dict[str, Any]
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
    """False where nobody acted: an agent is absent, or the step only reset the environment."""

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


def detached(info: Mapping[str, Any]) -> Info:
    """A copy that an environment cannot change later. What cannot be copied is shared."""

    def copied(value: Any) -> Any:
        try:
            return copy.deepcopy(value)
        except Exception:
            return value

    return {key: copied(value) for key, value in info.items()}


class VecEnv(ABC):
    """`count` environments that reset themselves when their episodes end."""

    agents = 1
    """How many rows in a run are those of one environment's agents."""
    packed = 0
    """An observation begins with this many words of bytes, which are no floats."""

    def __init__(self, name: str, buffers: StepBuffers) -> None:
        self.name = name
        self.buffers = buffers
        self.count = len(buffers.rewards)
        self._final_infos: list[Info] | None = None

    @abstractmethod
    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        """Starts new episodes, the environment of row i from the seed `seed + i`.

        `one_episode` says that nobody reads a row after its episode, so it may stop there.
        """

    @abstractmethod
    def step(self, actions: Any) -> None:
        """Takes a batch, as a Gymnasium vector environment does."""

    def finished(self) -> Array:
        """Whether the latest step ended each environment's episode, for all its agents."""
        ended: Array = self.buffers.terminated | self.buffers.truncated
        return ended

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        """Has each ended episode's last info appended to `infos`, unless there never are any."""
        self._final_infos = infos

    def state_dict(self) -> dict[str, Array] | None:
        """What `restore` needs in order to go on exactly from here, if that can be had."""
        return None

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        raise FastRLError("only native environments can take it")

    def close(self) -> None:  # noqa: B027
        """Releases what was made for it. What the caller made stays open."""
