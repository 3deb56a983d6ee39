"""Stores each frame of stacked images once, however many stacks it is a part of.

An input vector begins with `depth` frames of `pixels` bytes each. A `Ring` then holds a *compact
row* of int64 in its place: the numbers of those frames, and the bits of each remaining word. The
ring's own rules therefore serve for final observations and n-step returns.

Frames are shared only after their bytes have been compared, so any stack comes back as it went in.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.replay_io import Recoding
from fastrl._buffers.ring import Ring
from fastrl._buffers.rollout import allocate
from fastrl._utils.chunked_tensor import ChunkedTensor
from fastrl._utils.errors import FastRLError
from fastrl.ops._device import read, require_memory_on

# An episode has one frame more than it has transitions. This is room for episodes of ten steps.
_SPARE_SHARE = 0.1
_GROWTH = 1.25
_BYTES_PER_CHUNK = 1 << 21


class StackShape(NamedTuple):
    depth: int
    pixels: int
    """The bytes of one frame."""
    words: int
    """The size of the whole input vector."""
    dtype: torch.dtype
    """It is float32 if the pixels are packed into its words, and uint8 if each word is a pixel."""

    @property
    def pixel_words(self) -> int:
        return math.ceil(self.depth * self.pixels / self.dtype.itemsize)

    @property
    def compact_width(self) -> int:
        return self.depth + self.words - self.pixel_words

    def expand(self, compact: Tensor, frames: Tensor, rows: Tensor) -> None:
        """Writes the input vectors of the compact rows to `rows`, from a table of `frames`."""
        places = compact[:, : self.depth].flatten() % len(frames)
        stacks = frames.index_select(0, places).view(len(rows), -1)
        if self.dtype == torch.uint8:
            rows.copy_(stacks)
            return
        rows[:, self.pixel_words - 1] = 0  # The pixels may not fill their last word.
        rows.view(torch.uint8)[:, : stacks.shape[1]] = stacks
        rows.view(torch.int32)[:, self.pixel_words :] = compact[:, self.depth :]


class SharedFrames:
    """The frames of a ring's compact rows.

    Each environment instance numbers its frames in order, with a *serial*. A frame's number is
    `serial * envs + env`, and its place is that number modulo the size of the table. So each
    instance overwrites its own oldest frames.
    """

    def __init__(self, ring: Ring, shape: StackShape, copies: int = 1) -> None:
        """`copies` is the number of tables like this one that must fit in the device's memory."""
        self._ring, self.shape, self._copies = ring, shape, copies
        self._chunk_frames = math.ceil(_BYTES_PER_CHUNK / shape.pixels)
        self.table = self._allocate(math.ceil(ring.slots * (1 + _SPARE_SHARE)) + shape.depth)
        self._clear()

    def _clear(self) -> None:
        envs = self._ring.envs
        self._next_serials, self._oldest_serials = [0] * envs, [0] * envs
        self._latest: list[tuple[bytes, list[int]]] = [(b"", [])] * envs
        """The stack that each instance produced last, and the numbers of its frames."""

    def _allocate(self, per_env: int) -> Tensor:
        ring, count = self._ring, per_env * self._ring.envs
        what = (
            f"the {count:,} frames of a replay buffer of {ring.capacity * ring.envs:,} transitions"
        )
        require_memory_on(ring.device, self._copies * count * self.shape.pixels, what)
        return allocate((count, self.shape.pixels), torch.uint8, ring.device)

    def add(self, inputs: Sequence[Tensor], valid: Tensor, out: Sequence[Tensor]) -> None:
        """Stores the new frames of some steps, which the caller must then add to the ring.

        `inputs` are the observations and the next observations, `[steps, envs, words]` on the host.
        Their compact rows are written to `out`.
        """
        depth, pixels, words, _ = shape = self.shape
        stacks, next_stacks = (t.numpy().view(np.uint8)[..., : depth * pixels] for t in inputs)
        compact, next_compact = (tensor.numpy() for tensor in out)
        if words > shape.pixel_words:
            for source, target in zip(inputs, (compact, next_compact), strict=True):
                target[..., depth:] = source.numpy().view(np.int32)[..., shape.pixel_words :]
        for step, env in np.argwhere(valid.numpy()).tolist():
            stack, next_stack = stacks[step, env].tobytes(), next_stacks[step, env].tobytes()
            produced, numbers = self._latest[env]
            if stack != produced:
                numbers = self._add_stack(env, stacks[step, env])
            if next_stack.startswith(stack[pixels:]):
                next_numbers = [
                    *numbers[1:],
                    self._add_frame(env, next_stacks[step, env, -pixels:]),
                ]
            else:
                next_numbers = self._add_stack(env, next_stacks[step, env])
            compact[step, env, :depth], next_compact[step, env, :depth] = numbers, next_numbers
            self._latest[env] = (next_stack, next_numbers)

    def _add_stack(self, env: int, stack: np.ndarray) -> list[int]:
        """An episode's first stack repeats one frame, which is stored once."""
        frames = stack.reshape(self.shape.depth, -1)
        numbers = [self._add_frame(env, frames[0])]
        for before, frame in pairwise(frames):
            is_repeated = frame.tobytes() == before.tobytes()
            numbers.append(numbers[-1] if is_repeated else self._add_frame(env, frame))
        return numbers

    def _add_frame(self, env: int, frame: np.ndarray) -> int:
        ring, serial = self._ring, self._next_serials[env]
        if self._is_full(env):
            self._oldest_serials = self._first_serials(ring.counts, ring.slots - 1)
            if self._is_full(env):
                self._grow()
        number = serial * ring.envs + env
        self.table[number % len(self.table)].copy_(torch.from_numpy(frame))
        self._next_serials[env] += 1
        return number

    def _is_full(self, env: int) -> bool:
        in_use = self._next_serials[env] - self._oldest_serials[env]
        return in_use == len(self.table) // self._ring.envs

    def _first_serials(self, counts: Tensor, kept: int) -> list[int]:
        """The oldest frame of the last `kept` transitions of each instance, at these `counts`."""
        ring = self._ring
        slots = (counts - kept).clamp(min=0) % ring.slots
        rows = torch.arange(ring.envs, device=ring.device) * ring.slots + slots
        serials = ring.storage["observations"][rows, 0] // ring.envs
        return [int(serial) for serial in read(serials * (counts > 0))]

    def _numbers(self, firsts: list[int], ends: list[int]) -> Iterator[Tensor]:
        """Yields the numbers of each instance's frames between two serials, a chunk at a time."""
        ring = self._ring
        for env, (first, end) in enumerate(zip(firsts, ends, strict=True)):
            for start in range(first, end, self._chunk_frames):
                stop = min(start + self._chunk_frames, end)
                yield torch.arange(start, stop, device=ring.device) * ring.envs + env

    def _grow(self) -> None:
        larger = self._allocate(math.ceil(len(self.table) // self._ring.envs * _GROWTH))
        for numbers in self._numbers(self._oldest_serials, self._next_serials):
            larger[numbers % len(larger)] = self.table.index_select(0, numbers % len(self.table))
        self.table = larger

    def snapshot(self) -> Callable[[Mapping[str, ChunkedTensor]], dict[str, ChunkedTensor]]:
        """Returns a function that completes what `replay_io.export` gives for the present ring.

        It adds the `frames`, and changes each frame's number into its index among those.
        """
        ring, depth = self._ring, self.shape.depth
        counts, ends = ring.counts.clone(), list(self._next_serials)

        def with_frames(exported: Mapping[str, ChunkedTensor]) -> dict[str, ChunkedTensor]:
            firsts = self._first_serials(counts, ring.capacity)
            lengths = np.subtract(ends, firsts)
            index_minus_serial = torch.tensor(lengths.cumsum() - ends, device=ring.device)

            def frames() -> Iterator[Tensor]:
                for numbers in self._numbers(firsts, ends):
                    yield self.table.index_select(0, numbers % len(self.table))

            def renumbered(compact: ChunkedTensor) -> ChunkedTensor:
                def chunks() -> Iterator[Tensor]:
                    for chunk in compact.chunks():
                        numbers = chunk[:, :depth]
                        indices = numbers // ring.envs + index_minus_serial[numbers % ring.envs]
                        yield torch.cat([indices, chunk[:, depth:]], 1)

                return compact._replace(chunks=chunks)

            shape = (int(lengths.sum()), self.shape.pixels)
            return {
                **exported,
                **{n: renumbered(exported[n]) for n in ("observations", "final_observations")},
                "frames": ChunkedTensor(shape, torch.uint8, frames),
            }

        return with_frames

    def recoding(self, frames: Tensor | None) -> Recoding:
        """Empties the buffer, and tells `replay_io.restore` how to read stored observations.

        They are compact rows if the file has `frames`. Release 0.1 stored whole input vectors.
        """
        shape = self.shape
        if frames is not None and (frames.shape[1:], frames.dtype) != (
            (shape.pixels,),
            torch.uint8,
        ):
            raise FastRLError(
                f"the stored replay buffer's frames are {frames.dtype} of shape"
                f" {list(frames.shape)}, where rows of {shape.pixels} bytes would fit"
            )
        self._ring.clear()
        self._clear()

        def input_vectors(stored: Tensor) -> Tensor:
            if frames is None:
                return stored
            indices = stored[..., : shape.depth]
            if not 0 <= indices.min() <= indices.max() < len(frames):
                raise FastRLError("the stored replay buffer refers to frames that it does not have")
            rows = allocate((*stored.shape[:2], shape.words), shape.dtype)
            shape.expand(stored.flatten(0, 1), frames, rows.flatten(0, 1))
            return rows

        def recode(observations: Tensor, following: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
            size = (*valid.shape, shape.compact_width)
            compact = allocate(size, torch.int64), allocate(size, torch.int64)
            self.add((input_vectors(observations), input_vectors(following)), valid, compact)
            return compact

        row_bytes = shape.words * shape.dtype.itemsize
        if frames is None:
            return Recoding(shape.words, shape.dtype, row_bytes, recode)
        return Recoding(shape.compact_width, torch.int64, row_bytes, recode)
