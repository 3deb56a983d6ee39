"""The minibatch loop that trains a network on a rollout."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastrl._buffers.rollout import Batch, shuffle
from fastrl._config.base import AgentSettings
from fastrl._config.schedules import Coefficient, value_at
from fastrl._distributed.base import Communicator
from fastrl._models.backend import Backend
from fastrl._models.losses.base import Loss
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
from fastrl._utils.state_dict import StateDict, Stateful, with_prefix
from fastrl.ops._adam import Stats

Wrapper = Callable[[ComputeGradients, Tensor], ComputeGradients]
"""Adds work to each minibatch. It also gets the sample indices that minibatches are ranges of."""


def measure(
    network: Network, loss: Loss, batch: Batch, comm: Communicator, *, differentiate: bool = False
) -> PendingMetrics:
    """The loss's statistics over the whole batch. With `differentiate`, it also sets the network's
    gradient.
    """
    gradients = network.gradients if differentiate else network.gradients[:0]
    on_this_rank = network.bind_loss(loss, batch.buffer, batch.indices, differentiate=differentiate)
    on_all_ranks = mean_over_ranks(on_this_rank, gradients, len(loss.stat_names), comm)
    return pending_stats(loss.stat_names, on_all_ranks(0, len(batch.indices)))


def _allowing_one_sample(
    compute_gradients: ComputeGradients, module: nn.Module
) -> ComputeGradients:
    """Batch normalisation refuses to train on one value for each channel, which has no variance.

    So on a minibatch of one sample, such a layer uses its running statistics instead.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]
    if not layers:
        return compute_gradients
    paused: list[nn.Module] = []

    def pause_if_needed(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training and inputs[0].numel() == inputs[0].shape[1]:
            paused.append(layer.eval())

    def compute(start: int, stop: int) -> Stats:
        if stop - start > 1:
            return compute_gradients(start, stop)
        hooks = [layer.register_forward_pre_hook(pause_if_needed) for layer in layers]
        try:
            return compute_gradients(start, stop)
        finally:
            for hook in hooks:
                hook.remove()
            while paused:
                paused.pop().train()

    return compute


class Minibatches(Stateful):
    """Cuts a batch into shuffled minibatches. The count of shuffles so far seeds the next one."""

    def __init__(self, seed: int, comm: Communicator) -> None:
        self.key, self._comm = stream_key(seed, RngStream.SHUFFLING, comm.rank), comm
        # A torch op takes tens of microseconds after the kernels have emptied the caches.
        self.shuffles = np.zeros((), np.int64)
        self._order: Tensor | None = None

    def state_dict(self) -> StateDict:
        return StateDict(shared={"shuffles": torch.from_numpy(self.shuffles)})

    def shuffle(self, indices: Tensor, network: Network, batch: Batch) -> None:
        """Shuffles sample indices in place. For a recurrent network, it moves whole sequences."""
        self.shuffles += 1
        step = int(self.shuffles)
        continues = network.sequence_mask(batch.buffer["observations"].flatten(0, 1))
        if continues is None:
            shuffle(indices, self.key, step)
            return
        new_places = torch.arange(len(indices) + 1, device=indices.device)
        shuffle(new_places, self.key, step)
        sequence_numbers = (~continues[indices]).cumsum(0)
        indices.copy_(indices[new_places[sequence_numbers].argsort(stable=True)])

    def gradients(
        self, network: Network, plan: UpdatePlan, wrapper: Wrapper | None = None
    ) -> Generator[tuple[Stats, bool], None, None]:
        """Sets the network's gradient for each minibatch in turn. The caller takes the step.

        It yields the minibatch's statistics, and whether the minibatch ends an epoch.
        """
        loss, batch, size, epochs, _ = plan
        comm, order = self._comm, self._copy_of(batch.indices)
        standardized: tuple[str, ...] = ()
        if comm.size > 1:
            loss, standardized = loss.without_standardizing()
        bounds = self._bounds(order.numel(), size)
        on_this_rank = network.bind_loss(loss, batch.buffer, order)
        if any(stop - start == 1 for start, stop in pairwise(bounds)):
            on_this_rank = _allowing_one_sample(on_this_rank, network.module)
        compute_gradients = mean_over_ranks(
            on_this_rank, network.gradients, len(loss.stat_names), comm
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

    def _copy_of(self, indices: Tensor) -> Tensor:
        """It reuses the last copy's memory if that fits, so that a network can stay bound to it."""
        if self._order is None or self._order.shape != indices.shape:
            self._order = torch.empty_like(indices)
        return self._order.copy_(indices)

    def _bounds(self, samples: int, size: int | None) -> list[int]:
        """Where each minibatch starts, and the last one ends.

        All ranks must take as many steps, so a rank with fewer samples has smaller minibatches.
        """
        most = self._comm.largest(samples)
        return [start * samples // most for start in (*range(0, most, size or most), most)]


class TrainState(Stateful):
    """A network with its optimiser. Its state is the optimiser's, under the prefix `name`."""

    def __init__(
        self,
        network: Network,
        name: str,
        settings: AgentSettings,
        backend: Backend,
        max_grad_norm: Coefficient | None = None,
    ) -> None:
        """`max_grad_norm`, if it is given, replaces that of the settings."""
        self._max_grad_norm = settings.max_grad_norm if max_grad_norm is None else max_grad_norm
        self.network, self._settings = network, settings
        self.optimizer = backend.optimizer(network.parameters, network.gradients, settings)
        self._tensors = {
            f"{name}.steps": self.optimizer.steps,
            **with_prefix(f"{name}.mean.", network.by_name(self.optimizer.means)),
            **with_prefix(f"{name}.square.", network.by_name(self.optimizer.squares)),
        }

    def state_dict(self) -> StateDict:
        return StateDict(shared=dict(self._tensors))

    def rule(self, learning_rate: float, progress: float) -> StepRule:
        """A rule with that learning rate, and the clipping and weight decay at `progress`."""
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
        if plan.between_epochs is None:
            self._take_steps(minibatches, plan, wrapper, after_step)
        else:
            for epoch in range(1, plan.epochs + 1):
                self._take_steps(minibatches, plan._replace(epochs=1), wrapper, after_step)
                if epoch == plan.epochs or self.optimizer.has_reached_kl_limit():
                    break
                plan.between_epochs()
        return self.optimizer.metrics(plan.loss.stat_names)

    def _take_steps(
        self,
        minibatches: Minibatches,
        plan: UpdatePlan,
        wrapper: Wrapper | None,
        after_step: Callable[[], None] | None,
    ) -> None:
        if wrapper or after_step or not self._fit_fused(minibatches, plan):
            with closing(minibatches.gradients(self.network, plan, wrapper)) as gradients:
                for stats, ends_epoch in gradients:
                    if not self.optimizer.step(stats, ends_epoch):
                        break
                    if after_step:
                        after_step()

    def _fit_fused(self, minibatches: Minibatches, plan: UpdatePlan) -> bool:
        """Has the network run the whole loop in compiled code. Returns whether it could."""
        first = int(minibatches.shuffles) + 1
        shuffles = self.network.run_fused_update(plan, self.optimizer, minibatches.key, first)
        if shuffles:
            minibatches.shuffles += shuffles
        return shuffles is not None
