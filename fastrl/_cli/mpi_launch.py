"""`--workers N`: the process replaces itself with `mpiexec`, which runs the command on N ranks."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from fastrl._cli.train_flags import GivenSettings, split_settings
from fastrl._distributed.base import Communicator
from fastrl._distributed.launch import SWITCH, child_environment
from fastrl._distributed.mpi_loader import INSTALL_ADVICE
from fastrl._training.runs.run_dir import read_run_config
from fastrl._utils.errors import FastRLError

# Without these, Open MPI 4 and 5 refuse more ranks than cores, and bind each rank to one core.
_LAUNCHER_DEFAULTS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def relaunch_for_workers(given: GivenSettings, comm: Communicator) -> GivenSettings:
    """Relaunches the command under MPI if `workers` asks for more ranks than are running.

    Otherwise, returns `given` with `workers` filled in. A resumed run defaults to its stored
    `workers`.
    """
    workers, resume = given.task.get("workers"), given.run.get("resume")
    stored_workers = None
    if resume is not None:
        config = comm.from_root(lambda: read_run_config(Path(resume).expanduser()))
        stored_workers = split_settings(config).task.get("workers")
    if "workers" not in given.task and comm.size in (1, stored_workers):
        workers = stored_workers
    if workers not in (None, comm.size):
        if comm.size > 1 or os.environ.get(SWITCH) == "1":
            raise FastRLError(f"workers is {workers}, but the launcher has started {comm.size}")
        if os.environ.get(SWITCH) == "0":
            raise FastRLError(f"workers is {workers}, but {SWITCH}=0 rules out MPI")
        _exec_launcher(workers)
    return given._replace(task={**given.task, "workers": workers})


def find_launcher() -> str:
    """Finds the `mpiexec` that belongs to the MPI library that mpi4py will load.

    mpi4py prefers a library in its own Python environment, unless `MPI4PY_LIBMPI` names another.
    """
    folders = os.get_exec_path()
    scripts = sysconfig.get_path("scripts")
    if "MPI4PY_LIBMPI" in os.environ:
        folders = [folder for folder in folders if folder != scripts] + [scripts]
    else:
        folders = [scripts, *folders]
    for folder in folders:
        for name in ("mpiexec", "mpirun"):
            if launcher := shutil.which(name, path=folder):
                return launcher
    raise FastRLError(f"workers needs MPI's mpiexec, which is not on the PATH: {INSTALL_ADVICE}")


def _exec_launcher(workers: int) -> NoReturn:
    """Replaces this process, so that the launcher gets its signals and sets its exit status."""
    launcher = find_launcher()
    command = [launcher, "-n", str(workers), sys.executable, *sys.orig_argv[1:]]
    # With `SWITCH` set to 1, a rank that does not detect its launcher fails instead of relaunching.
    environment = _LAUNCHER_DEFAULTS | child_environment() | {SWITCH: "1"}
    try:
        os.execve(launcher, command, environment)
    except OSError as error:
        raise FastRLError(f"cannot start {launcher}: {error.strerror}") from None
