"""Averages a gradient over the ranks, clips it and takes Adam's step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrl._distributed.base import ALONE, Communicator
from fastrl._utils.errors import RunError
from fastrl._utils.extension import core
from fastrl.ops._adam import ADAM
from fastrl.ops._device import gpu_of

Accumulate = Callable[[int, int], Any]
"""From a range of rows to their statistics: floats on the host, and a tensor on a device."""


class _GradientMean:
    """The core's GradientMean, for a device."""

    def __init__(self, gradients: Tensor, message: Tensor) -> None:
        self._gradients, size = gradients, len(gradients)
        self._weighted, self._stats, self._rows = message[:size], message[size:-1], message[-1]

    def pack(self, rows: int, stats: Any, /) -> None:
        torch.mul(self._gradients, rows, out=self._weighted)
        if len(stats):
            torch.mul(stats, rows, out=self._stats)
        self._rows.fill_(rows)

    def unpack(self) -> Tensor:
        torch.div(self._weighted, self._rows, out=self._gradients)
        return (self._stats / self._rows).double()


def over_ranks(
    accumulate: Accumulate, gradients: Tensor, stat_count: int, comm: Communicator
) -> Accumulate:
    """Makes its gradient and statistics the means over all ranks' rows, in one all-reduce.

    A rank may have no rows.
    """
    if comm.size == 1:
        return accumulate
    on_host = gpu_of(gradients.device) is None
    message = gradients.new_empty(len(gradients) + stat_count + 1)
    mean: Any = (core.GradientMean if on_host else _GradientMean)(gradients, message)
    sent = message.numpy() if on_host else message

    def accumulate_over_ranks(start: int, stop: int) -> Any:
        if start < stop:
            mean.pack(stop - start, accumulate(start, stop))
        else:
            message.zero_()
        comm.sum_gradient(sent)
        return mean.unpack()

    return accumulate_over_ranks


_BETAS = (0.9, 0.999)
_EPSILON = 1e-5
_RMS_PROP_BETAS = (0.0, 0.99)


def diverged(norm: float) -> RunError:
    return RunError(
        f"training diverged: the gradient's norm is {norm}, so this step was not taken."
        " Lower learning_rate, or scale large inputs with normalize_obs or normalize_reward"
    )


class Adam:
    """Adam with decoupled weight decay. The caller fills `gradients`, and may set the rates.

    With `rms_prop_epsilon` it is RMSprop: Adam without momentum or bias correction.
    """

    def __init__(
        self,
        parameters: Tensor,
        gradients: Tensor,
        threads: int,
        comm: Communicator = ALONE,
        rms_prop_epsilon: float | None = None,
        epsilon: float = _EPSILON,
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
        self.comm, self._corrects_bias = comm, rms_prop_epsilon is None
        self._constants = (
            (*_BETAS, epsilon) if rms_prop_epsilon is None else (*_RMS_PROP_BETAS, rms_prop_epsilon)
        )
        self._state = (parameters, gradients, self.means, self.squares, self.steps)
        if self.gpu is None:
            self._compiled = core.Adam(*self._state, *self._constants, self._corrects_bias, threads)

    def step(self) -> Any:
        """Returns the gradient's norm before clipping. On a device that is a tensor."""
        rates = (self.learning_rate, self.max_grad_norm, self.weight_decay)
        if self.gpu is not None:
            return ADAM(
                self.gpu,
                (*self._state, self.halted),
                (*self._constants, *rates, self._corrects_bias),
            )
        if not math.isfinite(norm := self._compiled.step(*rates)):
            raise diverged(norm)
        return norm
