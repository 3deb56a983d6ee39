"""The way of an update through a rollout's rows. A minibatch has rows of every rank."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from fastrl._comm.base import Communicator
from fastrl._nets.base import Network
from fastrl._normalize import MinibatchStandardizer
from fastrl._objectives import Objective
from fastrl._optim import Adam
from fastrl._rollout import Rollout
from fastrl._seeds import Purpose, stream_key
from fastrl._storage import shuffle


class Minibatch(NamedTuple):
    stats: Any
    ends_epoch: bool


class Minibatches:
    def __init__(self, seed: int, batch_size: int | None, comm: Communicator) -> None:
        self._key = stream_key(seed, Purpose.SHUFFLING, comm.rank)
        self._batch_size, self._comm = batch_size, comm
        self.shuffles = torch.zeros((), dtype=torch.int64, device="cpu")

    def gradients(
        self, network: Network, optimizer: Adam, objective: Objective, rollout: Rollout, epochs: int
    ) -> Iterator[Minibatch]:
        """Sets the network's gradient for each minibatch in turn. The caller takes the step."""
        standardized: tuple[str, ...] = ()
        if self._comm.size > 1:
            objective, standardized = objective.without_standardizing()
        order = rollout.rows.clone()
        bounds = self._bounds(len(order))
        accumulate = network.bind_objective(objective, rollout.buffer, order)
        accumulate = optimizer.over_ranks(accumulate, len(objective.stat_names))
        with ExitStack() as stack:
            fields = (rollout.buffer[name].view(-1) for name in standardized)
            standardizers = [MinibatchStandardizer(f, order, bounds, self._comm) for f in fields]
            for standardizer in standardizers:
                stack.callback(standardizer.close)
            for _ in range(epochs):
                if len(bounds) > 2:
                    shuffle(order, self._key, int(self.shuffles.add_(1)))
                for standardizer in standardizers:
                    standardizer.apply()
                for count, (start, stop) in enumerate(pairwise(bounds), 1):
                    yield Minibatch(accumulate(start, stop), ends_epoch=count == len(bounds) - 1)

    def _bounds(self, rows: int) -> list[int]:
        """A rank with fewer rows than another spreads them over as many minibatches."""
        most = self._comm.reduce(rows, max)
        return [start * rows // most for start in (*range(0, most, self._batch_size or most), most)]
