"""Memory that the ranks of one machine all map. Through it, a small sum is quicker than MPI's."""

import mmap
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from fastrl._utils.extension import core

FOLDER = "/dev/shm"
# Each rank reads every term, so for more bytes than half of this, MPI's trees are the better way.
_BYTES = 1 << 20
_MOST_RANKS = 64

Agree = Callable[[Any, Callable[[Any, Any], Any]], Any]
"""Combines a value of each rank, for all of them."""


def shared_sum(rank: int, ranks: int, agree: Agree) -> core.SharedSum | None:
    """None on every rank, unless all could map the memory. Its file is gone afterwards."""
    if ranks > _MOST_RANKS or not hasattr(os, "posix_fallocate"):
        return None
    path, block = "", None
    with ExitStack() as stack:
        with suppress(OSError):
            if rank == 0:
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="fastrl", dir=FOLDER))
                os.posix_fallocate(file.fileno(), 0, _BYTES)  # Or a full disk would be a SIGBUS.
                path = file.name
        path = agree(path, max)
        with suppress(OSError), open(path, "r+b") as opened:
            block = mmap.mmap(opened.fileno(), _BYTES)
        if not agree(block is not None, min):
            return None
    assert block is not None
    return core.SharedSum(block, rank, ranks)
