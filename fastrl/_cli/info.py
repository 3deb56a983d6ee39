"""`fastrl info`: what this installation has."""

from importlib import metadata

import torch

from fastrl._cli.mpi_launch import find_launcher
from fastrl._envs.native.registry import GYMNASIUM_EQUIVALENTS, NATIVE_ENVS
from fastrl._models.device_choice import default_threads, why_no_gpu
from fastrl._training.runs.summary import versions
from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core
from fastrl._utils.resources import format_bytes, usable_memory
from fastrl.ops._device import NOT_BUILT, cuda_module, gpu_of
from fastrl.ops._registry import KERNELS


def _installed_version(*distributions: str) -> str:
    """Reads the version from package metadata, because importing `mpi4py.MPI` would start MPI."""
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


def _cuda_kernels() -> str:
    module = cuda_module()
    if module is None:
        return f"{NOT_BUILT}; CUDA tensors take the reference ops"
    return f"kernels built with {module.build}"


def _gpu() -> str:
    if (no_gpu := why_no_gpu()) is not None:
        return f"no usable GPU: {no_gpu}"
    gpu = gpu_of(torch.device("cuda"))
    assert gpu is not None
    passed = sum(kernel.is_available(gpu) for kernel in KERNELS)
    return f"{torch.cuda.get_device_name()}; {passed} of {len(KERNELS)} kernels pass their checks"


def print_info() -> None:
    rows = {
        **versions(),
        "Box2D": _installed_version("box2d", "box2d-py"),
        "EnvPool": _installed_version("envpool"),
        "mpi4py": _installed_version("mpi4py"),
        "mpiexec": _launcher(),
        "compiler": core.compiler,
        "SIMD": f"{core.isa()} (available: {', '.join(core.available_isas())})",
        "native": ", ".join({**GYMNASIUM_EQUIVALENTS, **NATIVE_ENVS}),
        "threads": str(default_threads()),
        "memory": f"{format_bytes(usable_memory())} available",
        "CUDA": _cuda_kernels(),
        "GPU": _gpu(),
    }
    for name, value in rows.items():
        print(f"{name:<10} {value}")
