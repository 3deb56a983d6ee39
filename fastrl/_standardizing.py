"""Advantages standardised over the rows of all ranks."""

import numpy as np
import torch
from torch import Tensor

from fastrl._comm.base import Communicator
from fastrl._compiled import core
from fastrl._gpu.device import gpu_of
from fastrl._storage import CPU


class MinibatchStandardizer:
    """Standardises a field in place, by each minibatch's mean and deviation over all ranks.

    The sums must pass through the host anyway, so a device's field is worked on there.
    """

    def __init__(self, field: Tensor, order: Tensor, bounds: list[int], comm: Communicator) -> None:
        self._field, self._order, self._comm = field, order, comm
        self._is_remote = gpu_of(field.device) is not None
        self._original = field.to(CPU, copy=True)
        self._host_field, self._host_order = (
            t.to(CPU, copy=self._is_remote) for t in (field, order)
        )
        self._sums = np.zeros((len(bounds) - 1, 4))
        self._compiled = core.MinibatchStandardizer(
            self._original, self._host_order, bounds, torch.from_numpy(self._sums), self._host_field
        )

    def apply(self) -> None:
        """For the order as it now stands, in one exchange."""
        if self._is_remote:
            self._host_order.copy_(self._order)
        self._compiled.add_up()
        self._comm.sum(self._sums)
        self._compiled.standardize()
        if self._is_remote:
            self._field.copy_(self._host_field)

    def close(self) -> None:
        self._field.copy_(self._original)
