"""Rollout storage, and the rollout that a collector hands to an on-policy algorithm."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._config.fields import COUNT, NATURAL
from fastrl._utils.errors import FastRLError, suggest
from fastrl._utils.extension import core
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._device import gpu_of, require_memory_on
from fastrl.ops._library import dense
from fastrl.ops._rollout import GATHER, shuffle_on_device

Fields = Mapping[str, tuple[Sequence[int], torch.dtype]]
_CACHE_LINE = 64
CPU = torch.device("cpu")


def allocate(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device = CPU
) -> Tensor:
    """Zeros. On the CPU torch cannot resize them, so that the core may hold on to their address."""
    if device != CPU:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.zeros(size + _CACHE_LINE, np.uint8))
    start = -memory.data_ptr() % _CACHE_LINE
    return memory[start : start + size].view(dtype).view(tuple(shape)).detach()


def shuffle(rows: Tensor, key: int, step: int) -> None:
    """Permutes int64 row numbers in place, in a way that (key, step) decides."""
    (core.shuffle if rows.is_cpu else shuffle_on_device)(rows, key, step)


def row_bytes(fields: Fields) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in fields.values())


def checked_fields(fields: Any) -> Fields:
    if not isinstance(fields, Mapping) or not fields:
        raise FastRLError("fields must map at least one name to a (shape, dtype) pair")
    checked = {}
    for name, spec in fields.items():
        match spec:
            case [[*shape], torch.dtype() as dtype]:
                checked[name] = ([COUNT.parse(f"each size of {name}", n) for n in shape], dtype)
            case _:
                raise FastRLError(f"field {name} must be a (shape, torch dtype) pair, not {spec!r}")
    return checked


def checked_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (TypeError, RuntimeError, AssertionError, ImportError) as error:
        raise FastRLError(f"device {device!r} cannot be used: {error}") from None


def require_tensors(state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping) or not all(map(torch.is_tensor, state_dict.values())):
        raise FastRLError("state_dict must map names to tensors")


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        # torch takes no negative strides, and warns of arrays that are read-only.
        return torch.from_numpy(np.require(value, requirements=("C", "W")))
    except (TypeError, ValueError) as error:
        raise FastRLError(f"{name} is not an array of numbers: {error}") from None


class RolloutBuffer:
    """Named, time-major fields of [n_steps, n_envs, *shape], allocated once on `device`.

    `fields` maps each name to its (shape, dtype). `buffer[name]` is the field's own memory, to
    read or write. A row is one step of one environment, numbered step * n_envs + env.
    """

    def __init__(
        self,
        n_steps: int,
        n_envs: int,
        fields: Fields,
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        self.n_steps: int = COUNT.parse("n_steps", n_steps)
        self.n_envs: int = COUNT.parse("n_envs", n_envs)
        fields = checked_fields(fields)
        self._device = checked_device(device)
        self._gpu = gpu_of(self._device)
        require_memory_on(
            self._device,
            self.n_steps * self.n_envs * row_bytes(fields),
            f"a rollout of {self.n_steps:,} steps by {self.n_envs:,} environments",
        )
        self._fields = {
            name: allocate((self.n_steps, self.n_envs, *shape), dtype, self._device)
            for name, (shape, dtype) in fields.items()
        }
        self._shuffle_key = stream_key(NATURAL.parse("seed", seed), RngStream.SHUFFLING)
        self._shuffles = 0

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._fields:
            raise FastRLError(f"the buffer has no field {name!r}{suggest(str(name), self._fields)}")
        return self._fields[name]

    def record(self, step: int, /, **values: Any) -> None:
        """Copies one step of the named fields, each a tensor or array of [n_envs, *shape]."""
        if not isinstance(step, int | np.integer) or not 0 <= step < self.n_steps:
            raise FastRLError(f"step must be from 0 to {self.n_steps - 1}, not {step!r}")
        for name, value in values.items():
            field, tensor = self[name], as_tensor(name, value)
            if not torch.can_cast(tensor.dtype, field.dtype):
                raise FastRLError(f"{name} holds {field.dtype}, which cannot take {tensor.dtype}")
            if tensor.is_meta:
                raise FastRLError(f"{name} is on the meta device and has no values")
            if self._gpu is None:
                core.record(field, step, dense(tensor.to("cpu", field.dtype)), name)
                torch.autograd.graph.increment_version(field)
            elif tensor.shape == field.shape[1:]:
                field[step].copy_(tensor)
            else:
                wanted, found = list(field.shape[1:]), list(tensor.shape)
                raise FastRLError(f"{name} must have shape {wanted}, not {found}")

    def gather(self, rows: Tensor, names: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Copies of the given rows of the named fields, or of all fields."""
        rows = as_tensor("rows", rows).contiguous()
        tables = {n: self[n].flatten(0, 1) for n in (self._fields if names is None else names)}
        if self._gpu is not None:
            gathered = GATHER(self._gpu, list(tables.values()), self._rows_on_device(rows))
            return dict(zip(tables, gathered, strict=True))
        batch = {}
        for name, table in tables.items():
            batch[name] = table.new_empty((rows.numel(), *table.shape[1:]))
            core.gather(table, rows, batch[name], torch.get_num_threads())
        return batch

    def _rows_on_device(self, rows: Tensor) -> Tensor:
        """Rows that are there already are not read, and those outside the buffer give NaN."""
        if rows.dtype != torch.int64 or rows.ndim != 1:
            raise FastRLError(
                f"rows must be a vector of int64, not {rows.dtype} of {list(rows.shape)}"
            )
        size = self.n_steps * self.n_envs
        if rows.is_cpu and (outside := rows[(rows < 0) | (rows >= size)]).numel():
            raise FastRLError(f"row {int(outside[0])} is outside the {size} rows")
        return rows.to(self._device)

    def minibatches(
        self, batch_size: int, valid: Tensor | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """One pass over the rows in a new random order; the last minibatch may be smaller.

        `valid`, booleans of [n_steps, n_envs], leaves out the rows where it is false.
        """
        size = COUNT.parse("batch_size", batch_size)
        shape = (self.n_steps, self.n_envs)
        keep = as_tensor("valid", np.ones(shape, bool) if valid is None else valid)
        if keep.shape != shape or keep.dtype != torch.bool:
            raise FastRLError(
                f"valid must be booleans of shape {list(shape)},"
                f" not {keep.dtype} of {list(keep.shape)}"
            )
        order = keep.reshape(-1).nonzero()[:, 0].contiguous().to(self._device)
        shuffle(order, self._shuffle_key, self._shuffles)
        self._shuffles += 1
        return (self.gather(order[start : start + size]) for start in range(0, len(order), size))


@dataclass(frozen=True)
class Batch:
    buffer: RolloutBuffer
    indices: Tensor
    """The rows that are transitions. The others only reset an environment."""


@dataclass(frozen=True)
class Rollout(Batch):
    """observations (raw), actions (unclipped), log_probs, rewards, terminated, truncated, valid."""

    last_observations: Tensor
    """What the last step produced."""
    truncated_indices: Tensor
    """Where a time limit cut an episode that had not terminated."""
    final_observations: Tensor
    """What each of `truncated_indices` produced, before the reset."""
    earlier_lengths: Tensor | None
    """If its episodes carry on from the rollout before, the steps that each had taken."""
