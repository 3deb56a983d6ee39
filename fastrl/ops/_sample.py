"""Drawing one step's actions, from the noise that the CPU would use."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops._device import Kernel

_WORD = 0xFFFF_FFFF
Noise = tuple[int, int, int]
"""The key, the first row's stream, and the step."""


def _launch(
    module: Any, stream: int, policy: Tensor, log_std: Tensor | None, noise: Noise, *out: Tensor
) -> None:
    scratch = policy.new_empty((2 * policy.shape[1], policy.shape[0]))
    module.sample(policy, log_std, *noise, *out, scratch, stream)


def random_words(noise: Noise, rows: int, blocks: int, device: torch.device) -> Tensor:
    """[rows, blocks, 4], by csrc/core/rng.h. The low 64 bits of a product survive its overflow."""
    key, first_stream, step = noise
    streams = torch.arange(first_stream, first_stream + rows, device=device)[:, None] & _WORD
    low_step = torch.full_like(streams, step & _WORD)
    words: tuple[Any, ...] = (low_step, step >> 32, streams, torch.arange(blocks, device=device))
    for turn in range(10):
        low, high = (key + turn * 0x9E3779B9) & _WORD, ((key >> 32) + turn * 0xBB67AE85) & _WORD
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = (
            (second >> 32 & _WORD) ^ words[1] ^ low,
            second & _WORD,
            (first >> 32 & _WORD) ^ words[3] ^ high,
            first & _WORD,
        )
    return torch.stack(words, -1)


def _uniforms(noise: Noise, rows: int, blocks: int, device: torch.device) -> Tensor:
    return ((random_words(noise, rows, blocks, device) >> 9).float() + 0.5) * 2.0**-23


def _twin(
    policy: Tensor, log_std: Tensor | None, noise: Noise, actions: Tensor, log_probs: Tensor
) -> None:
    rows, size = policy.shape
    if log_std is None:
        logs = policy.log_softmax(1)
        shares = logs.exp()
        totals = shares.cumsum(1)
        threshold = _uniforms(noise, rows, 1, policy.device)[:, :, 0] * totals[:, -1:]
        reached = (totals - shares <= threshold) & (shares > 0)
        actions.copy_((reached * torch.arange(size, device=policy.device)).amax(1))
        log_probs.copy_(logs.gather(1, actions[:, None])[:, 0])
        return
    pairs = _uniforms(noise, rows, math.ceil(size / 4), policy.device).view(rows, -1, 2)
    radius, angle = (-2 * pairs[..., 0].log()).sqrt(), 2 * math.pi * pairs[..., 1]
    normals = torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(1)[:, :size]
    drawn = policy + normals * log_std.exp()
    z = (drawn - policy) * (-log_std).exp()
    log_probs.copy_(-(0.5 * z * z + log_std + 0.5 * math.log(2 * math.pi)).sum(1))
    actions.copy_(drawn.nan_to_num(0, 0, 0))


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    policy, log_std = rng.standard_normal((2, 300, 5), np.float32)
    noise, log_probs = (2**63 + 12345, 7, 2**32 + 3), np.zeros(300, np.float32)
    yield policy, None, noise, np.zeros(300, np.int64), log_probs
    yield policy, log_std / 4, noise, np.zeros_like(policy), log_probs


SAMPLE = Kernel("sampling", _launch, _twin, _examples)
"""(policy, log_std, noise, actions, log_probs). It writes the last two."""
