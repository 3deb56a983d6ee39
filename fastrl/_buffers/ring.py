"""Replay memory's tensors, and adding and drawing. csrc/replay/ring.h has the layout."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, allocate, row_bytes
from fastrl._utils.extension import core
from fastrl.ops._device import gpu_of, read, require_memory_on
from fastrl.ops._replay import DRAW, Copies, add_step

# A slot's code and its reward.
_BYTES_PER_SLOT = 8
_POOL_GROWTH = 1.25


class Steps(NamedTuple):
    """Time-major: [steps, envs], and for the fields and observations, [steps, envs, width]."""

    fields: Mapping[str, Tensor]
    next_observations: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor


class Drawn(NamedTuple):
    """The tables of csrc/replay's Draw, each [length, batch]."""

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
    """A field's rows, or next_observations, go to `target`, [rows, width], from that column on."""

    name: str
    target: Tensor
    column: int = 0


Draw = Callable[[int, Sequence[float]], None]
"""Takes the step of the generator, and (gamma, the rewards' shift, their scale, their clip)."""


class Ring:
    """`fields` begin with the observations. Each environment keeps `slack` older transitions
    besides its share of `capacity`, so that an earlier state can still be stored.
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
        """`copies` says how many processes of this machine make one."""
        self.fields, self.device, self._gpu = fields, device, gpu_of(device)
        self.envs, self.capacity, self.slack = envs, -(-capacity // envs), slack
        self.slots = self.capacity + slack + 1
        rows = envs * self.slots
        size = rows * (row_bytes(fields) + _BYTES_PER_SLOT)
        what = f"a replay buffer of {capacity:,} transitions"
        copies = copies if self._gpu is None else 1
        require_memory_on(
            device, copies * size, what + f" on each of {copies} ranks" * (copies > 1)
        )
        self.tables = {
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
        self.pool = (self.tables["observations"][:0], free_places, free_count)
        """The final observations, a stack of their free places, and its height."""
        self._grow_pool()

    def __len__(self) -> int:
        return int(read(self.starts[-1]))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.tables.values(), *self.state, *self.pool))

    def clear(self) -> None:
        for tensor in (self.counts, self.starts, self.codes):
            tensor.zero_()
        _, free_places, free_count = self.pool
        torch.arange(len(free_places), out=free_places)
        free_count.fill_(len(free_places))

    def _grow_pool(self) -> None:
        """How many episodes end is not known beforehand, so this part is not preallocated."""
        finals, free_places, free_count = self.pool
        old, free = len(finals), int(read(free_count))
        size = int(old * _POOL_GROWTH) + self.envs
        require_memory_on(
            self.device,
            size * finals.shape[1] * finals.dtype.itemsize,
            f"the final observations of {size:,} episodes in a replay buffer",
        )
        larger = allocate((size, finals.shape[1]), finals.dtype, self.device)
        places = allocate((size,), torch.int32, self.device)
        larger[:old], places[:free] = finals, free_places[:free]
        places[free : free + size - old] = torch.arange(old, size, device=self.device)
        self.pool = (larger, places, free_count.clone().add_(size - old))

    def bind_add(self, steps: Steps) -> Callable[[], None]:
        """A function that adds what `steps` then hold."""
        fields = [(table, steps.fields[name]) for name, table in self.tables.items()]
        count, outcome = len(steps.rewards), steps[1:]
        pool, adder = None, None

        def add_on_the_host() -> None:
            nonlocal pool, adder
            done = 0
            while True:
                if adder is None or pool is not self.pool:
                    pool = self.pool
                    adder = core.ReplayAdder(self.state, self.capacity, self.pool, fields, outcome)
                if (done := adder.run(done)) == count:
                    return
                self._grow_pool()

        def add_on_a_device() -> None:
            for step in range(count):
                if read(self.pool[2]) < self.envs:
                    self._grow_pool()
                own = [(table, values[step].to(self.device)) for table, values in fields]
                add_step(
                    self.state,
                    self.capacity,
                    self.pool,
                    own,
                    [x[step].to(self.device) for x in outcome],
                )

        return add_on_the_host if self._gpu is None else add_on_a_device

    def bind_draw(self, drawn: Drawn, copies: Sequence[Copy], n_steps: int, key: int) -> Draw:
        """The ring must not be empty when it runs."""
        gpu, pool, bound = self._gpu, None, None

        def arguments() -> tuple[Any, ...]:
            tables = self.tables | {"next_observations": self.tables["observations"]}
            wanted: Copies = [
                (
                    tables[name],
                    self.pool[0] if name == "next_observations" else None,
                    target,
                    column,
                )
                for name, target, column in copies
            ]
            return self.state, self.capacity, n_steps, key, drawn, wanted

        def draw(step: int, coefficients: Sequence[float]) -> None:
            nonlocal pool, bound
            if gpu is not None:
                DRAW(gpu, *arguments(), step, coefficients)
                return
            if bound is None or pool is not self.pool:
                pool, bound = self.pool, core.ReplayDraw(*arguments())
            bound.run(step, coefficients)

        return draw
