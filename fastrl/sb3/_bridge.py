"""Lets an agent collect from a vector environment that has Stable-Baselines3's API.

The agent's collector drives the loop, and so whatever must happen at every step, such as a
callback's `_on_step`, happens inside this environment's `step`.
"""

from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.probe import Probe
from fastrl._envs.spaces import Array, ObservationCodec, Space
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.step_writer import require_legal
from fastrl._envs.vec_env import StepBuffers, VecEnv, detached
from fastrl._utils.errors import FastRLError, RunError
from fastrl.sb3._normalization import RawSteps

Infos = list[dict[str, Any]]
NO_ENV = "the model has no environment: pass env= to load, or call set_env"


class StepListener(Protocol):
    def before_step(self, actions: Any) -> Any:
        """Returns the actions that the environments are to take."""

    def after_step(self, observations: Any, rewards: Array, dones: Array, infos: Infos) -> None:
        """It may change the arrays in place, or raise to end training."""


class _KnownTask(Probe):
    """The model's class says whether there are masks, so no environment is reset to find out."""

    def has_masks(self) -> bool:
        return True

    def reward_size(self) -> int:
        return 1


class Bridge(EnvFactory):
    """The `vec_env` may be replaced by one with the same spaces and size. A loaded model may have
    none yet.
    """

    id: str | None = None
    name, backend, reason = "the VecEnv", "gymnasium", "it has Stable-Baselines3's interface"
    has_time_limit = False

    def __init__(self, spaces: tuple[Space, Space], count: int, vec_env: Any) -> None:
        self.spaces, self.fixed_count, self.instance = spaces, count, vec_env
        self.last_observations: Any = None
        """What the next step acts on. If it is None, the environments must be reset first."""
        self.listener: StepListener | None = None
        self.raw_steps: RawSteps | None = None
        """It undoes a `VecNormalize`, for an agent that normalises its replayed steps itself."""
        self.uses_masks = self.bootstraps_time_limits = True

    @property
    def vec_env(self) -> Any:
        if self.instance is None:
            raise FastRLError(NO_ENV)
        return self.instance

    def compute_reward(self, achieved: Array, desired: Array, infos: Infos) -> Any:
        return self.vec_env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]

    def probe(self, seed: int) -> Probe:
        return _KnownTask(self.name, None, self.spaces, seed)

    def bytes_needed(self, count: int, workers: int) -> int:
        return StepBuffers.nbytes(count, ObservationCodec(self.spaces[0]).size)

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        return _BridgedEnvs(self, request.codec, count)


class _BridgedEnvs(VecEnv):
    def __init__(self, bridge: Bridge, codec: StepCodec, count: int) -> None:
        super().__init__(bridge.name, StepBuffers.allocate(count, codec.size))
        self._bridge, self._codec = bridge, codec
        self._write_final = codec.observations.writer(self.buffers.final_observations)
        self._encoded = self.buffers.observations[:, : codec.observations.size]
        leaf = codec.observations.leaves[0]
        self._plain_shape = None
        """The shape of a batch of observations that needs no encoding, if there is one."""
        if codec.observations.is_bare and leaf.classes is None:
            self._plain_shape = (count, *leaf.shape)
        self._has_ended = False

    @cached_property
    def wrapped_envs(self) -> list[Any]:
        """HER calls `compute_reward` of the first of these."""
        return [self._bridge]

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        """In training, the script has seeded the environments, and `learn` says when to reset."""
        bridge, b = self._bridge, self.buffers
        if not self._codec.is_for_training:
            bridge.vec_env.seed(seed % 2**31)
            bridge.last_observations = None
        if bridge.last_observations is None:
            bridge.last_observations = bridge.vec_env.reset()
        b.clear_outcomes()
        b.observations[:, self._codec.mask] = b.final_observations[:, self._codec.mask] = 1
        self._write_observations(bridge.last_observations)

    def step(self, actions: Any) -> None:
        bridge, b = self._bridge, self.buffers
        listener = bridge.listener if self._codec.is_for_training else None
        if listener is not None:
            actions = listener.before_step(actions)
        observations, rewards, dones, infos = bridge.vec_env.step(actions)
        try:
            if listener is not None:
                listener.after_step(observations, rewards, dones, infos)
        finally:
            bridge.last_observations = observations if self._codec.is_for_training else None
        b.rewards[:] = rewards if bridge.raw_steps is None else bridge.raw_steps.rewards()
        if self._has_ended:
            b.terminated[:] = b.truncated[:] = self._has_ended = False
        for index in np.asarray(dones).nonzero()[0].tolist():
            self._end_episode(index, infos[index])
        self._write_observations(observations)

    def _end_episode(self, index: int, info: dict[str, Any]) -> None:
        bridge, b, final = self._bridge, self.buffers, info.get("terminal_observation")
        is_truncated = final is not None and info.get("TimeLimit.truncated", False)
        flags = b.truncated if is_truncated and bridge.bootstraps_time_limits else b.terminated
        flags[index] = self._has_ended = True
        if self._final_infos is not None:
            self._final_infos.append(detached(info))
        if final is None:
            b.final_observations[index] = b.observations[index]
            return
        try:
            self._write_final(
                index, final if bridge.raw_steps is None else bridge.raw_steps.final(final)
            )
        except FastRLError as error:
            raise RunError(f"{self.name}, environment {index}, at its end: {error}") from None

    def _write_observations(self, observations: Any) -> None:
        bridge, codec = self._bridge, self._codec
        if bridge.raw_steps is not None:
            observations = bridge.raw_steps.observations(observations)
        if type(observations) is np.ndarray and observations.shape == self._plain_shape:
            self._encoded[:] = observations.reshape(self.count, -1)
        else:
            try:
                self._encoded[:] = codec.observations.encode(observations)[0]
            except FastRLError as error:
                raise RunError(f"{self.name}: {error}") from None
        if codec.task_spec.masks:
            masks = self.buffers.observations[:, codec.mask]
            if bridge.uses_masks:
                masks[:] = codec.masks.rows(bridge.vec_env.env_method("action_masks"), self.count)
                require_legal(codec, masks, lambda index: f"{self.name}, environment {index}")
            else:
                masks[:] = 1
