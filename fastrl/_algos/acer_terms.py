"""ACER's equations (Wang et al. 2016), for tables of [steps, sequences] or [..., actions]."""

import torch
from torch import Tensor

from fastrl.ops._scan import weighted_cumsum


def retrace(
    rewards: Tensor,
    discounts: Tensor,
    continues: Tensor,
    values: Tensor,
    next_values: Tensor,
    ratios: Tensor,
) -> Tensor:
    """Q_ret[t] = r[t] + discount[t] * (V[t + 1] + min(1, ratio[t + 1]) * (Q_ret - Q)[t + 1]).

    Args:
        discounts: 0 after a termination.
        continues: step t + 1 begins where step t ended. Otherwise V alone stands for the rest.
        values: Q of the action that was taken.
        next_values: V of the observation that step t produced.
        ratios: that action's probability, over its probability when it was taken.
    """
    errors = rewards + discounts * next_values - values
    factors = discounts * continues * ratios.clamp(max=1).roll(-1, 0)
    return values + weighted_cumsum(errors.float(), factors.float())


def policy_ascent(
    log_probs: Tensor,
    behaviour: Tensor,
    taken: Tensor,
    values: Tensor,
    targets: Tensor,
    importance_clip: float,
    ent_coef: float,
) -> Tensor:
    """The objective's gradient g in the probabilities p, times p, which keeps it finite.

    The taken action counts with its importance ratio, truncated, and the Retrace `targets`. What
    the truncation takes off comes back from every action, with the critic's `values`. `taken` is
    one-hot, and `behaviour` has the log-probabilities of the policy that acted.
    """
    probs = log_probs.exp()
    baseline = (probs * values).sum(-1, keepdim=True)
    ratios = (log_probs - behaviour).exp().clamp(max=importance_clip)
    sampled = taken * ratios * (targets[..., None] - baseline)
    correction = (probs - importance_clip * behaviour.exp()).relu() * (values - baseline)
    return sampled + correction - ent_coef * probs * (log_probs + 1)


def within_trust_region(
    ascent: Tensor, log_probs: Tensor, average: Tensor, limit: float
) -> tuple[Tensor, Tensor]:
    """The nearest z to g with k . z <= limit, where k = -average / p is the gradient of the KL from
    the average policy: z = g - max(0, (k . g - limit) / |k|^2) k. Both are times p.

    Also returns which rows it changed.
    """
    inverse = (-log_probs).exp()
    k = -average.exp() * inverse
    excess = ((k * ascent * inverse).sum(-1, keepdim=True) - limit).relu()
    return ascent + excess / (k * k).sum(-1, keepdim=True) * average.exp(), excess[..., 0] > 0


def through_softmax(ascent: Tensor, log_probs: Tensor) -> Tensor:
    """From a gradient in the probabilities, times them, to that in the logits."""
    return torch.addcmul(ascent, log_probs.exp(), ascent.sum(-1, keepdim=True), value=-1)
