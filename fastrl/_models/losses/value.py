"""The loss of a critic that has an optimiser of its own."""

from dataclasses import dataclass

from torch import Tensor

from fastrl._models.distributions import Tensors
from fastrl._models.losses.base import Loss, join_stats
from fastrl._utils.extension import core
from fastrl.ops._adam import Stats
from fastrl.ops._ppo_loss import value_loss_with_gradient


@dataclass(frozen=True)
class ValueLoss(Loss):
    """coefficient * mean((V - returns)^2), over the samples and the components of V.

    With `clip_range`, V is first clipped to within that distance of the recorded `values`.
    """

    coefficient: float
    clip_range: float | None = None

    @property
    def stat_names(self) -> tuple[str, ...]:
        return ("loss", "value_loss")

    @property
    def heads(self) -> tuple[str, ...]:
        return ("value",)

    @property
    def fields(self) -> tuple[str, ...]:
        return ("returns",) if self.clip_range is None else ("returns", "values")

    def evaluate(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        values = outputs["value"].view_as(batch["returns"])
        if self.clip_range is not None:
            old_values = batch["values"]
            values = old_values + (values - old_values).clamp(-self.clip_range, self.clip_range)
        error = (values - batch["returns"]).square().mean()
        return self.coefficient * error, error.detach()[None]

    def gradients(self, outputs: Tensors, batch: Tensors) -> tuple[Tensors, Stats]:
        values, returns = outputs["value"].detach(), batch["returns"]
        loss, error, gradient = value_loss_with_gradient(
            values.view_as(returns), returns, batch.get("values"), self.clip_range, self.coefficient
        )
        return {"value": gradient.view_as(values)}, join_stats(loss, error[None])

    def compile(
        self, network: core.Network, inputs: Tensor, order: Tensor, fields: Tensors
    ) -> core.NetworkLoss:
        targets = fields["returns"], fields.get("values")
        return core.NetworkValueLoss(
            network, inputs, order, *targets, self.clip_range, self.coefficient
        )
