"""The ring buffer that stores replay transitions. csrc/replay/ring.h describes its layout.

A transition's next observation is normally the observation in the following slot. Where it is not,
as at the end of an episode, it is kept in a separate pool of final observations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, allocate, row_bytes
from fastrl._utils.extension import core
from fastrl.ops._device import Gpu, gpu_of, read, require_memory_on
from fastrl.ops._replay import Copies, bind_add_on, bind_draw

# A slot has a float32 reward, and an int32 code with its flags and its place in the pool.
_BYTES_PER_SLOT = 8
_POOL_GROWTH = 1.25
# A GPU's pool keeps room for this many steps that each end every episode, so that the host seldom
# has to wait for the device to count the free places.
_MOST_STEPS_OF_HEADROOM = 256


class Steps(NamedTuple):
    """Steps to add. Fields and observations are `[steps, envs, width]`, others `[steps, envs]`."""

    fields: Mapping[str, Tensor]
    next_observations: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor


class Drawn(NamedTuple):
    """The outputs of sampling, each `[length, batch]`. See `Draw` in csrc/replay/ring.h."""

    rows: Tensor
    next_rows: Tensor
    rewards: Tensor
    discounts: Tensor
    terminated: Tensor
    truncated: Tensor
    continues: Tensor
    valid: Tensor

    @classmethod
    def empty(cls, length: int, batch: int, device: torch.device) -> "Drawn":
        dtypes = [torch.int64] * 2 + [torch.float32] * 2 + [torch.bool] * 4
        return cls(*(allocate((length, batch), dtype, device) for dtype in dtypes))


class Copy(NamedTuple):
    """Asks for the sampled values of a field, or of `next_observations`, to be copied.

    They are written to `target`, of shape `[samples, width]`, starting at `column`.
    """

    name: str
    target: Tensor
    column: int = 0


Draw = Callable[[int, Sequence[float]], None]
"""Samples a batch, given the generator's step and `(gamma, reward shift, scale, clip)`."""


