"""What a policy sees of the recent past: stacked frames, and their differences."""

import math
from dataclasses import dataclass

import numpy as np

from fastrl._spaces import Array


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
