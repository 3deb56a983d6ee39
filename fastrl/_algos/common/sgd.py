"""The minibatch loop that trains a network on a rollout."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastrl._algos.common.descent import Descent, Number, begin_descent
from fastrl._buffers.rollout import Batch, shuffle
from fastrl._config.base import AgentSettings
from fastrl._config.schedules import Coefficient, value_at
from fastrl._distributed.base import Communicator
from fastrl._models.losses.ppo import Objective
from fastrl._models.networks.base import Network
from fastrl._models.normalizers import MinibatchStandardizer
from fastrl._models.optim import Accumulate, Adam, over_ranks
from fastrl._utils.seeding import Purpose, stream_key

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


class Learner:
    def __init__(
        self,
        network: Network,
        settings: AgentSettings,
        threads: int,
        comm: Communicator,
        max_grad_norm: Coefficient | None = None,
    ) -> None:
        """A `max_grad_norm` replaces that of the settings."""
        self._max_grad_norm = settings.max_grad_norm if max_grad_norm is None else max_grad_norm
        self.network, self._settings = network, settings
        self.optimizer = Adam(
            network.parameters,
            network.gradients,
            threads,
            comm,
            settings.rms_prop_epsilon,
            settings.adam_epsilon,
        )

    def begin(self, learning_rate: Number, progress: float) -> Descent:
        self.set_rates(learning_rate, progress)
        return begin_descent(self.optimizer)

    def set_rates(self, learning_rate: Number, progress: float) -> None:
        optimizer = self.optimizer
        max_grad_norm = value_at(self._max_grad_norm, progress)
        optimizer.learning_rate = learning_rate
        optimizer.max_grad_norm = math.inf if max_grad_norm is None else max_grad_norm
        optimizer.weight_decay = value_at(self._settings.weight_decay, progress)

    def fit(
        self,
        minibatches: Minibatches,
        objective: Objective,
        batch: Batch,
        size: int | None,
        epochs: int,
        learning_rate: Number,
        progress: float,
    ) -> dict[str, Number]:
        """A step on each minibatch."""
        descent = self.begin(learning_rate, progress)
        for stats, _ in minibatches.gradients(self.network, objective, batch, size, epochs):
            descent.note(stats)
            descent.step()
        return descent.metrics(objective.stat_names)

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        optimizer = self.optimizer
        tensors = {f"{prefix}.steps": optimizer.steps}
        for moment, flat in (("mean", optimizer.means), ("square", optimizer.squares)):
            tensors |= {f"{prefix}.{moment}.{n}": v for n, v in self.network.by_name(flat).items()}
        return tensors
