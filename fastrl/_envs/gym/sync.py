"""Gymnasium environments stepped one after another in this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from fastrl._envs.probe import methods_of
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import unbatched
from fastrl._envs.step_writer import StepWriter
from fastrl._envs.vec_env import StepBuffers, VecEnv, detached
from fastrl._utils.errors import FastRLError, RunError

Env = gymnasium.Env[Any, Any]


def require_separate(name: str, envs: Sequence[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise FastRLError(
            f"the function for {name} returns the same environment each time: make a new one in"
            " each call, or pass the environment itself"
        )


def join_envs(
    name: str, spaces: tuple[Space, Space], codec: StepCodec, envs: Sequence[Env], **placing: Any
) -> VecEnv:
    """Refuses copies that are not separate environments with the given spaces."""
    require_separate(name, envs)
    for env in envs:
        if not codec.observations.accepts(env.observation_space) or env.action_space != spaces[1]:
            raise FastRLError(
                f"the copies of {name} differ in their spaces: {env.observation_space} and"
                f" {env.action_space}, against {spaces[0]} and {spaces[1]}"
            )
    return SyncVecEnv(name, envs, codec, **placing)


class SyncVecEnv(VecEnv):
    """`first_index` is the number that messages give the first environment. If that has just been
    reset, `first_reset` has the result by its seed, and the same reset is not repeated.
    """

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
        super().__init__(name, buffers or StepBuffers.carve(len(envs), codec.size))
        self._envs, self._owned, self._first_index = envs, owned, first_index
        self._writer = StepWriter(codec, self.buffers, [methods_of(env) for env in envs])
        # These take half of NumPy's time to write to.
        self._rewards: Any = self.buffers.rewards.data
        self._terminated, self._truncated = (flags.data for flags in self.buffers[3:5])
        self._no_ends = np.zeros(len(envs), bool).data
        self._running: dict[int, Callable[[Any], Any]] = {}
        self._one_episode, self._first_reset = False, first_reset or {}

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._one_episode = one_episode
        self._writer.clear()
        self._running = {index: env.step for index, env in enumerate(self._envs)}
        done, self._first_reset = self._first_reset, {}
        for index, env in enumerate(self._envs):
            is_done = index == 0 and seed in done
            self._begin_episode(index, done[seed] if is_done else env.reset(seed=seed + index))
        self._writer.require_legal(self._describe)

    def step(self, actions: Any) -> None:
        rewards = self._rewards
        self._terminated[:] = self._truncated[:] = self._no_ends
        writer, actions = self._writer, unbatched(actions, self.count)
        write = writer.observation
        extra_writers = writer.extra_writers
        has_parts = writer.has_reward_parts
        for index, step in self._running.items():
            # Outside the try: an exception in the environment is the caller's own to see.
            result = step(actions[index])
            try:
                observation, reward, ends, is_cut, info = result
                if has_parts:
                    reward = writer.summed(index, reward)
                try:
                    rewards[index] = reward
                except (TypeError, ValueError):
                    writer.reward(index, reward)
                if not (ends or is_cut):
                    write(index, observation)
                    if extra_writers:  # Even an empty loop shows, beside a cheap environment.
                        for write_extra in extra_writers:
                            write_extra(index, observation, info)
                    continue
                writer.end(index, observation, info, ends, is_cut)
                if self._final_infos is not None:
                    self._final_infos.append(detached(dict(info)))
            except (TypeError, ValueError) as error:
                returns = "(observation, reward, terminated, truncated, info)"
                raise self._malformed(index, "step", returns, error) from None
            if self._one_episode:
                self._running = {i: other for i, other in self._running.items() if i != index}
            else:
                self._begin_episode(index, self._envs[index].reset())
        writer.require_legal(self._describe)

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _begin_episode(self, index: int, result: Any) -> None:
        try:
            if not isinstance(result, tuple | list):
                raise TypeError(f"got {type(result).__name__}")
            observation, info = result
            self._writer.show(index, observation, info)
        except (TypeError, ValueError) as error:
            raise self._malformed(index, "reset", "(observation, info)", error) from None

    def _malformed(self, index: int, method: str, returns: str, error: Exception) -> RunError:
        cause = error if isinstance(error, FastRLError) else f"it must return {returns}: {error}"
        return RunError(f"{self._describe(index)}, {method}(): {cause}")

    def _describe(self, index: int) -> str:
        return f"{self.name}, environment {self._first_index + index}"
