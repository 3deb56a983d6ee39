"""Starting ranks under a real launcher."""

import ctypes.util
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

PATIENCE = 120


class Launcher(NamedTuple):
    command: list
    variables: dict

    def ranks(self, count):
        return [*self.command, "-n", str(count)]

    @property
    def environment(self):
        return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | self.variables


def mpich():
    path = shutil.which("mpiexec.hydra", path=sysconfig.get_path("scripts"))
    if path is None:
        pytest.skip("the mpich extra is not installed")
    return Launcher([path], {})


def open_mpi():
    path, library = shutil.which("mpiexec.openmpi"), ctypes.util.find_library("open-pal")
    if path is None or library is None:
        pytest.skip("Debian's openmpi-bin is not installed")
    variables = {"MPI4PY_LIBMPI": "libmpi.so.40"}
    if os.geteuid() == 0:
        variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return Launcher([path, "--oversubscribe"], variables)


@contextmanager
def started(launcher, command, folder=None):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=launcher.environment, cwd=folder, text=True, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def finished(job):
    out, err = job.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)


def launch(launcher, command, folder=None):
    with started(launcher, command, folder) as job:
        return finished(job)


def wait_for(job, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert job.poll() is None, finished(job)
        assert time.monotonic() < deadline
        time.sleep(0.01)


def script_command(script, *names):
    return [sys.executable, "-m", f"support.{script}", *names]


def run_scenarios(launcher, ranks, folder, *names):
    """{scenario: [what it returned on each rank]}. One job runs all: importing torch is slow."""
    job = launch(launcher, [*launcher.ranks(ranks), *script_command("scenarios", *names)], folder)
    assert job.returncode == 0, job.stdout + job.stderr
    by_rank = [pickle.loads(Path(folder, f"rank{r}.pickle").read_bytes()) for r in range(ranks)]
    return {name: [results[name] for results in by_rank] for name in by_rank[0]}
