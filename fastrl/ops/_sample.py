"""Samples one step's actions on a GPU, from the same random numbers as the CPU uses."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops._device import Kernel

_WORD = 0xFFFF_FFFF
Noise = tuple[int, int, int]
"""The key, the first sample's RNG stream, and the step, which together pick the random numbers."""
NoiseByRow = tuple[int, int, int | Tensor]
"""Like `Noise`, but the step may be a column, with a step for each sample."""


def _launch(
    module: Any, stream: int, policy: Tensor, log_std: Tensor | None, noise: Noise, *out: Tensor
) -> None:
    scratch = policy.new_empty((2 * policy.shape[1], policy.shape[0]))
    module.sample(policy, log_std, *noise, *out, scratch, stream)


def random_words(noise: NoiseByRow, rows: int, blocks: int, device: torch.device) -> Tensor:
    """Returns `[rows, blocks, 4]` 32-bit words from Philox, as csrc/core/rng.h computes them.

    The products overflow int64, but their low 64 bits are still right.
    """
    key, first_stream, step = noise
    streams = torch.arange(first_stream, first_stream + rows, device=device)[:, None] & _WORD
    low_step = torch.zeros_like(streams) + (step & _WORD)
    words: tuple[Any, ...] = (low_step, step >> 32, streams, torch.arange(blocks, device=device))
    for round_ in range(10):
        low, high = (key + round_ * 0x9E3779B9) & _WORD, ((key >> 32) + round_ * 0xBB67AE85) & _WORD
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = (
            (second >> 32 & _WORD) ^ words[1] ^ low,
            second & _WORD,
            (first >> 32 & _WORD) ^ words[3] ^ high,
            first & _WORD,
        )
    return torch.stack(words, -1)


def _uniforms(noise: NoiseByRow, rows: int, blocks: int, device: torch.device) -> Tensor:
    return ((random_words(noise, rows, blocks, device) >> 9).float() + 0.5) * 2.0**-23


def standard_normals(noise: NoiseByRow, rows: int, size: int, device: torch.device) -> Tensor:
    """Returns `[rows, size]` normals, as `draw_row` in csrc/core/rng.h draws them."""
    pairs = _uniforms(noise, rows, math.ceil(size / 4), device).view(rows, -1, 2)
    radius, angle = (-2 * pairs[..., 0].log()).sqrt(), 2 * math.pi * pairs[..., 1]
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(1)[:, :size]


def _reference(
    policy: Tensor, log_std: Tensor | None, noise: Noise, actions: Tensor, log_probs: Tensor
) -> None:
    rows, size = policy.shape
    if log_std is None:
        logs = policy.log_softmax(1)
        probs = logs.exp()
        totals = probs.cumsum(1)
        threshold = _uniforms(noise, rows, 1, policy.device)[:, :, 0] * totals[:, -1:]
        reached = (totals - probs <= threshold) & (probs > 0)
        actions.copy_((reached * torch.arange(size, device=policy.device)).amax(1))
        log_probs.copy_(logs.gather(1, actions[:, None])[:, 0])
        return
    normals = standard_normals(noise, rows, size, policy.device)
    gaussian_actions(policy, log_std, normals, actions, log_probs)


def gaussian_actions(
    policy: Tensor, log_std: Tensor, normals: Tensor, actions: Tensor, log_probs: Tensor
) -> None:
    """Turns standard normals into actions, and writes the last two arguments."""
    drawn = policy + normals * log_std.exp()
    z = (drawn - policy) * (-log_std).exp()
    log_probs.copy_(-(0.5 * z * z + log_std + 0.5 * math.log(2 * math.pi)).sum(1))
    actions.copy_(drawn.nan_to_num(0, 0, 0))


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    policy, log_std = rng.standard_normal((2, 300, 5), np.float32)
    noise, log_probs = (2**63 + 12345, 7, 2**32 + 3), np.zeros(300, np.float32)
    yield policy, None, noise, np.zeros(300, np.int64), log_probs
    yield policy, log_std / 4, noise, np.zeros_like(policy), log_probs


SAMPLE = Kernel("sampling", _launch, _reference, _examples)
"""Takes `(policy, log_std, noise, actions, log_probs)`, and writes the last two."""

LOWEST_LOG_STD, HIGHEST_LOG_STD = -20.0, 2.0


