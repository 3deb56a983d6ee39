"""The conjugate gradient method (Hestenes and Stiefel 1952)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._comm.base import Communicator
from fastrl._gpu.device import read

# Of the residual's norm to the target's. The products are float32, so less would be noise.
_TOLERANCE = 1e-5


class Solution(NamedTuple):
    x: Tensor
    curvature: float
    """x . A x, or 0 if no iteration could be made."""
    iterations: int


def dot(first: Tensor, second: Tensor) -> float:
    return float(read(first @ second))


def conjugate_gradient(
    multiply: Callable[[Tensor], Tensor], target: Tensor, most: int, comm: Communicator
) -> Solution:
    """Approaches A x = target. It stops before a direction along which A is not positive."""
    x, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    error = dot(target, target)
    enough, curvature = _TOLERANCE**2 * error, 0.0
    for iterations in range(most):
        product = multiply(direction)
        along = dot(direction, product)
        # Ranks may round differently, and must still stop together.
        if not comm.vote(0 < along < math.inf):
            return Solution(x, curvature, iterations)
        length = error / along
        x.add_(direction, alpha=length)
        residual.sub_(product, alpha=length)
        curvature += length * error
        earlier, error = error, dot(residual, residual)
        if not comm.vote(error > enough):
            return Solution(x, curvature, iterations + 1)
        direction.mul_(error / earlier).add_(residual)
    return Solution(x, curvature, most)
