"""Saves a `Ring` as plain tensors that a ring of any size can load. See docs/checkpoints.md."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._buffers.ring import Ring, Steps
from fastrl._buffers.rollout import CPU, row_bytes
from fastrl._utils.chunked_tensor import ChunkedTensor, on_one_thread
from fastrl._utils.errors import FastRLError, log
from fastrl.ops._device import gpu_of
from fastrl.ops._replay import FLAG_BITS, TERMINATED, TRUNCATED

_BYTES_AT_ONCE = 1 << 24
_BYTES_PER_CHUNK = 1 << 21
# The row numbers and the flags that are worked out for each transition of a chunk take this much.
_INDEX_BYTES = 32
_FLAGS = ("terminated", "truncated", "breaks")


class _StoredOrder:
    """Walks through a ring's transitions in the order of a file, a chunk at a time."""

    def __init__(self, ring: Ring, counts: Tensor) -> None:
        self._ring = ring
        self._chunk_rows = math.ceil(_BYTES_PER_CHUNK / (row_bytes(ring.fields) + _INDEX_BYTES))
        self.lengths = counts.clamp(max=ring.capacity)
        self.total = int(self.lengths.sum())
        self._newest_positions = self.lengths.cumsum(0)[self.lengths > 0] - 1
        # An instance's transitions are two runs of consecutive rows: from the oldest transition to
        # the end of its ring, and then from the start of its ring.
        starts = torch.arange(ring.envs, device=ring.device) * ring.slots
        oldest = (counts - self.lengths) % ring.slots
        before_wrap = self.lengths.minimum(ring.slots - oldest)
        run_lengths = torch.stack([before_wrap, self.lengths - before_wrap], 1).flatten()
        run_rows = torch.stack([starts + oldest, starts], 1).flatten()
        self._run_ends = run_lengths.cumsum(0)
        self._run_starts = self._run_ends - run_lengths
        self._row_minus_position = run_rows - self._run_starts

    def _rows(self) -> Iterator[tuple[int, Tensor]]:
        """Yields each chunk's first position in the file, and its rows in the ring."""
        for first in range(0, self.total, self._chunk_rows):
            end = min(first + self._chunk_rows, self.total)
            in_chunk = self._run_ends.clamp(first, end) - self._run_starts.clamp(first, end)
            positions = torch.arange(first, end, device=self._ring.device)
            yield first, positions + self._row_minus_position.repeat_interleave(in_chunk)

    def _codes(self, rows: Tensor) -> Tensor:
        return self._ring.codes.index_select(0, rows)

    def field(self, source: Tensor) -> ChunkedTensor:
        def chunks() -> Iterator[Tensor]:
            return (source.index_select(0, rows) for _, rows in self._rows())

        return ChunkedTensor((self.total, *source.shape[1:]), source.dtype, chunks)

    def flag(self, bit: int) -> ChunkedTensor:
        def chunks() -> Iterator[Tensor]:
            return (self._codes(rows) & bit != 0 for _, rows in self._rows())

        return ChunkedTensor((self.total,), torch.bool, chunks)

    def _breaks_in(self, first: int, rows: Tensor) -> Tensor:
        """True where the file's following entry is not the transition's next observation."""
        breaks = self._codes(rows) >> FLAG_BITS > 0
        newest = self._newest_positions - first
        breaks[newest[(newest >= 0) & (newest < len(rows))]] = True
        return breaks

    def breaks(self) -> ChunkedTensor:
        def chunks() -> Iterator[Tensor]:
            return (self._breaks_in(first, rows) for first, rows in self._rows())

        return ChunkedTensor((self.total,), torch.bool, chunks)

    def final_observations(self) -> ChunkedTensor:
        ring = self._ring
        observations = ring.storage["observations"]

        def chunks() -> Iterator[Tensor]:
            for first, all_rows in self._rows():
                rows = all_rows[self._breaks_in(first, all_rows)]
                slots, places = rows % ring.slots, self._codes(rows) >> FLAG_BITS
                following = observations[rows - slots + (slots + 1) % ring.slots]
                pooled = ring.pool[0][(places - 1).clamp(min=0)]
                yield pooled.where(places[:, None] > 0, following)

        count = sum(int(chunk.count_nonzero()) for chunk in self.breaks().chunks())
        return ChunkedTensor((count, observations.shape[1]), observations.dtype, chunks)


@on_one_thread()
def export(ring: Ring, counts: Tensor) -> dict[str, ChunkedTensor]:
    """Returns the transitions that the ring held when it had these `counts`.

    Each environment instance may have added at most `ring.slack` transitions since then. The chunks
    are read from the ring itself, so nothing may be added until they have been used.
    """
    order = _StoredOrder(ring, counts)
    return {
        "lengths": ChunkedTensor.of(order.lengths),
        "rewards": order.field(ring.rewards),
        "terminated": order.flag(TERMINATED),
        "truncated": order.flag(TRUNCATED),
        "breaks": order.breaks(),
        "final_observations": order.final_observations(),
        **{name: order.field(tensor) for name, tensor in ring.storage.items()},
    }


