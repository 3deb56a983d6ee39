"""Updates running means and variances, and derives a normaliser's scaling from them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._utils.extension import core
from fastrl.ops._device import Kernel, gpu_holding

VARIANCE_EPSILON = 1e-8
# Limits the size of the float64 copy that the reference implementation makes.
_ELEMENTS_PER_PIECE = 1 << 24


def _launch(
    module: Any, stream: int, moments: Sequence[Tensor], samples: Tensor, rows: Tensor | None
) -> None:
    size = module.moments_scratch_size(len(samples if rows is None else rows), samples.shape[1])
    with_member_axis = (tensor[None] for tensor in (*moments, samples))
    module.update_moments(*with_member_axis, rows, moments[0].new_empty((1, size)), stream)


def _reference(moments: Sequence[Tensor], samples: Tensor, rows: Tensor | None) -> None:
    count, mean, variance = moments
    rows = torch.arange(len(samples), device=samples.device) if rows is None else rows
    for piece in rows.split(max(1, _ELEMENTS_PER_PIECE // samples.shape[1])) if len(rows) else ():
        piece_variance, piece_mean = torch.var_mean(samples[piece].double(), 0, correction=0)
        share, shift = len(piece) / (count + len(piece)), piece_mean - mean
        pooled = (1 - share) * (variance + share * shift * shift) + share * piece_variance
        mean.copy_((mean + share * shift).where(pooled.isfinite(), mean))
        variance.copy_(pooled.where(pooled.isfinite(), variance))
        count += len(piece)


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    moments, samples = (np.array(700.0), *rng.random((2, 3))), rng.normal(2, 3, (1200, 3))
    yield moments, samples, None
    yield moments, samples.astype(np.float32), rng.permutation(1200)[:900]


UPDATE_MOMENTS = Kernel("running moments", _launch, _reference, _examples)
"""Takes `((count, mean, variance), samples, rows)`, where `rows` picks some of the samples.

A column whose result is not finite keeps its old mean and variance.
"""


def update_moments(moments: Sequence[Tensor], samples: Tensor, rows: Tensor | None) -> None:
    if (gpu := gpu_holding(samples)) is None:
        core.update_moments(moments[0], moments[1], moments[2], samples, rows)
    else:
        UPDATE_MOMENTS(gpu, moments, samples, rows)


def _refresh_reference(
    mean: Tensor, variance: Tensor, chosen: Tensor, shift: Tensor, scale: Tensor
) -> None:
    shift.copy_(mean.where(chosen, 0))
    scale.copy_((variance + VARIANCE_EPSILON).rsqrt().where(chosen, 1))


def _refresh_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    yield *rng.random((2, 300)), rng.random(300) < 0.7, *np.zeros((2, 300), np.float32)


REFRESH_SCALING = Kernel(
    "a normaliser's scaling",
    lambda module, stream, *arguments: module.refresh_scaling(*arguments, stream),
    _refresh_reference,
    _refresh_examples,
)


def refresh_scaling(
    mean: Tensor, variance: Tensor, chosen: Tensor, shift: Tensor, scale: Tensor
) -> None:
    """Sets `shift` and `scale` to standardise the `chosen` columns, and to leave the others."""
    if (gpu := gpu_holding(mean)) is None:
        _refresh_reference(mean, variance, chosen, shift, scale)
    else:
        REFRESH_SCALING(gpu, mean, variance, chosen, shift, scale)
