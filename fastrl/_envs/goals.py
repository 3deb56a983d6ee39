"""Goal environments, which can say what a step would have earned for another goal."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.probe import attribute
from fastrl._envs.spaces import Array, as_array
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.vec_env import VecEnv
from fastrl._utils.errors import FastRLError, RunError


class GoalColumns:
    """Where an input vector has one of its two goals. It must hold a single frame."""

    def __init__(self, layout: InputLayout, key: str) -> None:
        codec = layout.codec.observations
        found = [leaf for leaf in codec.leaves if leaf.path == (key,)]
        if not found:
            raise FastRLError(
                "her needs a goal environment, whose observation is a Dict with an array under"
                f" achieved_goal and under desired_goal, and {codec.space} has none under {key}"
            )
        self.leaf = leaf = found[0]
        self._dtype: type = np.uint8
        self.columns = leaf.columns
        """The columns of the view that `typed` gives."""
        if leaf not in codec.images:
            first = layout.features.start + leaf.columns.start - codec.pixels
            self._dtype, self.columns = np.float32, slice(first, first + leaf.size)

    def typed(self, rows: Array) -> Array:
        """Views input vectors as bytes if the goal is an image."""
        return rows.view(self._dtype)

    def is_encoded_like(self, other: "GoalColumns") -> bool:
        return self._dtype == other._dtype and self.leaf.accepts(other.leaf.space)

    def decode(self, encoded: Array) -> Array:
        """Returns a batch of goals in the shape and the dtype that the environment gave them."""
        leaf = self.leaf
        if leaf.classes is not None:
            firsts, counts = leaf.classes
            ones = encoded.nonzero()[1].reshape(len(encoded), -1)
            encoded = ones - (counts.cumsum() - counts) + firsts
        return encoded.reshape(len(encoded), *leaf.shape).astype(leaf.space.dtype)


def goal_columns(layout: InputLayout) -> tuple[GoalColumns, GoalColumns]:
    """Returns the achieved and the desired goal, or raises if one cannot stand for the other."""
    achieved, desired = (GoalColumns(layout, key) for key in ("achieved_goal", "desired_goal"))
    task_spec = layout.codec.task_spec
    if task_spec.agents > 1 or task_spec.self_play:
        raise FastRLError("her cannot be used with a multi-agent environment")
    if task_spec.rewards > 1:
        raise FastRLError("her cannot be used with vector rewards")
    if not achieved.is_encoded_like(desired):
        raise FastRLError(
            f"her replaces desired_goal, which is {desired.leaf.space}, by achieved_goal, which is"
            f" {achieved.leaf.space}: the two must be alike"
        )
    return achieved, desired


class GoalFunctions:
    """Calls `compute_reward` and `compute_terminated` of the outermost wrapper that has them.

    It asks the first training instance. If that is in another process, or is compiled, it makes
    one more instance for the purpose.
    """

    def __init__(self, envs: VecEnv, factory: EnvFactory, codec: StepCodec) -> None:
        self.name = envs.name
        self._made: Any = None
        env = self._instance(envs, factory, codec)
        self._compute_reward = attribute(env, "compute_reward")
        self._compute_terminated = attribute(env, "compute_terminated")
        self._terminated_takes_batches = True
        if not callable(self._compute_reward):
            self.close()
            raise FastRLError(
                f"her needs compute_reward(achieved_goal, desired_goal, info), which {self.name}"
                " does not have"
            )

    def _instance(self, envs: VecEnv, factory: EnvFactory, codec: StepCodec) -> Any:
        if not envs.wrapped_envs:
            envs = self._made = factory.original.make(1, EnvRequest(codec))
            envs.reset(0)  # The functions may read what a reset sets.
        env = next(iter(envs.wrapped_envs), None)
        inner = getattr(env, "unwrapped", env)
        if attribute(env, "compute_reward") is not None:
            return env
        if isinstance(inner, SyncVectorEnv):
            return inner.envs[0]
        if isinstance(inner, AsyncVectorEnv):
            env = self._made = inner.env_fns[0]()
            env.reset(seed=0)
        return env

    def rewards(self, achieved: Array, desired: Array) -> Array:
        count = len(achieved)
        try:
            rewards = _for_batch(self._compute_reward, achieved, desired)
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(
                f"{self.name}: her calls compute_reward with a batch of goals and a list of empty"
                f" infos, and needs a reward for each goal, but for {count} it got {error!r}"
            ) from error
        return rewards.astype(np.float32)

    def terminated(self, achieved: Array, desired: Array) -> Array | None:
        """Returns None if the environment cannot say.

        Gymnasium-Robotics' own environments take only one goal at a time here.
        """
        compute = self._compute_terminated
        if compute is None:
            return None
        try:
            if self._terminated_takes_batches:
                try:
                    return _for_batch(compute, achieved, desired).astype(bool)
                except (LookupError, TypeError, ValueError):
                    self._terminated_takes_batches = False
            pairs = zip(achieved, desired, strict=True)
            return np.array([bool(compute(*pair, {})) for pair in pairs], bool)
        except NotImplementedError:  # `GoalEnv` declares the method, and a subclass may omit it.
            self._compute_terminated = None
            return None
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(
                f"{self.name}: her calls compute_terminated with two goals and an empty info, and"
                f" needs True or False, but it got {error!r}"
            ) from error

    def close(self) -> None:
        made, self._made = self._made, None
        if made is not None:
            made.close()


def _for_batch(compute: Callable[..., Any], achieved: Array, desired: Array) -> Array:
    """Returns a value for each pair of goals, or raises a `ValueError`."""
    count = len(achieved)
    if count == 1:  # With one pair, a function that takes no batches could pass for one that does.
        return _for_batch(compute, achieved.repeat(2, 0), desired.repeat(2, 0))[:1]
    values = as_array(compute(achieved, desired, [{} for _ in range(count)]))
    if values.size != count or values.dtype.kind not in "biuf":
        raise ValueError(f"the result is {values.dtype} of shape {values.shape}")
    return values.reshape(count)
