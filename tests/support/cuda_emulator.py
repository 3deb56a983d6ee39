"""Builds the sources of fastrl._cuda with the host's compiler, to run on CPU tensors."""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from fastrl.ops import _device

ROOT = Path(__file__).parents[2]
CSRC, EMULATOR = ROOT / "csrc", Path(__file__).parent
ENV_HEADERS = sorted([*CSRC.glob("envs/tasks/*.h"), *ROOT.glob("examples/envs/*.h")])
CPU = torch.device("cpu")


def _flags():
    import pybind11

    flags = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-builtin"]
    flags += ["-Wall", "-Wextra", "-Wno-unknown-pragmas", '-DFASTRL_CUDA_BUILD="an emulator"']
    flags += [f"-I{p}" for p in (CSRC, pybind11.get_include(), sysconfig.get_path("include"))]
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
    return flags


def _run(*command):
    without_asan = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([os.environ.get("CXX", "c++"), *map(str, command)], check=True, env=without_asan)


def build():
    """The module's path. It is kept under build/ until a source changes."""
    flags, files = (
        _flags(),
        sorted([*CSRC.rglob("*.*"), *EMULATOR.glob("emulator.*"), *ENV_HEADERS]),
    )
    content = b"".join(path.read_bytes() for path in files) + f"{flags}{sys.version}".encode()
    folder = ROOT / "build/emulated" / hashlib.sha256(content).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be building it.
        if not (module := folder / "_cuda.so").exists():
            _compile(flags, folder).rename(module)
    return module


def _compile(flags, folder):
    tasks = [header.stem for header in ENV_HEADERS]
    lines = [f'#include "{header}"' for header in ENV_HEADERS]
    lines.append("#define FASTRL_EACH_TASK(visit) " + " ".join(f"visit({t})" for t in tasks))
    (folder / "gpu_tasks.h").write_text("\n".join(lines) + "\n")

    bindings = folder / "bindings.cpp"  # As one file, as CMake compiles them.
    parts = [*CSRC.glob("bindings/cuda/*.cpp"), CSRC / "bindings/tensor.cpp"]
    bindings.write_text("".join(f'#include "{part}"\n' for part in parts))

    def compiled(source):
        target = folder / f"{source.name}.o"
        own_flags = ["-O0" if source == bindings else "-O1"]
        if source.suffix == ".cu":
            own_flags += ["-include", EMULATOR / "emulator.h", "-x", "c++"]
        _run(*flags, f"-I{folder}", *own_flags, "-c", source, "-o", target)
        return target

    sources = [bindings, *CSRC.rglob("*.cu"), *CSRC.glob("*/*_cuda.cpp"), EMULATOR / "emulator.cpp"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        _run(*flags, "-shared", *pool.map(compiled, sources), "-o", folder / "partial.so")
    return folder / "partial.so"


def load(path):
    """The module, with the emulator's switches as `controls`."""
    spec = importlib.util.spec_from_file_location("emulated._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.controls = ctypes.CDLL(str(path))
    module.controls.take_launch_log.restype = ctypes.c_char_p
    return module


def take_launches(module):
    """The names of the kernels that were launched since the last call."""
    return module.controls.take_launch_log().decode().splitlines()


@contextmanager
def standing_in(gpu):
    """Meanwhile, fastrl treats tensors on the device of `gpu`, even the CPU, as a GPU's."""
    with mock.patch.dict(_device._GPUS, {gpu.device: gpu}):
        yield gpu


@contextmanager
def on_the_host():
    with mock.patch.dict(_device._GPUS):
        _device._GPUS.pop(CPU, None)
        yield
