"""A gradient and its statistics, averaged over the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrl._comm.base import Communicator
from fastrl._compiled import core
from fastrl._gpu.device import gpu_of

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
