"""One copy of an environment that only the core has, so that Gymnasium can make it by its id."""

from typing import Any

import gymnasium
import numpy as np

from fastrl._envs.native import NativeEnvs
from fastrl._envs.native_tasks import KINDS, NativeTask
from fastrl._spaces import Array


class NativeEnv(gymnasium.Env[Array, Any]):
    def __init__(self, kind_id: str, **kwargs: Any) -> None:
        task = NativeTask.build(kind_id, KINDS[kind_id], kwargs, max_episode_steps=None)
        self._envs = NativeEnvs(task, count=1, threads=1)
        self.observation_space, self.action_space = task.spaces()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._envs.restart([0], [seed], options or {})
        return self._envs.buffers.observations[0].copy(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._envs.step(np.asarray(action)[None], "Disabled")
        b = self._envs.buffers
        return b.observations[0].copy(), float(b.rewards[0]), bool(b.terminated[0]), False, {}
