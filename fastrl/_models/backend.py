"""The backend: the device, the kind of network, the threads and the ranks, all chosen once.

Algorithms get their networks, optimisers and results through it, so their code is the same on the
CPU and on a GPU.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrl._buffers.rollout import CPU
from fastrl._config.base import AgentSettings
from fastrl._config.off_policy import QLearningSettings
from fastrl._distributed.base import Communicator
from fastrl._distributed.world import world
from fastrl._models.device_choice import choose_device, default_threads
from fastrl._models.fast_paths import (
    Obstacle,
    Workload,
    as_arguments,
    autograd_obstacle,
    gpu_network_obstacle,
    update_obstacle,
)
from fastrl._models.inputs import InputSpec
from fastrl._models.modules.actor_critic import ActorCritic
from fastrl._models.modules.cnn import has_large_cnn
from fastrl._models.networks.base import Network
from fastrl._models.networks.fused import FusedNetwork
from fastrl._models.networks.graphed import GraphedNetwork
from fastrl._models.networks.lowered import LoweredNetwork, Lowering
from fastrl._models.networks.native import NativeNetwork
from fastrl._models.networks.torch_network import TorchNetwork
from fastrl._models.networks.tracing import NotLowerable
from fastrl._models.optim import Adam
from fastrl._utils.c_runtime import keep_freed_memory
from fastrl._utils.errors import FastRLError, RunError, fall_back
from fastrl._utils.extension import core
from fastrl.ops._device import Gpu, Kernel, bind_read_later, bind_upload, gpu_of, read_later
from fastrl.ops._graph import GraphRecorder


class GpuOutOfMemory(RunError, torch.OutOfMemoryError):
    """A program that catches torch's own error catches this one too."""


class NetworkDesign(NamedTuple):
    """The first arguments of every kind of `Network`."""

    module: ActorCritic
    head_sizes: Mapping[str, int]
    input_spec: InputSpec


