"""Presents a batched simulator as a Gymnasium `VectorEnv`.

Such a simulator steps all of its `num_envs` instances in one call, but is no `VectorEnv`. Isaac
Lab's and ManiSkill's are `gymnasium.Env`s, mjlab's is a plain class, and rsl_rl has an interface of
its own. Their tensors are passed on where they lie.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from fastrl._envs.gym.infos import end_flags, with_leaves
from fastrl._envs.gym.simulator_spaces import action_space_of, has_batch_axis, observation_space_of
from fastrl._envs.probe import attribute
from fastrl._envs.vec_env import Info
from fastrl._utils.errors import FastRLError, RunError


def find_attribute(env: Any, name: str) -> Any:
    """Like `attribute`, but it also sees through wrappers that are not Gymnasium's."""
    found = attribute(env, name)
    return getattr(getattr(env, "unwrapped", None), name, None) if found is None else found


def _takes(method: Any, parameter: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(p.name == parameter or p.kind is p.VAR_KEYWORD for p in parameters)


def _first_leaf(tree: Any) -> Any:
    while hasattr(tree, "keys") and (keys := list(tree.keys())):
        tree = tree[keys[0]]
    return tree


def _with_info(result: Any) -> tuple[Any, Any]:
    """Some resets return the observations alone."""
    return result if isinstance(result, tuple) and len(result) == 2 else (result, {})


def _partial_reset(env: Any) -> Callable[[Any], Any] | None:
    """For a simulator that does not reset itself, a function that resets the given instances."""
    inner = getattr(env, "unwrapped", env)
    is_maniskill = any(c.__module__.startswith("mani_skill.") for c in type(inner).__mro__)
    if is_maniskill and not attribute(env, "auto_reset"):
        return lambda indices: env.reset(options={"env_idx": indices})
    is_off = getattr(getattr(inner, "cfg", None), "auto_reset", None) is False  # As in mjlab.
    if is_off and _takes(inner.reset, "env_ids"):
        return lambda indices: inner.reset(env_ids=indices)
    return None


def _autoreset_mode(env: Any) -> Any:
    """Simulators reset in the same step, unless they say otherwise."""
    metadata = find_attribute(env, "metadata")
    # Some releases of Gymnasium write a vector environment's mode into the base class's dict.
    if not isinstance(metadata, Mapping) or metadata is gymnasium.Env.metadata:
        return AutoresetMode.SAME_STEP
    return metadata.get("autoreset_mode", AutoresetMode.SAME_STEP)


def is_simulator(env: Any) -> bool:
    """Whether `env` steps a batch of instances, and needs `Simulator` around it."""
    count = None if isinstance(env, type) else find_attribute(env, "num_envs")
    if not isinstance(count, int | np.integer) or count < 1:
        return False
    if isinstance(env, VectorEnv):
        return _partial_reset(env) is not None
    if not isinstance(env, gymnasium.Env):
        # Stable-Baselines3's vector environments have `step_wait`, and other conventions.
        can_start = hasattr(env, "reset") or hasattr(env, "get_observations")
        return can_start and hasattr(env, "step") and not hasattr(env, "step_wait")
    # A single environment may have an attribute `num_envs` for reasons of its own.
    single = attribute(env, "single_action_space")
    if count == 1:
        batched = attribute(env, "action_space")
        return single is not None and has_batch_axis(batched, single, 1)
    if single is not None or attribute(env, "is_vector_env"):
        return True
    first = _first_leaf(_with_info(env.reset())[0])
    shape = tuple(getattr(first, "shape", ()))
    declared = getattr(_first_leaf(attribute(env, "observation_space")), "shape", None)
    is_batch = len(shape) > 1 and shape[0] == count
    return is_batch and (torch.is_tensor(first) or shape != declared)


class Simulator(VectorEnv[Any, Any, Any]):
    """It resets the simulator once as it is made, to see an observation. It never closes it."""

    def __init__(self, name: str, env: Any) -> None:
        self._name, self._env = name, env
        self.num_envs = count = int(find_attribute(env, "num_envs"))
        self.action_masks = find_attribute(env, "action_masks")
        self.can_reset = callable(getattr(env, "reset", None))
        """rsl_rl's interface has no reset, so its episodes may only be continued."""
        self._is_rsl_rl = hasattr(env, "get_observations") and (
            hasattr(env, "num_actions") or not self.can_reset
        )
        self._reset_some = None if self._is_rsl_rl else _partial_reset(env)
        mode = AutoresetMode.SAME_STEP if self._reset_some else _autoreset_mode(env)
        self.metadata = {"autoreset_mode": mode}

        observations, _ = self.reset()
        first = _first_leaf(observations)
        self.device = first.device if torch.is_tensor(first) else None
        """Where its tensors are, or None if it works in arrays."""
        names = ("action_space", "single_action_space", "num_actions")
        batched, single, size = (find_attribute(env, name) for name in names)
        declared = find_attribute(env, "single_observation_space")
        if declared is None:
            declared = find_attribute(env, "observation_space")
        try:
            self.single_observation_space = observation_space_of(observations, declared, count)
            self.single_action_space = action_space_of(batched, single, size, count)
        except FastRLError as error:
            raise FastRLError(f"{name} has num_envs, like a batched simulator: {error}") from None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        env = self._env
        arguments: dict[str, Any] = {"options": options} if options else {}
        if seed is not None and self.can_reset and _takes(env.reset, "seed"):
            arguments["seed"] = seed
        elif seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        result = env.reset(**arguments) if self.can_reset else None
        observations, info = _with_info(env.get_observations() if self._is_rsl_rl else result)
        return self._groups(observations, info), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = self._env.step(actions)
        if not isinstance(result, tuple | list) or len(result) not in (4, 5):
            raise RunError(
                f"{self._name}'s step must return (observations, rewards, terminated, truncated,"
                " info), or rsl_rl's (observations, rewards, dones, extras)"
            )
        observations, rewards, *flags, extras = result
        if not isinstance(extras, Mapping):
            raise RunError(f"{self._name}'s info must be a dict, not {type(extras).__name__}")
        observations = self._groups(observations, extras)
        # These simulators keep an episode's last info under no key of its own.
        own = {key: value for key, value in extras.items() if "final_obs" not in str(key)}
        info: Info = {"final_info": own, **extras}
        if len(flags) == 1:
            terminated, truncated = self._split(flags[0], extras.get("time_outs"))
        elif flags[1] is True:
            return self._after_outer_time_limit(rewards, self._flags("terminated", flags[0]), own)
        else:
            terminated, truncated = map(self._flags, ("terminated", "truncated"), flags)
        if self._reset_some is not None:
            ended = terminated + truncated
            if ended.any():
                # The reset may overwrite whatever the step returned.
                finals, rewards, terminated, truncated = (
                    with_leaves(x, _copy) for x in (observations, rewards, terminated, truncated)
                )
                fresh, info = _with_info(self._reset_some(torch.as_tensor(ended).nonzero()[:, 0]))
                observations = self._groups(fresh, info)
                info = {**info, "final_obs": finals, "final_info": own}
        return observations, rewards, terminated, truncated, info

    def _after_outer_time_limit(
        self, rewards: Any, terminated: Any, final_info: Info
    ) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Gymnasium's `TimeLimit` ends the whole batch with one flag, and waits for a reset.

        The simulator may have reset some instances in this step, so its observations are not final.
        """
        rewards, terminated = _copy(rewards), _copy(terminated)
        observations, info = self.reset()
        info = {key: value for key, value in info.items() if "final_obs" not in str(key)}
        truncated = terminated == 0
        return observations, rewards, terminated, truncated, info | {"final_info": final_info}

    def _groups(self, observations: Any, extras: Any) -> Any:
        if self._is_rsl_rl and not hasattr(observations, "keys"):
            # rsl_rl 2 returns the actor's observations, and keeps the critic's among the extras.
            critic = extras.get("observations", {}).get("critic")
            if critic is not None:
                return {"policy": observations, "critic": critic}
        return with_leaves(observations, lambda leaf: leaf)

    def _flags(self, name: str, values: Any) -> Any:
        """Tensors stay on their device, where the values are checked without a wait."""
        if torch.is_tensor(values) and values.numel() == self.num_envs:
            return values.reshape(self.num_envs)
        if type(values) is bool:
            values = np.full(self.num_envs, values)
        try:
            flags = end_flags(name, values, self.num_envs)
        except FastRLError as error:
            raise RunError(f"{self._name}, {error}") from None
        return flags if self.device is None else torch.tensor(flags, device=self.device)

    def _split(self, dones: Any, time_outs: Any) -> tuple[Any, Any]:
        """Splits rsl_rl's `dones` into terminations and truncations.

        `time_outs` may be left over from an earlier step, so it counts only where an episode ended.
        Products, unlike logical operations, keep a NaN for the check that follows.
        """
        dones = self._flags("dones", dones)
        if time_outs is None:
            return dones, dones * False
        time_outs = self._flags("time_outs", time_outs)
        return dones * (time_outs == 0), dones * time_outs


def _copy(values: Any) -> Any:
    return values.clone() if torch.is_tensor(values) else np.array(values)