def _explore_launch(
    module: Any,
    stream: int,
    policy: Tensor,
    log_std: Tensor | None,
    noise: Noise,
    rule: tuple[int, float, float],
    *tensors: Any,
) -> None:
    module.explore(policy, log_std, *noise, *rule, *tensors, stream)


def _explore_reference(
    policy: Tensor,
    log_std: Tensor | None,
    noise: Noise,
    rule: tuple[int, float, float],
    state: Sequence[Tensor],
    actions: Tensor,
    log_probs: Tensor,
) -> None:
    action_noise, terminated, truncated, centre, half_range, scaled = state
    (random_steps, decay, noise_std), step = rule, noise[2]
    uniforms = _uniforms(noise, len(policy), policy.shape[1], policy.device)
    log_probs.zero_()
    if step < random_steps:
        actions.copy_(2 * uniforms[..., 2] - 1)
    else:
        radius, angle = (-2 * uniforms[..., 0].log()).sqrt(), 2 * math.pi * uniforms[..., 1]
        if log_std is not None:
            std = log_std.clamp(LOWEST_LOG_STD, HIGHEST_LOG_STD).exp()
            policy = policy + std * radius * angle.cos()
        kept = (decay * action_noise).masked_fill((terminated | truncated)[:, None], 0)
        action_noise.copy_(kept + noise_std * radius * angle.sin())
        actions.copy_((policy.tanh() + action_noise).clamp(-1, 1))
        log_probs.masked_fill_(~policy.isfinite().all(1), math.nan)
    scaled.copy_((actions * half_range + centre).masked_fill(log_probs.isnan()[:, None], 0))


def _explore_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    policy, log_std, action_noise, scaled, actions = rng.standard_normal((5, 300, 3), np.float32)
    state = (action_noise / 4, *(rng.random((2, 300)) < 0.2), *rng.random((2, 3)), scaled)
    for given_log_std, random_steps in ((None, 0), (log_std / 4, 0), (None, 99)):
        rule, log_probs = (random_steps, 0.9, 0.1), np.ones(300, np.float32)
        yield policy, given_log_std, (2**63 + 12345, 7, 3), rule, state, actions, log_probs


EXPLORE = Kernel("exploration", _explore_launch, _explore_reference, _explore_examples)
"""Takes `(policy, log_std, noise, (random_steps, decay, noise_std), state, actions, log_probs)`.

It samples an off-policy algorithm's actions. `state` has the tensors of `Exploration` in
csrc/ops/distributions/exploration_math.h. A log-probability is 0, or NaN if the policy's output was
not finite.
"""


def _epsilon_greedy_launch(
    module: Any, stream: int, q: Tensor, noise: Noise, rule: tuple[int, float], *out: Tensor
) -> None:
    module.epsilon_greedy(q, *noise, *rule, *out, stream)


def _epsilon_greedy_reference(
    q: Tensor, noise: Noise, rule: tuple[int, float], actions: Tensor, log_probs: Tensor
) -> None:
    (random_steps, epsilon), step, is_legal = rule, noise[2], q > -math.inf
    is_random = _uniforms(noise, len(q), 1, q.device)[:, 0, 0] < epsilon
    legal_before = random_words(noise, len(q), 1, q.device)[:, 0, 1] * is_legal.sum(1) >> 32
    random = (is_legal.cumsum(1) <= legal_before[:, None]).sum(1).clamp(max=q.shape[1] - 1)
    actions.copy_(torch.where(is_random | (step < random_steps), random, q.argmax(1)))
    log_probs.zero_().masked_fill_(~q.amax(1).isfinite(), math.nan)


def _epsilon_greedy_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    q = rng.standard_normal((300, 5), np.float32)
    q[:, :4][rng.random((300, 4)) < 0.3] = -np.inf
    for random_steps in (0, 99):
        out = np.zeros(300, np.int64), np.ones(300, np.float32)
        yield q, (2**63 + 12345, 7, 3), (random_steps, 0.5), *out


EPSILON_GREEDY = Kernel(
    "epsilon-greedy", _epsilon_greedy_launch, _epsilon_greedy_reference, _epsilon_greedy_examples
)
"""Takes `(q, noise, (random_steps, epsilon), actions, log_probs)`, and writes the last two.

A log-probability is 0, or NaN if a Q-value was not finite or no action was legal.
"""
