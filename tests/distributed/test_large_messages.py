"""Open MPI 4 counts a message's bytes in 32 bits, and replay buffers can be larger than that."""

import sys

import pytest

from fastrl._utils.resources import usable_memory

from support.launchers import launch, open_mpi

_SCRIPT = """
import numpy as np
from fastrl._distributed.world import world

comm = world()
with comm.together():
    # Pages of zeros that are only read take no memory, so only the receiver needs 2 GiB.
    array = np.zeros(2**31 + 8 if comm.rank else 1, np.uint8)
    array[-1] = 7
    arrays = comm.reduce_to_root([array], list.__add__)
if comm.rank == 0:
    print(arrays[1].size, arrays[1][-2:].tolist(), arrays[1].flags.writeable)
"""


@pytest.mark.mpi
@pytest.mark.skipif(usable_memory() < 5 << 30, reason="it needs a few GiB of free memory")
def test_an_array_of_over_2_gib_reaches_rank_0():
    launcher = open_mpi()
    job = launch(launcher, [*launcher.ranks(2), sys.executable, "-c", _SCRIPT])
    assert (job.returncode, job.stdout) == (0, f"{2**31 + 8} [0, 7] True\n"), job.stderr
