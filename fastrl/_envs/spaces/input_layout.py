"""The layout of a policy's input vector: stacked frames, privileged state, mask and RNN state."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import StepCodec, consecutive, width
from fastrl._utils.errors import FastRLError


@dataclass(frozen=True)
class FrameStack:
    """Operates on stacks of the latest observations: `[instances, depth, size]`, oldest first."""

    frames: int
    differences: int
    frame_shape: tuple[int, ...]

    @property
    def depth(self) -> int:
        return self.frames + self.differences

    @property
    def parts(self) -> int:
        """The number of frame-sized parts in a network's input: frames and their differences."""
        return self.frames * (1 + self.differences)

    @property
    def frame_size(self) -> int:
        return math.prod(self.frame_shape)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Vectors are concatenated, and anything else is stacked along a new first axis."""
        parts = self.parts
        if len(self.frame_shape) == 1:
            return (parts * self.frame_size,)
        return self.frame_shape if parts == 1 else (parts, *self.frame_shape)

    def start(self, observations: Array) -> Array:
        """Returns the stacks of new episodes, which repeat the first observation."""
        return np.repeat(observations[:, None], self.depth, axis=1)

    def push(self, stack: Array, observations: Array) -> Array:
        return np.concatenate([stack[:, 1:], observations[:, None]], axis=1)

    def inputs(self, stack: Array) -> Array:
        """For each frame, oldest first: the observation, and then its differences."""
        if self.depth == 1:
            return stack[:, 0]
        with np.errstate(over="ignore", invalid="ignore"):  # Callers report what is not finite.
            orders = [np.diff(stack, order, axis=1) for order in range(1 + self.differences)]
        stacked = np.stack([order[:, -self.frames :] for order in orders], axis=2)
        return stacked.reshape(len(stack), math.prod(self.input_shape))


_BYTES_PER_WORD = 4


class InputLayout:
    """The columns of an input vector, which is made of float32 words.

    The first `packed` words hold `pixels` image pixels, a byte each. These slices follow:

        features: the rest of the observation, for each part of the frame stack
        state: the privileged state, which ends with the one-hot `agent_index`
        other_actions: the other agents' actions in this step
        mask, rewards: as in the encoded step
        hidden_state: each recurrent network's state before it reads this input
        continues_sequence: in training, whether this sample follows the one before it
    """

    def __init__(
        self,
        codec: StepCodec,
        frame_stack: FrameStack,
        other_actions: int,
        hidden_states: Mapping[str, int],
    ) -> None:
        self.codec, self.frame_stack, frame = codec, frame_stack, codec.observations
        self.pixels = frame_stack.parts * frame.pixels
        self.packed = math.ceil(self.pixels / _BYTES_PER_WORD)
        privileged = slice(codec.state.start, codec.agent_index.stop)
        self.features, self.state, self.other_actions, self.mask, self.rewards, *rest = consecutive(
            self.packed,
            frame_stack.parts * (frame.size - frame.pixels),
            width(privileged),
            other_actions,
            width(codec.mask),
            width(codec.rewards),
            sum(hidden_states.values()),
            1 if hidden_states else 0,
        )
        self.hidden_state, self.continues_sequence = rest
        columns = consecutive(self.hidden_state.start, *hidden_states.values())
        self.hidden_states = dict(zip(hidden_states, columns, strict=True))
        self.agent_index = slice(self.state.stop - width(codec.agent_index), self.state.stop)
        self.size: int = self.continues_sequence.stop
        self.copied_columns = [
            (privileged.start, self.state.start, width(privileged)),
            (codec.mask.start, self.mask.start, self.rewards.stop - self.mask.start),
        ]
        """The ranges of an encoded step that are kept as they are: from where, to where, size."""
        self.is_stateful = frame_stack.depth > 1 or bool(hidden_states)
        self.is_raw = not (self.is_stateful or self.pixels or other_actions)
        """Whether an input vector is just the encoded step."""

    def frames(self, encoded: Array) -> Array:
        return encoded[:, : self.codec.observations.size]

    def input_vectors(self, encoded: Array, stack: Array, hidden_state: Any = 0) -> Array:
        """Returns the input vectors, `[count, size]`, for a batch of encoded steps."""
        count, pixels = len(encoded), self.codec.observations.pixels
        stacked = self.frame_stack.inputs(stack).reshape(
            count, self.frame_stack.parts, stack.shape[2]
        )
        rows = np.zeros((count, self.size), np.float32)
        if pixels:
            packed = rows.view(np.uint8)[:, : self.pixels].reshape(*stacked.shape[:2], pixels)
            _pack(stacked[:, :, :pixels], packed)
        rows[:, self.features] = stacked[:, :, pixels:].reshape(count, width(self.features))
        for first, target, size in self.copied_columns:
            rows[:, target : target + size] = encoded[:, first : first + size]
        rows[:, self.hidden_state] = hidden_state
        return rows

    def policy_inputs(self, encoded: Array, state: Any, episode_start: Any) -> tuple[Array, Array]:
        """Returns the input vectors and the frame stacks for the arguments of `predict`.

        A `state` of None starts new episodes.
        """
        stack, count = self.frame_stack.start(frames := self.frames(encoded)), len(encoded)
        if state is None:
            return encoded if self.is_raw else self.input_vectors(encoded, stack), stack
        if not self.is_stateful:
            raise FastRLError(
                "this policy has no hidden state or frame stack, so state must be None"
            )
        shape = self.state_of(stack, self.new_hidden_states(count)).shape
        if not isinstance(state, np.ndarray) or state.shape != shape:
            raise FastRLError(
                f"state must be what predict returned for as many observations, of shape {shape}"
            )
        starts = np.zeros(count) if episode_start is None else np.ravel(episode_start)
        if len(starts) != count:
            raise FastRLError(f"episode_start must have {count} flags, not {len(starts)}")
        flat = state.astype(np.float32).reshape(count, math.prod(shape[1:]))
        previous_stack, hidden_state = np.split(
            flat, [flat.shape[1] - width(self.hidden_state)], axis=1
        )
        if self.frame_stack.depth > 1:
            pushed = self.frame_stack.push(previous_stack.reshape(stack.shape), frames)
            stack = np.where(starts[:, None, None], stack, pushed)
        return self.input_vectors(encoded, stack, np.where(starts[:, None], 0, hidden_state)), stack

    def new_hidden_states(self, count: int) -> dict[str, Array]:
        sizes = {name: width(columns) for name, columns in self.hidden_states.items()}
        return {name: np.zeros((count, size), np.float32) for name, size in sizes.items()}

    def state_of(self, stack: Array, hidden_states: Mapping[str, Array]) -> Array:
        """Returns the `state` that `predict` gives the user to pass to its next call."""
        if not self.hidden_states:
            return stack
        parts = list(hidden_states.values())
        if self.frame_stack.depth > 1:
            parts.insert(0, stack.reshape(len(stack), math.prod(stack.shape[1:])))
        return np.concatenate(parts, axis=1)


def _pack(pixels: Array, packed: Array) -> None:
    with np.errstate(invalid="ignore"):
        packed[...] = pixels
    if (differs := packed != pixels).any():
        raise FastRLError(f"an image holds {pixels[differs][0]:g}, which is not a uint8")
