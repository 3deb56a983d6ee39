"""Averaging over ranks, clipping and Adam, on one flat buffer of parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._comm.base import ALONE, Communicator
from fastrl._compiled import core
from fastrl._errors import RunError

Accumulate = Callable[[int, int], Sequence[float]]

_BETAS = (0.9, 0.999)
_EPSILON = 1e-5
_NORM_EPSILON = 1e-6


class Adam:
    """Adam with decoupled weight decay. The caller fills `gradients`, and may set the rates."""

    def __init__(
        self, parameters: Tensor, gradients: Tensor, threads: int, comm: Communicator = ALONE
    ) -> None:
        self.learning_rate = 0.0
        self.max_grad_norm = math.inf
        self.weight_decay = 0.0
        self.means = torch.zeros_like(parameters)
        self.squares = torch.zeros_like(parameters)
        self.steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self._parameters, self._gradients, self._comm = parameters, gradients, comm
        self._step = self._step_with_torch
        if parameters.is_cpu:
            state = (self.means, self.squares, self.steps)
            self._step = core.Adam(parameters, gradients, *state, *_BETAS, _EPSILON, threads).step

    def over_ranks(self, accumulate: Accumulate, stat_count: int) -> Accumulate:
        """Makes its gradient and statistics the means over all ranks' rows, in one all-reduce.

        A rank may have no rows.
        """
        if self._comm.size == 1:
            return accumulate
        size, comm = len(self._gradients), self._comm
        message = self._gradients.new_empty(size + stat_count + 1)
        # On arrays this small, NumPy takes a third of torch's time.
        library: Any = np if message.is_cpu else torch
        gradients, whole = (library.asarray(tensor) for tensor in (self._gradients, message))
        weighted, tail = whole[:size], whole[size:]

        def accumulate_over_ranks(start: int, stop: int) -> Sequence[float]:
            if rows := stop - start:
                stats = [rows * stat for stat in accumulate(start, stop)]
                with np.errstate(all="ignore"):  # The step reports what is not finite.
                    tail[:] = library.asarray([*stats, rows])
                    library.multiply(gradients, rows, out=weighted)
            else:
                message.zero_()
            comm.sum_gradient(whole)
            *sums, all_rows = tail.tolist()
            library.divide(weighted, all_rows, out=gradients)
            return [total / all_rows for total in sums]

        return accumulate_over_ranks

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        norm = self._step(self.learning_rate, self.max_grad_norm, self.weight_decay)
        if not math.isfinite(norm):
            raise RunError(
                f"training diverged: the gradient's norm is {norm}, so this step was not taken."
                " Lower learning_rate, or scale large inputs with normalize_obs or normalize_reward"
            )
        return norm

    def _step_with_torch(self, learning_rate: float, max_norm: float, decay: float, /) -> float:
        """The kernel's twin, for devices that have none."""
        norm = float(torch.linalg.vector_norm(self._gradients, dtype=torch.float64))
        if not math.isfinite(norm):
            return norm
        gradients = self._gradients * min(1.0, max_norm / (norm + _NORM_EPSILON))
        count = int(self.steps.add_(1))
        means = self.means.lerp_(gradients, 1 - _BETAS[0]) / (1 - _BETAS[0] ** count)
        squares = self.squares.lerp_(gradients.square(), 1 - _BETAS[1]) / (1 - _BETAS[1] ** count)
        self._parameters.mul_(1 - learning_rate * decay)
        self._parameters.addcdiv_(means, squares.sqrt() + _EPSILON, value=-learning_rate)
        return norm
