"""The one place that chooses the device, the kind of network, the threads and the ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fastrl._comm.base import ALONE, Communicator
from fastrl._comm.launch import find_launch
from fastrl._comm.world import world
from fastrl._compiled import core
from fastrl._errors import FastRLError, substitute
from fastrl._machine import usable_cpus
from fastrl._settings.agent import AgentSettings

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Backends:
    device: torch.device
    threads: int
    net: str
    net_reason: str
    comm: Communicator

    @contextmanager
    def torch_threads(self) -> Iterator[None]:
        """Holds torch to the agent's thread count, and leaves the caller's setting as it was.

        Beside the native network torch does little, and its spinning threads would be in the way.
        """
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads if self.net == "torch" else 1)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def default_threads(comm: Communicator = ALONE) -> int:
    if find_launch() is None:
        # torch's count reflects OMP_NUM_THREADS and torch.set_num_threads, but no container quota.
        return min(usable_cpus(), torch.get_num_threads())
    # Under a launcher torch's count is always 1. A rank may be bound to processors that it shares,
    # so what is divided is those of the launcher, its parent.
    limits = [usable_cpus(), usable_cpus(os.getppid()) // comm.local_size]
    asked = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"))
    return max(1, min(limits + [int(value) for value in asked if value.isdecimal()]))


def why_no_gpu(index: int = 0) -> str | None:
    """None if that GPU can be used."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device or driver"
    if index >= (count := torch.cuda.device_count()):
        return f"torch finds only {count} CUDA device{'s' * (count != 1)}"
    return None


def _own_gpu(comm: Communicator) -> torch.device:
    if comm.size == 1:
        return torch.device("cuda")
    return torch.device("cuda", comm.local_rank % torch.cuda.device_count())


def _choose_device(settings: AgentSettings, comm: Communicator, wants_torch: bool) -> torch.device:
    if settings.device == "auto":
        return _own_gpu(comm) if wants_torch and why_no_gpu() is None else _CPU
    if settings.device == "cpu":
        return _CPU
    index = settings.device.partition(":")[2]
    if (reason := why_no_gpu(int(index or 0))) is None:
        return torch.device("cuda", int(index)) if index else _own_gpu(comm)
    problem = f"device {settings.device} has no usable GPU ({reason})"
    substitute(problem, "the CPU", strict=settings.strict)
    return _CPU


def choose_backends(settings: AgentSettings, *, own_modules: bool) -> Backends:
    comm = world()
    device = _choose_device(
        settings, comm, wants_torch=own_modules or settings.net_backend == "torch"
    )
    needs_torch = None
    if own_modules:
        needs_torch = "your own modules need autograd"
    elif device != _CPU:
        needs_torch = "the native network runs on the CPU only"
    if settings.net_backend == "native" and needs_torch:
        raise FastRLError(f"net_backend native cannot be used: {needs_torch}")
    if settings.net_backend == "torch" or needs_torch:
        net, reason = "torch", needs_torch or "as asked"
    else:
        net, reason = "native", f"an MLP on the CPU, with {core.isa()} kernels"
    return Backends(device, settings.threads or default_threads(comm), net, reason, comm)
