"""The emulator finds the faults that it is there for."""

import pytest


@pytest.mark.parametrize(
    ("reversed_order", "has_barrier", "diverges", "seen"),
    [(0, 1, 0, 7), (1, 1, 0, 7), (0, 0, 0, 7), (1, 0, 0, 0), (0, 1, 1, -1), (1, 1, 1, -1)],
)
def test_a_missing_barrier_shows_in_one_order_and_a_divergent_one_in_both(
    emulated, reversed_order, has_barrier, diverges, seen
):
    emulated.controls.set_reversed(reversed_order)
    assert emulated.controls.run_planted(has_barrier, diverges) == seen
