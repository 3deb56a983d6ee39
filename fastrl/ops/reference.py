"""The reference implementation of each op, in plain PyTorch.

Each takes the same arguments and gives the same results as the op in `fastrl.ops`. They run on any
device and floating-point dtype, and autograd can differentiate them more than once.
"""

import torch
from torch import Tensor

from fastrl.ops import _checks, _ppo_reference

__all__ = ["discount_cumsum", "gae", "ppo_loss_categorical", "ppo_loss_gaussian"]


def _ppo_loss(given: _checks.PpoArguments, gaussian: bool) -> tuple[Tensor, Tensor]:
    return _ppo_reference.torch_ppo_loss(_checks.checked_ppo_arguments(given, gaussian=gaussian))


_losses = _ppo_reference.PpoLosses(_ppo_loss)
ppo_loss_categorical = _losses.ppo_loss_categorical
ppo_loss_gaussian = _losses.ppo_loss_gaussian


def _widened(tensor: Tensor) -> Tensor:
    """Promotes to at least float32: a long sum in half precision would lose most of its terms."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def discount_cumsum(x: Tensor, gamma: float, dones: Tensor | None = None) -> Tensor:
    """Computes `fastrl.ops.discount_cumsum` in plain PyTorch, with the same arguments."""
    _checks.check_discount_cumsum(x, gamma, dones)
    if len(x) == 0:
        return x.clone()
    ends = None if dones is None else _checks.broadcast_flags(dones, x)
    terms = _widened(x).unbind()
    sums = [terms[-1]]
    for t in reversed(range(len(x) - 1)):
        later = sums[-1] if ends is None else sums[-1].masked_fill(ends[t], 0)
        sums.append(terms[t] + gamma * later)
    return torch.stack(sums[::-1]).to(x.dtype)


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `fastrl.ops.gae` in plain PyTorch, with the same arguments."""
    _checks.check_gae(rewards, values, next_values, terminated, truncated, gamma, gae_lambda, out)
    terminated = _checks.broadcast_flags(terminated, rewards)
    ended = terminated | _checks.broadcast_flags(truncated, rewards)
    errors = _widened(rewards) - values + gamma * _widened(next_values).masked_fill(terminated, 0)
    advantages = discount_cumsum(errors, gamma * gae_lambda, ended)
    returns = (advantages + values).contiguous()
    if out is None:
        return advantages.to(rewards.dtype), returns.to(rewards.dtype)
    return out[0].copy_(advantages), out[1].copy_(returns)
