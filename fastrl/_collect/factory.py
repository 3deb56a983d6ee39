"""Chooses the collector for a backend and an environment, and says what rules out a faster one."""

from functools import partial

import torch
from gymnasium.spaces import Box, Tuple

from fastrl._buffers.rollout import CPU, RolloutBuffer
from fastrl._collect.base import Collector, ReplayOptions, RolloutCounters
from fastrl._collect.cpu import CpuCollector
from fastrl._collect.cuda import GpuCollector
from fastrl._collect.device_envs import HostToDeviceEnvs
from fastrl._collect.exploration import ActionNoise
from fastrl._collect.native_on_gpu import NativeOnGpu, check_rollout, check_steps
from fastrl._collect.tensor_envs import TensorEnvs
from fastrl._config.base import AgentSettings
from fastrl._config.off_policy import OffPolicySettings
from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.compiled.factory import CompiledFactory
from fastrl._envs.factory import EnvFactory
from fastrl._envs.gym.vector import GymVectorAdapter
from fastrl._envs.gym.vector_factory import VectorFactory
from fastrl._envs.native.factory import NativeFactory
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces.trees import Space, branches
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
        self.obstacles = _settings_obstacles(settings, env_factory, backend)
        """The reasons why the environments cannot run in a compiled loop, whatever the network."""
        self._steps_on_gpu = False
        """Whether a native environment runs as a kernel."""
        self._keeps_tensors_on_gpu = False
        """Whether the environment has its tensors on the GPU, and they can be recorded there."""
        if backend.gpu is not None:
            with backend.for_torch():
                self._check_kernels(backend.gpu, env_factory)
        if isinstance(env_factory, VectorFactory) and env_factory.device is not None:
            self._place_tensors(env_factory)

    def _place_tensors(self, env_factory: VectorFactory) -> None:
        gpu = self._backend.gpu
        # A device without an index is the current one.
        if gpu is None or env_factory.device not in (str(gpu.device), gpu.device.type):
            reason: str | None = f"the agent trains on {self._backend.device}"
        else:
            reason = _why_not_tensors(self._policy)
            if reason is None and isinstance(self._settings, OffPolicySettings):
                reason = _why_not_into_replay(self._policy, env_factory)
        self._keeps_tensors_on_gpu = reason is None
        if reason is not None and env_factory.gpu is not None:
            log.warning(
                f"{env_factory.name}'s tensors are on {env_factory.gpu}, but each step passes"
                f" through the host, since {reason}"
            )

    def _check_kernels(self, gpu: Gpu, env_factory: EnvFactory) -> None:
        strict, is_off_policy = self._settings.strict, isinstance(self._settings, OffPolicySettings)
        for kernel in OFF_POLICY_KERNELS if is_off_policy else ON_POLICY_KERNELS:
            kernel.is_available(gpu, strict=strict)
        if isinstance(env_factory, CompiledFactory):
            self.obstacles.append(Obstacle("env_backend=numba", "a CompiledEnv steps on the CPU"))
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
        is_on_gpu = self._steps_on_gpu or self._keeps_tensors_on_gpu
        return self._policy.device if is_on_gpu else CPU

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
        if gpu is None or (replay and not (self._steps_on_gpu or self._keeps_tensors_on_gpu)):
            return CpuCollector(policy, envs, *arguments)
        on_device: HostToDeviceEnvs
        if self._steps_on_gpu:
            assert isinstance(envs, NativeEnvs)
            on_device = NativeOnGpu(envs, policy.actions, gpu)
        elif isinstance(envs, GymVectorAdapter) and _why_not_tensors(policy) is None:
            explores = replay is not None and isinstance(replay.exploration, ActionNoise)
            on_device = TensorEnvs(envs, policy.actions, gpu, explores=explores)
        else:
            on_device = HostToDeviceEnvs(envs, policy.actions, gpu)
        return GpuCollector(policy, on_device, *arguments, is_fused=self.is_fused)


def _why_not_tensors(policy: Policy) -> str | None:
    """Says what needs the host in each step, or returns None if `TensorEnvs` can do it all."""
    layout, task_spec = policy.layout, policy.task_spec
    if not layout.is_raw:
        return "the host stacks frames, packs images and carries an RNN's hidden state"
    if task_spec.masks or task_spec.rewards > 1:
        return "the host reads action masks and vector rewards"
    if task_spec.state_space is not None and not layout.codec.has_state_key:
        return "the privileged state is not a key of the observation"
    if _has_tuple(layout.codec.spaces[0]):
        return "the observation has a Tuple space"
    return None


def _has_tuple(space: Space) -> bool:
    """A tuple of batches cannot be told from a sequence of final observations."""
    return isinstance(space, Tuple) or any(map(_has_tuple, (branches(space) or {}).values()))


def _why_not_into_replay(policy: Policy, env_factory: VectorFactory) -> str | None:
    if not env_factory.resets_in_same_step:
        return "an off-policy algorithm stays on the GPU only with same-step autoreset"
    space = policy.layout.codec.spaces[0]
    if branches(space) is None and not (isinstance(space, Box) and space.low.itemsize >= 4):
        return "the host packs such observations for the replay buffer"
    return None


def _settings_obstacles(
    settings: AgentSettings, env_factory: EnvFactory, backend: Backend
) -> list[Obstacle]:
    obstacles = []
    if settings.env_workers:
        reason = "the environments run in other processes"
        obstacles.append(Obstacle(f"env_workers={settings.env_workers}", reason))
    elif settings.env_wrapper:
        reason = "a wrapper is Python code around Gymnasium's version of the environment"
        obstacles.append(Obstacle("env_wrapper", reason))
    elif env_factory.backend != "native" and not isinstance(env_factory, CompiledFactory):
        reason = "only a native environment runs inside the compiled loop"
        if isinstance(env_factory.unwrapped, CompiledEnv):
            reason = "this CompiledEnv is interpreted; only its class or its id can be compiled"
        obstacles.append(Obstacle(f"env_backend={env_factory.backend}", reason))
    if backend.gpu is None:
        return obstacles
    on_the_host = "a GPU's past observations are kept on the host"
    if settings.frame_stack > 1:
        obstacles.append(Obstacle(f"frame_stack={settings.frame_stack}", on_the_host))
    if settings.obs_differences:
        obstacles.append(Obstacle(f"obs_differences={settings.obs_differences}", on_the_host))
    return obstacles
