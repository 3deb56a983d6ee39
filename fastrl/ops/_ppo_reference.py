"""PPO's loss in plain torch, and the signatures that the compiled ops share with it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastrl._utils.errors import FastRLError
from fastrl.ops._checks import PpoArguments, named_stats

_ADVANTAGE_EPSILON = 1e-8
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def _refuse(rows: Tensor, message: str) -> None:
    """Only where looking at values is free: elsewhere it would wait for the device."""
    if rows.is_cpu and not torch.compiler.is_compiling() and rows.any():
        raise FastRLError(message.format(row=int(rows.nonzero()[0, 0])))


def categorical_terms(
    logits: Tensor, actions: Tensor, masks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability and entropy."""
    _refuse((actions < 0) | (actions >= logits.shape[1]), "actions[{row}] is outside the logits")
    if masks is not None:
        _refuse(~masks.any(1), "action_masks[{row}] allows no action")
        _refuse(
            ~masks.gather(1, actions[:, None]), "actions[{row}] is one that action_masks forbids"
        )
        logits = logits.masked_fill(~masks, -math.inf)
    log_probs = logits.log_softmax(1)
    finite_log_probs = log_probs.masked_fill(log_probs == -math.inf, 0)
    return log_probs.gather(1, actions[:, None])[:, 0], -(log_probs.exp() * finite_log_probs).sum(1)


