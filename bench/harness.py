"""Timing and reporting for the benchmarks.

Contenders take turns in short rounds, so that a noisy moment falls on all of them, and each is
judged by its best round. A peer is another library that fastrl is compared with, and a bar is the
target that a figure should meet.
"""

import argparse
import importlib
import math
import os
import platform
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

from fastrl._models.device_choice import why_no_gpu
from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core
from fastrl.ops._device import gpu_of
from fastrl.ops._registry import KERNELS

Work = Callable[[], object]
_ROUND_SECONDS = 0.05
_SGEMM_SIZE = 1024
SGEMM_FLOPS = 2 * _SGEMM_SIZE**3


def asked_device(description: str | None) -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    return parser.parse_args().device


def start(title: str, device: str = "cpu") -> None:
    """Limits torch to one thread, and prints what the figures are measured on."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{title}\n{_processor()}, {core.isa()} kernels, torch {torch.__version__}")
    if device == "cpu":
        return
    if reason := why_no_gpu():
        raise SystemExit(f"there is no usable GPU: {reason}")
    try:
        # A torch fallback's time must not be reported as a CUDA kernel's.
        for kernel in KERNELS:
            kernel.is_available(gpu_of(torch.device(device)), strict=True)
    except FastRLError as error:
        raise SystemExit(str(error)) from None
    print(torch.cuda.get_device_name())


def hold_to_one_core() -> None:
    """Pins the process to one core, since no XLA setting keeps all of SBX's work on one thread."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    os.environ["JAX_PLATFORMS"] = "cpu"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def peer(module: str) -> ModuleType | None:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"skipped: {module} is missing ({error}); pip install '.[bench]' brings the peers")
        return None


def check(name: str, actual: object, expected: object, tolerance: float) -> None:
    """Exits unless `actual` matches `expected`. The tolerance is relative to the largest entry."""
    found, wanted = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    error = float((found - wanted).abs().max() / wanted.abs().max())
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong: its error is {error:.3g}, above {tolerance:g}")


def _wait_for_the_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def race(contenders: Mapping[str, Work], rounds: int = 15) -> dict[str, float]:
    """Seconds per call of each contender."""

    def seconds_per_call(work: Work, calls: int) -> float:
        _wait_for_the_gpu()
        started = time.perf_counter()
        for _ in range(calls):
            work()
        _wait_for_the_gpu()
        return (time.perf_counter() - started) / calls

    calls = {}
    for name, work in contenders.items():
        seconds_per_call(work, 2)
        calls[name] = math.ceil(_ROUND_SECONDS / seconds_per_call(work, 2))
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, work in contenders.items():
            best[name] = min(best[name], seconds_per_call(work, calls[name]))
    return best


def sgemm_contenders() -> dict[str, Work]:
    """torch and NumPy bring different BLAS libraries. The faster one sets the rate."""
    a, b, c = torch.randn(3, _SGEMM_SIZE, _SGEMM_SIZE)
    contenders: dict[str, Work] = {"torch": partial(torch.mm, a, b, out=c)}
    if threadpoolctl := peer("threadpoolctl"):
        threadpoolctl.threadpool_limits(1, "blas")
        contenders["NumPy"] = partial(np.matmul, a.numpy(), b.numpy(), out=c.numpy())
    return contenders


def against_sgemm(work: Work, flops: float, bar: float | None) -> tuple[float, str]:
    """Returns the seconds per call, and a line that gives its flop rate as a share of sgemm's."""
    sgemms = sgemm_contenders()
    seconds = race({"fastrl": work, **sgemms}, rounds=25)
    rate = SGEMM_FLOPS / min(seconds[name] for name in sgemms)
    share = 100 * flops / seconds["fastrl"] / rate
    line = f"{share:.0f}% of sgemm's {rate / 1e9:.0f} GFLOP/s{verdict(share, bar, unit='%')}"
    return seconds["fastrl"], line


def verdict(value: float, bar: float | None, *, at_most: bool = False, unit: str = "x") -> str:
    if bar is None:
        return ""
    met = value <= bar if at_most else value >= bar
    return f"  bar: {'at most ' * at_most}{bar:g}{unit}, {'met' if met else 'MISSED'}"


def report(title: str, seconds: Mapping[str, float], bars: Mapping[str, float]) -> None:
    """The first contender is fastrl. `bars` holds the speed-up wanted over each of the others."""
    print(f"\n{title}")
    ours = next(iter(seconds.values()))
    for index, (name, theirs) in enumerate(seconds.items()):
        ratio = f"{theirs / ours:8.2f}x{verdict(theirs / ours, bars.get(name))}" if index else ""
        print(f"  {name:<28}{theirs * 1e6:12,.1f} us {ratio}")
