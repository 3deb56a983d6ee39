"""Loading and starting the MPI library."""

import ctypes
import sys
import warnings
from importlib import import_module
from typing import Any

from fastrl._distributed.launch import SWITCH, Launch
from fastrl._utils.errors import FastRLError

INSTALL_ADVICE = "load your cluster's MPI, or install fastrl's extra with pip install '.[mpich]'"
_SEPARATE_AGENTS_ADVICE = f"To train each process alone, set {SWITCH}=0"


def load_mpi() -> Any:
    """Imports `mpi4py.MPI` without starting MPI. The user may have started it already."""
    if "mpi4py.MPI" in sys.modules:
        return sys.modules["mpi4py.MPI"]
    try:
        options = import_module("mpi4py").rc
        options.initialize, options.finalize = False, True
        return import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        problem = str(error).partition("\n")[0]
        raise FastRLError(f"several ranks need MPI ({problem}): {INSTALL_ADVICE}") from None


def describe(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def start_mpi(launch: Launch) -> Any:
    mpi = load_mpi()
    if mpi.Is_finalized():
        raise FastRLError("MPI has been finalized, so the ranks cannot train together")
    # MPICH would abort under Open MPI's launcher, before it could be asked for its size.
    fits = not launch.variable.startswith("OMPI") or describe(mpi).startswith("Open MPI")
    if fits and not mpi.Is_initialized():
        with warnings.catch_warnings():  # A wrong launcher gets an error below instead.
            warnings.filterwarnings("ignore", "suspicious MPI")
            mpi.Init_thread(mpi.THREAD_SERIALIZED)
    if not mpi.Is_initialized() or launch.size not in (None, mpi.COMM_WORLD.size):
        raise FastRLError(
            f"{launch.variable} shows {launch.size} ranks, but the launcher does not belong to the"
            f" MPI library that is loaded, {describe(mpi)}: use that library's mpirun, or name the"
            f" launcher's libmpi in MPI4PY_LIBMPI. {_SEPARATE_AGENTS_ADVICE}"
        )
    return mpi


def is_cuda_aware(mpi: Any) -> bool:
    """Open MPI and MPICH both have this query, which mpi4py does not wrap."""
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1
