"""PPO's loss in plain torch, and the signatures that the compiled ops share with it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastrl._utils.errors import FastRLError
from fastrl.ops._checks import PpoArguments, named_stats

_ADVANTAGE_EPSILON = 1e-8
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def _is_recording_a_graph() -> bool:
    """Whether a tracer such as that of `torch.func.linearize` runs, which cannot read values."""
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def _without_transforms(tensor: Tensor) -> Tensor:
    """Returns the values of all members of a `vmap`, since those of one member cannot be read."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _refuse(is_bad: Tensor, message: str) -> None:
    """Raises if any flag is set. It checks only on the CPU, where it need not wait for a device."""
    if not is_bad.is_cpu or torch.compiler.is_compiling() or _is_recording_a_graph():
        return
    if _without_transforms(is_bad.any()).any():
        rows = len(is_bad)
        bad_rows = torch.arange(rows, device="cpu").where(is_bad.reshape(rows, -1).any(1), rows)
        raise FastRLError(message.format(row=int(_without_transforms(bad_rows).min())))


def categorical_terms(
    logits: Tensor, actions: Tensor, masks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns each sample's log-probability and entropy."""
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
    """Returns each sample's log-probability and entropy, for any policy.

    `segments` has the number of classes of each discrete entry. Those entries come first in an
    action, and its continuous values follow.
    """
    if not segments and log_std is None:
        return categorical_terms(policy, actions, masks)
    *logits, means = policy.split([*segments, policy.shape[1] - sum(segments)], 1)
    terms = [categorical_terms(part, actions[:, i].long(), None) for i, part in enumerate(logits)]
    if log_std is not None:
        terms.append(gaussian_terms(means, log_std, actions[:, len(segments) :]))
    log_probs, entropies = zip(*terms, strict=True)
    return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


def standardized(advantages: Tensor, shares: Tensor) -> Tensor:
    """Standardises by the weighted mean and the unbiased standard deviation.

    `shares` are weights that sum to 1. A single sample has no deviation, and is left as it is.
    """
    centred = advantages - advantages[shares.argmax()[None]]  # Makes a constant exactly zero.
    centred = centred - (shares * centred).sum()
    std = ((shares * centred * centred).sum() / (1 - (shares * shares).sum())).sqrt()
    return torch.where((shares > 0).sum() > 1, centred / (std + _ADVANTAGE_EPSILON), advantages)


def torch_ppo_loss(a: PpoArguments, segments: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
    """Returns the loss, and the statistics in the order of `STAT_NAMES`."""
    leading = a.values if a.policy is None else a.policy
    assert leading is not None
    dtype = torch.promote_types(leading.dtype, torch.float32)
    weights = leading.new_ones(len(leading)) if a.weights is None else a.weights.detach()
    _refuse(~weights.isfinite() | (weights < 0), "weights[{row}] must be finite and not negative")
    counted = weights > 0
    shares = torch.where(counted, weights.to(dtype) / weights.to(dtype).sum(), 0)

    def prepared(tensor: Tensor | None, filler: int = 0) -> Tensor:
        """Casts to `dtype`, and replaces the samples of weight zero, which may even hold NaN."""
        assert tensor is not None
        if a.weights is not None:
            tensor = tensor.masked_fill(
                ~(counted if tensor.ndim == 1 else counted[:, None]), filler
            )
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def mean(per_sample: Tensor) -> Tensor:
        return (shares * per_sample).sum()

    policy_loss = value_loss = entropy = approx_kl = clip_fraction = shares.new_zeros(())
    if a.policy is not None:
        actions = prepared(a.actions).detach()
        masks = None if a.action_masks is None else prepared(a.action_masks, filler=1)
        log_std = None if a.log_std is None else prepared(a.log_std.expand(len(a.policy), -1))
        log_probs, entropies = policy_terms(prepared(a.policy), log_std, actions, segments, masks)
        advantages = prepared(a.advantages).detach()
        if a.normalize_advantage:
            advantages = standardized(advantages, shares)
        log_ratio = log_probs - prepared(a.old_log_probs).detach()
        ratio = log_ratio.exp()
        bounded = ratio.clamp(1 - a.clip_range, 1 + a.clip_range)
        policy_loss = -mean(torch.minimum(ratio * advantages, bounded * advantages))
        entropy = mean(entropies)
        approx_kl = mean(log_ratio.expm1() - log_ratio)
        clip_fraction = mean(bounded != ratio)
    if a.values is not None:
        values = prepared(a.values)
        if a.clip_range_vf is not None:
            old_values = prepared(a.old_values).detach()
            values = old_values + (values - old_values).clamp(-a.clip_range_vf, a.clip_range_vf)
        squares = (values - prepared(a.returns).detach()).square()
        value_loss = mean(squares if squares.ndim == 1 else squares.mean(1))

    loss = policy_loss + a.vf_coef * value_loss - a.ent_coef * entropy
    stats = torch.stack([policy_loss, value_loss, entropy, approx_kl, clip_fraction]).detach()
    return loss.to(leading.dtype), stats.to(leading.dtype)


class PpoLosses:
    """The two public losses, which the compiled ops and the reference implementations share.

    `evaluate(arguments, gaussian)` checks the arguments, and returns the loss and the vector of
    statistics.
    """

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
        """Computes PPO's loss (Schulman et al. 2017) for discrete actions, and its statistics.

        With means taken over the samples:

            ratio       = exp(log_prob(actions) - old_log_probs)
            clipped     = clip(ratio, 1 - clip_range, 1 + clip_range)
            policy_loss = -mean(min(ratio * advantages, clipped * advantages))
            value_loss  = mean((values - returns)^2)
            loss        = policy_loss + vf_coef * value_loss - ent_coef * mean(entropy)

        The loss is differentiable with respect to `logits` and `values`. The other tensors are
        treated as constants.

        Args:
            logits: the policy's outputs, of shape `[..., A]` for `A` actions. The other tensors
                have the shape `[...]`, except for `action_masks`.
            values: the critic's outputs.
            actions: the integer actions that were taken.
            old_log_probs: their log-probabilities under the policy that took them.
            advantages: the advantage estimates.
            returns: the critic's targets.
            clip_range: how far the ratio may move from 1 before it is clipped.
            vf_coef: the weight of the value loss.
            ent_coef: the weight of the entropy bonus.
            normalize_advantage: use `(advantages - mean) / (std + 1e-8)`, with the unbiased `std`.
            old_values: the critic's outputs when the samples were collected, for `clip_range_vf`.
            clip_range_vf: clip `values` to within this distance of `old_values`.
            action_masks: of shape `[..., A]`, and true for the legal actions.
            weights: makes every mean a weighted one. Samples of weight 0 may hold anything.

        Returns:
            The loss, and a dict of scalar tensors: `policy_loss`, `value_loss`, `entropy`,
            `approx_kl` (the mean of `ratio - 1 - log(ratio)`) and `clip_fraction`.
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
        """Computes PPO's loss for a diagonal Gaussian policy, and its statistics.

        The equations, the results and the other arguments are those of `ppo_loss_categorical`. The
        loss is differentiable with respect to `mean`, `log_std` and `values`.

        Args:
            mean: the policy's means, of shape `[..., A]` for `A` action dimensions.
            log_std: the logarithms of its standard deviations: `[A]`, `[1, A]` or `mean`'s shape.
            actions: the actions that were sampled, before any clipping, in `mean`'s shape.
            action_masks: must be None, since masks apply only to discrete actions.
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
