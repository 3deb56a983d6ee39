"""Factories of Gymnasium's and EnvPool's environments."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from fastrl._config.wrappers import Wrappers
from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.factory import EnvFactory, EnvRequest, PythonEnvFactory, Vectorize
from fastrl._envs.gym.atari import has_frame_limit
from fastrl._envs.gym.envpool import EnvPoolVectorEnv
from fastrl._envs.gym.sync import Env, vectorize_envs
from fastrl._envs.gym.vector import GymVectorAdapter
from fastrl._envs.multi_agent.self_play import Opponents
from fastrl._envs.native.registry import NATIVE_ENTRY_POINT
from fastrl._envs.probe import Probe
from fastrl._envs.registry import find_spec, make_registered
from fastrl._envs.spaces import ObservationCodec
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._envs.wrappers import make_wrapped, missing_wrappers, wrap
from fastrl._utils.errors import FastRLError, fall_back, log


def _with_time_limit(env: Env, max_episode_steps: int | None) -> Env:
    return env if max_episode_steps is None else TimeLimit(env, max_episode_steps)


def _checked(env: Any, max_episode_steps: int | None) -> Env:
    if not isinstance(env, gymnasium.Env):
        raise FastRLError(
            "a function passed as env must return a gymnasium.Env or a PettingZoo environment, not"
            f" {type(env).__name__}; it may also return a VectorEnv or a batched simulator"
        )
    return _with_time_limit(env, max_episode_steps)


def _make_with(function: Callable[[], Any], max_episode_steps: int | None) -> Env:
    return _checked(function(), max_episode_steps)


def _has_time_limit(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, TimeLimit):
        env = env.env
    if isinstance(env, CompiledEnv):
        return env.max_episode_steps is not None
    return isinstance(env, TimeLimit) or has_frame_limit(env)


class GymnasiumFactory(PythonEnvFactory):
    """`env` is a resolved id, a function that makes an `Env`, or one `Env`.

    `made` holds the environment that a function's first call returned, or any that has been made
    from the id.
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
            sample: Any = made[0] if made else make()
        elif isinstance(env, gymnasium.Env):
            sample = _with_time_limit(env, max_episode_steps)
        elif made:
            make = partial(_make_with, env, max_episode_steps)
            sample = _checked(made[0], max_episode_steps)
        else:
            raise FastRLError(
                "env must be an id, a gymnasium.Env or a PettingZoo environment, a function that"
                " returns one, a gymnasium.vector.VectorEnv or a batched simulator, not"
                f" {type(env).__name__}"
            )
        self._probe: Probe | None = None
        self.name = getattr(sample.spec, "id", None) or type(sample.unwrapped).__name__
        is_native = getattr(sample.spec, "entry_point", None) == NATIVE_ENTRY_POINT
        self.backend, self.reason = "native" if is_native else "gymnasium", reason
        self._hold(sample, make)

    def _hold(self, sample: Any, make: Callable[[], Env] | None) -> None:
        super().__init__(sample, make)
        self._sample, self.has_time_limit = sample, _has_time_limit(sample)
        try:
            self.spaces = sample.observation_space, sample.action_space
        except AttributeError as error:
            raise FastRLError(f"{self.name} lacks a space: {error}") from None

    def wrap(self, wrappers: Wrappers) -> None:
        make = None if self._make_one is None else partial(make_wrapped, self._make_one, wrappers)
        self._hold(wrap(self._sample, wrappers), make)
        self.backend = "gymnasium"  # Even a native environment is now stepped through Python.

    def warn_if_unwrapped(self, wrappers: Wrappers) -> None:
        if missing := missing_wrappers(self._sample, wrappers):
            log.warning(
                f"the agent trained with {', '.join(missing)}, and the {self.name} that was passed"
                " is used as it is, without that: wrap it yourself, or pass an id"
            )

    def probe(self, seed: int) -> Probe | None:
        self._probe = Probe(self.name, self._sample, self.spaces, seed)
        return self._probe

    def _vectorizer(self, codec: StepCodec, opponents: Opponents | None, workers: int) -> Vectorize:
        # The probe's reset is not reused for the user's object, which they may have stepped since.
        reuses_reset = self._spare and not workers
        first_reset = self._probe.first_reset if self._probe and reuses_reset else {}
        return partial(vectorize_envs, self.name, self.spaces, codec, first_reset=first_reset)


# A rough allowance, not a measurement: it only has to refuse counts that are far too large.
_POOL_BYTES_PER_ENV = 1 << 18


class EnvPoolFactory(EnvFactory):
    backend = "envpool"
    reason = "as asked"

    def __init__(
        self, env_id: str, kwargs: Mapping[str, Any], limit: int | None, *, strict: bool
    ) -> None:
        self.id = self.name = env_id
        self._arguments, self._strict = (env_id, kwargs, limit), strict
        with closing(EnvPoolVectorEnv(*self._arguments, count=1, threads=1)) as sample:
            self.spaces = (sample.single_observation_space, sample.single_action_space)
            self.has_time_limit = sample.has_time_limit

    def bytes_needed(self, count: int, workers: int) -> int:
        size = ObservationCodec(self.spaces[0]).size
        return StepBuffers.nbytes(count, size) + count * _POOL_BYTES_PER_ENV

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        pool = EnvPoolVectorEnv(*self._arguments, count, request.threads)
        return GymVectorAdapter(self.name, pool, request.codec, on_close=pool.close)

    def probe(self, seed: int) -> Probe:
        return Probe(
            self.name, EnvPoolVectorEnv(*self._arguments, count=1, threads=1), self.spaces, seed
        )

    @cached_property
    def original(self) -> EnvFactory:
        if self.name not in gymnasium.registry:
            return self
        try:
            factory = GymnasiumFactory(*self._arguments)
            StepCodec(self.spaces).require_spaces(self.name, factory.spaces)
        except FastRLError as error:
            problem = f"Gymnasium's {self.name} cannot be used to evaluate ({error})"
            fall_back(problem, "EnvPool's", strict=self._strict)
            return self
        return factory
