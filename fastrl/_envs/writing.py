"""Copying what environments give, one agent at a time, into the step buffers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastrl._envs.base import StepBuffers
from fastrl._errors import FastRLError, RunError
from fastrl._spaces import Array, as_array
from fastrl._spaces.masks import MASK_KEY
from fastrl._spaces.signals import SignalCodec, width
from fastrl._spaces.trees import pick

NO_MASK = (
    f"the agent takes action masks, but there is no action_masks(), info[{MASK_KEY!r}] or"
    f" observation key {MASK_KEY}"
)


class Methods(NamedTuple):
    """Those of an environment, where it has them."""

    action_masks: Callable[[], Any] | None = None
    state: Callable[[], Any] | None = None


def in_info(info: Any, key: str) -> Any:
    return info.get(key) if isinstance(info, Mapping) else None


def find_state(codec: SignalCodec, observation: Any, info: Any, methods: Methods) -> Any:
    key = codec.traits.state_key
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


def require_legal(codec: SignalCodec, masks: Array, describe: Callable[[int], str]) -> None:
    if (closed := codec.masks.first_closed(masks)) is not None:
        raise RunError(f"{describe(closed[0])}: {closed[1]}, and its episode has not ended")


class _Table:
    def __init__(self, codec: SignalCodec, rows: Array) -> None:
        self.observation = codec.observations.writer(rows)
        self.masks, self.seats = rows[:, codec.mask], rows[:, codec.seat]
        self.mask_key = codec.mask_key.writer(self.masks) if codec.mask_key else None
        self.state = codec.states.writer(rows[:, codec.state]) if codec.states else None


class StepWriter:
    """`methods` has an entry for each row. What does not fit raises a FastRLError."""

    def __init__(
        self, codec: SignalCodec, buffers: StepBuffers, methods: Sequence[Methods]
    ) -> None:
        self._codec, self._buffers, self._methods = codec, buffers, methods
        self._live, self._final = (_Table(codec, rows) for rows in buffers[:2])
        self._reward_parts = buffers.observations[:, codec.rewards]
        self._has_masks, self._seats = codec.traits.masks, width(codec.seat)
        self._mask_shape = (codec.masks.size,)
        self.has_signals = self._has_masks or codec.reads_state
        self.has_reward_parts = codec.traits.rewards > 1
        self.observation = self._live.observation

    def clear(self) -> None:
        self._buffers.clear_outcomes()
        for rows in self._buffers[:2]:
            rows.fill(0)
        self._live.masks.fill(1)

    def signals(self, index: int, observation: Any, info: Any) -> None:
        """What comes with an observation that is to be acted on."""
        if self._has_masks and not self._write_mask(self._live, index, observation, info):
            raise FastRLError(NO_MASK)
        if self._codec.reads_state:
            self._write_state(self._live, index, observation, info)

    def show(self, index: int, observation: Any, info: Any) -> None:
        self.observation(index, observation)
        self.signals(index, observation, info)

    def show_nobody(self, index: int) -> None:
        self._buffers.observations[index, : self._codec.mask.start] = 0
        self._live.masks[index] = 1

    def end(self, index: int, observation: Any, info: Any, terminated: Any, truncated: Any) -> None:
        """Nobody acts on it, so it needs no legal action, and no state unless it has a future."""
        b, final = self._buffers, self._final
        b.terminated[index], b.truncated[index] = bool(terminated), bool(truncated)
        final.observation(index, observation)
        if self._has_masks and not (
            not terminated
            and self._write_mask(final, index, observation, info)
            and self._codec.masks.is_open(final.masks[index]).all()
        ):
            final.masks[index] = 1
        if self._codec.reads_state and not terminated:
            self._write_state(final, index, observation, info)

    def summed(self, index: int, reward: Any) -> Any:
        """Keeps the components of a vector reward."""
        parts = as_array(reward)
        if parts.shape != (size := self._reward_parts.shape[1],):
            raise FastRLError(
                f"the reward has shape {parts.shape}, but must have {size} components"
            )
        self._reward_parts[index] = parts
        return sum(parts.tolist())

    def reward(self, index: int, reward: Any) -> None:
        if self.has_reward_parts:
            reward = self.summed(index, reward)
        if np.size(reward) != 1:
            raise FastRLError(
                f"the reward has shape {np.shape(reward)}, but must be one number, unless the"
                " environment declares a reward_space"
            )
        self._buffers.rewards[index] = np.asarray(reward).item()

    def require_legal(self, describe: Callable[[int], str]) -> None:
        if self._has_masks:
            require_legal(self._codec, self._live.masks, describe)

    def _write_mask(self, table: _Table, index: int, observation: Any, info: Any) -> bool:
        if table.mask_key:
            table.mask_key(index, observation)
            return True
        if (mask := find_mask(info, self._methods[index])) is None:
            return False
        is_flat = type(mask) is np.ndarray and mask.shape == self._mask_shape
        table.masks[index] = mask if is_flat else self._codec.masks.row(mask)
        return True

    def _write_state(self, table: _Table, index: int, observation: Any, info: Any) -> None:
        assert table.state is not None
        table.state(index, find_state(self._codec, observation, info, self._methods[index]))
        if self._seats:
            table.seats[index, index % self._seats] = 1
