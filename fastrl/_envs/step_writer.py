"""Encodes what environments return into the step buffers, one agent at a time."""

import contextlib
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastrl._envs.spaces import Array, as_array
from fastrl._envs.spaces.masks import MASK_KEY
from fastrl._envs.spaces.step_codec import StepCodec, width
from fastrl._envs.spaces.trees import pick
from fastrl._envs.vec_env import StepBuffers
from fastrl._utils.errors import FastRLError, RunError

NO_MASK = (
    f"the agent takes action masks, but there is no action_masks(), info[{MASK_KEY!r}] or"
    f" observation key {MASK_KEY}"
)
_PLAIN_FLAGS = (bool, np.bool_, int)


class _NoMask(FastRLError):
    pass


class Methods(NamedTuple):
    """An environment's optional methods. Each is None if the environment lacks it."""

    action_masks: Callable[[], Any] | None = None
    state: Callable[[], Any] | None = None


def in_info(info: Any, key: str) -> Any:
    return info.get(key) if type(info) is dict or isinstance(info, Mapping) else None


def end_flag(name: str, value: Any) -> bool:
    """Reads `terminated` or `truncated`. `bool` alone would take NaN and "False" for True.

    A whole number also serves, such as a count of collisions, and so does an array of one.
    """
    if isinstance(value, _PLAIN_FLAGS) or (type(value) is float and value.is_integer()):
        return bool(value)
    with contextlib.suppress(TypeError, ValueError):
        array = as_array(value)
        if array.dtype.kind in "biuf" and array.size == 1 and float(array.item()).is_integer():
            return bool(array.item())
    shown = re.sub(r"\bnan\b", "NaN", reprlib.repr(value))
    raise FastRLError(f"it must return True or False for {name}, not {shown}")


def reward_array(reward: Any) -> Array:
    """Refuses None, which NumPy would turn into NaN."""
    array = reward if type(reward) is np.ndarray else as_array(reward)
    if array.dtype.hasobject and any(entry is None for entry in array.flat):
        verb = "holds" if array.ndim else "is"
        raise FastRLError(f"the reward {verb} None, which is not a number")
    return array


def find_state(codec: StepCodec, observation: Any, info: Any, methods: Methods) -> Any:
    key = codec.task_spec.state_key
    if codec.has_state_key:
        return pick(observation, (key,), "the observation")
    if (state := in_info(info, key)) is not None:
        return state
    if methods.state is None:
        raise FastRLError(f"the central critic needs info[{key!r}], which is missing")
    return methods.state()


def find_mask(info: Any, methods: Methods) -> Any:
    if (mask := in_info(info, MASK_KEY)) is None and methods.action_masks is not None:
        return methods.action_masks()
    return mask


def require_legal(codec: StepCodec, masks: Array, describe: Callable[[int], str]) -> None:
    if (closed := codec.masks.first_without_legal_action(masks)) is not None:
        raise RunError(f"{describe(closed[0])}: {closed[1]}, and its episode has not ended")


ExtraWriter = Callable[[int, Any, Any], Any]
"""Writes the mask or the privileged state of a row, given its index, observation and info."""


def _mask_writer(codec: StepCodec, rows: Array, methods: Sequence[Methods]) -> ExtraWriter:
    """The returned function raises `_NoMask` if the environment gives no mask."""
    if codec.mask_key is not None:
        write_key = codec.mask_key.writer(rows[:, codec.mask])
        return lambda index, observation, _: write_key(index, observation)
    masks, shape = rows[:, codec.mask], (codec.masks.size,)

    def write(index: int, observation: Any, info: Any) -> None:
        mask = info.get(MASK_KEY) if type(info) is dict else None  # The usual case, and quicker.
        if mask is None and (mask := find_mask(info, methods[index])) is None:
            raise _NoMask(NO_MASK)
        is_flat = type(mask) is np.ndarray and mask.shape == shape
        masks[index] = mask if is_flat else codec.masks.row(mask)

    return write


