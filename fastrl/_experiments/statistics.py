"""Statistics over a few seeds, after Agarwal et al. (2021), "Deep reinforcement learning at the
edge of the statistical precipice".

A *sample* holds one score for each run of one experiment on one environment. The functions that
take several samples resample each of them apart from the others, which is the stratified bootstrap.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Scores = NDArray[np.float64]
Interval = tuple[float, float]
Statistic = Callable[..., Scores]
"""A function of one array for each sample, with the runs along the last axis, which it removes."""

_PERCENTILES = (2.5, 97.5)
_RESAMPLES = 20_000
# This many scores are resampled at a time, so that thousands of runs need little memory.
_BATCH_SCORES = 1_000_000


def _pooled(samples: Sequence[Scores]) -> tuple[Scores, Scores]:
    """All the scores, and weights that sum to 1 and give each sample the same share."""
    sizes = [sample.shape[-1] for sample in samples]
    weights = np.concatenate([np.full(size, 1 / (size * len(sizes))) for size in sizes])
    return np.concatenate(samples, axis=-1), weights


def mean(*samples: Scores) -> Scores:
    """The mean of the samples' means."""
    return np.asarray(np.mean([sample.mean(axis=-1) for sample in samples], axis=0))


def interquartile_mean(*samples: Scores) -> Scores:
    """The mean of the pooled scores, without the lowest and the highest quarter.

    For samples of equal size this is `scipy.stats.trim_mean(scores, 0.25)`, which cuts off
    `count // 4` scores at each end. Otherwise each sample has the same weight.
    """
    scores, weights = _pooled(samples)
    cut = (len(weights) // 4) / len(weights)
    order = np.argsort(scores, axis=-1)
    weights = weights[order]
    ends = np.cumsum(weights, axis=-1)
    kept = np.clip(ends, cut, 1 - cut) - np.clip(ends - weights, cut, 1 - cut)
    kept[kept < 1e-12] = 0  # Rounding must not let in a part of an enormous outlier.
    total = (np.take_along_axis(scores, order, axis=-1) * kept).sum(axis=-1)
    return np.asarray(total / kept.sum(axis=-1))


def _chance_of_more(first: Scores, second: Scores) -> Scores:
    """Mann and Whitney's U, divided by the number of pairs."""
    count, others = first.shape[-1], second.shape[-1]
    places = np.arange(count + others)
    # Stable sorts break every tie one way and then the other, so that each counts a half.
    losing_ties = np.argsort(np.concatenate([first, second], -1), kind="stable") < count
    winning_ties = np.argsort(np.concatenate([second, first], -1), kind="stable") >= others
    rank_sum = (losing_ties @ places + winning_ties @ places) / 2
    return np.asarray((rank_sum - count * (count - 1) / 2) / (count * others))


def probability_of_improvement(*samples: Scores) -> Scores:
    """The chance that a run of one experiment outscores a run of another. A tie counts a half.

    The samples alternate between the two experiments, with a pair for each environment. The result
    is the mean over the environments.
    """
    pairs = zip(samples[::2], samples[1::2], strict=True)
    return np.asarray(np.mean([_chance_of_more(*pair) for pair in pairs], axis=0))


def bootstrap_interval(
    statistic: Statistic, *samples: ArrayLike, resamples: int = _RESAMPLES
) -> Interval | None:
    """The 95% percentile interval of a statistic, or None if a sample has only one score.

    The same scores always give the same interval, in whatever order the runs are.
    """
    arrays = [np.sort(np.asarray(sample, np.float64)) for sample in samples]
    if min(map(len, arrays)) < 2:
        return None
    rng, batch = np.random.default_rng(0), max(_BATCH_SCORES // sum(map(len, arrays)), 1)
    values = []
    for start in range(0, resamples, batch):
        count = min(batch, resamples - start)
        values.append(statistic(*(rng.choice(array, (count, len(array))) for array in arrays)))
    low, high = np.percentile(np.concatenate(values), _PERCENTILES)
    return float(low), float(high)


def summarize(*samples: ArrayLike) -> dict[str, Any]:
    """`mean`, `iqm`, and their intervals `ci95` and `iqm_ci95`. All are None without any score."""
    arrays = [array for sample in samples if len(array := np.asarray(sample, np.float64))]
    if not arrays:
        return dict.fromkeys(("mean", "iqm", "ci95", "iqm_ci95"))
    return {
        "mean": float(mean(*arrays)),
        "iqm": float(interquartile_mean(*arrays)),
        "ci95": bootstrap_interval(mean, *arrays),
        "iqm_ci95": bootstrap_interval(interquartile_mean, *arrays),
    }
