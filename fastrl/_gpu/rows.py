"""Shuffling and gathering the rows of a rollout."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._gpu.device import Kernel


def shuffle_on_device(rows: Tensor, key: int, step: int) -> None:
    """The order is not the CPU's, whose method cannot be done in parallel."""
    generator = torch.Generator(rows.device if rows.is_cuda else "cpu")
    generator.manual_seed(int(np.random.SeedSequence([key, step]).generate_state(1, np.uint64)[0]))
    order = torch.randperm(len(rows), generator=generator, device=generator.device)
    rows.copy_(rows[order.to(rows.device)])


def _launch(module: Any, stream: int, tables: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    targets = [table.new_empty((len(rows), *table.shape[1:])) for table in tables]
    module.gather(tables, rows, targets, stream)
    return targets


def _twin(tables: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [table.index_select(0, rows) for table in tables]


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    tables = rng.random((50, 3), np.float32), rng.integers(99, size=50), rng.random((50, 3)) < 0.5
    yield tables, rng.integers(50, size=300)


GATHER = Kernel("gathering", _launch, _twin, _examples)
"""(tables, rows) gives those rows of each table."""
