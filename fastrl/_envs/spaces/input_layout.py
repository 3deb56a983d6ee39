"""The layout of a policy's input vector: stacked frames, privileged state, mask and RNN state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import SignalCodec, consecutive, width
from fastrl._utils.errors import FastRLError


@dataclass(frozen=True)
class History:
    """A window is [environments, depth, size]: each one's latest observations, oldest first."""

    frames: int
    differences: int
    frame_shape: tuple[int, ...]

    @property
    def depth(self) -> int:
        return self.frames + self.differences

    @property
    def parts(self) -> int:
        """How many times the networks' inputs hold a frame's size."""
        return self.frames * (1 + self.differences)

    @property
    def frame_size(self) -> int:
        return math.prod(self.frame_shape)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Vectors are joined, and anything else gains a first axis."""
        parts = self.parts
        if len(self.frame_shape) == 1:
            return (parts * self.frame_size,)
        return self.frame_shape if parts == 1 else (parts, *self.frame_shape)

    def start(self, observations: Array) -> Array:
        """As if the first observation had always been so."""
        return np.repeat(observations[:, None], self.depth, axis=1)

    def push(self, window: Array, observations: Array) -> Array:
        return np.concatenate([window[:, 1:], observations[:, None]], axis=1)

    def inputs(self, window: Array) -> Array:
        """For each frame, oldest first: the observation, and then its differences."""
        if self.depth == 1:
            return window[:, 0]
        with np.errstate(over="ignore", invalid="ignore"):  # Callers report what is not finite.
            orders = [np.diff(window, order, axis=1) for order in range(1 + self.differences)]
        stacked = np.stack([order[:, -self.frames :] for order in orders], axis=2)
        return stacked.reshape(len(window), math.prod(self.input_shape))


_BYTES_PER_WORD = 4


class RowLayout:
    """A row is float32 words. The first `packed` hold the bytes of `pixels` pixels. Then come:

    features: the rest of the observation, with its history
    state: the privileged state, which ends in the agent's `seat`
    other_actions: what the other agents do in this step
    mask, rewards: as the environment's signals have them
    memories: each recurrent network's state before it has seen this row
    link: whether, in training, the row goes on from the one before it in a sequence
    """

    def __init__(
        self, codec: SignalCodec, history: History, other_actions: int, memories: Mapping[str, int]
    ) -> None:
        self.codec, self.history, frame = codec, history, codec.observations
        self.pixels = history.parts * frame.pixels
        self.packed = math.ceil(self.pixels / _BYTES_PER_WORD)
        self._known = slice(codec.state.start, codec.seat.stop)
        self.features, self.state, self.other_actions, self.mask, self.rewards, *rest = consecutive(
            self.packed,
            history.parts * (frame.size - frame.pixels),
            width(self._known),
            other_actions,
            width(codec.mask),
            width(codec.rewards),
            sum(memories.values()),
            bool(memories),
        )
        self.memory, self.link = rest
        self.memories = dict(
            zip(memories, consecutive(self.memory.start, *memories.values()), strict=True)
        )
        self.seat = slice(self.state.stop - width(codec.seat), self.state.stop)
        self.size: int = self.link.stop
        self.has_past = history.depth > 1 or bool(memories)
        self.is_raw = not (self.has_past or self.pixels or other_actions)
        """Whether it is the environment's signals as they are."""

    def frames(self, signals: Array) -> Array:
        return signals[:, : self.codec.observations.size]

    def rows(self, signals: Array, window: Array, memory: Any = 0) -> Array:
        codec, count, pixels = self.codec, len(signals), self.codec.observations.pixels
        seen = self.history.inputs(window).reshape(count, self.history.parts, window.shape[2])
        rows = np.zeros((count, self.size), np.float32)
        if pixels:
            packed = rows.view(np.uint8)[:, : self.pixels].reshape(*seen.shape[:2], pixels)
            _pack(seen[:, :, :pixels], packed)
        rows[:, self.features] = seen[:, :, pixels:].reshape(count, width(self.features))
        rows[:, self.state] = signals[:, self._known]
        rows[:, self.mask.start : self.rewards.stop] = signals[:, codec.mask.start :]
        rows[:, self.memory] = memory
        return rows

    def recall(self, signals: Array, state: Any, episode_start: Any) -> tuple[Array, Array]:
        """The rows and the window, for a caller's state and flags. No state is a new start."""
        window, count = self.history.start(frames := self.frames(signals)), len(signals)
        if state is None:
            return signals if self.is_raw else self.rows(signals, window), window
        if not self.has_past:
            raise FastRLError("this policy has no memory, so state must be None")
        shape = self.state_of(window, np.zeros((count, width(self.memory)))).shape
        if not isinstance(state, np.ndarray) or state.shape != shape:
            raise FastRLError(
                f"state must be what predict returned for as many observations, of shape {shape}"
            )
        starts = np.zeros(count) if episode_start is None else np.ravel(episode_start)
        if len(starts) != count:
            raise FastRLError(f"episode_start must have {count} flags, not {len(starts)}")
        flat = state.astype(np.float32).reshape(count, math.prod(shape[1:]))
        earlier, memory = np.split(flat, [flat.shape[1] - width(self.memory)], axis=1)
        if self.history.depth > 1:
            pushed = self.history.push(earlier.reshape(window.shape), frames)
            window = np.where(starts[:, None, None], window, pushed)
        return self.rows(signals, window, np.where(starts[:, None], 0, memory)), window

    def state_of(self, window: Array, memory: Array) -> Array:
        """What a caller carries to the next step."""
        if not self.memories:
            return window
        if self.history.depth == 1:
            return memory
        flat = window.reshape(len(window), math.prod(window.shape[1:]))
        return np.concatenate([flat, memory], axis=1)


def _pack(pixels: Array, packed: Array) -> None:
    with np.errstate(invalid="ignore"):
        packed[...] = pixels
    if (differs := packed != pixels).any():
        raise FastRLError(f"an image holds {pixels[differs][0]:g}, which is no uint8")
