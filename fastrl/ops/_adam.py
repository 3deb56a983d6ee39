"""Clipping and an Adam step, which the device itself skips once `halted` is set."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops._device import Kernel

SKIPPED = -1.0
"""The norm of a step that was not taken because of `halted`."""
_NORM_EPSILON = 1e-6


def _launch(module: Any, stream: int, state: Sequence[Tensor], settings: Sequence[Any]) -> Tensor:
    rate = settings[3] if isinstance(settings[3], Tensor) else None
    numbers = [0.0 if value is rate else value for value in settings]
    norm, scratch = (state[0].new_empty(s, dtype=torch.float64) for s in ((), module.SCRATCH_SIZE))
    module.adam(*state, numbers, rate, norm, scratch, stream)
    return norm


def _twin(state: Sequence[Tensor], settings: Sequence[Any]) -> Tensor:
    parameters, gradients, means, squares, steps, halted = state
    beta1, beta2, epsilon, rate, max_norm, decay, corrects_bias = settings
    norm: Tensor = torch.linalg.vector_norm(gradients, dtype=torch.float64)
    norm = norm.masked_fill(halted, SKIPPED)
    halted |= ~norm.isfinite()
    steps += ~halted
    clipped = gradients * (max_norm / (norm + _NORM_EPSILON)).clamp(max=1)
    mean, square = means.lerp(clipped, 1 - beta1), squares.lerp(clipped.square(), 1 - beta2)
    first, second = (1 - corrects_bias * beta ** steps.double() for beta in (beta1, beta2))
    change = rate * (decay * parameters + mean / first / ((square / second).sqrt() + epsilon))
    for old, new in ((means, mean), (squares, square), (parameters, parameters - change)):
        old.copy_(old.where(halted, new))
    return norm


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    vectors = rng.random((4, 700), np.float32)
    for rate, halted in ((0.1, False), (np.array(0.2), False), (0.1, True)):
        yield (*vectors, np.array(3), np.array(halted)), (0.9, 0.999, 1e-5, rate, 5.0, 0.1, True)
    yield (*vectors, np.array(3), np.array(False)), (0.0, 0.99, 1e-5, 0.1, 5.0, 0.0, False)


ADAM = Kernel("Adam", _launch, _twin, _examples)
"""(state, settings), as Adam and AdamSettings in csrc have them, gives the gradient's norm."""
