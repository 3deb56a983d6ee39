"""Finds the time limit that a vector environment or a batched simulator declares."""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from fastrl._envs.gym.simulator import find_attribute
from fastrl._envs.native.gym_api import NativeVectorEnv
from fastrl._envs.spaces import as_array

_OF_TIME_LIMIT_WRAPPER = "_max_episode_steps"
# Gymnasium's own vector environments use the second name, and Isaac Lab and rsl_rl the third.
_ATTRIBUTES = (_OF_TIME_LIMIT_WRAPPER, "max_episode_steps", "max_episode_length")
_NO_LIMIT_IN_ENVPOOL = 2**31 - 1


def _longest(limits: Any) -> int | None:
    array = as_array(limits)
    if array.dtype.kind not in "iuf" or not array.size:
        return None
    return int(array.max()) if np.all((array > 0) & (array < _NO_LIMIT_IN_ENVPOOL)) else None


def time_limit_of(env: Any) -> int | None:
    """The most steps that an episode can take, or None unless every instance has a limit."""
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, NativeVectorEnv):
        return _longest(inner._envs.task.max_episode_steps)
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        if not all(inner.call("has_wrapper_attr", _OF_TIME_LIMIT_WRAPPER)):
            return None
        return _longest(inner.get_attr(_OF_TIME_LIMIT_WRAPPER))
    pool = getattr(inner, "_pool", inner)
    if type(pool).__name__.endswith("EnvPool"):
        return _longest(pool.config["max_episode_steps"])
    limits = (_longest(find_attribute(env, name)) for name in _ATTRIBUTES)
    return min((limit for limit in limits if limit is not None), default=None)
