"""Finds out whether an environment has action masks, a privileged state or vector rewards."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from fastrl._envs.gym.infos import as_batch
from fastrl._envs.spaces import ActionCodec, ObservationCodec, Space, as_array
from fastrl._envs.spaces.masks import MASK_KEY, MaskCodec
from fastrl._envs.spaces.trees import branches, take
from fastrl._envs.step_writer import Methods, find_mask, in_info
from fastrl._utils.errors import FastRLError


def attribute(env: Any, name: str) -> Any:
    """Returns the attribute of the outermost wrapper that has it, or None."""
    while (found := getattr(env, name, None)) is None:
        if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
            break
        env = env.env
    return found


def _instance_caller(env: VectorEnv[Any, Any, Any], name: str) -> Callable[[], Any] | None:
    """Returns a function that calls a method, or gets an attribute, of every instance.

    It returns None unless `env` is one of Gymnasium's own vector environments, which can do that.
    """
    inner = env.unwrapped
    is_plain = isinstance(inner, gymnasium.vector.SyncVectorEnv | gymnasium.vector.AsyncVectorEnv)
    call = getattr(inner, "call", None)
    if is_plain and call is not None and all(call("has_wrapper_attr", name)):
        return lambda: call(name)
    return None


def methods_of(env: Any) -> Methods:
    masks, state = (m if callable(m := attribute(env, name)) else None for name in Methods._fields)
    if not isinstance(env, VectorEnv):
        return Methods(masks, state)
    # `state()` is not used: by the time it could be called, a truncated episode may have been
    # reset.
    return Methods(masks or _instance_caller(env, "action_masks"))


class Probe:
    """Inspects an environment. It resets it, from `seed`, only if it has no other way to tell."""

    def __init__(self, name: str, env: Any, env_spaces: tuple[Space, Space], seed: int) -> None:
        self._seed = seed
        self.first_reset: dict[int, Any] = {}
        """Maps the seed to what the reset returned, until the environment is stepped."""
        self._name, self._env, self._action_space = name, env, env_spaces[1]
        self._keys = branches(env_spaces[0]) or {}
        self._num_envs = int(env.num_envs) if isinstance(env, VectorEnv) else None

    def _reset(self) -> tuple[Any, Any]:
        """Returns the first observation and its info."""
        if not self.first_reset:
            self.first_reset = {self._seed: self._env.reset(seed=self._seed)}
        observation, info = self.first_reset[self._seed]
        return observation, info if self._num_envs is None else as_batch(info)

    def _step(self) -> Any:
        """Takes one step from a reset, and returns the reward."""
        action, self.first_reset = self._legal_action(*self._reset()), {}
        return self._env.step(action)[1]

    def _legal_action(self, observation: Any, info: Any) -> Any:
        actions, count = ActionCodec(self._action_space), self._num_envs or 1
        codec, masks = MaskCodec(actions), np.ones((count, actions.logits))
        if actions.segments and MASK_KEY in self._keys:
            masks = ObservationCodec(self._keys[MASK_KEY], path=(MASK_KEY,)).encode(observation)[0]
        elif actions.segments and (given := find_mask(info, self._methods())) is not None:
            masks = codec.rows(given, count)
        parts = np.split(masks != 0, np.cumsum(actions.segments, dtype=int), axis=1)[:-1]
        samples = np.column_stack([*(x.argmax(1) for x in parts), np.zeros((count, actions.dims))])
        is_discrete = isinstance(self._action_space, spaces.Discrete)
        batch = actions.decode(samples[:, 0] if is_discrete else samples)
        return take(batch, 0) if self._num_envs is None else batch

    def _methods(self) -> Methods:
        return methods_of(self._env)

    def _declared(self, name: str) -> Any:
        found = attribute(self._env, name)
        if self._num_envs is None:
            return found
        if (found := attribute(self._env, f"single_{name}") or found) is not None:
            return found
        return ask()[0] if (ask := _instance_caller(self._env, name)) else None

    def _info(self) -> Any:
        with contextlib.suppress(Exception):  # Training's own reset will report the error.
            return self._reset()[1]
        return {}

    def has_masks(self) -> bool:
        return bool(ActionCodec(self._action_space).segments) and (
            MASK_KEY in self._keys
            or self._methods().action_masks is not None
            or in_info(self._info(), MASK_KEY) is not None
        )

    def state_space(self, key: str) -> Space:
        if key in self._keys:
            return self._keys[key]
        state = in_info(self._reset()[1], key)
        if state is None and (method := self._methods().state) is not None:
            with contextlib.suppress(NotImplementedError):
                state = method()
        if state is None:
            raise FastRLError(
                f"central_critic needs a privileged state, and {self._name} has no observation key"
                f" {key}, no info[{key!r}] after a reset"
                + (" and no state()" if self._num_envs is None else "")
            )
        if isinstance(declared := self._declared("state_space"), spaces.Space):
            return declared
        if (array := as_array(state)).dtype.kind not in "biuf":
            raise FastRLError(f"{self._name}'s state is not an array, so it needs a state_space")
        shape = array.shape if self._num_envs is None else array.shape[1:]
        return spaces.Box(-np.inf, np.inf, shape)

    def reward_size(self) -> int:
        """The number of reward components. A step confirms it, as a wrapper may sum them."""
        declared = self._declared("reward_space")
        if not isinstance(declared, spaces.Space) or math.prod(declared.shape or ()) == 1:
            return 1
        return max(as_array(self._step()).size // (self._num_envs or 1), 1)
