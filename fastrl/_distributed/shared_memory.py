"""Shared memory for the ranks of one machine, which sums small arrays faster than MPI does."""

import mmap
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from fastrl._utils.extension import core

FOLDER = "/dev/shm"
# Each rank reads all ranks' arrays, so MPI's trees are faster once those fill half of this size.
_BYTES = 1 << 20
_MOST_RANKS = 64

AllReduce = Callable[[Any, Callable[[Any, Any], Any]], Any]
"""Takes this rank's value and a function that combines two, and returns the result for all ranks.
"""


def shared_sum(rank: int, ranks: int, all_reduce: AllReduce) -> core.SharedSum | None:
    """Returns None on every rank unless all could map the memory. It leaves no file behind."""
    if ranks > _MOST_RANKS or not hasattr(os, "posix_fallocate"):
        return None
    path, block = "", None
    with ExitStack() as stack:
        with suppress(OSError):
            if rank == 0:
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="fastrl", dir=FOLDER))
                os.posix_fallocate(file.fileno(), 0, _BYTES)  # Or a full disk would be a SIGBUS.
                path = file.name
        path = all_reduce(path, max)
        with suppress(OSError), open(path, "r+b") as opened:
            block = mmap.mmap(opened.fileno(), _BYTES)
        if not all_reduce(block is not None, min):
            return None
    assert block is not None
    return core.SharedSum(block, rank, ranks)
