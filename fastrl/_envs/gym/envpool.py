"""EnvPool as a Gymnasium vector environment that a reset can seed."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fastrl._config.fields import integer
from fastrl._envs.spaces import Space
from fastrl._utils.errors import FastRLError, suggest
from fastrl._utils.optional import import_extra

_NO_LIMIT = 2**31 - 1
_RESERVED_KWARGS = ("num_envs", "batch_size", "num_threads", "seed", "env_seed", "env_type")


def _envpool() -> Any:
    return import_extra("envpool", "envpool", "envpool", "the envpool backend")


def pool_ids() -> list[str]:
    return list(_envpool().list_all_envs())


def _with_float32_actions(action_space: Space) -> Space:
    """EnvPool declares float64 actions where Gymnasium, which evaluation uses, has float32."""
    if isinstance(action_space, spaces.Box) and action_space.dtype == np.float64:
        return spaces.Box(action_space.low.astype(np.float32), action_space.high.astype(np.float32))
    return action_space


class EnvPoolVectorEnv(VectorEnv[Any, Any, Any]):
    """EnvPool takes its seed at construction, so a reset with a seed makes a new pool."""

    def __init__(
        self,
        env_id: str,
        kwargs: Mapping[str, Any],
        max_episode_steps: int | None,
        count: int,
        threads: int,
    ) -> None:
        if env_id not in (known := pool_ids()):
            raise FastRLError(f"EnvPool has no {env_id}{suggest(env_id, known)}")
        if taken := [key for key in kwargs if key in _RESERVED_KWARGS]:
            raise FastRLError(f"fastrl sets EnvPool's {', '.join(taken)} itself")
        self._id, self.num_envs = env_id, count
        self._options = {**kwargs, "num_envs": count, "num_threads": min(threads, count)}
        if max_episode_steps is not None:
            self._options["max_episode_steps"] = min(max_episode_steps, _NO_LIMIT)
        self._pool = self._make(int(np.random.default_rng().integers(2**30)))
        self._has_begun = False
        self.has_time_limit = self._pool.config["max_episode_steps"] < _NO_LIMIT
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": []}
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise FastRLError("the envpool backend takes no reset options")
        if seed is not None:
            first = integer(0, _NO_LIMIT - self.num_envs).parse("seed", seed)
            self._pool.close()
            self._pool = self._make(first)
        observations, info = self._pool.reset()
        self._has_begun = True
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if not self._has_begun:
            raise FastRLError("step needs a reset of all the environments first")
        # EnvPool trusts its actions: it checks neither their number nor their range.
        batch = np.asarray(actions)
        if batch.shape != self.action_space.shape:
            raise FastRLError(
                f"{self._id} takes actions of shape {self.action_space.shape}, not {batch.shape}"
            )
        if not (inside := self._in_action_space(batch)).all():
            index = int(inside.argmin())
            raise FastRLError(
                f"environment {index}: the action {batch[index]} is outside"
                f" {self.single_action_space}"
            )
        observations, rewards, terminated, truncated, info = self._pool.step(batch)
        return observations, rewards, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_pool"):
            self._pool.close()

    def _in_action_space(self, batch: Any) -> Any:
        space = self.single_action_space
        if isinstance(space, spaces.Discrete):
            return (batch >= space.start) & (batch < space.start + space.n) & (batch % 1 == 0)
        if isinstance(space, spaces.Box):
            return ((batch >= space.low) & (batch <= space.high)).reshape(len(batch), -1).all(1)
        return np.array([space.contains(action) for action in batch])

    def _make(self, seed: int) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*precision lowered by casting")
                pool = _envpool().make(self._id, env_type="gymnasium", seed=seed, **self._options)
                # EnvPool builds its spaces when they are first read, and warns then.
                self.single_observation_space = pool.observation_space
                self.single_action_space = _with_float32_actions(pool.action_space)
        except TypeError as error:
            cause = str(error).partition(". The following")[0]
            raise FastRLError(f"env_kwargs do not fit EnvPool's {self._id}: {cause}") from None
        return pool
