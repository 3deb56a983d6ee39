"""Native environments that step on the GPU. Their host twin seeds them, and saves their state."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fastrl._envs.native import NativeEnvs
from fastrl._envs.native_tasks import NativeTask
from fastrl._envs.staged import StagedEnvs, Step
from fastrl._envs.tensor_spaces import action_bounds
from fastrl._errors import log
from fastrl._gpu.device import Gpu, require_close
from fastrl._spaces import ActionCodec, Array

_CHECKED_COPIES, _CHECKED_STEPS = 5, 110  # Long enough for a lander to reach the ground.


class NativeOnGpu(StagedEnvs):
    _host: NativeEnvs

    def __init__(self, envs: NativeEnvs, actions: ActionCodec, gpu: Gpu) -> None:
        super().__init__(envs, actions, gpu)
        task = envs.task
        self._records = torch.zeros(envs.records.shape, dtype=torch.int64, device=gpu.device)
        parameters = torch.tensor(
            list(task.values.values()), dtype=torch.float64, device=gpu.device
        )
        self._leading = (task.kind.id, parameters, task.max_episode_steps or 0, self._records)
        self._bounds = action_bounds(actions, gpu.device) if actions.continuous else None

    def step(self, actions: Tensor) -> Step:
        gpu = self._gpu
        gpu.module.step_envs(*self._leading, actions, self._bounds, self.latest, gpu.stream())
        return self.latest

    def state(self) -> dict[str, Array] | None:
        self._host.records[:] = self._gpu.read(self._records)
        self._host.buffers.observations[:] = self._gpu.read(self.latest.observations)
        return super().state()

    def _upload(self, *, wait: bool) -> None:
        super()._upload(wait=wait)
        self._records.copy_(torch.from_numpy(self._host.records))


def _check(task: NativeTask, gpu: Gpu) -> None:
    """Each step from the host's state, since a last bit of difference would grow."""
    host = NativeEnvs(replace(task, max_episode_steps=_CHECKED_STEPS - 5), _CHECKED_COPIES, 1)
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


def runs_on(gpu: Gpu, task: NativeTask, *, strict: bool) -> bool:
    if gpu.module is not None and task.kind.id not in gpu.module.ENV_IDS:
        log.warning("%s runs on the CPU, since its header does not set kRunsOnGpu", task.name)
        return False
    return gpu.passes(task.kind.id, partial(_check, task), "the CPU's", strict=strict)
