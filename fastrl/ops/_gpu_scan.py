"""The scans' CUDA kernels, and what they are checked on: both of their shapes, in both dtypes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastrl._gpu.device import Kernel
from fastrl.ops import reference


def _rollouts(rng: np.random.Generator) -> Iterator[tuple[Any, Any]]:
    for shape in ((11, 150), (140, 3)):
        for dtype in (np.float32, np.float64):
            yield rng.standard_normal((5, *shape)).astype(dtype), rng.random((2, *shape)) < 0.05


def _sum_into(x: Any, gamma: float, dones: Any, out: Any) -> None:
    out.copy_(reference.discount_cumsum(x, gamma, dones))


def _gae_into(*arguments: Any) -> None:
    inputs: tuple[Any, ...] = (*arguments[:-2], arguments[-2:])
    reference.gae(*inputs)


def _weighted_sum_into(x: Any, factors: Any, out: Any) -> None:
    out.copy_(x)
    for t in reversed(range(len(x) - 1)):
        out[t].addcmul_(factors[t], out[t + 1])


DISCOUNT_CUMSUM = Kernel(
    "discount_cumsum",
    lambda module, stream, *arguments: module.discount_cumsum(*arguments, stream),
    _sum_into,
    lambda rng: ((x[0], 0.9, flags[0], x[1]) for x, flags in _rollouts(rng)),
)
GAE = Kernel(
    "gae",
    lambda module, stream, *arguments: module.gae(*arguments, stream),
    _gae_into,
    lambda rng: ((*x[:3], *flags, 0.99, 0.9, *x[3:]) for x, flags in _rollouts(rng)),
)
WEIGHTED_CUMSUM = Kernel(
    "weighted_cumsum",
    lambda module, stream, *arguments: module.weighted_cumsum(*arguments, stream),
    _weighted_sum_into,
    lambda rng: ((x[0], np.tanh(x[1]), x[2]) for x, _ in _rollouts(rng) if x.dtype == np.float32),
)
