"""The steps of one update. The host decides as it goes; a device decides for itself, and reports
once at the end. So an algorithm treats statistics as numbers that it can compare, but not read.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._models.optim import Adam, diverged
from fastrl.ops._adam import SKIPPED
from fastrl.ops._device import read

Number = Any
"""A float or a bool on the host, and a tensor of one on a device."""


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


class Descent:
    def __init__(self, optimizer: Adam) -> None:
        self._optimizer = optimizer
        self._stats: list[Any] = []
        self._norms: list[Any] = []

    @property
    def is_running(self) -> Number:
        return True

    @property
    def has_notes(self) -> bool:
        return bool(self._stats)

    def number(self, value: Number) -> Number:
        return float(value)

    def note(self, stats: Sequence[Number]) -> None:
        # Flat, since thousands of small lists would keep the garbage collector busy.
        self._stats += stats

    def stop_if(self, condition: Number) -> bool:
        """If it holds, no later step is taken. Returns whether the caller may leave its loop."""
        return bool(condition)

    def may_hold(self, condition: Number) -> bool:
        """False only if it is known not to."""
        return bool(condition)

    def step(self) -> None:
        self._norms.append(self._optimizer.step())

    def metrics(self, stat_names: Sequence[str]) -> dict[str, Number]:
        """Means up to the minibatch that stopped it."""
        stats, norm, steps = self._means(len(stat_names))
        return {
            **dict(zip(stat_names, stats, strict=True)),
            "grad_norm": norm,
            "gradient_steps": steps,
        }

    def _means(self, count: int) -> tuple[Sequence[Number], Number, Number]:
        steps = len(self._norms)
        columns = (self._stats[first::count] for first in range(count))
        means = [sum(column) / len(column) for column in columns]
        return means, sum(self._norms) / max(steps, 1), steps


class _DeviceDescent(Descent):
    def __init__(self, optimizer: Adam) -> None:
        super().__init__(optimizer)
        self._halted = optimizer.halted.zero_()

    @property
    def is_running(self) -> Tensor:
        return ~self._halted

    def number(self, value: Number) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return self._halted.new_full((), value, dtype=torch.float64)

    def note(self, stats: Sequence[Number]) -> None:
        self._stats.append(stats)

    def stop_if(self, condition: Number) -> bool:
        self._halted |= condition
        # Ranks wait at each step anyway, and must leave with any that is on a CPU.
        return self._optimizer.comm.size > 1 and bool(read(condition))

    def may_hold(self, condition: Number) -> bool:
        return self._optimizer.comm.size == 1 or bool(read(condition))

    def _means(self, count: int) -> tuple[Sequence[Number], Number, Number]:
        stats = torch.stack(self._stats).double()
        norms = torch.stack(self._norms or [self.number(SKIPPED)])
        taken = norms != SKIPPED
        steps = taken.sum()
        counted = torch.arange(len(stats), device=stats.device) <= steps
        means = stats.where(counted[:, None], 0).sum(0) / counted.sum()
        return means.unbind(), norms.where(taken, 0).sum() / steps.clamp(min=1), steps


def begin_descent(optimizer: Adam) -> Descent:
    return Descent(optimizer) if optimizer.gpu is None else _DeviceDescent(optimizer)


def settled(metrics: Mapping[str, Number]) -> Metrics:
    """As Python's numbers, in one read. Raises if a device met a gradient that is not finite."""
    tensors = {name: value for name, value in metrics.items() if isinstance(value, Tensor)}
    numbers = dict(metrics)
    values = read(torch.stack([t.double() for t in tensors.values()])).tolist() if tensors else []
    for (name, tensor), value in zip(tensors.items(), values, strict=True):
        numbers[name] = value if tensor.is_floating_point() else int(value)
        if name.endswith("grad_norm") and not math.isfinite(value):
            raise diverged(value)
    return numbers
