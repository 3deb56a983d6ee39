"""The loss of DQN, QR-DQN and TQC, and of any critic whose samples have priorities."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl._models.distributions import Tensors
from fastrl._models.losses.base import Loss
from fastrl._utils.extension import core


@dataclass(frozen=True, eq=False)
class QuantileLoss(Loss):
    """The quantile Huber loss (Dabney et al. 2018), for N quantiles z_i and M targets y_j:

        a sample's loss = sum_i mean_j |t_i - [y_j < z_i]| * huber(y_j - z_i)
        loss            = coefficient * mean(a sample's weight * its loss)

    The level of quantile i is t_i = (i + 1/2) / N. With one quantile, the sum is half of the Huber
    loss, and if `huber_limit` is infinite as well, it is a quarter of the squared error.

    The targets are the field `returns`. A sample's Q is the mean of its quantiles, and its TD error
    is the mean of its targets minus that.
    """

    quantiles: int
    coefficient: float
    huber_limit: float = 1.0
    has_actions: bool = False
    """Whether the network gives [quantiles, actions], of which the field `actions` picks one."""
    td_errors: Tensor | None = None
    """For prioritised replay. It receives each sample's absolute TD error, and the samples are
    weighted by the field `weights`. A minibatch must then be the whole buffer, in order.
    """

    @property
    def stat_names(self) -> tuple[str, ...]:
        return ("loss", "value_loss", "q_mean")

    @property
    def heads(self) -> tuple[str, ...]:
        return ("value",)

    @property
    def fields(self) -> tuple[str, ...]:
        names = ["returns", "actions"] if self.has_actions else ["returns"]
        if self.td_errors is not None:
            names.append("weights")
        return tuple(names)

    def evaluate(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        quantiles, count = outputs["value"], self.quantiles
        targets = batch["returns"].view(len(quantiles), -1)
        if self.has_actions:
            taken = batch["actions"].view(-1, 1, 1).expand(-1, count, 1)
            quantiles = quantiles.unflatten(1, (count, -1)).gather(2, taken)[:, :, 0]
        errors = targets[:, None, :] - quantiles[:, :, None]  # [samples, N, M]
        bounded = errors.clamp(-self.huber_limit, self.huber_limit)
        levels = (torch.arange(count, device=errors.device)[:, None] + 0.5) / count
        slopes = torch.where(errors < 0, 1 - levels, levels) * bounded
        losses = (slopes * (errors - 0.5 * bounded)).mean(2).sum(1)

        q = quantiles.detach().mean(1)
        td_errors = targets.mean(1) - q
        if self.td_errors is not None:
            torch.abs(td_errors, out=self.td_errors)
            losses = losses * batch["weights"]
        return self.coefficient * losses.mean(), torch.stack([td_errors.square().mean(), q.mean()])

    def compile(
        self, network: core.Network, inputs: Tensor, order: Tensor, fields: Tensors
    ) -> core.NetworkLoss:
        return core.NetworkQuantileLoss(
            network,
            inputs,
            order,
            fields["returns"].view(len(inputs), -1),
            fields.get("actions"),
            fields.get("weights"),
            self.td_errors,
            self.quantiles,
            self.coefficient,
            self.huber_limit,
        )