class Recoding(NamedTuple):
    """Describes stored observations that are not in the form that the ring holds them in."""

    width: int
    dtype: torch.dtype
    working_bytes: int
    """The memory that `recode` takes for one observation."""
    recode: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    """Converts the observations and the next observations of some steps, given `valid`."""


class Runs(NamedTuple):
    """Each environment instance was given the `lengths` stored transitions before its `ends`."""

    ends: Tensor
    lengths: Tensor


def _require_compatible(
    ring: Ring, stored: Mapping[str, Tensor], recoding: Recoding | None
) -> None:
    def require(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if name not in stored:
            raise FastRLError(f"the stored replay buffer has no {name}")
        if (stored[name].shape, stored[name].dtype) != (shape, dtype):
            raise FastRLError(
                f"the stored replay buffer's {name} is {stored[name].dtype} of shape"
                f" {list(stored[name].shape)}, where {dtype} of shape {list(shape)} would fit"
            )

    require("lengths", (stored["lengths"].numel() if "lengths" in stored else 0,), torch.int64)
    lengths = stored["lengths"]
    total = sum(lengths.tolist())
    require("rewards", (total,), torch.float32)
    for name in _FLAGS:
        require(name, (total,), torch.bool)
    columns = {name: (tensor.shape[1], tensor.dtype) for name, tensor in ring.storage.items()}
    if recoding is not None:
        columns["observations"] = (recoding.width, recoding.dtype)
    for name, (width, dtype) in columns.items():
        require(name, (total, width), dtype)
    width, dtype = columns["observations"]
    require("final_observations", (int(stored["breaks"].sum()), width), dtype)
    if (lengths < 0).any() or not stored["breaks"][lengths.cumsum(0)[lengths > 0] - 1].all():
        raise FastRLError("the stored replay buffer's lengths do not fit its breaks")
    expected = {"lengths", "rewards", *_FLAGS, "final_observations", *ring.storage}
    for name in stored.keys() - expected:
        raise FastRLError(f"the stored replay buffer has {name}, and this one does not")


def restore(ring: Ring, stored: Mapping[str, Tensor], recoding: Recoding | None = None) -> Runs:
    """Replaces the ring's content with what `export` returned.

    If the number of environment instances differs, each gets an equal run of the transitions.
    """
    _require_compatible(ring, stored, recoding)
    lengths, total = stored["lengths"], len(stored["rewards"])
    ends = lengths.cumsum(0)
    if len(lengths) != ring.envs:
        ends = torch.arange(1, ring.envs + 1, device="cpu") * total // ring.envs
        lengths = ends.diff(prepend=ends.new_zeros(1))
    lengths = lengths.clamp(max=ring.capacity)
    if (kept := int(lengths.sum())) < total:
        log.warning(f"the replay buffer holds only {kept:,} of the {total:,} stored transitions")
    # A GPU would add the transitions one step at a time, so they are laid out on the host first.
    is_on_gpu = ring.device != CPU and gpu_of(CPU) is None
    host = (
        Ring(ring.capacity * ring.envs, ring.envs, ring.fields, CPU, ring.slack)
        if is_on_gpu
        else ring
    )
    host.clear()
    places, longest = stored["breaks"].cumsum(0) - 1, int(lengths.max())
    size = row_bytes(ring.fields) + (recoding.working_bytes if recoding else 0)
    chunk = math.ceil(_BYTES_AT_ONCE / (ring.envs * size))
    for first in range(0, longest, chunk):
        steps = torch.arange(first, min(first + chunk, longest), device="cpu")[:, None]
        rows = (ends - lengths + steps).clamp(max=total - 1)
        following = stored["observations"][(rows + 1).clamp(max=total - 1)]
        breaks = stored["breaks"][rows]
        following[breaks] = stored["final_observations"][places[rows[breaks]]]
        fields = {name: stored[name][rows] for name in ring.storage}
        valid = steps < lengths
        if recoding is not None:
            fields["observations"], following = recoding.recode(
                fields["observations"], following, valid
            )
        outcome = (stored[name][rows] for name in ("rewards", "terminated", "truncated"))
        host.bind_add(Steps._make((fields, following, *outcome, valid)))()
    if is_on_gpu:
        for target, source in zip(
            (*ring.state, *ring.storage.values()),
            (*host.state, *host.storage.values()),
            strict=True,
        ):
            target.copy_(source)
        ring.replace_pool(*(tensor.to(ring.device) for tensor in host.pool))
    return Runs(ends, lengths)
