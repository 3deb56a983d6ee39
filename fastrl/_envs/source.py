"""Whatever a caller passes as `env`, as something that can be opened."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from fastrl._envs.adapter import AdaptedEnvs
from fastrl._envs.base import StepBuffers, VecEnv
from fastrl._envs.local import Env, join_envs
from fastrl._envs.native_tasks import OWN_ENTRY_POINT
from fastrl._envs.native_vector import NativeVectorEnv
from fastrl._envs.pool import PoolVectorEnv
from fastrl._envs.probing import Probe
from fastrl._envs.registry import find_spec, make_registered
from fastrl._envs.self_play import Opponents
from fastrl._envs.workers import WorkerEnvs
from fastrl._errors import FastRLError
from fastrl._machine import require_memory
from fastrl._spaces import ObservationCodec, Space
from fastrl._spaces.signals import SignalCodec

Join = Callable[..., VecEnv]
"""From a list of environments, and LocalEnvs's keywords."""
# Roughly what the smallest Gymnasium environment takes, with its wrappers, spaces and generator.
_BYTES_PER_ENV = 4096
_BYTES_PER_WORKER = 32 << 20


def _limited(env: Env, max_episode_steps: int | None) -> Env:
    return env if max_episode_steps is None else TimeLimit(env, max_episode_steps)


def _checked(env: Any, max_episode_steps: int | None) -> Env:
    if not isinstance(env, gymnasium.Env):
        raise FastRLError(
            "a function passed as env must return a gymnasium.Env or a PettingZoo environment, not"
            f" {type(env).__name__}"
        )
    return _limited(env, max_episode_steps)


def _make_with(function: Callable[[], Any], max_episode_steps: int | None) -> Env:
    return _checked(function(), max_episode_steps)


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


class Request(NamedTuple):
    codec: SignalCodec
    workers: int = 0
    threads: int = 1
    opponents: Opponents | None = None
    """For a game: they take all seats but one."""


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
    seats = 1
    """How many agents each environment has."""
    is_turn_based = False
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
    def open(self, count: int, request: Request) -> VecEnv: ...

    def probe(self, seed: int) -> Probe | None:
        """None if it is known to offer nothing beyond its spaces. Training begins from `seed`."""
        return None

    def _require_plain(self, codec: SignalCodec) -> None:
        if codec.size > codec.observations.size:
            raise FastRLError(
                f"the agent takes action masks, a privileged state or vector rewards, and"
                f" {self.name} on {self.backend} gives none"
            )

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


class CopiesSource(EnvSource):
    """Python environments. `sample` is the caller's own, or the first that `make` has made."""

    def __init__(self, sample: Any, make: Callable[[], Any] | None) -> None:
        self._make, self._unwrapped = make, getattr(sample, "unwrapped", sample)
        self.instance = sample if make is None else None
        self._spare = [] if make is None else [sample]
        """It becomes the first of those that are opened."""

    @abstractmethod
    def _joining(self, codec: SignalCodec, opponents: Opponents | None, workers: int) -> Join: ...

    def bytes_needed(self, count: int, workers: int) -> int:
        buffers = StepBuffers.nbytes(count * self.seats, ObservationCodec(self.spaces[0]).size)
        return buffers + workers * _BYTES_PER_WORKER + (count * _BYTES_PER_ENV if self._make else 0)

    def open(self, count: int, request: Request) -> VecEnv:
        codec, workers, _, opponents = request
        join = self._joining(codec, opponents, workers)
        if self._make is None:
            if workers:
                raise FastRLError(
                    "env_workers needs an id or a function, to make environments from"
                )
            return join([self.instance], owned=False)
        require_memory(self.bytes_needed(count, workers), f"{count:,} environments (n_envs)")
        envs, self._spare = self._spare, []
        if not workers:
            return join(envs + [self._make() for _ in range(count - len(envs))])
        for env in envs:
            env.close()
        shape = (count * self.seats, codec.size)
        return WorkerEnvs(self.name, self._make, join, shape, self.seats, workers)


class GymnasiumSource(CopiesSource):
    """`env` is a resolved id, a function that makes an Env, one Env, or a VectorEnv.

    `made` has what the function has returned, if it has been called.
    """

    def __init__(
        self,
        env: Any,
        kwargs: Mapping[str, Any],
        max_episode_steps: int | None,
        reason: str = "it was passed ready-made",
        made: Sequence[Any] = (),
    ) -> None:
        self.id = env if isinstance(env, str) else None
        make: Callable[[], Env] | None = None
        if self.id is not None:
            make = partial(make_registered, find_spec(env), kwargs, max_episode_steps)
            sample: Any = make()
        elif isinstance(env, VectorEnv):
            if max_episode_steps is not None:
                raise FastRLError(
                    "max_episode_steps cannot reach inside a VectorEnv: wrap its environments in"
                    " gymnasium.wrappers.TimeLimit"
                )
            sample = env
        elif isinstance(env, gymnasium.Env):
            sample = _limited(env, max_episode_steps)
        elif made:
            make, sample = (
                partial(_make_with, env, max_episode_steps),
                _checked(made[0], max_episode_steps),
            )
        else:
            raise FastRLError(
                "env must be an id, a gymnasium.Env or a PettingZoo environment, a function that"
                f" returns one, or a gymnasium.vector.VectorEnv, not {type(env).__name__}"
            )
        super().__init__(sample, make)
        self._sample = sample
        self._probe: Probe | None = None
        self.name = getattr(sample.spec, "id", None) or type(sample.unwrapped).__name__
        self.backend, self.reason = _backend_of(sample), reason
        self.has_time_limit = _has_time_limit(sample)
        prefix = "single_" if isinstance(sample, VectorEnv) else ""
        try:
            self.spaces = (
                getattr(sample, f"{prefix}observation_space"),
                getattr(sample, f"{prefix}action_space"),
            )
        except AttributeError as error:
            raise FastRLError(f"{self.name} lacks a space: {error}") from None

    def probe(self, seed: int) -> Probe | None:
        if not isinstance(self._sample, NativeVectorEnv):
            self._probe = Probe(self.name, self._sample, self.spaces, seed)
        return self._probe

    def _joining(self, codec: SignalCodec, opponents: Opponents | None, workers: int) -> Join:
        if isinstance(vector := self.instance, NativeVectorEnv):
            self._require_plain(codec)
            return lambda *_, **__: vector._envs
        if isinstance(vector, VectorEnv):
            return lambda *_, **__: AdaptedEnvs(self.name, vector, codec)
        # A caller may have used its own object since, so that is reset again.
        done = self._probe.first_reset if self._probe and self._spare and not workers else {}
        return partial(join_envs, self.name, self.spaces, codec, first_reset=done)
