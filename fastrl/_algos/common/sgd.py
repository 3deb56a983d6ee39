"""The minibatch loop that trains a network on a rollout."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import pairwise

import torch
from torch import Tensor

from fastrl._buffers.rollout import Batch, shuffle
from fastrl._config.base import AgentSettings
from fastrl._config.schedules import Coefficient, value_at
from fastrl._distributed.base import Communicator
from fastrl._models.backend import Backend
from fastrl._models.losses.ppo import Loss
from fastrl._models.networks.base import Network, UpdatePlan
from fastrl._models.normalizers import MinibatchStandardizer
from fastrl._models.optim import (
    ComputeGradients,
    PendingMetrics,
    StepRule,
    mean_over_ranks,
    pending_stats,
)
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._adam import Stats

Wrapper = Callable[[ComputeGradients, Tensor], ComputeGradients]
"""Adds work to each minibatch. It is given the order that the ranges refer to."""


def measure(
    network: Network,
    objective: Loss,
    batch: Batch,
    comm: Communicator,
    *,
    differentiate: bool = False,
) -> PendingMetrics:
    """The objective's statistics over the whole batch. If asked, it sets the gradient too."""
    names, gradients = objective.stat_names, network.gradients[: None if differentiate else 0]
    own = network.bind_loss(objective, batch.buffer, batch.indices, differentiate=differentiate)
    stats = mean_over_ranks(own, gradients, len(names), comm)(0, len(batch.indices))
    return pending_stats(names, stats)


class Minibatches:
    def __init__(self, seed: int, comm: Communicator) -> None:
        self.key, self._comm = stream_key(seed, RngStream.SHUFFLING, comm.rank), comm
        self.shuffles = torch.zeros((), dtype=torch.int64, device="cpu")
        self._order: Tensor | None = None

    def shuffle(self, rows: Tensor, network: Network, batch: Batch) -> None:
        """For a recurrent network, whole sequences move."""
        step = int(self.shuffles.add_(1))
        if (
            sequence_mask := network.sequence_mask(batch.buffer["observations"].flatten(0, 1))
        ) is None:
            shuffle(rows, self.key, step)
            return
        shuffle(places := torch.arange(len(rows) + 1, device=rows.device), self.key, step)
        rows.copy_(rows[places[(~sequence_mask[rows]).cumsum(0)].argsort(stable=True)])

    def gradients(
        self, network: Network, plan: UpdatePlan, wrapper: Wrapper | None = None
    ) -> Generator[tuple[Stats, bool], None, None]:
        """Sets the network's gradient for each minibatch in turn. The caller takes the step.

        Yields the statistics, and whether the minibatch ends an epoch.
        """
        objective, batch, size, epochs = plan
        comm, order = self._comm, self._copy_of(batch.indices)
        standardized: tuple[str, ...] = ()
        if comm.size > 1:
            objective, standardized = objective.without_standardizing()
        bounds = self._bounds(len(order), size)
        compute_gradients = network.bind_loss(objective, batch.buffer, order)
        compute_gradients = mean_over_ranks(
            compute_gradients, network.gradients, len(objective.stat_names), comm
        )
        if wrapper is not None:
            compute_gradients = wrapper(compute_gradients, order)
        fields = (batch.buffer[name].view(-1) for name in standardized)
        standardizers = [MinibatchStandardizer(field, order, bounds, comm) for field in fields]
        try:
            for _ in range(epochs):
                if len(bounds) > 2:
                    self.shuffle(order, network, batch)
                for standardizer in standardizers:
                    standardizer.apply()
                for count, (start, stop) in enumerate(pairwise(bounds), 1):
                    yield compute_gradients(start, stop), count == len(bounds) - 1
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


class TrainState:
    """A network with its optimiser."""

    def __init__(
        self,
        network: Network,
        settings: AgentSettings,
        backend: Backend,
        max_grad_norm: Coefficient | None = None,
    ) -> None:
        """A `max_grad_norm` replaces that of the settings."""
        self._max_grad_norm = settings.max_grad_norm if max_grad_norm is None else max_grad_norm
        self.network, self._settings = network, settings
        self.optimizer = backend.optimizer(network.parameters, network.gradients, settings)

    def rule(self, learning_rate: float, progress: float) -> StepRule:
        """That learning rate, with the settings' clipping and weight decay at `progress`."""
        max_grad_norm = value_at(self._max_grad_norm, progress)
        weight_decay = value_at(self._settings.weight_decay, progress)
        return StepRule(
            learning_rate, math.inf if max_grad_norm is None else max_grad_norm, weight_decay
        )

    def fit(
        self,
        minibatches: Minibatches,
        plan: UpdatePlan,
        rule: StepRule,
        wrapper: Wrapper | None = None,
        after_step: Callable[[], None] | None = None,
    ) -> PendingMetrics:
        """Takes a step on each minibatch, until the epochs are done or the rule stops it."""
        self.optimizer.begin(rule)
        if wrapper or after_step or not self._fit_fused(minibatches, plan):
            with closing(minibatches.gradients(self.network, plan, wrapper)) as gradients:
                for stats, ends_epoch in gradients:
                    if not self.optimizer.step(stats, ends_epoch):
                        break
                    if after_step:
                        after_step()
        return self.optimizer.metrics(plan.objective.stat_names)

    def _fit_fused(self, minibatches: Minibatches, plan: UpdatePlan) -> bool:
        """Returns whether the network could run the loop above by itself."""
        first = int(minibatches.shuffles) + 1
        shuffles = self.network.run_fused_update(plan, self.optimizer, minibatches.key, first)
        if shuffles:
            minibatches.shuffles += shuffles
        return shuffles is not None

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        optimizer = self.optimizer
        tensors = {f"{prefix}.steps": optimizer.steps}
        for moment, flat in (("mean", optimizer.means), ("square", optimizer.squares)):
            tensors |= {f"{prefix}.{moment}.{n}": v for n, v in self.network.by_name(flat).items()}
        return tensors
