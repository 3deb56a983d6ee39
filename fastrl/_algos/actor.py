"""What the on-policy algorithms do alike with an actor."""

import math

from torch import Tensor

from fastrl._algos.descent import Number
from fastrl._penalties import Anchor, Bounds
from fastrl._policy import Policy
from fastrl._rollout import Batch
from fastrl._settings.on_policy import OnPolicySettings

_UNIT_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


def penalized_bounds(policy: Policy, settings: OnPolicySettings) -> Bounds | None:
    is_on = policy.distribution.gaussian and settings.bounds_loss_coef != 0
    return Bounds.of(policy.actions, policy.device) if is_on else None


def anchor_tables(anchor: Anchor, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The inputs and the outputs of a forward pass that fills the anchor's fields."""
    tables = {name: batch.buffer[name].flatten(0, 1) for name in ("observations", *anchor.fields)}
    return tables["observations"], anchor.outputs(tables)


def anchor_at_present(policy: Policy, anchor: Anchor, batch: Batch) -> None:
    if count := len(batch.rows):
        policy.actor.bind_forward_on(*anchor_tables(anchor, batch), batch.rows)(0, count)


def spread(policy: Policy, entropy: Number) -> dict[str, Number]:
    """The metric std. Where that depends on the state, it is the geometric mean."""
    if (log_std := policy.actor.module.log_std) is not None:
        return {"std": log_std.detach().exp().mean()}
    if policy.actions.segments:  # The entropy is not the Gaussian's alone.
        return {}
    mean = entropy / policy.distribution.size - _UNIT_NORMAL_ENTROPY
    return {"std": mean.exp() if isinstance(mean, Tensor) else math.exp(min(mean, 700))}