@dataclass(frozen=True)
class Backend:
    device: torch.device
    device_reason: str | None
    """Why `auto` chose this device, if there was a GPU to choose from."""
    threads: int
    comm: Communicator
    settings_obstacle: Obstacle | None
    """What keeps the networks on torch's layers, whatever the modules compute."""
    update_obstacle: Obstacle | None
    custom_modules: tuple[str, ...]
    lowering: Lowering
    wants_bfloat16: bool = False
    strict: bool = False

    @property
    def network_obstacle(self) -> Obstacle | None:
        """What keeps the networks on torch. It rules out the fused collector and update."""
        if self.lowering.refusal is None:
            return self.settings_obstacle
        return Obstacle(as_arguments(self.custom_modules) or "The network", self.lowering.refusal)

    @cached_property
    def gpu(self) -> Gpu | None:
        """None on the CPU."""
        return gpu_of(self.device)

    @cached_property
    def tensor_device(self) -> torch.device:
        """The device that the agent's tensors report. Unlike `device`, a GPU's has its index."""
        return self.device if self.gpu is None else self.gpu.device

    @cached_property
    def graphs(self) -> GraphRecorder:
        gpu = self.gpu
        return GraphRecorder(None, CPU) if gpu is None else GraphRecorder(gpu.graph_api, gpu.device)

    @property
    def net(self) -> str:
        return "torch" if self.network_obstacle else "native"

    @property
    def net_reason(self) -> str:
        if self.network_obstacle:
            return self.network_obstacle.reason
        if self.gpu is None:
            layers = "your modules' layers" if self.custom_modules else "the built-in layers"
            return f"{layers} on the CPU, with {core.isa()} kernels"
        return "an MLP in the GPU's shared memory, with fused kernels"

    @property
    def update(self) -> str:
        return "python" if self.network_obstacle or self.update_obstacle else "fused"

    def networks(self, *designs: NetworkDesign) -> list[Network]:
        """Makes all of an agent's networks at once, since they are all of one kind."""
        networks = self._networks_of_one_kind(designs)
        if self.wants_bfloat16:
            self._use_bfloat16(networks)
        return networks

    def _use_bfloat16(self, networks: list[Network]) -> None:
        natives = [network for network in networks if isinstance(network, NativeNetwork)]
        if not natives:
            problem = "bfloat16 needs the native network on the CPU"
        elif not core.has_bfloat16():
            problem = "bfloat16 needs a processor with AVX512-BF16"
        else:
            for network in natives:
                network.use_bfloat16()
            return
        fall_back(problem, "float32", strict=self.strict)

    def _networks_of_one_kind(self, designs: Sequence[NetworkDesign]) -> list[Network]:
        if self.gpu is not None and self.net == "native":
            return [FusedNetwork(*design, self.graphs, self.gpu) for design in designs]
        if self.gpu is not None:
            return [GraphedNetwork(*design, self.graphs) for design in designs]
        if self.net == "native":
            try:
                return [self._native_network(design) for design in designs]
            except NotLowerable as error:
                self.lowering.give_up(str(error))
        if any(has_large_cnn(design.module) for design in designs):
            keep_freed_memory()
        return [TorchNetwork(*design, self.device) for design in designs]

    def _native_network(self, design: NetworkDesign) -> Network:
        if self.custom_modules:
            return LoweredNetwork(*design, self.threads, self.lowering)
        return NativeNetwork(*design, self.threads)

    def optimizer(self, parameters: Tensor, gradients: Tensor, settings: AgentSettings) -> Adam:
        rms_prop_epsilon, epsilon = settings.rms_prop_epsilon, settings.adam_epsilon
        return Adam(parameters, gradients, self.threads, self.comm, rms_prop_epsilon, epsilon)

    def bind_kernel(self, kernel: Kernel) -> Callable[..., Any] | None:
        """Returns a function that launches the kernel, or None unless it works on this device."""
        gpu = self.gpu
        if gpu is None or not kernel.is_available(gpu):
            return None
        return lambda *arguments: kernel.launch(gpu.module, gpu.stream(), *arguments)

    def read_later(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        return read_later(tensor)

    def bind_read_later(self, tensor: Tensor) -> Callable[[], Callable[[], NDArray[Any]]]:
        return bind_read_later(tensor)

    def bind_upload(self, target: Tensor) -> Callable[[Sequence[float]], None]:
        return bind_upload(target)

    def finds_not_finite(self, tensor: Tensor) -> bool:
        """A GPU returns False, since looking would wait. Its optimiser finds the NaN later."""
        return self.gpu is None and not np.isfinite(tensor.numpy()).all()

    def for_torch(self) -> AbstractContextManager[None]:
        """Sets torch's thread count and GPU to the agent's, and restores the user's afterwards.

        Beside a native network torch has little to do, and its spinning threads would get in the
        way.
        """
        threads = self.threads if self.network_obstacle else 1
        if self.gpu is None and threads == torch.get_num_threads():
            return nullcontext()  # An update of A2C is short enough to notice the difference.
        return self._with_torch_threads(threads)

    @contextmanager
    def _with_torch_threads(self, threads: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            with self.on_device():
                yield
        finally:
            torch.set_num_threads(before)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Makes the agent's GPU the current one, and says what to do if its memory runs out."""
        try:
            with nullcontext() if self.gpu is None else self.gpu.as_current():
                yield
        except RuntimeError as error:
            is_reported = self.gpu is None or isinstance(error, FastRLError)
            if is_reported or "out of memory" not in str(error):
                raise
            raise GpuOutOfMemory(
                f"{self.device} has run out of memory. Lower n_envs, n_steps, batch_size, net_arch"
                f" or buffer_size, or use device=cpu. torch says: {str(error).splitlines()[0]}"
            ) from error


def choose_backend(settings: AgentSettings, workload: Workload) -> Backend:
    comm = world()
    threads = settings.threads or default_threads(comm)
    device, reason = choose_device(settings, comm, threads, workload)
    gpu, of_network = gpu_of(device), autograd_obstacle(settings, workload)
    if gpu is not None and of_network is None:
        of_network = gpu_network_obstacle(gpu, settings, workload)
    if settings.net_backend == "native" and of_network:
        raise FastRLError(f"net_backend native cannot be used: {of_network.reason}")
    of_update = update_obstacle(settings, on_gpu=gpu is not None)
    lowering = Lowering(is_required=settings.net_backend == "native")
    return Backend(
        device,
        reason,
        threads,
        comm,
        of_network,
        of_update,
        workload.custom_modules,
        lowering,
        wants_bfloat16=isinstance(settings, QLearningSettings) and settings.bfloat16,
        strict=settings.strict,
    )
