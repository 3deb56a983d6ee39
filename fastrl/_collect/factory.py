"""Chooses the collector for a backend and an environment, and says what rules out a faster one."""

from functools import partial

import torch

from fastrl._buffers.rollout import CPU, RolloutBuffer
from fastrl._collect.base import Collector, ReplayOptions, RolloutCounters
from fastrl._collect.cpu import CpuCollector
from fastrl._collect.cuda import GpuCollector
from fastrl._collect.device_envs import HostToDeviceEnvs, TensorEnvs
from fastrl._collect.native_on_gpu import NativeOnGpu, check_rollout, check_steps
from fastrl._config.base import AgentSettings
from fastrl._config.off_policy import OffPolicySettings
from fastrl._envs.factory import EnvFactory
from fastrl._envs.gym.vector import GymVectorAdapter
from fastrl._envs.native.factory import NativeFactory
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.vec_env import VecEnv
from fastrl._models.backend import Backend
from fastrl._models.fast_paths import Obstacle
from fastrl._models.policy import Policy
from fastrl._utils.errors import log
from fastrl.ops._device import NOT_BUILT, Gpu
from fastrl.ops._registry import OFF_POLICY_KERNELS, ON_POLICY_KERNELS


class CollectorFactory:
    """It checks a GPU's kernels as it is made, so that `strict` refuses before training starts."""

    def __init__(
        self, policy: Policy, settings: AgentSettings, backend: Backend, env_factory: EnvFactory
    ) -> None:
        self._policy, self._settings, self._backend = policy, settings, backend
        self.obstacles = _settings_obstacles(settings, env_factory)
        """The reasons why the environments cannot run in a compiled loop, whatever the network."""
        self._steps_on_gpu = False
        if backend.gpu is not None:
            with backend.for_torch():
                self._check_kernels(backend.gpu, env_factory)

    def _check_kernels(self, gpu: Gpu, env_factory: EnvFactory) -> None:
        strict, is_off_policy = self._settings.strict, isinstance(self._settings, OffPolicySettings)
        for kernel in OFF_POLICY_KERNELS if is_off_policy else ON_POLICY_KERNELS:
            kernel.is_available(gpu, strict=strict)
        if not (isinstance(env_factory, NativeFactory) and self._policy.layout.is_raw):
            return
        task, device = env_factory.task, f"device={gpu.device}"
        if gpu.module is None:
            self.obstacles.append(Obstacle(device, NOT_BUILT))
        elif task.descriptor.id not in gpu.module.ENV_IDS:
            log.warning("%s runs on the CPU, since its header does not set kRunsOnGpu", task.name)
            self.obstacles.append(Obstacle(f"env={task.name}", "its header lacks kRunsOnGpu"))
        elif not gpu.passes_check(
            task.descriptor.id, partial(check_steps, task), "the CPU's", strict=strict
        ):
            self.obstacles.append(Obstacle(device, "the environment's kernel failed its check"))
        else:
            self._steps_on_gpu = True
            name, check = f"a rollout of {task.descriptor.id}", partial(check_rollout, task)
            if self.is_fused and not gpu.passes_check(
                name, check, "a launch for each step", strict=strict
            ):
                self.obstacles.append(Obstacle(device, "the rollout's kernel failed its check"))

    @property
    def is_fused(self) -> bool:
        return self._backend.net == "native" and not self.obstacles

    @property
    def replay_steps_device(self) -> torch.device:
        """The device on which a collector that fills a replay buffer needs its own buffer."""
        return self._policy.device if self._steps_on_gpu else CPU

    def make(
        self,
        envs: VecEnv,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        replay: ReplayOptions | None = None,
    ) -> Collector:
        policy, gpu = self._policy, self._backend.gpu
        arguments = (buffer, counters, self._backend, self._settings.seed, replay)
        # A replay buffer takes its steps from wherever the environments are.
        if gpu is None or (replay and not self._steps_on_gpu):
            return CpuCollector(policy, envs, *arguments)
        on_device: HostToDeviceEnvs
        if self._steps_on_gpu:
            assert isinstance(envs, NativeEnvs)
            on_device = NativeOnGpu(envs, policy.actions, gpu)
        elif isinstance(envs, GymVectorAdapter) and envs.is_plain:
            on_device = TensorEnvs(envs, policy.actions, gpu)
        else:
            on_device = HostToDeviceEnvs(envs, policy.actions, gpu)
        return GpuCollector(policy, on_device, *arguments, is_fused=self.is_fused)


def _settings_obstacles(settings: AgentSettings, env_factory: EnvFactory) -> list[Obstacle]:
    obstacles = []
    if settings.env_workers:
        reason = "the environments run in other processes"
        obstacles.append(Obstacle(f"env_workers={settings.env_workers}", reason))
    elif env_factory.backend != "native":
        reason = "only a native environment runs inside the compiled loop"
        obstacles.append(Obstacle(f"env_backend={env_factory.backend}", reason))
    in_python = "Python keeps the past observations"
    if settings.frame_stack > 1:
        obstacles.append(Obstacle(f"frame_stack={settings.frame_stack}", in_python))
    if settings.obs_differences:
        obstacles.append(Obstacle(f"obs_differences={settings.obs_differences}", in_python))
    return obstacles