def _state_writer(codec: StepCodec, rows: Array, methods: Sequence[Methods]) -> ExtraWriter:
    assert codec.states is not None
    write_state = codec.states.writer(rows[:, codec.state])
    agent_indices, count = rows[:, codec.agent_index], width(codec.agent_index)

    def write(index: int, observation: Any, info: Any) -> None:
        write_state(index, find_state(codec, observation, info, methods[index]))
        if count:
            agent_indices[index, index % count] = 1

    return write


class _BufferWriters:
    def __init__(self, codec: StepCodec, rows: Array, methods: Sequence[Methods]) -> None:
        self.observation, self.masks = codec.observations.writer(rows), rows[:, codec.mask]
        self.mask = _mask_writer(codec, rows, methods) if codec.task_spec.masks else None
        self.state = _state_writer(codec, rows, methods) if codec.reads_state else None


class StepWriter:
    """Writes rows of `StepBuffers`, and raises a `FastRLError` for a value that does not fit.

    `methods` has an entry for each row.
    """

    def __init__(self, codec: StepCodec, buffers: StepBuffers, methods: Sequence[Methods]) -> None:
        self._codec, self._buffers = codec, buffers
        self._live, self._final = (_BufferWriters(codec, rows, methods) for rows in buffers[:2])
        self._reward_parts = buffers.observations[:, codec.rewards]
        self._reward_shape = (codec.task_spec.rewards,)
        self.has_reward_parts = codec.task_spec.rewards > 1
        self.observation = self._live.observation
        self.extra_writers = [write for write in (self._live.mask, self._live.state) if write]
        """These write the mask and the privileged state that go with an observation to act on."""

    def clear(self) -> None:
        self._buffers.clear_outcomes()
        for rows in self._buffers[:2]:
            rows.fill(0)
        self._live.masks.fill(1)

    def write_observation(self, index: int, observation: Any, info: Any) -> None:
        self.observation(index, observation)
        for write in self.extra_writers:
            write(index, observation, info)

    def write_absent(self, index: int) -> None:
        """Fills the row of an agent that does not act: zeros, and a mask that allows everything."""
        self._buffers.observations[index, : self._codec.mask.start] = 0
        self._live.masks[index] = 1

    def write_final(
        self, index: int, observation: Any, info: Any, terminated: bool, truncated: bool
    ) -> None:
        """Writes the flags and the final observation of an episode.

        No agent acts on that observation, so its mask may allow no action. The privileged state is
        needed only to bootstrap from a truncated episode.
        """
        b, final = self._buffers, self._final
        b.terminated[index], b.truncated[index] = bool(terminated), bool(truncated)
        final.observation(index, observation)
        if final.mask:
            final.masks[index] = 0
            with contextlib.suppress(_NoMask):
                if not terminated:
                    final.mask(index, observation, info)
            if terminated or not self._codec.masks.allows_action(final.masks[index]).all():
                final.masks[index] = 1
        if final.state and not terminated:
            final.state(index, observation, info)

    def sum_reward(self, index: int, reward: Any) -> Any:
        """Stores the components of a vector reward, and returns their sum."""
        parts = reward_array(reward)
        if parts.shape != self._reward_shape:
            size = self._reward_shape[0]
            raise FastRLError(
                f"the reward has shape {parts.shape}, but must have {size} components"
            )
        self._reward_parts[index] = parts
        return sum(parts.tolist())

    def write_reward(self, index: int, reward: Any) -> None:
        if self.has_reward_parts:
            reward = self.sum_reward(index, reward)
        array = reward_array(reward)
        if array.size != 1:
            raise FastRLError(
                f"the reward has shape {array.shape}, but must be one number, unless the"
                " environment declares a reward_space"
            )
        self._buffers.rewards[index] = array.item()

    def require_legal(self, describe: Callable[[int], str]) -> None:
        if self._live.mask:
            require_legal(self._codec, self._live.masks, describe)
