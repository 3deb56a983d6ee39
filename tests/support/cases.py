"""Seeded random inputs for the ops."""

import torch

from support import references

ODD_SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 100, 129)
TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-11}


def disguised(tensor, rng):
    """The same values in some other layout: strided, transposed, offset or lazily negated."""
    kind = rng.integers(5)
    if kind == 1:
        return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]
    if kind == 2:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if kind == 3:
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    if kind == 4 and tensor.is_floating_point():
        return (-tensor)._neg_view()
    return tensor


def rollout(shape, dtype=torch.float32, end_rate=0.1):
    """rewards, values, next_values, terminated, truncated"""
    return [*torch.randn(3, *shape, dtype=dtype), *(torch.rand(2, *shape) < end_rate)]


def minibatch(rows, size, *, gaussian, dtype=torch.float32, masks=None, shared_log_std=True):
    """The network's outputs, and the fields of a policy that was different enough to clip."""
    policy, values = torch.randn(rows, size, dtype=dtype), torch.randn(rows, dtype=dtype)
    log_std = None
    if gaussian:
        log_std = 0.3 * torch.randn((size,) if shared_log_std else (rows, size), dtype=dtype)
    distribution = references.distribution(policy, log_std, masks)
    actions = distribution.sample()
    noise, advantages, returns = torch.randn(3, rows, dtype=dtype)
    # Away from the corners of the clip, where rounding decides the gradient.
    noise = torch.where(((0.3 * noise).exp() - 1).abs().sub(0.2).abs() < 0.01, 0, 0.3 * noise)
    outputs = [policy, log_std, values] if gaussian else [policy, values]
    return outputs, [actions, distribution.log_prob(actions) - noise, advantages, returns]


def widened(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.detach().double() if is_float else value
