"""Gymnasium environments stepped one after another in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from fastrl._envs.base import StepBuffers, VecEnv, detached
from fastrl._errors import FastRLError, RunError
from fastrl._spaces import Array, ObservationCodec

Env = gymnasium.Env[Any, Any]


def require_matching(
    name: str, envs: Sequence[Env], observation_space: Any, action_space: Any
) -> None:
    """Refuses copies that are not separate environments with the given spaces."""
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise FastRLError(
            f"the function for {name} returns the same environment each time: make a new one in"
            " each call, or pass the environment itself"
        )
    codec = ObservationCodec(observation_space)
    for env in envs:
        if not codec.accepts(env.observation_space) or env.action_space != action_space:
            raise FastRLError(
                f"the copies of {name} differ in their spaces: {env.observation_space} and"
                f" {env.action_space}, against {observation_space} and {action_space}"
            )


class LocalEnvs(VecEnv):
    """`first_index` is the number that messages give the first environment."""

    def __init__(
        self,
        name: str,
        envs: Sequence[Env],
        *,
        owned: bool = True,
        buffers: StepBuffers | None = None,
        first_index: int = 0,
    ) -> None:
        codec = ObservationCodec(envs[0].observation_space)
        super().__init__(name, buffers or StepBuffers.carve(len(envs), codec.size))
        self._envs, self._owned, self._first_index = envs, owned, first_index
        self._write = codec.writer(self.buffers.observations)
        self._write_final = codec.writer(self.buffers.final_observations)
        self._running: dict[int, Callable[[Any], Any]] = {}
        self._one_episode = False

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._one_episode = one_episode
        self.buffers.clear_outcomes()
        self._running = {index: env.step for index, env in enumerate(self._envs)}
        for index, env in enumerate(self._envs):
            self._begin_episode(index, env.reset(seed=seed + index))

    def step(self, actions: Array) -> None:
        _, _, rewards, terminated, truncated, _ = self.buffers
        terminated.fill(False)
        truncated.fill(False)
        write = self._write
        for index, step in self._running.items():
            # Outside the try: an exception in the environment is the caller's own to see.
            result = step(actions[index])
            try:
                observation, reward, ends, is_cut, info = result
                try:
                    rewards[index] = reward
                except ValueError:
                    rewards[index] = np.asarray(reward).item()
                if not (ends or is_cut):
                    write(index, observation)
                    continue
                terminated[index], truncated[index] = bool(ends), bool(is_cut)
                self._write_final(index, observation)
                if self._final_infos is not None:
                    self._final_infos.append(detached(dict(info)))
            except (TypeError, ValueError) as error:
                returns = "(observation, reward, terminated, truncated, info)"
                raise self._malformed(index, "step", returns, error) from None
            if self._one_episode:
                self._running = {i: other for i, other in self._running.items() if i != index}
            else:
                self._begin_episode(index, self._envs[index].reset())

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _begin_episode(self, index: int, result: Any) -> None:
        try:
            if not isinstance(result, tuple | list):
                raise TypeError(f"got {type(result).__name__}")
            observation, _ = result
            self._write(index, observation)
        except (TypeError, ValueError) as error:
            raise self._malformed(index, "reset", "(observation, info)", error) from None

    def _malformed(self, index: int, method: str, returns: str, error: Exception) -> RunError:
        cause = error if isinstance(error, FastRLError) else f"it must return {returns}: {error}"
        return RunError(
            f"{self.name}, environment {self._first_index + index}, {method}(): {cause}"
        )