def gaussian_terms(mean: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    z = (actions - mean) * (-log_std).exp()
    log_prob = (-0.5 * z * z - log_std - HALF_LOG_TWO_PI).sum(1)
    return log_prob, (log_std + 0.5 + HALF_LOG_TWO_PI).sum(-1)


def policy_terms(
    policy: Tensor,
    log_std: Tensor | None,
    actions: Tensor,
    segments: Sequence[int] = (),
    masks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for any policy. With `segments`, an action's classes come before its values."""
    if not segments and log_std is None:
        return categorical_terms(policy, actions, masks)
    *logits, means = policy.split([*segments, policy.shape[1] - sum(segments)], 1)
    terms = [categorical_terms(part, actions[:, i].long(), None) for i, part in enumerate(logits)]
    if log_std is not None:
        terms.append(gaussian_terms(means, log_std, actions[:, len(segments) :]))
    log_probs, entropies = zip(*terms, strict=True)
    return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


def standardized(advantages: Tensor, shares: Tensor) -> Tensor:
    """By the unbiased spread. A single row has none, and is left as it is."""
    centred = advantages - advantages[shares.argmax()[None]]  # Makes a constant exactly zero.
    centred = centred - (shares * centred).sum()
    std = ((shares * centred * centred).sum() / (1 - (shares * shares).sum())).sqrt()
    return torch.where((shares > 0).sum() > 1, centred / (std + _ADVANTAGE_EPSILON), advantages)


def torch_ppo_loss(a: PpoArguments, segments: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """The loss, and the statistics in the order of STAT_NAMES."""
    leading = a.values if a.policy is None else a.policy
    assert leading is not None
    dtype = torch.promote_types(leading.dtype, torch.float32)
    weights = leading.new_ones(len(leading)) if a.weights is None else a.weights.detach()
    _refuse(~weights.isfinite() | (weights < 0), "weights[{row}] must be finite and not negative")
    counted = weights > 0
    shares = torch.where(counted, weights.to(dtype) / weights.to(dtype).sum(), 0)

    def rows(tensor: Tensor | None, filler: int = 0) -> Tensor:
        """Rows of weight zero may hold anything, even NaN, so they are replaced."""
        assert tensor is not None
        if a.weights is not None:
            tensor = tensor.masked_fill(
                ~(counted if tensor.ndim == 1 else counted[:, None]), filler
            )
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def mean(per_row: Tensor) -> Tensor:
        return (shares * per_row).sum()

    policy_loss = value_loss = entropy = approx_kl = clip_fraction = shares.new_zeros(())
    if a.policy is not None:
        actions = rows(a.actions).detach()
        masks = None if a.action_masks is None else rows(a.action_masks, filler=1)
        log_std = None if a.log_std is None else rows(a.log_std.expand(len(a.policy), -1))
        log_probs, entropies = policy_terms(rows(a.policy), log_std, actions, segments, masks)
        advantages = rows(a.advantages).detach()
        if a.normalize_advantage:
            advantages = standardized(advantages, shares)
        log_ratio = log_probs - rows(a.old_log_probs).detach()
        ratio = log_ratio.exp()
        bounded = ratio.clamp(1 - a.clip_range, 1 + a.clip_range)
        policy_loss = -mean(torch.minimum(ratio * advantages, bounded * advantages))
        entropy = mean(entropies)
        approx_kl = mean(log_ratio.expm1() - log_ratio)
        clip_fraction = mean(bounded != ratio)
    if a.values is not None:
        values = rows(a.values)
        if a.clip_range_vf is not None:
            old_values = rows(a.old_values).detach()
            values = old_values + (values - old_values).clamp(-a.clip_range_vf, a.clip_range_vf)
        squares = (values - rows(a.returns).detach()).square()
        value_loss = mean(squares if squares.ndim == 1 else squares.mean(1))

    loss = policy_loss + a.vf_coef * value_loss - a.ent_coef * entropy
    stats = torch.stack([policy_loss, value_loss, entropy, approx_kl, clip_fraction]).detach()
    return loss.to(leading.dtype), stats.to(leading.dtype)


class PpoLosses:
    """`evaluate(arguments, gaussian)` checks, and returns the loss and the vector of statistics."""

    def __init__(self, evaluate: Callable[[PpoArguments, bool], tuple[Tensor, Tensor]]) -> None:
        self._evaluate = evaluate

    def ppo_loss_categorical(
        self,
        logits: Tensor,
        values: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        returns: Tensor,
        *,
        clip_range: float = 0.2,
        vf_coef: float = 0.5,
        ent_coef: float = 0.0,
        normalize_advantage: bool = True,
        old_values: Tensor | None = None,
        clip_range_vf: float | None = None,
        action_masks: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """PPO's loss (Schulman et al. 2017) for discrete actions, and its statistics.

        With r = exp(log_prob(actions) - old_log_probs), and means over the rows:

            loss = -mean(min(r A, clip(r, 1 - clip_range, 1 + clip_range) A))
                   + vf_coef * mean((values - returns)^2) - ent_coef * mean(entropy)

        It is differentiable in `logits` and `values`; the other tensors are constants.

        Args:
            logits: [..., A]. The tensors that follow have the shape of its leading dimensions.
            normalize_advantage: A = (advantages - mean) / (unbiased std + 1e-8).
            clip_range_vf: holds `values` within this distance of `old_values`.
            action_masks: [..., A], true for the legal actions.
            weights: makes every mean a weighted one. Rows of weight zero may hold anything.

        Returns:
            The loss, and scalar tensors under the names policy_loss, value_loss, entropy,
            approx_kl (the mean of r - 1 - log r) and clip_fraction.
        """
        # fmt: off
        given = PpoArguments(
            logits, None, values, actions, old_log_probs, advantages, returns, old_values,
            action_masks, weights, clip_range, clip_range_vf, vf_coef, ent_coef,
            normalize_advantage,
        )
        # fmt: on
        loss, stats = self._evaluate(given, False)
        return loss, named_stats(stats)

    def ppo_loss_gaussian(
        self,
        mean: Tensor,
        log_std: Tensor,
        values: Tensor,
        actions: Tensor,
        old_log_probs: Tensor,
        advantages: Tensor,
        returns: Tensor,
        *,
        clip_range: float = 0.2,
        vf_coef: float = 0.5,
        ent_coef: float = 0.0,
        normalize_advantage: bool = True,
        old_values: Tensor | None = None,
        clip_range_vf: float | None = None,
        action_masks: None = None,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`ppo_loss_categorical` for a diagonal Gaussian policy.

        `mean` and `actions` are [..., A]. `log_std` is [A], [1, A], or of `mean`'s shape. The loss
        is differentiable in `mean`, `log_std` and `values`.
        """
        # fmt: off
        given = PpoArguments(
            mean, log_std, values, actions, old_log_probs, advantages, returns, old_values,
            action_masks, weights, clip_range, clip_range_vf, vf_coef, ent_coef,
            normalize_advantage,
        )
        # fmt: on
        loss, stats = self._evaluate(given, True)
        return loss, named_stats(stats)