class Ring:
    """A ring of transitions for each environment instance. The first field is the observations.

    Each instance keeps `slack` older transitions besides its share of `capacity`, so that the
    ring's content at an earlier time can still be saved.
    """

    def __init__(
        self,
        capacity: int,
        envs: int,
        fields: Fields,
        device: torch.device,
        slack: int = 0,
        copies: int = 1,
    ) -> None:
        """`copies` is the number of ranks on this machine that each allocate such a ring."""
        self.fields, self.device, self._gpu = fields, device, gpu_of(device)
        self.envs, self.capacity, self.slack = envs, -(-capacity // envs), slack
        self.slots = self.capacity + slack + 1
        rows = envs * self.slots
        size = rows * (row_bytes(fields) + _BYTES_PER_SLOT)
        what = f"a replay buffer of {capacity:,} transitions"
        if self._gpu is None and copies > 1:
            size, what = copies * size, f"{what} on each of {copies} ranks"
        require_memory_on(device, size, what)
        self.storage = {
            name: allocate((rows, math.prod(shape)), dtype, device)
            for name, (shape, dtype) in fields.items()
        }
        self.counts, self.starts = (allocate((n,), torch.int64, device) for n in (envs, envs + 1))
        self.codes, self.rewards = (
            allocate((rows,), t, device) for t in (torch.int32, torch.float32)
        )
        self.state = (self.counts, self.starts, self.codes, self.rewards)
        free_places = allocate((0,), torch.int32, device)
        free_count = allocate((), torch.int64, device)
        self.replace_pool(self.storage["observations"][:0], free_places, free_count)
        self._grow_pool(envs)

    def __len__(self) -> int:
        return int(read(self.starts[-1]))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.storage.values(), *self.state, *self.pool))

    def clear(self) -> None:
        for tensor in (self.counts, self.starts, self.codes):
            tensor.zero_()
        _, free_places, free_count = self.pool
        torch.arange(len(free_places), out=free_places)
        free_count.fill_(len(free_places))

    def replace_pool(self, finals: Tensor, free_places: Tensor, free_count: Tensor) -> None:
        """Replaces the final observations, the stack of free places, and that stack's height."""
        self.pool = (finals, free_places, free_count)
        """The final observations, a stack of their free places, and its height."""
        self._known_free = 0

    def _grow_pool(self, least: int) -> None:
        """The number of episodes is not known in advance, so the pool grows on demand."""
        finals, free_places, free_count = self.pool
        old, free = len(finals), int(read(free_count))
        size = int(old * _POOL_GROWTH) + least
        require_memory_on(
            self.device,
            size * finals.shape[1] * finals.dtype.itemsize,
            f"the final observations of {size:,} episodes in a replay buffer",
        )
        larger = allocate((size, finals.shape[1]), finals.dtype, self.device)
        places = allocate((size,), torch.int32, self.device)
        larger[:old], places[:free] = finals, free_places[:free]
        places[free : free + size - old] = torch.arange(old, size, device=self.device)
        self.replace_pool(larger, places, free_count.clone().add_(size - old))

    def _reserve_places(self) -> None:
        """Ensures a free place in the pool for each instance's next step. It seldom waits."""
        if self._known_free < self.envs:
            wanted = self.envs * min(_MOST_STEPS_OF_HEADROOM, self.capacity // 8 + 1)
            if (free := int(read(self.pool[2]))) < wanted:
                self._grow_pool(wanted - free)
            self._known_free = max(free, wanted)
        self._known_free -= self.envs

    def bind_add(self, steps: Steps) -> Callable[[], None]:
        """Returns a function that adds the current content of `steps`, from any device."""
        if self._gpu is not None:
            return self._bind_add_on(self._gpu, steps)
        fields = [(tensor, steps.fields[name]) for name, tensor in self.storage.items()]
        count, outcome = len(steps.rewards), steps[1:]
        pool, adder = None, None

        def add() -> None:
            nonlocal pool, adder
            done = 0
            while True:
                if adder is None or pool is not self.pool:
                    pool = self.pool
                    adder = core.ReplayAdder(self.state, self.capacity, self.pool, fields, outcome)
                if (done := adder.run(done)) == count:
                    return
                self._grow_pool(self.envs)

        return add

    def _bind_add_on(self, gpu: Gpu, steps: Steps) -> Callable[[], None]:
        given = [*(steps.fields[name] for name in self.storage), *steps[1:]]
        on_device = [tensor.to(self.device).contiguous() for tensor in given]
        uploads = [pair for pair in zip(on_device, given, strict=True) if pair[0] is not pair[1]]
        fields = list(zip(self.storage.values(), on_device, strict=False))
        outcome = on_device[len(fields) :]
        pool, add_step = None, None

        def add() -> None:
            nonlocal pool, add_step
            for target, source in uploads:
                target.copy_(source)
            for step in range(len(steps.rewards)):
                self._reserve_places()
                if add_step is None or pool is not self.pool:
                    pool = self.pool
                    add_step = bind_add_on(gpu, self.state, self.capacity, pool, fields, outcome)
                add_step(step)

        return add

    def bind_draw(
        self,
        drawn: Drawn,
        copies: Sequence[Copy],
        n_steps: int,
        key: int,
        choices: Tensor | None = None,
    ) -> Draw:
        """Returns a function that samples into `drawn` and `copies`. It needs a non-empty ring.

        With `choices`, it takes the transitions that those number, instead of random ones.
        """
        sources = self.storage | {"next_observations": self.storage["observations"]}
        pool, bound = None, None

        def draw(step: int, coefficients: Sequence[float]) -> None:
            nonlocal pool, bound
            if bound is None or pool is not self.pool:
                pool = self.pool
                wanted: Copies = [
                    (
                        sources[name],
                        pool[0] if name == "next_observations" else None,
                        target,
                        column,
                    )
                    for name, target, column in copies
                ]
                bound = bind_draw(self.state, self.capacity, n_steps, key, drawn, wanted, choices)
            bound(step, coefficients)

        return draw
