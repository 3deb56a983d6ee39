"""`--workers N`: the command becomes the MPI launcher of N copies of itself."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

from fastrl._cli.train_flags import Request, split_settings
from fastrl._distributed.base import Communicator
from fastrl._distributed.launch import SWITCH, environment_of_no_rank
from fastrl._distributed.mpi_loader import INSTALL_ADVICE
from fastrl._training.runs.run_dir import read_run_config
from fastrl._utils.errors import FastRLError

# For Open MPI 4 and 5, which would refuse more ranks than cores, and give a rank a single core.
_LAUNCHER_DEFAULTS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def with_its_workers(request: Request, comm: Communicator) -> Request:
    """The request, in a process that is one of as many ranks as it asks for."""
    workers, resume = request.task.get("workers"), request.run.get("resume")
    stored = None
    if resume is not None:
        config = comm.from_root(lambda: read_run_config(Path(resume).expanduser()))
        stored = split_settings(config).task.get("workers")
    if "workers" not in request.task and comm.size in (1, stored):
        workers = stored
    if workers not in (None, comm.size):
        if comm.size > 1 or os.environ.get(SWITCH) == "1":
            raise FastRLError(f"workers is {workers}, but the launcher has started {comm.size}")
        if os.environ.get(SWITCH) == "0":
            raise FastRLError(f"workers is {workers}, but {SWITCH}=0 rules out MPI")
        _launch(workers)
    return request._replace(task={**request.task, "workers": workers})


def find_launcher() -> str:
    """mpi4py prefers a library in its own environment, unless it is told of another."""
    folders = os.get_exec_path()
    own = sysconfig.get_path("scripts")
    if "MPI4PY_LIBMPI" in os.environ:
        folders = [folder for folder in folders if folder != own] + [own]
    else:
        folders = [own, *folders]
    for folder in folders:
        for name in ("mpiexec", "mpirun"):
            if launcher := shutil.which(name, path=folder):
                return launcher
    raise FastRLError(f"workers needs MPI's mpiexec, which is not on the PATH: {INSTALL_ADVICE}")


def _launch(workers: int) -> NoReturn:
    """In place of this process, so that its signals and its exit status are the launcher's."""
    launcher = find_launcher()
    command = [launcher, "-n", str(workers), sys.executable, *sys.orig_argv[1:]]
    # With the switch on, a rank that cannot tell that it is one fails, and does not launch more.
    environment = _LAUNCHER_DEFAULTS | environment_of_no_rank() | {SWITCH: "1"}
    try:
        os.execve(launcher, command, environment)
    except OSError as error:
        raise FastRLError(f"cannot start {launcher}: {error.strerror}") from None
