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
from fastrl.ops._device import gpu_of, read, require_memory_on
from fastrl.ops._library import dense
from fastrl.ops._rollout import GATHER, shuffle_on_device

Fields = Mapping[str, tuple[Sequence[int], torch.dtype]]
_CACHE_LINE = 64
CPU = torch.device("cpu")


def allocate(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device = CPU
) -> Tensor:
    """Returns zeros. On the CPU torch cannot resize them, so the core may keep their address."""
    if device != CPU:
        return torch.zeros(tuple(shape), dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    memory = torch.from_numpy(np.zeros(size + _CACHE_LINE, np.uint8))
    start = -memory.data_ptr() % _CACHE_LINE
    return memory[start : start + size].view(dtype).view(tuple(shape)).detach()


def shuffle(rows: Tensor, key: int, step: int) -> None:
    """Permutes int64 sample indices in place. `key` and `step` decide the permutation."""
    if rows.is_cpu:
        core.shuffle(rows, key, step)
    else:
        shuffle_on_device(rows, key, step)


def row_bytes(fields: Fields) -> int:
    """The number of bytes that one sample of all the fields takes."""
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


def is_any_set(flags: Tensor) -> bool:
    """On a GPU, this waits until the flags have been written."""
    return bool(read(flags).any())


class RolloutBuffer:
    """A buffer of named, time-major tensors for one rollout, which it allocates once.

    `buffer[name]` returns a field's tensor, of shape `[n_steps, n_envs, *shape]`, to read or to
    write in place. A sample is one step of one environment instance, and its index is
    `step * n_envs + env`.

    Args:
        n_steps: the number of steps that each environment instance takes in a rollout.
        n_envs: the number of environment instances.
        fields: maps each field's name to the `(shape, dtype)` of one sample's value.
        seed: the seed of the random order of `minibatches`.
        device: where the tensors are stored.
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
        """The number of steps that each environment instance takes in a rollout."""
        self.n_envs: int = COUNT.parse("n_envs", n_envs)
        """The number of environment instances."""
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
        """Copies one step of some fields into the buffer.

        Args:
            step: the index of the step, from 0 to `n_steps - 1`.
            values: for each field to write, a tensor or an array of shape `[n_envs, *shape]`.
        """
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
        """Returns copies of some samples, as a dict of tensors of shape `[len(rows), *shape]`.

        Args:
            rows: the samples' indices, as an int64 vector. Indices that are on a GPU are not
                checked, and the kernel gives NaN for one that is out of range.
            names: the fields to return. By default, it returns all of them.
        """
        rows = as_tensor("rows", rows).contiguous()
        fields = {n: self[n].flatten(0, 1) for n in (self._fields if names is None else names)}
        if self._gpu is not None:
            gathered = GATHER(self._gpu, list(fields.values()), self._rows_on_device(rows))
            return dict(zip(fields, gathered, strict=True))
        batch = {}
        for name, field in fields.items():
            batch[name] = field.new_empty((rows.numel(), *field.shape[1:]))
            core.gather(field, rows, batch[name], torch.get_num_threads())
        return batch

    def _rows_on_device(self, rows: Tensor) -> Tensor:
        """Only indices on the CPU are checked, since reading others would wait for the GPU."""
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
        """Yields one pass over the samples in a new random order, as dicts like `gather`'s.

        Args:
            batch_size: the number of samples in a minibatch. The last one may have fewer.
            valid: booleans of shape `[n_steps, n_envs]`. Samples where it is false are left out.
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
    """The indices of the samples that are transitions. The others only reset an environment."""


@dataclass(frozen=True)
class Rollout(Batch):
    """What a collector returns. Its buffer has the fields `observations` (not normalised),
    `actions` (not clipped), `log_probs`, `rewards`, `terminated`, `truncated` and `valid`.
    """

    last_observations: Tensor
    """The observations that the last step produced."""
    truncated_indices: Tensor
    """The indices of the samples whose episode was truncated and did not terminate."""
    final_observations: Tensor
    """The observation that each of `truncated_indices` produced, before the reset."""
    earlier_lengths: Tensor | None
    """If the episodes continue from the previous rollout, the steps that each had taken by then."""
    values: Tensor | None = None
    """The critic's outputs for `observations`, if the collector got them along with the policy."""
