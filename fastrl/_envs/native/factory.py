"""The factory of native environments."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.gym.factory import GymnasiumFactory
from fastrl._envs.native.registry import GYMNASIUM_EQUIVALENTS, NativeTask
from fastrl._envs.native.vec_env import NativeEnvs, native_bytes
from fastrl._envs.vec_env import VecEnv


class NativeFactory(EnvFactory):
    backend = "native"

    def __init__(
        self, env_id: str, kwargs: Mapping[str, Any], limit: int | None, task: NativeTask
    ) -> None:
        self.id, self.name, self.spaces = env_id, task.name, task.spaces()
        self.has_time_limit = task.max_episode_steps is not None
        self.reason = "batched C++"
        if task.name in GYMNASIUM_EQUIVALENTS:
            self.reason += ", tested against Gymnasium's"
        self.task = task
        self._arguments = (env_id, kwargs, limit)

    def bytes_needed(self, count: int, workers: int) -> int:
        return native_bytes(self.task, count)

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        self._require_observations_only(request.codec)
        return NativeEnvs(self.task, count, request.threads)

    @cached_property
    def original(self) -> EnvFactory:
        return GymnasiumFactory(*self._arguments)
