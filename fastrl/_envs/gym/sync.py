"""Gymnasium environments stepped one after another in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from fastrl._envs.gym.scorekeepers import STOPPED, SyncScorekeeper
from fastrl._envs.probe import methods_of
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import unbatched
from fastrl._envs.step_writer import StepWriter, end_flag
from fastrl._envs.vec_env import CopyableVecEnv, StepBuffers, VecEnv, detached
from fastrl._utils.errors import FastRLError, RunError

Env = gymnasium.Env[Any, Any]
_NUMPY_FALSE = np.False_


def require_separate(name: str, envs: Sequence[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise FastRLError(
            f"the function for {name} returns the same environment each time: make a new one in"
            " each call, or pass the environment itself"
        )


def vectorize_envs(
    name: str, spaces: tuple[Space, Space], codec: StepCodec, envs: Sequence[Env], **options: Any
) -> VecEnv:
    """Makes a `SyncVecEnv`, after checking that `envs` are distinct and have the given spaces."""
    require_separate(name, envs)
    for env in envs:
        if not codec.observations.accepts(env.observation_space) or env.action_space != spaces[1]:
            raise FastRLError(
                f"the instances of {name} differ in their spaces: {env.observation_space} and"
                f" {env.action_space}, against {spaces[0]} and {spaces[1]}"
            )
    return SyncVecEnv(name, envs, codec, **options)


class SyncVecEnv(CopyableVecEnv):
    """Steps Gymnasium environments in a loop.

    Error messages number the instances from `first_index`. If a probe has just reset the first
    instance, `first_reset` maps the seed to the result, and that reset is not repeated.
    """

    scorekeeper: SyncScorekeeper
    _bound = ("_writer", "_rewards", "_terminated", "_truncated", "_all_false")

    def __init__(
        self,
        name: str,
        envs: Sequence[Env],
        codec: StepCodec,
        *,
        owned: bool = True,
        buffers: StepBuffers | None = None,
        first_index: int = 0,
        first_reset: Mapping[int, Any] | None = None,
    ) -> None:
        super().__init__(name, buffers or StepBuffers.allocate(len(envs), codec.size))
        self._envs, self._owned, self._first_index = envs, owned, first_index
        self.scorekeeper, self._codec = SyncScorekeeper(envs), codec
        self._running: dict[int, Callable[[Any], Any]] = {}
        self._one_episode, self._first_reset = False, first_reset or {}
        self._bind()

    def _bind(self) -> None:
        self._writer = StepWriter(self._codec, self.buffers, list(map(methods_of, self._envs)))
        # Writing to a memoryview takes half the time of writing to a NumPy array.
        self._rewards: Any = self.buffers.rewards.data
        self._terminated, self._truncated = (flags.data for flags in self.buffers[3:5])
        self._all_false = np.zeros(self.count, bool).data

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._one_episode = one_episode
        self._writer.clear()
        self._running = {index: env.step for index, env in enumerate(self._envs)}
        cached, self._first_reset = self._first_reset, {}
        for index in range(self.count):
            is_cached = index == 0 and seed in cached
            result = cached[seed] if is_cached else self.scorekeeper.start(index, seed + index)
            self._begin_episode(index, result)
        self._writer.require_legal(self._describe)

    def step(self, actions: Any) -> None:
        rewards = self._rewards
        self._terminated[:] = self._truncated[:] = self._all_false
        writer, actions = self._writer, unbatched(actions, self.count)
        write = writer.observation
        extra_writers = writer.extra_writers
        has_parts = writer.has_reward_parts
        for index, step in self._running.items():
            # Outside the try, so that the environment's own exceptions reach the user unchanged.
            result = step(actions[index])
            try:
                observation, reward, terminated, truncated, info = result
                if has_parts:
                    reward = writer.sum_reward(index, reward)
                try:
                    rewards[index] = reward
                except (TypeError, ValueError):
                    writer.write_reward(index, reward)
                # Nearly every flag is one of these two objects, which need no further check.
                if terminated is not False and terminated is not _NUMPY_FALSE:
                    terminated = end_flag("terminated", terminated)
                if truncated is not False and truncated is not _NUMPY_FALSE:
                    truncated = end_flag("truncated", truncated)
                if not (terminated or truncated):
                    write(index, observation)
                    if extra_writers:  # Beside a cheap environment, even an empty loop is slow.
                        for write_extra in extra_writers:
                            write_extra(index, observation, info)
                    continue
                writer.write_final(index, observation, info, terminated, truncated)
                if self._final_infos is not None:
                    self._final_infos.append(detached(dict(info)))
            except (TypeError, ValueError) as error:
                returns = "(observation, reward, terminated, truncated, info)"
                raise self._malformed(index, "step", returns, error) from None
            result = self.scorekeeper.end_episode(index, info, terminated, stops=self._one_episode)
            if result is STOPPED:
                self._running = {i: other for i, other in self._running.items() if i != index}
            else:
                self._begin_episode(index, result)
        writer.require_legal(self._describe)

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _begin_episode(self, index: int, result: Any) -> None:
        try:
            if not isinstance(result, tuple | list):
                raise TypeError(f"got {type(result).__name__}")
            observation, info = result
            self._writer.write_observation(index, observation, info)
        except (TypeError, ValueError) as error:
            raise self._malformed(index, "reset", "(observation, info)", error) from None

    def _malformed(self, index: int, method: str, returns: str, error: Exception) -> RunError:
        cause = error if isinstance(error, FastRLError) else f"it must return {returns}: {error}"
        return RunError(f"{self._describe(index)}, {method}(): {cause}")

    def _describe(self, index: int) -> str:
        return f"{self.name}, environment {self._first_index + index}"
