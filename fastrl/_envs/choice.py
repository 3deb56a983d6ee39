"""The one place that chooses what simulates an environment."""

from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import gymnasium

from fastrl._envs.adapter import AdaptedEnvs
from fastrl._envs.base import StepBuffers, VecEnv
from fastrl._envs.native import NativeEnvs, native_bytes
from fastrl._envs.native_tasks import TWINS, NativeTask, NoNativeVersion, find_task, is_verified
from fastrl._envs.pool import PoolVectorEnv
from fastrl._envs.registry import find_spec
from fastrl._envs.source import EnvSource, GymnasiumSource
from fastrl._errors import FastRLError, substitute
from fastrl._spaces import ActionCodec, ObservationCodec, require_same_spaces

# A rough allowance, not a measurement: it only has to refuse counts that are far too large.
_POOL_BYTES_PER_ENV = 1 << 18


class NativeSource(EnvSource):
    backend = "native"

    def __init__(
        self, env_id: str, kwargs: Mapping[str, Any], limit: int | None, task: NativeTask
    ) -> None:
        self.id, self.name, self.spaces = env_id, task.name, task.spaces()
        self.has_time_limit = task.max_episode_steps is not None
        self.reason = "batched C++" + ", tested against Gymnasium's" * (task.name in TWINS)
        self.task = task
        self._arguments = (env_id, kwargs, limit)

    def bytes_needed(self, count: int, workers: int) -> int:
        return native_bytes(self.task, count)

    def open(self, count: int, workers: int = 0, threads: int = 1) -> VecEnv:
        return NativeEnvs(self.task, count, threads)

    @cached_property
    def original(self) -> EnvSource:
        return GymnasiumSource(*self._arguments)


class PoolSource(EnvSource):
    backend = "envpool"
    reason = "as asked"

    def __init__(
        self, env_id: str, kwargs: Mapping[str, Any], limit: int | None, *, strict: bool
    ) -> None:
        self.id = self.name = env_id
        self._arguments, self._strict = (env_id, kwargs, limit), strict
        with closing(PoolVectorEnv(*self._arguments, count=1, threads=1)) as sample:
            self.spaces = (sample.single_observation_space, sample.single_action_space)
            self.has_time_limit = sample.has_time_limit

    def bytes_needed(self, count: int, workers: int) -> int:
        size = ObservationCodec(self.spaces[0]).size
        return StepBuffers.nbytes(count, size) + count * _POOL_BYTES_PER_ENV

    def open(self, count: int, workers: int = 0, threads: int = 1) -> VecEnv:
        return AdaptedEnvs(self.name, PoolVectorEnv(*self._arguments, count, threads), owned=True)

    @cached_property
    def original(self) -> EnvSource:
        if self.name not in gymnasium.registry:
            return self
        try:
            source = GymnasiumSource(*self._arguments)
            codecs = ObservationCodec(self.spaces[0]), ActionCodec(self.spaces[1])
            require_same_spaces(*codecs, self.name, source.spaces)
        except FastRLError as error:
            problem = f"Gymnasium's {self.name} cannot be used to evaluate ({error})"
            substitute(problem, "EnvPool's", strict=self._strict)
            return self
        return source


def choose_source(env: Any, settings: Mapping[str, Any]) -> EnvSource:
    """`env` is resolved. `settings` are an agent's, and may leave out what has its default."""
    backend, workers = settings.get("env_backend", "auto"), settings.get("env_workers", 0)
    kwargs, limit = settings.get("env_kwargs", {}), settings.get("max_episode_steps")
    if not isinstance(env, str):
        source = GymnasiumSource(env, kwargs, limit)
        if backend not in ("auto", source.backend):
            raise FastRLError(
                f"env_backend {backend} needs an id: the {source.name} that was passed runs on"
                f" {source.backend}"
            )
        return source
    if workers and backend in ("native", "envpool"):
        raise FastRLError(f"env_backend {backend} runs on threads, so env_workers must be 0")
    if backend == "envpool":
        return PoolSource(env, kwargs, limit, strict=settings.get("strict", False))
    if backend == "gymnasium":
        return GymnasiumSource(env, kwargs, limit, reason="as asked")
    if workers:
        return GymnasiumSource(env, kwargs, limit, reason="env_workers asks for processes")

    spec = find_spec(env)
    try:
        task = find_task(spec, kwargs, limit)
    except NoNativeVersion as error:
        if backend == "native":
            raise FastRLError(f"the native backend cannot be used: {error}") from None
        return GymnasiumSource(env, kwargs, limit, reason=str(error))
    if backend == "auto" and not is_verified(spec):
        reason = f"the native {spec.id} is not known to equal the registered one"
        return GymnasiumSource(env, kwargs, limit, reason=reason)
    return NativeSource(env, kwargs, limit, task)
