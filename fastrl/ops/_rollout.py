"""Records environment steps into a rollout on a GPU, and shuffles and gathers its samples."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops._device import Kernel


def _record_launch(
    module: Any, stream: int, step: Sequence[Tensor], fields: Sequence[Tensor], packed: int = 0
) -> None:
    module.record(step, fields, packed, stream)


def _record_twin(step: Sequence[Tensor], fields: Sequence[Tensor], packed: int = 0) -> None:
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


def _record_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    envs = 100
    observations, finals, *tables = rng.standard_normal((4, envs, 3), np.float32)
    rewards, returns = rng.standard_normal((2, envs))
    flags, lengths = rng.random((3, envs)) < [[0.3], [0.3], [0.8]], rng.integers(9, size=envs)
    observations[3, 1], rewards[5], flags[2, 5] = np.nan, np.inf, True
    observations[7, 0] = np.nan  # Its first word is bytes.
    fields = (*tables, returns.astype(np.float32), *flags, returns, lengths)
    faults = np.zeros((envs, 2), np.float32)
    yield (observations, finals, rewards, *flags), (*fields, faults, returns, lengths), 1


RECORD = Kernel("recording", _record_launch, _record_twin, _record_examples)
"""(step, fields, packed), as EnvBuffers and Recording in csrc/core/cuda.h have them."""


def shuffle_on_device(rows: Tensor, key: int, step: int) -> None:
    """The order is not the CPU's, whose method cannot be done in parallel."""
    generator = torch.Generator(rows.device if rows.is_cuda else "cpu")
    generator.manual_seed(int(np.random.SeedSequence([key, step]).generate_state(1, np.uint64)[0]))
    order = torch.randperm(len(rows), generator=generator, device=generator.device)
    rows.copy_(rows[order.to(rows.device)])


def _gather_launch(
    module: Any, stream: int, tables: Sequence[Tensor], rows: Tensor
) -> list[Tensor]:
    targets = [table.new_empty((len(rows), *table.shape[1:])) for table in tables]
    module.gather(tables, rows, targets, stream)
    return targets


def _gather_twin(tables: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [table.index_select(0, rows) for table in tables]


def _gather_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    tables = rng.random((50, 3), np.float32), rng.integers(99, size=50), rng.random((50, 3)) < 0.5
    yield tables, rng.integers(50, size=300)


GATHER = Kernel("gathering", _gather_launch, _gather_twin, _gather_examples)
"""(tables, rows) gives those rows of each table."""
