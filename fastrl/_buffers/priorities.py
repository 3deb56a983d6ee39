"""Prioritised replay (Schaul et al. 2016): a priority for each transition of a `Ring`.

A transition is drawn with the probability P = priority / total, where priority = (|TD error| +
epsilon)^alpha, and a new transition has the largest priority so far. Its importance weight is
P^-beta, divided by the largest weight in the minibatch. csrc/replay/priorities.h says which leaf
holds which transition's priority.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.replay_io import Runs
from fastrl._buffers.ring import Ring
from fastrl._buffers.rollout import allocate
from fastrl._utils.chunked_tensor import ChunkedTensor
from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core
from fastrl.ops._device import bind_upload, gpu_of, require_memory_on

EPSILON = 1e-6
"""It keeps a transition whose TD error was 0 from never being drawn again."""
STORED_NAMES = ("priorities", "priority_phases", "largest_priority")


class PrioritizedBatch(NamedTuple):
    """The outputs of a prioritised draw, each `[batch]`. `choices` are for `Ring.bind_draw`."""

    leaves: Tensor
    choices: Tensor
    weights: Tensor

    @classmethod
    def around(cls, weights: Tensor) -> "PrioritizedBatch":
        leaves, choices = (allocate(weights.shape, torch.int64, weights.device) for _ in range(2))
        return cls(leaves, choices, weights)


class Priorities(ABC):
    def __init__(self, ring: Ring, alpha: float, nodes: int) -> None:
        self._ring, self._alpha, device = ring, alpha, ring.device
        count = ring.envs * ring.capacity
        size = nodes * torch.float64.itemsize
        require_memory_on(device, size, f"the priorities of {count:,} transitions")
        self._nodes = allocate((nodes,), torch.float64, device)
        self.leaves = self._nodes[:count].view(ring.envs, ring.capacity)
        self._phases, self._seen = (allocate((ring.envs,), torch.int64, device) for _ in range(2))
        self._largest = allocate((), torch.float64, device).fill_(1)

    @abstractmethod
    def add_new(self, most: int) -> None:
        """Gives a priority to the ring's new transitions, of which an instance has up to `most`."""

    @abstractmethod
    def bind_draw(self, batch: PrioritizedBatch, key: int) -> Callable[[int, float], None]:
        """Returns a function of the generator's step and of beta that fills `batch`."""

    @abstractmethod
    def bind_update(self, batch: PrioritizedBatch, errors: Tensor) -> Callable[[], None]:
        """Returns a function that sets the batch's priorities from `errors`, `[critics, batch]`."""

    @abstractmethod
    def _rebuild(self) -> None:
        """Comes after `leaves` have been written directly."""

    def export(self) -> dict[str, ChunkedTensor]:
        """Copies the priorities, in the order in which `replay_io.export` gives the transitions."""
        ring, leaves = self._ring, self.leaves.float()
        lengths = ring.counts.clamp(max=ring.capacity).cpu()
        oldest = (ring.counts.cpu() - lengths + self._phases.cpu()) % ring.capacity

        def chunks() -> Iterator[Tensor]:
            for row, first, length in zip(leaves, oldest.tolist(), lengths.tolist(), strict=True):
                yield row.roll(-first)[:length]

        return {
            "priorities": ChunkedTensor((int(lengths.sum()),), torch.float32, chunks),
            "priority_phases": ChunkedTensor.of(oldest),
            "largest_priority": ChunkedTensor.of(self._largest.clone()),
        }

    def restore(self, stored: Mapping[str, Tensor], runs: Runs) -> None:
        """Follows `replay_io.restore`. If uniform replay saved the buffer, `stored` is empty."""
        ring, total = self._ring, int(runs.ends[-1])
        priorities, largest = torch.ones(total, device="cpu"), 1.0
        phases = torch.zeros_like(runs.ends)
        if stored:
            _require_usable(stored, total)
            priorities, largest = stored["priorities"], float(stored["largest_priority"])
            if len(stored["priority_phases"]) == ring.envs:
                phases = stored["priority_phases"] % ring.capacity
        self.leaves.zero_()
        for env, (end, length) in enumerate(zip(*(t.tolist() for t in runs), strict=True)):
            self.leaves[env, :length] = priorities[end - length : end]
            self.leaves[env] = self.leaves[env].roll(int(phases[env]))
        self._phases.copy_(phases)
        self._seen.copy_(ring.counts)
        self._largest.fill_(largest)
        self._rebuild()


