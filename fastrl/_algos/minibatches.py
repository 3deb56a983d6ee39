"""The way of an update through a batch's rows. A minibatch has rows of every rank."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastrl._comm.base import Communicator
from fastrl._gradient_mean import Accumulate, over_ranks
from fastrl._nets.base import Network
from fastrl._objectives import Objective
from fastrl._rollout import Batch
from fastrl._seeds import Purpose, stream_key
from fastrl._standardizing import MinibatchStandardizer
from fastrl._storage import shuffle

Wrapper = Callable[[Accumulate, Tensor], Accumulate]
"""Adds work to each minibatch. It is given the order that the ranges refer to."""


def measure(
    network: Network,
    objective: Objective,
    batch: Batch,
    comm: Communicator,
    *,
    differentiate: bool = False,
) -> dict[str, Any]:
    """The objective's statistics over the whole batch. If asked, it sets the gradient too."""
    names, gradients = objective.stat_names, network.gradients[: None if differentiate else 0]
    own = network.bind_objective(objective, batch.buffer, batch.rows, differentiate=differentiate)
    stats = over_ranks(own, gradients, len(names), comm)(0, len(batch.rows))
    return dict(zip(names, stats, strict=True))


class Minibatches:
    def __init__(self, seed: int, comm: Communicator) -> None:
        self._key, self._comm = stream_key(seed, Purpose.SHUFFLING, comm.rank), comm
        self.shuffles = torch.zeros((), dtype=torch.int64, device="cpu")
        self._order: Tensor | None = None

    def shuffle(self, rows: Tensor, network: Network, batch: Batch) -> None:
        """For a recurrent network, whole sequences move."""
        step = int(self.shuffles.add_(1))
        if (links := network.links(batch.buffer["observations"].flatten(0, 1))) is None:
            shuffle(rows, self._key, step)
            return
        shuffle(places := torch.arange(len(rows) + 1, device=rows.device), self._key, step)
        rows.copy_(rows[places[(~links[rows]).cumsum(0)].argsort(stable=True)])

    def gradients(
        self,
        network: Network,
        objective: Objective,
        batch: Batch,
        size: int | None,
        epochs: int,
        wrapper: Wrapper | None = None,
    ) -> Iterator[tuple[Any, bool]]:
        """Sets the network's gradient for each minibatch in turn. The caller takes the step.

        Yields the statistics, and whether the minibatch ends an epoch.
        """
        comm, order = self._comm, self._copy_of(batch.rows)
        standardized: tuple[str, ...] = ()
        if comm.size > 1:
            objective, standardized = objective.without_standardizing()
        bounds = self._bounds(len(order), size)
        accumulate = network.bind_objective(objective, batch.buffer, order)
        accumulate = over_ranks(accumulate, network.gradients, len(objective.stat_names), comm)
        if wrapper is not None:
            accumulate = wrapper(accumulate, order)
        fields = (batch.buffer[name].view(-1) for name in standardized)
        standardizers = [MinibatchStandardizer(field, order, bounds, comm) for field in fields]
        try:
            for _ in range(epochs):
                if len(bounds) > 2:
                    self.shuffle(order, network, batch)
                for standardizer in standardizers:
                    standardizer.apply()
                for count, (start, stop) in enumerate(pairwise(bounds), 1):
                    yield accumulate(start, stop), count == len(bounds) - 1
        finally:
            for standardizer in standardizers:
                standardizer.close()

    def _copy_of(self, rows: Tensor) -> Tensor:
        """In the same memory as the last time if it fits, so that a network can stay bound."""
        if self._order is None or self._order.shape != rows.shape:
            self._order = torch.empty_like(rows)
        return self._order.copy_(rows)

    def _bounds(self, rows: int, size: int | None) -> list[int]:
        """A rank with fewer rows than another spreads them over as many minibatches."""
        most = self._comm.largest(rows)
        return [start * rows // most for start in (*range(0, most, size or most), most)]
