"""Confidence intervals for a mean."""

import math

_CONFIDENCE = 0.95


def _central_mass(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)) for Student's t, whose series ends for whole degrees."""
    cosine, odd = math.cos(angle), freedom % 2
    term, total = cosine**odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def margin_of_error(sample_std: float, count: int) -> float:
    """Half the width of the 95% Student interval for the mean of `count` values, at least two."""
    # Beyond this the quantile changes by less than a part in ten thousand.
    freedom = min(count - 1, 20_000)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if _central_mass(middle, freedom) < _CONFIDENCE else (low, middle)
        )
    return math.sqrt(freedom) * math.tan(low) * sample_std / math.sqrt(count)
