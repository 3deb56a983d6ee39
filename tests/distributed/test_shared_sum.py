"""Sums through shared memory, with one process playing every rank."""

import mmap
from functools import reduce

import numpy as np
import pytest

from fastrl import FastRLError
from fastrl._distributed import shared_memory
from fastrl._utils.extension import core


def team(ranks, size=1 << 15):
    block = mmap.mmap(-1, size)
    return [core.SharedSum(block, rank, ranks) for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_every_rank_gets_the_same_sum_however_far_ahead_it_runs(ranks):
    rng, sums = np.random.default_rng(0), team(ranks)
    terms = [
        rng.standard_normal((ranks, rng.integers(300))).astype(rng.choice(["f4", "f8"]))
        for _ in range(40)
    ]
    found, calls = [term.copy() for term in terms], np.zeros(ranks, int)
    while (unfinished := np.flatnonzero(calls < 2 * len(terms))).size:
        rank = rng.choice(unfinished)
        turn, has_posted = divmod(calls[rank], 2)
        if has_posted:
            is_due = calls.min() > 2 * turn
            assert sums[rank].poll() == is_due
            calls[rank] += is_due
        else:
            calls[rank] += sums[rank].post(found[turn][rank])
    for term, results in zip(terms, found, strict=True):
        assert (results == reduce(np.add, term)).all()


def test_other_arrays_are_left_to_mpi():
    (own,) = team(1, 128 + 2 * 1024)
    assert not any(map(own.post, (np.ones(129), np.ones(3, np.int64), np.ones(6)[::2])))
    assert own.post(np.ones((2, 64))) and own.poll()


def test_misuse_is_refused():
    first, _ = team(2)
    with pytest.raises(FastRLError, match="nothing has been posted"):
        first.poll()
    first.post(np.ones(3))
    with pytest.raises(FastRLError, match="not finished"):
        first.post(np.ones(3))
    with pytest.raises(FastRLError, match="too small"):
        team(3, 1000)
    with pytest.raises(FastRLError, match="no rank 2"):
        core.SharedSum(mmap.mmap(-1, 4096), 2, 2)
    with pytest.raises(FastRLError, match="aligned"):
        core.SharedSum(memoryview(mmap.mmap(-1, 4096))[1:], 0, 2)


@pytest.mark.skipif(not hasattr(shared_memory.os, "posix_fallocate"), reason="it needs Linux")
@pytest.mark.parametrize("obstacle", [None, "no folder", "another rank"])
def test_the_memory_is_for_all_ranks_or_none_and_leaves_no_file(obstacle, tmp_path, monkeypatch):
    def agree(value, combine):
        return combine(value, "" if isinstance(value, str) else obstacle != "another rank")

    monkeypatch.setattr(
        shared_memory, "FOLDER", tmp_path / "gone" if obstacle == "no folder" else tmp_path
    )
    assert (shared_memory.shared_sum(0, 2, agree) is None) == bool(obstacle)
    assert not list(tmp_path.iterdir())
