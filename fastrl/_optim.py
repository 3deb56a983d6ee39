"""Averaging over ranks, clipping and Adam, on one flat buffer of parameters."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._comm.base import ALONE, Communicator
from fastrl._compiled import core
from fastrl._errors import RunError
from fastrl._gpu.adam import ADAM
from fastrl._gpu.device import gpu_of

Accumulate = Callable[[int, int], Any]
"""From a range of rows to their statistics: floats on the host, and a tensor on a device."""

_BETAS = (0.9, 0.999)
_EPSILON = 1e-5


def diverged(norm: float) -> RunError:
    return RunError(
        f"training diverged: the gradient's norm is {norm}, so this step was not taken."
        " Lower learning_rate, or scale large inputs with normalize_obs or normalize_reward"
    )


class Adam:
    """Adam with decoupled weight decay. The caller fills `gradients`, and may set the rates."""

    def __init__(
        self, parameters: Tensor, gradients: Tensor, threads: int, comm: Communicator = ALONE
    ) -> None:
        self.learning_rate: Any = 0.0
        self.max_grad_norm = math.inf
        self.weight_decay = 0.0
        self.means = torch.zeros_like(parameters)
        self.squares = torch.zeros_like(parameters)
        self.steps = parameters.new_zeros((), dtype=torch.int64)
        self.gpu = gpu_of(parameters.device)
        self.halted = parameters.new_zeros((), dtype=torch.bool)
        """While it is set, a device skips the steps. A gradient that is not finite sets it."""
        self._gradients, self.comm = gradients, comm
        self._state = (parameters, gradients, self.means, self.squares, self.steps)
        if self.gpu is None:
            self._compiled = core.Adam(*self._state, *_BETAS, _EPSILON, threads)

    def over_ranks(self, accumulate: Accumulate, stat_count: int) -> Accumulate:
        """Makes its gradient and statistics the means over all ranks' rows, in one all-reduce.

        A rank may have no rows.
        """
        if self.comm.size == 1:
            return accumulate
        size, comm = len(self._gradients), self.comm
        message = self._gradients.new_empty(size + stat_count + 1)
        # On arrays this small, NumPy takes a third of torch's time.
        library: Any = np if self.gpu is None else torch
        gradients, whole = (library.asarray(tensor) for tensor in (self._gradients, message))
        weighted, stats, all_rows = whole[:size], whole[size:-1], whole[-1:]

        def accumulate_over_ranks(start: int, stop: int) -> Any:
            if rows := stop - start:
                own = accumulate(start, stop)
                with np.errstate(all="ignore"):  # The step reports what is not finite.
                    library.multiply(own, rows, out=stats)
                    library.multiply(gradients, rows, out=weighted)
                all_rows[:] = rows
            else:
                message.zero_()
            comm.sum_gradient(whole)
            library.divide(weighted, all_rows, out=gradients)
            means = stats / all_rows
            return means.tolist() if self.gpu is None else means.double()

        return accumulate_over_ranks

    def step(self) -> Any:
        """Returns the gradient's norm before clipping. On a device that is a tensor."""
        rates = (self.learning_rate, self.max_grad_norm, self.weight_decay)
        if self.gpu is not None:
            return ADAM(self.gpu, (*self._state, self.halted), (*_BETAS, _EPSILON, *rates))
        if not math.isfinite(norm := self._compiled.step(*rates)):
            raise diverged(norm)
        return norm
