"""PPO's loss as it is usually written in torch: the baseline, and in float64 the reference."""

import math

import torch
from torch import Tensor

CLIP_RANGE, VF_COEF, ENT_COEF = 0.2, 0.5, 0.01
Result = tuple[Tensor, tuple[Tensor, ...]]


def _loss(
    log_probs: Tensor,
    entropy: Tensor,
    values: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    returns: Tensor,
) -> Result:
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_ratio = log_probs - old_log_probs
    ratio = log_ratio.exp()
    bounded = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    policy_loss = -torch.minimum(ratio * advantages, bounded * advantages).mean()
    value_loss = (values - returns).square().mean()
    with torch.no_grad():
        approx_kl = (ratio - 1 - log_ratio).mean()
        clip_fraction = (bounded != ratio).float().mean()
    stats = (policy_loss.detach(), value_loss.detach(), entropy.detach(), approx_kl, clip_fraction)
    return policy_loss + VF_COEF * value_loss - ENT_COEF * entropy, stats


def categorical(logits: Tensor, values: Tensor, actions: Tensor, *recorded: Tensor) -> Result:
    log_probs = logits.log_softmax(1)
    entropy = -(log_probs.exp() * log_probs).sum(1).mean()
    return _loss(log_probs.gather(1, actions[:, None])[:, 0], entropy, values, *recorded)


def gaussian_log_probs(mean: Tensor, log_std: Tensor, actions: Tensor) -> Tensor:
    z = (actions - mean) / log_std.exp()
    return (-0.5 * z * z - log_std - 0.5 * math.log(2 * math.pi)).sum(1)


def gaussian(
    mean: Tensor, log_std: Tensor, values: Tensor, actions: Tensor, *recorded: Tensor
) -> Result:
    entropy = (log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()
    return _loss(gaussian_log_probs(mean, log_std, actions), entropy, values, *recorded)
