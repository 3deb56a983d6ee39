"""The emulator finds the faults that it is there for, and launches keep to their device."""

import ctypes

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


@pytest.mark.parametrize(
    ("current", "target", "contexts"),
    [(None, 2, {2}), (None, 0, {0}), (1, 2, {1, 2}), (2, 2, {2}), (0, 3, {0, 3})],
)
def test_a_launch_restores_the_threads_device_and_creates_no_other_context(
    emulated, current, target, contexts
):
    """The emulated driver creates a context wherever a device is selected, as CUDA 12 does."""
    before, seen = -1 if current is None else current, (ctypes.c_int * 2)()
    bits = emulated.controls.run_guarded(before, target, seen)
    assert list(seen) == [target, before]
    assert {device for device in range(4) if bits >> device & 1} == contexts
