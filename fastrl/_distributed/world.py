"""The communicator of the job that this process belongs to, and how that job ends."""

import atexit
import functools
import os
import signal
import sys
import time
from types import TracebackType
from typing import TYPE_CHECKING

from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._distributed.launch import SWITCH, Launch, find_launch, running_mpi
from fastrl._utils.errors import FastRLError, exit_status, log

if TYPE_CHECKING:
    from fastrl._distributed.failures import ShowError
    from fastrl._distributed.mpi import MpiCommunicator

_ranks: "MpiCommunicator | None" = None


def world() -> Communicator:
    """Returns the job's communicator. Without a launcher, MPI is never loaded."""
    global _ranks
    if (launch := find_launch()) is None or launch.size == 1:
        processes = os.environ.get("WORLD_SIZE", "")
        if processes.isdecimal() and int(processes) > 1 and os.environ.get(SWITCH) != "0":
            _warn_of_torchrun(int(processes))
        return SINGLE_PROCESS
    if _ranks is None:
        from fastrl._distributed.mpi import MpiCommunicator

        _ranks = MpiCommunicator(launch)
    return _ranks if _ranks.size > 1 else SINGLE_PROCESS


@functools.cache  # The warning comes once in a process.
def _warn_of_torchrun(processes: int) -> None:
    log.warning(
        f"WORLD_SIZE is {processes}, as under torchrun, but fastrl shares gradients only through"
        " MPI, so each process trains its own agent. To train one agent together, start it with"
        f" mpirun -n {processes}. If separate agents are what you want, set {SWITCH}=0"
    )


def _multi_rank_launch() -> Launch | None:
    try:
        launch = find_launch()
    except FastRLError:
        return None
    return None if launch is None or launch.size == 1 else launch


def end_job(error: BaseException | None, show: "ShowError") -> int:
    """Has one rank show the cause of any failure, ends the others, and returns the exit status."""
    launch, mpi = _multi_rank_launch(), running_mpi()
    ranks = 1 if mpi is None else mpi.COMM_WORLD.size
    if launch is not None and ranks > 1 and launch.size in (None, ranks):
        world()
        assert _ranks is not None
        return _ranks.propagator.leave(error, show)
    if error is not None:
        if launch is not None:
            from fastrl._distributed.failures import stagger_seconds

            # Without MPI, only the launcher can end the others, and it takes a second or two.
            time.sleep(4 * stagger_seconds(launch.rank))
            # MPICH's launcher waits for ever for a rank that exits before MPI has started.
            if "PMI_FD" in os.environ or "PMI_PORT" in os.environ:
                atexit.register(_die_by_signal)
        show(error)
    return exit_status(error)


def _die_by_signal() -> None:
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def end_job_on_uncaught_exceptions() -> None:
    """Otherwise the failed rank would wait in `MPI_Finalize`, while the others wait for it."""
    if _multi_rank_launch() is None:
        return
    print_exception = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        end_job(error, lambda cause: print_exception(type(cause), cause, cause.__traceback__))

    sys.excepthook = hook
