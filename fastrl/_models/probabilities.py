"""The probability of a user's actions under a policy's outputs. It is differentiable."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import MultiBinary
from torch import Tensor

from fastrl._envs.spaces import ActionCodec, Array, ScaledActionCodec
from fastrl._envs.spaces.observations import Leaf
from fastrl._envs.spaces.trees import as_array, label, pick
from fastrl._models.distributions import Distribution, TanhGaussian, Tensors
from fastrl._utils.errors import FastRLError
from fastrl.ops._ppo_reference import gaussian_terms
from fastrl.ops._sample import HIGHEST_LOG_STD, LOWEST_LOG_STD

# In float32, tanh rounds to 1 beyond this. An action on its bound is taken to lie just inside.
_LARGEST_TANH = 1 - float(np.finfo(np.float32).eps)
# Rounding may carry an action this far past its bound, where the bounds are -1 and 1.
_ROUNDING = 1e-6


def encode_actions(codec: ActionCodec, actions: Any, count: int) -> Array:
    """The inverse of `codec.decode`, for `count` actions: [count, class indices and values]."""
    first_value = len(codec.segments)
    samples = np.zeros((count, first_value + codec.dims))
    for path, leaf in codec.leaves.items():
        given, name = pick(actions, path, "the action"), label("the action", path)
        found = len(Leaf("action", path, leaf.space, 0).encode(given)[0])  # It checks the values.
        if found != count:
            raise FastRLError(f"there are {count} observations, but {name} is given for {found}")
        entries = as_array(given).reshape(count, math.prod(leaf.space.shape or ()))
        if not np.isfinite(entries).all():
            raise FastRLError(f"{name} holds NaN or an infinity")
        if isinstance(leaf.space, MultiBinary) and not np.isin(entries, (0, 1)).all():
            raise FastRLError(f"{name} must hold only 0 and 1, since its space is {leaf.space}")
        columns = samples[:, :first_value] if leaf.is_discrete else samples[:, first_value:]
        columns[:, leaf.entries] = entries
    samples[:, :first_value] -= codec.first_classes
    if isinstance(codec, ScaledActionCodec):
        samples = (samples - codec.centre) / np.where(codec.half_range > 0, codec.half_range, 1)
    return samples


def is_within_bounds(codec: ScaledActionCodec, samples: Array) -> Array:
    """Returns a flag for each encoded action."""
    widths = np.where(codec.half_range > 0, codec.half_range, 1)
    within: Array = (np.abs(samples) <= 1 + _ROUNDING * (1 + np.abs(codec.centre) / widths)).all(1)
    return within


def class_log_probs(codec: ActionCodec, logits: Tensor) -> Tensor:
    """Normalises the logits of each discrete entry of the action: [samples, all their classes]."""
    parts = logits[:, : codec.logits].split(list(codec.segments), 1)
    return torch.cat([part.log_softmax(1) for part in parts], 1)


def log_prob(
    codec: ActionCodec, distribution: Distribution, outputs: Tensors, actions: Any
) -> Tensor:
    """Returns a value for each sample. A density is in the units of the action space."""
    policy = outputs["policy"]
    encoded = encode_actions(codec, actions, len(policy))
    if isinstance(codec, ScaledActionCodec):
        assert isinstance(distribution, TanhGaussian)
        return _squashed_log_prob(codec, distribution, outputs, encoded)
    classes, values = torch.from_numpy(encoded).split([len(codec.segments), codec.dims], 1)
    total = policy.new_zeros(len(policy))
    if codec.segments:
        counts = torch.tensor(codec.segments, device="cpu")
        columns = (classes.long() + counts.cumsum(0) - counts).to(policy.device)
        total = total + class_log_probs(codec, policy).gather(1, columns).sum(1)
    if codec.dims:
        means = policy[:, codec.logits :]
        total = total + gaussian_terms(means, outputs["log_std"], values.to(means))[0]
    return total


def _squashed_log_prob(
    codec: ScaledActionCodec, distribution: TanhGaussian, outputs: Tensors, encoded: Array
) -> Tensor:
    """With action = centre + half_range * tanh(x), the density is that of x over d action / dx."""
    if not distribution.stochastic:
        raise FastRLError(
            "the policy of DDPG and TD3 is deterministic, so its actions have no log-probability"
        )
    if not codec.half_range.all():
        raise FastRLError(f"the actions have no density, since {codec.space} has equal bounds")
    squashed = encoded.clip(-_LARGEST_TANH, _LARGEST_TANH)
    log_slopes = (np.log1p(-(squashed**2)) + np.log(codec.half_range)).sum(1)
    log_slopes[~is_within_bounds(codec, encoded)] = math.inf
    mean, log_std = outputs["policy"], outputs["log_std"].clamp(LOWEST_LOG_STD, HIGHEST_LOG_STD)
    unsquashed = torch.from_numpy(np.arctanh(squashed)).to(mean)
    return gaussian_terms(mean, log_std, unsquashed)[0] - torch.from_numpy(log_slopes).to(mean)
