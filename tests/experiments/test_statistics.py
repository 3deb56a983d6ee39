"""The statistics of groups of runs, against SciPy's."""

import numpy as np
import pytest
from scipy import stats

from fastrl._experiments.statistics import (
    bootstrap_interval,
    interquartile_mean,
    mean,
    probability_of_improvement,
    summarize,
)


def skewed_scores(*sizes):
    rng = np.random.default_rng(sum(sizes))
    return [100 * place - 30 * rng.exponential(size=size) for place, size in enumerate(sizes)]


def scipy_trimmed_mean(*samples, axis=-1):
    return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)


def scipy_mean(*samples, axis=-1):
    return np.concatenate(samples, axis).mean(axis)


def scipy_improvement(first, second, axis=-1):
    u = stats.mannwhitneyu(first, second, axis=axis, method="asymptotic").statistic
    return u / (first.shape[axis] * second.shape[axis])


@pytest.mark.parametrize("runs", range(1, 14))
@pytest.mark.parametrize("envs", [1, 3])
def test_the_interquartile_mean_is_scipys_trimmed_mean(runs, envs):
    samples = skewed_scores(*[runs] * envs)
    assert interquartile_mean(*samples) == pytest.approx(scipy_trimmed_mean(*samples), abs=1e-10)


def test_an_enormous_outlier_leaves_no_trace_in_the_interquartile_mean():
    scores = np.array([-1e30, *range(8), 1e30])
    assert interquartile_mean(scores) == pytest.approx(3.5)


def test_an_environment_with_more_runs_has_no_more_weight():
    few, many = skewed_scores(4, 8)
    repeated = np.repeat(few, 2)
    assert mean(few, many) == pytest.approx(scipy_mean(repeated, many))
    assert interquartile_mean(few, many) == pytest.approx(scipy_trimmed_mean(repeated, many))


def test_the_probability_of_improvement_is_mann_and_whitneys_with_ties():
    rng = np.random.default_rng(0)
    a, b, c, d = (rng.integers(5, size=size).astype(float) for size in (7, 9, 4, 5))
    assert probability_of_improvement(a, b) == pytest.approx(scipy_improvement(a, b))
    expected = (scipy_improvement(a, b) + scipy_improvement(c, d)) / 2
    assert probability_of_improvement(a, b, c, d) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("statistic", "reference", "samples"),
    [
        (mean, scipy_mean, skewed_scores(10)),
        (mean, scipy_mean, skewed_scores(6, 6, 6)),
        (interquartile_mean, scipy_trimmed_mean, skewed_scores(12)),
        (interquartile_mean, scipy_trimmed_mean, skewed_scores(8, 8, 8)),
        (probability_of_improvement, scipy_improvement, [*skewed_scores(12), *skewed_scores(15)]),
    ],
)
def test_intervals_are_scipys_stratified_percentile_bootstrap(statistic, reference, samples):
    np.random.seed(0)
    expected = stats.bootstrap(samples, reference, method="percentile").confidence_interval
    tolerance = 0.03 * (expected.high - expected.low)
    assert bootstrap_interval(statistic, *samples) == pytest.approx(expected, abs=tolerance)


def test_an_interval_depends_only_on_the_scores():
    (scores,) = skewed_scores(9)
    assert summarize(scores)["ci95"] == summarize(list(scores[::-1]))["ci95"]


def test_one_score_has_no_interval_and_no_score_has_no_mean():
    assert summarize([2.0]) == {"mean": 2.0, "iqm": 2.0, "ci95": None, "iqm_ci95": None}
    assert set(summarize([]).values()) == {None}
