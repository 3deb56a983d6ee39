"""GAE on a GPU, fused with reward shaping and with the reward and value normalisers.

Tensors are `[members, steps, envs]`, and csrc/ops/advantages/advantages_cuda.h describes the
arguments. The reference implementations exist to check the kernels, and take one member.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl.ops import reference
from fastrl.ops._device import Kernel
from fastrl.ops._moments import VARIANCE_EPSILON

Normalizer = Sequence[Tensor] | None
"""The running mean and variance, each `[members]`, or None without normalisation."""


class ReturnCoefficients(NamedTuple):
    gamma: float
    gae_lambda: float
    target_lambda: float
    """The lambda of the value targets. With 1, they are the discounted sums of the rewards."""
    reward_shift: float
    reward_scale: float
    reward_clip: float


def _unpacked(given: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, ReturnCoefficients]:
    """The shifted and scaled rewards, the two flags, and the coefficients."""
    rewards, terminated, truncated, coefficients = (tensor[0] for tensor in given)
    c = ReturnCoefficients(*coefficients.tolist())
    return (rewards + c.reward_shift) * c.reward_scale, terminated, truncated, c


def _mean_and_std(normalizer: Normalizer) -> tuple[float, float]:
    if normalizer is None:
        return 0.0, 1.0
    return float(normalizer[0]), float((normalizer[1] + VARIANCE_EPSILON).sqrt())


def _discount_reference(given: Sequence[Tensor], running: Tensor, sums: Tensor) -> None:
    rewards, terminated, truncated, c = _unpacked(given)
    for step, ended in enumerate(terminated | truncated):
        sums[0, step] = rewards[step] + c.gamma * running[0]
        running[0] = sums[0, step].masked_fill(ended, 0)


def _estimate_reference(
    given: Sequence[Tensor],
    reward_normalizer: Normalizer,
    value_normalizer: Normalizer,
    critic_outputs: Sequence[Tensor],
    advantages: Tensor,
    returns: Tensor,
    returns_and_errors: Tensor,
) -> None:
    rewards, terminated, truncated, c = _unpacked(given)
    mean, std = _mean_and_std(reward_normalizer)
    rewards = (rewards / max(std, 0.1 * abs(mean))).clamp(-c.reward_clip, c.reward_clip)
    mean, std = _mean_and_std(value_normalizer)
    values, last_values, final_values = (outputs[0] * std + mean for outputs in critic_outputs)
    next_values = final_values.where(truncated, torch.cat([values[1:], last_values[None]]))
    steps = (rewards, values, next_values, terminated, truncated)
    advantages[0] = reference.gae(*steps, c.gamma, c.gae_lambda)[0]
    errors, returns[0] = reference.gae(*steps, c.gamma, c.target_lambda)
    returns_and_errors[0] = torch.stack([returns[0], errors], -1)


def _standardize_reference(returns: Tensor, value_normalizer: Normalizer) -> None:
    mean, std = _mean_and_std(value_normalizer)
    returns.sub_(mean).div_(std)


_SHAPE = (1, 9, 70)


def _example_rewards(rng: np.random.Generator) -> tuple[Any, ...]:
    coefficients = np.array([ReturnCoefficients(0.9, 0.8, 1.0, 0.5, 2.0, 3.0)])
    return rng.standard_normal(_SHAPE, np.float32), *(rng.random((2, *_SHAPE)) < 0.2), coefficients


def _discount_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    yield _example_rewards(rng), rng.random((1, _SHAPE[2])), np.zeros(_SHAPE)


def _estimate_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    values, finals, advantages, returns = rng.standard_normal((4, *_SHAPE), np.float32)
    outputs = (advantages, returns, np.zeros((*_SHAPE, 2), np.float32))
    for normalizers in ((None, None), [tuple(pair) for pair in 1 + rng.random((2, 2, 1))]):
        yield _example_rewards(rng), *normalizers, (values, -values[:, 0], finals), *outputs


def _standardize_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    yield rng.standard_normal((1, 300), np.float32), tuple(1 + rng.random((2, 1)))


DISCOUNT_REWARDS = Kernel(
    "discounted rewards",
    lambda module, stream, *arguments: module.discount_rewards(*arguments, stream),
    _discount_reference,
    _discount_examples,
)
ESTIMATE_ADVANTAGES = Kernel(
    "advantages",
    lambda module, stream, *arguments: module.estimate_advantages(*arguments, stream),
    _estimate_reference,
    _estimate_examples,
)
STANDARDIZE_RETURNS = Kernel(
    "standardised returns",
    lambda module, stream, *arguments: module.standardize_returns(*arguments, stream),
    _standardize_reference,
    _standardize_examples,
)
ADVANTAGE_KERNELS = (DISCOUNT_REWARDS, ESTIMATE_ADVANTAGES, STANDARDIZE_RETURNS)
