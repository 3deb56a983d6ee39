"""Copying one step of the environments into a rollout."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._gpu.device import Kernel


def _launch(
    module: Any, stream: int, step: Sequence[Tensor], fields: Sequence[Tensor], packed: int = 0
) -> None:
    module.record(step, fields, packed, stream)


def _twin(step: Sequence[Tensor], fields: Sequence[Tensor], packed: int = 0) -> None:
    observations, finals, rewards, terminated, truncated, valid = step
    kept_finals, (faults, returns, lengths) = fields[1], fields[-3:]
    terminated, truncated, rewards = terminated & valid, truncated & valid, rewards.where(valid, 0)
    ended, cut = terminated | truncated, (truncated & ~terminated)[:, None]
    total, length = returns + rewards, lengths + valid
    seen = finals.where(cut & ~finals.isfinite(), observations)
    seen[:, :packed] = 0
    worst = seen.gather(1, (~seen.isfinite()).byte().argmax(1, keepdim=True))[:, 0]
    suspects = torch.stack([rewards.float(), worst], 1)
    tables = (observations, finals.where(cut, kept_finals))
    outcome = (rewards, terminated | ~valid, truncated, valid)
    episodes = (total.where(ended, 0), length * ended)
    running = (total.where(~ended, 0), length * ~ended)
    values = (*tables, *outcome, *episodes, faults.where(suspects.isfinite(), suspects), *running)
    for field, value in zip(fields, values, strict=True):
        field.copy_(value)


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    envs = 100
    observations, finals, *tables = rng.standard_normal((4, envs, 3), np.float32)
    rewards, returns = rng.standard_normal((2, envs))
    flags, lengths = rng.random((3, envs)) < [[0.3], [0.3], [0.8]], rng.integers(9, size=envs)
    observations[3, 1], rewards[5], flags[2, 5] = np.nan, np.inf, True
    observations[7, 0] = np.nan  # Its first word is bytes.
    fields = (*tables, returns.astype(np.float32), *flags, returns, lengths)
    faults = np.zeros((envs, 2), np.float32)
    yield (observations, finals, rewards, *flags), (*fields, faults, returns, lengths), 1


RECORD = Kernel("recording", _launch, _twin, _examples)
"""(step, fields, packed), as EnvBuffers and Recording in csrc/cuda/kernels.h have them."""
