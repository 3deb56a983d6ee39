"""Native environments as CUDA kernels, and the checks that they pass before their first use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import RolloutBuffer, allocate
from fastrl._collect.device_envs import HostToDeviceEnvs, Step, action_bounds
from fastrl._envs.native.registry import NativeTask
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces import ActionCodec, Array
from fastrl._models.distributions import Distribution
from fastrl._models.networks.fused import FusedNetwork
from fastrl._models.networks.fused_check import example_network
from fastrl._utils.seeding import Words
from fastrl.ops._device import Gpu, require_close
from fastrl.ops._rollout import RECORD, RECORDED, recording_fields
from fastrl.ops._sample import Noise

_SAMPLED = ("observations", "actions", "log_probs")
_CHECKED_ENVS = 5
_CHECKED_STEPS = 110  # Long enough for a lander to reach the ground.
_CHECKED_ROLLOUT_STEPS = 4


class NativeOnGpu(HostToDeviceEnvs):
    """The first reset runs on the host. Steps and later resets run on the GPU."""

    _host: NativeEnvs

    def __init__(self, envs: NativeEnvs, actions: ActionCodec, gpu: Gpu) -> None:
        super().__init__(envs, actions, gpu)
        task, device = envs.task, gpu.device
        self.records = torch.zeros(envs.records.shape, dtype=torch.int64, device=device)
        self.compiled = gpu.module.Envs(
            task.descriptor.id,
            torch.tensor(list(task.values.values()), dtype=torch.float64, device=device),
            task.max_episode_steps or 0,
            self.records,
            action_bounds(actions, device) if actions.continuous else None,
            self.latest,
        )

    def reset_each(self, seeds: Words) -> None:
        self._host.reset_each(seeds)
        self._upload(wait=True)

    def step(self, actions: Tensor) -> Step:
        self.compiled.step(actions, self.gpu.stream())
        return self.latest

    def collect(
        self,
        actor: FusedNetwork,
        noise: Noise,
        buffer: RolloutBuffer,
        episode_totals: Sequence[Tensor],
    ) -> None:
        """Fills `buffer` in one launch. `episode_totals` are the running returns and lengths."""
        key, first_env, first_step = noise
        sampled = (buffer[name][None] for name in _SAMPLED)
        fields = [*(buffer[name][None] for name in RECORDED), *episode_totals]
        keys, stream = actor.keys(key), self.gpu.stream()
        self.compiled.collect(actor.compiled, keys, first_env, first_step, *sampled, fields, stream)

    def state_dict(self) -> dict[str, Array] | None:
        records, observations = map(self.gpu.read_later, (self.records, self.latest.observations))
        self._host.records[:] = records()
        self._host.buffers.observations[:] = observations()
        return super().state_dict()

    def _upload(self, *, wait: bool) -> None:
        super()._upload(wait=wait)
        self.records.copy_(torch.from_numpy(self._host.records))


def check_steps(task: NativeTask, gpu: Gpu) -> None:
    """Compares the kernel with the CPU. Each step starts from the CPU's state, since a rounding
    difference would otherwise grow.
    """
    host = NativeEnvs(replace(task, max_episode_steps=_CHECKED_STEPS - 5), _CHECKED_ENVS, 1)
    codec, rng = ActionCodec(task.spaces()[1]), np.random.default_rng(0)
    envs = NativeOnGpu(host, codec, gpu)
    host.reset(0)
    for _ in range(_CHECKED_STEPS):
        actions: Array = rng.integers(codec.size, size=host.count)
        if codec.continuous:
            actions = rng.standard_normal((host.count, codec.size), np.float32)
        envs._upload(wait=True)
        step = envs.step(torch.from_numpy(actions).to(gpu.device))
        host.step(codec.decode(actions))
        require_close(step, [torch.from_numpy(array) for array in host.buffers])


def check_rollout(task: NativeTask, gpu: Gpu) -> None:
    """Compares the fused rollout with separate launches, which have passed their own checks."""
    task = replace(task, max_episode_steps=_CHECKED_ROLLOUT_STEPS - 1)
    codec = ActionCodec(task.spaces()[1])
    distribution = Distribution.of(codec)
    envs = NativeOnGpu(NativeEnvs(task, _CHECKED_ENVS, 1), codec, gpu)
    size = envs.latest.observations.shape[1]
    actor = example_network(gpu, size, distribution)
    fields = {"observations": ((size,), torch.float32), **distribution.fields}
    fields |= recording_fields(size)

    def start() -> tuple[RolloutBuffer, list[Tensor]]:
        envs.reset(0)
        buffer = RolloutBuffer(_CHECKED_ROLLOUT_STEPS, envs.count, fields, device=gpu.device)
        totals = [allocate((envs.count,), t, gpu.device) for t in (torch.float64, torch.int64)]
        return buffer, totals

    fused, totals = start()
    envs.collect(actor, (1, 0, 0), fused, totals)
    stepped, totals = start()
    latest = envs.latest.observations.clone()
    for step in range(stepped.n_steps):
        observations, actions, log_probs = (stepped[name][step] for name in _SAMPLED)
        actor.act(observations.copy_(latest), (1, 0, step), actions, log_probs)
        recorded = [*(stepped[name][step] for name in RECORDED), *totals]
        RECORD(gpu, envs.step(actions), latest, recorded, 0, False)
    require_close([fused[name] for name in fields], [stepped[name] for name in fields])
