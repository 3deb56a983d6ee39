"""Reads the environment variables that an MPI launcher sets, without starting MPI."""

import os
import re
import sys
from dataclasses import dataclass
from typing import Any

from fastrl._utils.errors import FastRLError

SWITCH = "FASTRL_MPI"
# Each launcher's variables for the size, the rank, the size on this node and the rank on this node.
# Slurm comes last, because under Slurm, mpirun's ranks inherit the numbers of mpirun's daemons.
_LAUNCHERS = (
    (
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "", "SLURM_LOCALID"),
)
_RANK_ONLY_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_ID")
_RANK_VARIABLE_PREFIXES = (
    "PMI_",
    "PMIX_",
    "OMPI_COMM_WORLD_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "MPI_LOCAL",
)


@dataclass(frozen=True)
class Launch:
    """How this process was launched. A size is None if only MPI itself can tell it."""

    variable: str
    """The environment variable that revealed the launcher."""
    size: int | None = None
    rank: int = 0
    local_size: int | None = None
    local_rank: int = 0


def _number(variable: str) -> int | None:
    value = os.environ.get(variable)
    if value is not None and not value.isdecimal():
        raise FastRLError(f"the launcher's {variable} must be a whole number, not {value!r}")
    return None if value is None else int(value)


def _slurm_tasks_on_this_node() -> int | None:
    """Slurm lists each node's number of tasks, and writes 4, 4 and 3 as `4(x2),3`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]
    node = _number("SLURM_NODEID") or 0
    return counts[node] if node < len(counts) else None


def _is_in_slurm_shell() -> bool:
    """Whether this command was typed in the shell that `srun --pty` or `salloc` opens.

    That shell has the variables of rank 0, although no other rank will ever join it. A real job
    that `srun` starts from the shell inherits `SLURM_PTY_PORT`, but its tasks have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    if any(_number(variable) for variable in _RANK_ONLY_VARIABLES):
        return False
    try:
        input_of_task = os.readlink(f"/proc/{os.environ['SLURM_TASK_PID']}/fd/0")
    except (KeyError, OSError):
        return True
    return input_of_task.startswith("/dev/pts/")


def running_mpi() -> Any:
    """Returns `mpi4py.MPI` if MPI is running in this process, and None otherwise."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def find_launch() -> Launch | None:
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise FastRLError(f"{SWITCH} must be 0 or 1, not {switch!r}")
    if switch == "0":
        return None
    is_in_shell = not switch and _is_in_slurm_shell()
    for size_variable, rank, local_size, local_rank in _LAUNCHERS:
        size = _number(size_variable)
        if size is None or (not local_size and "SLURM_PTY_PORT" in os.environ):
            continue
        # Slurm's PMI-2 sets PMI_SIZE in its shell too. Only mpiexec adds the size on this node.
        if is_in_shell and size_variable == "PMI_SIZE" and local_size not in os.environ:
            continue
        on_node = _number(local_size) if local_size else _slurm_tasks_on_this_node()
        return Launch(size_variable, size, _number(rank) or 0, on_node, _number(local_rank) or 0)
    for variable in _RANK_ONLY_VARIABLES:
        if variable in os.environ and not is_in_shell:
            return Launch(variable, rank=_number(variable) or 0)
    return Launch(SWITCH) if switch or running_mpi() else None


def child_environment() -> dict[str, str]:
    """Environment variables for a child process, which must not start MPI as this same rank."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_RANK_VARIABLE_PREFIXES)
    }
    return kept | {SWITCH: "0"}
