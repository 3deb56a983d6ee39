"""Adding rows to running means and variances."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops._device import Kernel

# Bounds the twin's float64 copy of a table.
_ELEMENTS_PER_PIECE = 1 << 24


def _launch(
    module: Any, stream: int, moments: Sequence[Tensor], table: Tensor, rows: Tensor | None
) -> None:
    size = module.moments_scratch_size(len(table if rows is None else rows), table.shape[1])
    module.update_moments(*moments, table, rows, moments[0].new_empty(size), stream)


def _twin(moments: Sequence[Tensor], table: Tensor, rows: Tensor | None) -> None:
    count, mean, variance = moments
    rows = torch.arange(len(table), device=table.device) if rows is None else rows
    for piece in rows.split(max(1, _ELEMENTS_PER_PIECE // table.shape[1])) if len(rows) else ():
        own_variance, own_mean = torch.var_mean(table[piece].double(), 0, correction=0)
        share, shift = len(piece) / (count + len(piece)), own_mean - mean
        pooled = (1 - share) * (variance + share * shift * shift) + share * own_variance
        mean.copy_((mean + share * shift).where(pooled.isfinite(), mean))
        variance.copy_(pooled.where(pooled.isfinite(), variance))
        count += len(piece)


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    moments, table = (np.array(700.0), *rng.random((2, 3))), rng.normal(2, 3, (1200, 3))
    yield moments, table, None
    yield moments, table.astype(np.float32), rng.permutation(1200)[:900]


UPDATE_MOMENTS = Kernel("running moments", _launch, _twin, _examples)
"""((count, mean, variance), table, rows). A column that is not finite stays as it was."""