def _require_usable(stored: Mapping[str, Tensor], total: int) -> None:
    for name in STORED_NAMES:
        if name not in stored:
            raise FastRLError(f"the stored replay buffer has no {name}")
    priorities, phases, largest = (stored[name] for name in STORED_NAMES)
    fits = {
        "priorities": priorities.shape == (total,) and _is_positive(priorities),
        "priority_phases": phases.ndim == 1 and phases.dtype == torch.int64,
        "largest_priority": largest.ndim == 0 and _is_positive(largest),
    }
    for name in STORED_NAMES:
        if not fits[name]:
            raise FastRLError(f"the stored replay buffer is damaged in its {name}")


def _is_positive(values: Tensor) -> bool:
    return bool((values.float().isfinite() & (values.float() > 0)).all())


class TreePriorities(Priorities):
    """The CPU's compiled sum tree."""

    def __init__(self, ring: Ring, alpha: float) -> None:
        super().__init__(ring, alpha, core.PriorityTree.size(ring.envs * ring.capacity))
        tensors = (self._nodes, self._phases, self._seen, self._largest)
        self._tree = core.PriorityTree(ring.state, ring.capacity, *tensors)

    def add_new(self, most: int) -> None:
        self._tree.add_new()

    def bind_draw(self, batch: PrioritizedBatch, key: int) -> Callable[[int, float], None]:
        return core.PriorityDraw(self._tree, key, *batch).run

    def bind_update(self, batch: PrioritizedBatch, errors: Tensor) -> Callable[[], None]:
        return core.PriorityUpdate(self._tree, batch.leaves, errors, self._alpha, EPSILON).run

    def _rebuild(self) -> None:
        self._tree.rebuild()


class TorchPriorities(Priorities):
    """For a GPU, which is quick to sum all the leaves at every draw. The host never waits for it.

    The leaves form a square, and a draw finds first a row and then a column.
    """

    def __init__(self, ring: Ring, alpha: float) -> None:
        side = math.isqrt(ring.envs * ring.capacity - 1) + 1
        super().__init__(ring, alpha, side * side)
        self._square = self._nodes.view(side, side)

    def add_new(self, most: int) -> None:
        ring = self._ring
        counts = self._seen[:, None] + torch.arange(most, device=ring.device)
        places = (counts + self._phases[:, None]) % ring.capacity
        # No priority exceeds the largest, so this overwrites exactly the new transitions' leaves.
        values = self._largest * (counts < ring.counts[:, None])
        self.leaves.scatter_reduce_(1, places, values, "amax")
        self._seen.copy_(ring.counts.minimum(self._seen + most))

    def bind_draw(self, batch: PrioritizedBatch, key: int) -> Callable[[int, float], None]:
        ring, size = self._ring, len(batch.leaves)
        fractions = allocate((size,), torch.float64, ring.device)
        upload = bind_upload(fractions)

        def draw(step: int, beta: float) -> None:
            uniforms = np.random.default_rng([key, step]).random(size)
            upload(((np.arange(size) + uniforms) / size).tolist())
            sums = self._square.sum(1)
            rows, remainders = _find(sums[None], (fractions * sums.sum())[None])
            columns, _ = _find(self._square[rows[0]], remainders.view(size, 1))
            leaves = batch.leaves.copy_(rows[0] * len(sums) + columns[:, 0])
            envs = leaves // ring.capacity
            ages = (ring.counts[envs] - 1 + self._phases[envs] - leaves) % ring.capacity
            batch.choices.copy_(ring.starts[envs + 1] - 1 - ages)
            priorities = self._nodes[leaves]
            batch.weights.copy_((priorities.min() / priorities) ** beta)

        return draw

    def bind_update(self, batch: PrioritizedBatch, errors: Tensor) -> Callable[[], None]:
        def update() -> None:
            found = ((errors.abs().mean(0) + EPSILON) ** self._alpha).double()
            # The trainer reports a critic that has diverged. Until then, draws must stay possible.
            found = found.where(found.isfinite(), self._largest)
            self._nodes.scatter_reduce_(0, batch.leaves, found, "amax", include_self=False)
            self._largest.copy_(self._largest.maximum(found.max()))

        return update

    def _rebuild(self) -> None:
        """Nothing is kept besides the leaves."""


def _find(values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns where each row's running sum passes its targets, and how far into that entry.

    Whatever the rounding, it never finds an entry of 0 in a row that has a positive one.
    """
    starts = values.cumsum(1) - values
    is_candidate = (values > 0)[:, None] & (starts[:, None] <= targets[..., None])
    places = (is_candidate * torch.arange(values.shape[1], device=values.device)).amax(2)
    return places, targets - starts.gather(1, places)


def priorities_for(ring: Ring, alpha: float) -> Priorities:
    if gpu_of(ring.device) is None:
        return TreePriorities(ring, alpha)
    return TorchPriorities(ring, alpha)
