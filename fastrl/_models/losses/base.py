"""What a network needs of a loss in order to train on it."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fastrl._models.distributions import Tensors
from fastrl._models.optim import as_stats
from fastrl._utils.extension import core
from fastrl.ops._adam import Stats


class Loss(ABC):
    """A function of a network's outputs and of a minibatch's recorded fields.

    A new loss needs only the three properties and `evaluate`, written in torch: every kind of
    network then trains on it. `compile` and `gradients` are optional, faster paths.
    """

    @property
    @abstractmethod
    def stat_names(self) -> tuple[str, ...]:
        """The metric name of the loss, followed by those of its statistics."""

    @property
    @abstractmethod
    def heads(self) -> tuple[str, ...]:
        """The names of the network outputs that the loss reads."""

    @property
    @abstractmethod
    def fields(self) -> tuple[str, ...]:
        """The names of the buffer fields that the loss reads."""

    @abstractmethod
    def evaluate(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        """Returns the loss, and a vector of its statistics."""

    def compile(
        self, network: core.Network, inputs: Tensor, order: Tensor, fields: Tensors
    ) -> core.NetworkLoss | None:
        """The same loss in C++, fused with a native network's passes, or None if there is none.

        `inputs` and `fields` hold all samples, and minibatches are ranges of `order`.
        """
        return None

    def without_standardizing(self) -> tuple[Loss, tuple[str, ...]]:
        """This loss without its standardisation of minibatches, and the fields that it concerns.

        With several ranks, the caller standardises those fields over all of them.
        """
        return self, ()

    def gradients(self, outputs: Tensors, batch: Tensors) -> tuple[Tensors, Stats]:
        """Returns the loss's gradient for each output, and the values of `stat_names`."""
        # These are copies, since a user's loss may keep them, and a CUDA graph reuses its outputs.
        leaves = {head: out.detach().clone().requires_grad_() for head, out in outputs.items()}
        with torch.enable_grad():
            loss, stats = self.evaluate(leaves, batch)
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return dict(zip(leaves, gradients, strict=True)), join_stats(loss.detach(), stats)

    def measure(self, outputs: Tensors, batch: Tensors) -> Stats:
        """Returns the values of `stat_names`, without a gradient."""
        return join_stats(*self.evaluate(outputs, batch))


def join_stats(loss: Tensor, stats: Tensor) -> Stats:
    return as_stats(torch.cat([loss[None], stats]))
