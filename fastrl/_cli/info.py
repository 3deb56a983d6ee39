"""`fastrl info`: what this installation has."""

from importlib import metadata

import torch

from fastrl._backends import default_threads, why_no_gpu
from fastrl._cli.workers import find_launcher
from fastrl._compiled import core
from fastrl._envs.native_tasks import KINDS, TWINS
from fastrl._errors import FastRLError
from fastrl._machine import format_bytes, usable_memory
from fastrl._runs.accounts import versions


def _installed(*distributions: str) -> str:
    """Read from the metadata: importing mpi4py's MPI would start it."""
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return "not installed"


def _launcher() -> str:
    try:
        return find_launcher()
    except FastRLError:
        return "not found"


def print_info() -> None:
    no_gpu = why_no_gpu()
    rows = {
        **versions(),
        "Box2D": _installed("box2d", "box2d-py"),
        "EnvPool": _installed("envpool"),
        "mpi4py": _installed("mpi4py"),
        "mpiexec": _launcher(),
        "compiler": core.compiler,
        "SIMD": f"{core.isa()} (available: {', '.join(core.available_isas())})",
        "native": ", ".join({**TWINS, **KINDS}),
        "threads": str(default_threads()),
        "memory": f"{format_bytes(usable_memory())} available",
        "CUDA": f"no usable GPU: {no_gpu}"
        if no_gpu
        else f"{torch.cuda.get_device_name()}, through torch and the reference ops",
    }
    for name, value in rows.items():
        print(f"{name:<10} {value}")
