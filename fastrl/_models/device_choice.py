"""Chooses the device and the number of threads."""

import os
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch

from fastrl._buffers.rollout import CPU
from fastrl._config.base import AgentSettings
from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._distributed.launch import find_launch
from fastrl._models.fast_paths import (
    Workload,
    autograd_obstacle,
)
from fastrl._models.modules.mlp import BLOCK_EXPANSION
from fastrl._utils.errors import counted, fall_back, log
from fastrl._utils.resources import usable_cpus

# These estimates decide `device=auto`. The CPU's rate is near what one thread of the native network
# reaches. The GPU's times are a guess at how long Python takes to launch torch's layers, and were
# not measured on a GPU.
_CPU_FLOPS, _ROWS_PER_THREAD = 50e9, 128
_GPU_SECONDS_PER_MINIBATCH, _GPU_SECONDS_PER_STEP = 1e-3, 3e-4


def default_threads(comm: Communicator = SINGLE_PROCESS) -> int:
    # torch's count reflects OMP_NUM_THREADS and torch.set_num_threads, but no container quota.
    of_torch = torch.get_num_threads()
    if find_launch() is None:
        return min(usable_cpus(), of_torch)
    # A rank may share the processors that it is bound to, so the launcher's processors are divided
    # among the ranks.
    limits = [usable_cpus(), usable_cpus(os.getppid()) // comm.local_size]
    if of_torch > 1:  # MKL sets it to 1 whenever it sees an MPI launcher.
        limits.append(of_torch)
    asked = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"))
    return max(1, min(limits + [int(value) for value in asked if value.isdecimal()]))


def why_no_gpu(index: int = 0) -> str | None:
    """Says why that GPU cannot be used, or returns None if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device or driver"
    if index >= (count := torch.cuda.device_count()):
        return f"torch finds only {counted(count, 'CUDA device')}"
    return None


def _own_gpu(comm: Communicator) -> torch.device:
    if comm.size == 1:
        return torch.device("cuda")
    return torch.device("cuda", comm.local_rank % torch.cuda.device_count())


def _count_weights(settings: AgentSettings, workload: Workload) -> int:
    """A rough count, which leaves out the heads."""
    spec, inputs = settings.network_spec, workload.inputs
    weights = workload.custom_weights or 0
    if spec.rnn:
        recurrent_layers = int(spec.recurrent_actor) + int(spec.recurrent_critic)
        weights += recurrent_layers * 4 * spec.rnn_size * (inputs + spec.rnn_size)
    critic = () if settings.shared_trunk else settings.critic_net_arch or settings.net_arch
    for arch in filter(None, (settings.net_arch, critic)):
        weights += sum(a * b for a, b in pairwise((inputs, *arch)))
        weights += settings.residual_blocks * 2 * BLOCK_EXPANSION * arch[-1] ** 2
    return weights


def _is_faster_on_a_gpu(settings: AgentSettings, weights: int, threads: int) -> bool:
    """Compares estimates of the seconds that each sample of a rollout takes."""
    passes, rows = settings.passes, settings.minibatch_rows
    flops = weights * (6 * passes + 2)
    on_cpu = flops / (_CPU_FLOPS * max(1, min(threads, rows // _ROWS_PER_THREAD)))
    on_gpu = passes * _GPU_SECONDS_PER_MINIBATCH / rows + _GPU_SECONDS_PER_STEP / settings.n_envs
    return on_gpu < on_cpu


def _automatic_device(
    settings: AgentSettings, comm: Communicator, threads: int, workload: Workload
) -> tuple[torch.device, str | None]:
    if settings.net_backend == "native" or why_no_gpu() is not None:
        return CPU, None
    if workload.envs_gpu is not None:
        return torch.device(workload.envs_gpu), "the environments are there"
    if autograd_obstacle(settings, workload) or workload.custom_weights is None:
        return _own_gpu(comm), "the networks run on torch"
    if _is_faster_on_a_gpu(settings, _count_weights(settings, workload), threads):
        return _own_gpu(comm), "likely faster than the CPU for this network and batch"
    return CPU, "likely faster than the GPU for a small network on few environments"


def asks_for_usable_gpu(given: Mapping[str, Any]) -> bool:
    """Whether the settings that the user gave name a GPU, and that GPU is there."""
    kind, _, index = given.get("device", "").partition(":")
    return kind == "cuda" and why_no_gpu(int(index or 0)) is None


def _asked_device(settings: AgentSettings, comm: Communicator) -> torch.device:
    if settings.device == "cpu":
        return CPU
    index = settings.device.partition(":")[2]
    if (reason := why_no_gpu(int(index or 0))) is None:
        return torch.device("cuda", int(index)) if index else _own_gpu(comm)
    problem = f"device {settings.device} has no usable GPU ({reason})"
    fall_back(problem, "the CPU", strict=settings.strict)
    return CPU


def choose_device(
    settings: AgentSettings, comm: Communicator, threads: int, workload: Workload
) -> tuple[torch.device, str | None]:
    """Returns the device, and the reason for it if `auto` had a GPU to choose from."""
    if settings.device != "auto":
        return _asked_device(settings, comm), None
    device, reason = _automatic_device(settings, comm, threads, workload)
    if reason is not None:
        log.info("device auto takes %s: %s", device, reason)
    return device, reason
