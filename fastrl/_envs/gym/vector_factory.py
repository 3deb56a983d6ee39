"""The factory of environments that come as a batch: `VectorEnv`s and batched simulators."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

from fastrl._envs.compiled.gym_api import CompiledVectorEnv
from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.gym.envpool import EnvPoolVectorEnv
from fastrl._envs.gym.simulator import Simulator, find_attribute
from fastrl._envs.gym.time_limits import time_limit_of
from fastrl._envs.gym.vector import GymVectorAdapter, declared_mode
from fastrl._envs.native.gym_api import NativeVectorEnv
from fastrl._envs.probe import Probe
from fastrl._envs.spaces import ObservationCodec
from fastrl._envs.spaces.step_codec import is_unbounded
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError, fall_back


def _backend_of(inner: Any) -> str:
    if isinstance(inner, EnvPoolVectorEnv) or type(inner).__name__.endswith("EnvPool"):
        return "envpool"
    if isinstance(inner, CompiledVectorEnv):
        return "numba"
    return "native" if isinstance(inner, NativeVectorEnv) else "gymnasium"


class VectorFactory(EnvFactory):
    """Training and evaluation share one batch, since a process may hold only one of a simulator.

    `make_again` is the function that made `env`, unless the user passed the object itself. What it
    makes is closed when its last user is, and made again if it is needed after that.
    """

    def __init__(
        self,
        env: Any,
        max_episode_steps: int | None,
        *,
        is_simulator: bool,
        make_again: Callable[[], Any] | None = None,
        env_id: str | None = None,
    ) -> None:
        self.id, self.is_simulator = env_id, is_simulator
        self._make_again, self._users, self._is_closed = make_again, 0, False
        inner = getattr(env, "unwrapped", env)
        self.name = getattr(getattr(env, "spec", None), "id", None) or type(inner).__name__
        limit = time_limit_of(env)
        self.has_time_limit = limit is not None
        if max_episode_steps not in (None, limit):
            raise FastRLError(self._why_no_other_limit(limit))
        self._hold(env)
        self.backend, self.fixed_count = _backend_of(inner), int(self._vector.num_envs)
        self.reason = "it was passed ready-made" if make_again is None else "it makes its own batch"
        if is_simulator:
            self.reason = f"it is a batched simulator of {self.fixed_count:,} instances"
        try:
            self.spaces = self._vector.single_observation_space, self._vector.single_action_space
        except AttributeError as error:
            raise FastRLError(f"{self.name} lacks a space: {error}") from None

    def _why_no_other_limit(self, limit: int | None) -> str:
        has = "" if limit is None else f", whose time limit is {limit:,} steps"
        if self.is_simulator:
            return (
                f"max_episode_steps cannot reach inside a batched simulator{has}: set the length of"
                " its episodes in its own configuration"
            )
        return (
            f"max_episode_steps cannot reach inside a VectorEnv{has}: set the limit where you make"
            " it, or wrap its environments in gymnasium.wrappers.TimeLimit"
        )

    def _hold(self, env: Any) -> None:
        self.instance, self.unwrapped = env, getattr(env, "unwrapped", env)
        self._vector: VectorEnv[Any, Any, Any] = (
            Simulator(self.name, env) if self.is_simulator else env
        )
        device = find_attribute(self._vector, "device")
        self.device = None if device is None else str(device)

    @property
    def resets_in_same_step(self) -> bool:
        return declared_mode(self.name, self._vector) is AutoresetMode.SAME_STEP

    def bound_actions(self, *, strict: bool) -> None:
        observations, actions = self.spaces
        if self.is_simulator and is_unbounded(actions):
            problem = (
                f"this algorithm needs bounded actions, and {self.name} has no bounds in its"
                " action_space"
            )
            fall_back(problem, "-1 to 1", strict=strict)
            dtype: Any = np.dtype(actions.dtype).type
            self.spaces = observations, Box(-1, 1, actions.shape, dtype)

    def probe(self, seed: int) -> Probe | None:
        if type(self._vector) is NativeVectorEnv:
            return None
        return Probe(self.name, self._vector, self.spaces, seed)

    def bytes_needed(self, count: int, workers: int) -> int:
        return StepBuffers.nbytes(count, ObservationCodec(self.spaces[0]).size)

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        if request.workers:
            raise FastRLError(
                "env_workers needs an id or a function that makes single environments, and"
                f" {self.name} is a batch already"
            )
        if type(self._vector) is NativeVectorEnv:
            self._require_observations_only(request.codec)
            native: VecEnv = self._vector._envs
            return native
        if self._is_closed and self._make_again is not None:
            self._hold(self._make_again())
            self._is_closed = False
        adapter = GymVectorAdapter(self.name, self._vector, request.codec, on_close=self._release)
        self._users += 1
        return adapter

    def _release(self) -> None:
        self._users -= 1
        if self._make_again is not None and not self._users and hasattr(self.instance, "close"):
            self._is_closed = True
            self.instance.close()
