"""The vector interface that collection and evaluation use."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from fastrl._envs.scores import Scorekeeper
from fastrl._envs.spaces import Array
from fastrl._envs.wrapper_statistics import Statistics, statistics_of
from fastrl._utils.errors import FastRLError

Info = dict[str, Any]
_ALIGNMENT = 64


class StepBuffers(NamedTuple):
    """The latest step, with a row for each agent of each environment instance.

    The observations are encoded steps, of shape `[count, size]`, and the other arrays are
    `[count]`. The arrays are overwritten, never replaced.
    """

    observations: Array
    """What to act on next: after an episode's end, the first observation of the next one."""
    final_observations: Array
    """Where `terminated` or `truncated` is set, the observation that ended the episode."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where no action was taken: the agent is absent, or the step only reset the instance."""

    @staticmethod
    def _layout(count: int, size: int) -> Iterator[tuple[tuple[int, ...], type, int]]:
        observations, flags = [((count, size), np.float32)] * 2, [((count,), np.bool_)] * 3
        for shape, dtype in (*observations, ((count,), np.float64), *flags):
            used = math.prod(shape) * np.dtype(dtype).itemsize
            yield shape, dtype, used + -used % _ALIGNMENT

    @classmethod
    def nbytes(cls, count: int, size: int) -> int:
        return sum(padded_bytes for _, _, padded_bytes in cls._layout(count, size))

    @classmethod
    def allocate(cls, count: int, size: int, memory: Any = None) -> "StepBuffers":
        """Lays out buffers of `count` rows, in new memory or in `memory` of `nbytes` bytes."""
        if memory is None:
            memory = np.zeros(cls.nbytes(count, size), np.uint8)
        arrays: list[Array] = []
        offset = 0
        for shape, dtype, padded_bytes in cls._layout(count, size):
            arrays.append(np.ndarray(shape, dtype, memory, offset))
            offset += padded_bytes
        return cls(*arrays)

    def clear_outcomes(self) -> None:
        self.rewards[:] = 0
        self.terminated[:] = self.truncated[:] = False
        self.valid[:] = True


def detached(info: Mapping[str, Any]) -> Info:
    """Copies an info, so that the environment cannot change it. Uncopyable values are shared."""

    def copied(value: Any) -> Any:
        try:
            return copy.deepcopy(value)
        except Exception:
            return value

    return {key: copied(value) for key, value in info.items()}


class VecEnv(ABC):
    """Environment instances that fill `count` rows of `buffers`, and reset themselves."""

    agents = 1
    """The number of consecutive rows that belong to one instance, one for each agent."""
    packed = 0
    """The number of float32 words at the start of an observation that hold packed image bytes."""
    repeats_last_observation = False
    """Whether the latest final observations are copies of the ones before, for lack of any."""
    scorekeeper: Scorekeeper | None = None
    """It gathers the scores of whole games, for a backend whose environments can give any.

    The adapter of a vector environment has a `VectorScorekeeper`. It resets through that object's
    `reset`, and passes each step that reaches the host to its `after_step`.
    """
    next_hidden_states: Mapping[str, Array] = MappingProxyType({})
    """For a recurrent policy, whoever acts writes these before each step. See `PolicyInputEnvs`."""

    def __init__(self, name: str, buffers: StepBuffers) -> None:
        self.name = name
        self.buffers = buffers
        self.count = len(buffers.rewards)
        self._final_infos: list[Info] | None = None

    @abstractmethod
    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        """Starts new episodes. The instance that begins at row `i` is seeded with `seed + i`.

        With `one_episode`, no row is read after its first episode, so an instance may stop there.
        """

    @abstractmethod
    def step(self, actions: Any) -> None:
        """Takes a batch of actions, as a Gymnasium vector environment does."""

    def finished(self) -> Array:
        """Whether the latest step ended each environment's episode, for all its agents."""
        ended: Array = self.buffers.terminated | self.buffers.truncated
        return ended

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        """Makes steps append each episode's last info to `infos`, if the backend has infos."""
        self._final_infos = infos

    @cached_property
    def wrapped_envs(self) -> Sequence[Any]:
        """The user's Gymnasium environments, with their wrappers, if they are in this process."""
        return () if self.scorekeeper is None else self.scorekeeper.envs

    def wrapper_statistics(self) -> Statistics:
        """The running statistics that the user's wrappers have gathered."""
        return statistics_of(self.wrapped_envs)

    def state_dict(self) -> dict[str, Array] | None:
        """Returns what `load_state_dict` needs to resume exactly, or None if it cannot be saved."""
        return None

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        raise FastRLError("only native environments can load a saved state")

    def close(self) -> None:  # noqa: B027
        """Closes the environments that fastrl made. The user's own objects stay open."""


class CopyableVecEnv(VecEnv):
    """Its episodes are in Python objects, which no checkpoint can hold, but a deep copy can."""

    _bound: tuple[str, ...]
    """The attributes that `_bind` sets. They view the buffers, so they cannot be copied."""
    is_in_transit = False
    """While this is set, the object itself stands for its state, and its `state_dict` is empty."""

    @abstractmethod
    def _bind(self) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._bound}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.buffers = StepBuffers.allocate(*state["buffers"].observations.shape)
        for array, values in zip(self.buffers, state["buffers"], strict=True):
            array[:] = values
        self._bind()

    def state_dict(self) -> dict[str, Array] | None:
        return {} if self.is_in_transit else None

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        if not self.is_in_transit:
            super().load_state_dict(state)
