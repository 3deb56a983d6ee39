"""The one place that chooses the device, the kind of network, the threads and the ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from fastrl._buffers.rollout import CPU
from fastrl._config.base import AgentSettings
from fastrl._distributed.base import ALONE, Communicator
from fastrl._distributed.launch import find_launch
from fastrl._distributed.world import world
from fastrl._utils.errors import FastRLError, log, substitute
from fastrl._utils.extension import core
from fastrl._utils.resources import usable_cpus
from fastrl.ops._device import Gpu, gpu_of

# For `auto`. The CPU's rate is near what a thread of the native network reaches. The GPU's times
# are a guess at what Python takes to launch torch's layers, which bounds small networks there.
_CPU_FLOPS, _ROWS_PER_THREAD = 50e9, 128
_GPU_SECONDS_PER_MINIBATCH, _GPU_SECONDS_PER_STEP = 1e-3, 3e-4


class Needs(NamedTuple):
    """What the choice depends on, beyond the settings."""

    inputs: int = 1
    autograd: str | None = None
    """What needs it."""
    envs_gpu: str | None = None


@dataclass(frozen=True)
class Backends:
    device: torch.device
    device_reason: str | None
    """Where `auto` had a GPU to choose."""
    threads: int
    net: str
    net_reason: str
    comm: Communicator

    @cached_property
    def gpu(self) -> Gpu | None:
        """Its device has an index, which `device` may leave to torch's current one."""
        return gpu_of(self.device)

    @contextmanager
    def for_torch(self) -> Iterator[None]:
        """Holds torch to the agent's thread count and GPU, and leaves the caller's as they were.

        Beside the native network torch does little, and its spinning threads would be in the way.
        """
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads if self.net == "torch" else 1)
        try:
            with nullcontext() if self.gpu is None else self.gpu.as_current():
                yield
        finally:
            torch.set_num_threads(before)


def default_threads(comm: Communicator = ALONE) -> int:
    # torch's count reflects OMP_NUM_THREADS and torch.set_num_threads, but no container quota.
    of_torch = torch.get_num_threads()
    if find_launch() is None:
        return min(usable_cpus(), of_torch)
    # A rank may be bound to processors that it shares, so those of its launcher are divided.
    limits = [usable_cpus(), usable_cpus(os.getppid()) // comm.local_size]
    limits += [of_torch] * (of_torch > 1)  # MKL makes it 1 when it sees a launcher.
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


def _is_faster_on_a_gpu(settings: AgentSettings, inputs: int, threads: int) -> bool:
    """By an estimate of the seconds for each row of a rollout."""
    critic = () if settings.shared_trunk else settings.critic_net_arch or settings.net_arch
    weights = sum(
        a * b for arch in (settings.net_arch, critic) for a, b in pairwise((inputs, *arch))
    )
    passes, rows = settings.passes, settings.minibatch_rows
    flops = weights * (6 * passes + 2)
    on_cpu = flops / (_CPU_FLOPS * max(1, min(threads, rows // _ROWS_PER_THREAD)))
    on_gpu = passes * _GPU_SECONDS_PER_MINIBATCH / rows + _GPU_SECONDS_PER_STEP / settings.n_envs
    return on_gpu < on_cpu


def _automatic_device(
    settings: AgentSettings, comm: Communicator, threads: int, needs: Needs
) -> tuple[torch.device, str | None]:
    if settings.net_backend == "native" or why_no_gpu() is not None:
        return CPU, None
    if needs.envs_gpu is not None:
        return torch.device(needs.envs_gpu), "the environments are there"
    if needs.autograd or settings.net_backend == "torch":
        return _own_gpu(comm), "the networks run on torch"
    if _is_faster_on_a_gpu(settings, needs.inputs, threads):
        return _own_gpu(comm), "likely faster than the CPU for this network and batch"
    return CPU, "likely faster than the GPU for a small network on few environments"


def _asked_device(settings: AgentSettings, comm: Communicator) -> torch.device:
    if settings.device == "cpu":
        return CPU
    index = settings.device.partition(":")[2]
    if (reason := why_no_gpu(int(index or 0))) is None:
        return torch.device("cuda", int(index)) if index else _own_gpu(comm)
    problem = f"device {settings.device} has no usable GPU ({reason})"
    substitute(problem, "the CPU", strict=settings.strict)
    return CPU


def choose_backends(settings: AgentSettings, needs: Needs) -> Backends:
    comm = world()
    threads = settings.threads or default_threads(comm)
    if settings.device == "auto":
        device, device_reason = _automatic_device(settings, comm, threads, needs)
    else:
        device, device_reason = _asked_device(settings, comm), None
    if device_reason is not None:
        log.info("device auto takes %s: %s", device, device_reason)
    needs_torch = needs.autograd and f"{needs.autograd} need autograd"
    if not needs_torch and (device != CPU or gpu_of(device) is not None):
        needs_torch = "the native network runs on the CPU only"
    if settings.net_backend == "native" and needs_torch:
        raise FastRLError(f"net_backend native cannot be used: {needs_torch}")
    if settings.net_backend == "torch" or needs_torch:
        net, reason = "torch", needs_torch or "as asked"
    else:
        net, reason = "native", f"an MLP on the CPU, with {core.isa()} kernels"
    return Backends(device, device_reason, threads, net, reason, comm)
