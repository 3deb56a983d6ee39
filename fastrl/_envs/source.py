"""Whatever a caller passes as `env`, as something that can be opened."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from fastrl._envs.adapter import AdaptedEnvs
from fastrl._envs.base import StepBuffers, VecEnv
from fastrl._envs.local import Env, LocalEnvs, require_matching
from fastrl._envs.native_tasks import OWN_ENTRY_POINT
from fastrl._envs.native_vector import NativeVectorEnv
from fastrl._envs.pool import PoolVectorEnv
from fastrl._envs.registry import find_spec, make_registered
from fastrl._envs.workers import WorkerEnvs
from fastrl._errors import FastRLError
from fastrl._machine import require_memory
from fastrl._spaces import ObservationCodec, Space

# Roughly what the smallest Gymnasium environment takes, with its wrappers, spaces and generator.
_BYTES_PER_ENV = 4096
_BYTES_PER_WORKER = 32 << 20


def _limited(env: Env, max_episode_steps: int | None) -> Env:
    return env if max_episode_steps is None else TimeLimit(env, max_episode_steps)


def _make_with(function: Callable[[], Any], max_episode_steps: int | None) -> Env:
    env = function()
    if not isinstance(env, gymnasium.Env):
        raise FastRLError(
            f"a function passed as env must return a gymnasium.Env, not {type(env).__name__}"
        )
    return _limited(env, max_episode_steps)


def _has_time_limit(env: Any) -> bool:
    if isinstance(env, NativeVectorEnv):
        return env._envs.task.max_episode_steps is not None
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, TimeLimit):
        env = env.env
    return isinstance(env, TimeLimit)


def _backend_of(env: Any) -> str:
    inner = env.unwrapped
    if isinstance(inner, PoolVectorEnv) or type(inner).__name__.endswith("EnvPool"):
        return "envpool"
    is_own = getattr(env.spec, "entry_point", None) == OWN_ENTRY_POINT
    return "native" if is_own or isinstance(inner, NativeVectorEnv) else "gymnasium"


class EnvSource(ABC):
    id: str | None
    name: str
    spaces: tuple[Space, Space]
    has_time_limit: bool
    backend: str
    reason: str
    """Why it runs on that backend."""
    instance: Any = None
    """The caller's own object, if that is what was passed. It cannot be copied."""
    _unwrapped: Any = None

    @property
    def gpu(self) -> str | None:
        """The CUDA device that a caller's VectorEnv says it is on."""
        is_vector = isinstance(self.instance, VectorEnv)
        holders = (self.instance, self._unwrapped) if is_vector else ()
        devices = (str(getattr(holder, "device", None)) for holder in holders)
        return next((device for device in devices if device.startswith("cuda")), None)

    @abstractmethod
    def bytes_needed(self, count: int, workers: int) -> int: ...

    @abstractmethod
    def open(self, count: int, workers: int = 0, threads: int = 1) -> VecEnv: ...

    @property
    def original(self) -> "EnvSource":
        """The environment's own implementation, which evaluation uses."""
        return self

    @property
    def fixed_count(self) -> int | None:
        """How many environments it has, if that is not for the opener to choose."""
        if self.instance is None:
            return None
        return int(self.instance.num_envs) if isinstance(self.instance, VectorEnv) else 1

    def shares_object_with(self, other: "EnvSource") -> bool:
        """Whether stepping this one's environments would disturb the other's."""
        if self is other:
            return self.instance is not None
        return self._unwrapped is not None and self._unwrapped is other._unwrapped

    def count_setting(self, asked: int | None) -> dict[str, int]:
        """The n_envs that it dictates, if any. It must agree with one that was asked for."""
        count = self.fixed_count
        if count is not None and asked not in (None, count):
            raise FastRLError(
                f"n_envs is {asked}, but the {self.name} that was passed holds {count}: for more"
                " or fewer, pass an id or a function that makes one"
            )
        return {} if count is None else {"n_envs": count}


class GymnasiumSource(EnvSource):
    """`env` is a resolved id, a function that makes an Env, one Env, or a VectorEnv."""

    def __init__(
        self,
        env: Any,
        kwargs: Mapping[str, Any],
        max_episode_steps: int | None,
        reason: str = "it was passed ready-made",
    ) -> None:
        self.id = env if isinstance(env, str) else None
        self._make: Callable[[], Env] | None = None
        if self.id is not None:
            self._make = partial(make_registered, find_spec(env), kwargs, max_episode_steps)
        elif kwargs:
            raise FastRLError("env_kwargs apply only when env is an id")
        elif isinstance(env, VectorEnv):
            if max_episode_steps is not None:
                raise FastRLError(
                    "max_episode_steps cannot reach inside a VectorEnv: wrap its environments in"
                    " gymnasium.wrappers.TimeLimit"
                )
            self.instance = env
        elif isinstance(env, gymnasium.Env):
            self.instance = _limited(env, max_episode_steps)
        elif callable(env):
            self._make = partial(_make_with, env, max_episode_steps)
        else:
            raise FastRLError(
                "env must be an id, a function that returns a gymnasium.Env, a gymnasium.Env or a"
                f" gymnasium.vector.VectorEnv, not {type(env).__name__}"
            )

        # The copy that shows the spaces becomes the first of those that are opened.
        self._spare = [] if self._make is None else [self._make()]
        sample = self._spare[0] if self._spare else self.instance
        self.name = getattr(sample.spec, "id", None) or type(sample.unwrapped).__name__
        self.backend, self.reason = _backend_of(sample), reason
        self._unwrapped = sample.unwrapped
        self.has_time_limit = _has_time_limit(sample)
        prefix = "single_" if isinstance(sample, VectorEnv) else ""
        try:
            self.spaces = (
                getattr(sample, f"{prefix}observation_space"),
                getattr(sample, f"{prefix}action_space"),
            )
        except AttributeError as error:
            raise FastRLError(f"{self.name} lacks a space: {error}") from None

    def bytes_needed(self, count: int, workers: int) -> int:
        buffers = StepBuffers.nbytes(count, ObservationCodec(self.spaces[0]).size)
        return buffers + workers * _BYTES_PER_WORKER + (count * _BYTES_PER_ENV if self._make else 0)

    def open(self, count: int, workers: int = 0, threads: int = 1) -> VecEnv:
        if self._make is None:
            if workers:
                raise FastRLError(
                    "env_workers needs an id or a function, to make environments from"
                )
            if isinstance(self.instance, NativeVectorEnv):
                return self.instance._envs
            if isinstance(self.instance, VectorEnv):
                return AdaptedEnvs(self.name, self.instance)
            return LocalEnvs(self.name, [self.instance], owned=False)
        require_memory(self.bytes_needed(count, workers), f"{count:,} environments (n_envs)")
        envs, self._spare = self._spare, []
        if workers:
            for env in envs:
                env.close()
            return WorkerEnvs(self.name, self._make, self.spaces, count, workers)
        envs += [self._make() for _ in range(count - len(envs))]
        require_matching(self.name, envs, *self.spaces)
        return LocalEnvs(self.name, envs)
