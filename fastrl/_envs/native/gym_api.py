"""The native environments behind Gymnasium's interfaces, `VectorEnv` and `Env`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from fastrl._config.fields import integer
from fastrl._envs.native.registry import NATIVE_ENVS, NativeTask
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.trees import take
from fastrl._envs.vec_env import Info
from fastrl._utils.errors import FastRLError

_SEED = integer(0, 2**128)


class NativeVectorEnv(VectorEnv[Array, Array, Array]):
    """The `gymnasium.vector.VectorEnv` that `fastrl.envs.make` returns for the native backend.

    It behaves like a `SyncVectorEnv` of Gymnasium's environments, except that it refuses actions
    outside the action space. The arrays that it returns are copies, which later steps do not
    change. It can be pickled and deep-copied.
    """

    def __init__(
        self, spec: EnvSpec | None, task: Any, count: int, mode: AutoresetMode, threads: int
    ) -> None:
        self._arguments = (spec, task, count, mode, threads)
        self._envs = self._open(task, count, threads)
        self._mode: str = mode.value
        self.spec, self.num_envs = spec, count
        self.metadata = {"autoreset_mode": mode, "render_modes": []}
        self.single_observation_space, self.single_action_space = task.spaces()
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None
    ) -> tuple[Array, Info]:
        """Starts new episodes, and returns `(observations, info)`.

        Args:
            seed: a list with a seed for each instance, or one seed, in which case instance `i` gets
                `seed + i`. An instance whose seed is None continues with its random generator.
            options: the environment's reset options, as in Gymnasium. `options["reset_mask"]`, an
                array of `num_envs` booleans, resets only the instances where it is true.
        """
        options = dict(options or {})
        indices = self._indices_to_reset(options.pop("reset_mask", None))
        seeds = self._seeds(seed)
        self._envs.restart(indices, seeds, options)
        super().reset(seed=seeds[0])
        return self._decoded(self._envs.buffers.observations), {}

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, Info]:
        """Steps every instance, and returns `(observations, rewards, terminated, truncated, info)`.

        If an action is outside the action space, is NaN or has the wrong shape, it raises a
        `FastRLError`, and no instance takes a step. In the `"SameStep"` autoreset mode,
        `info["final_obs"]` holds the last observations of the episodes that ended.
        """
        self._require_begun("step")
        self._envs.step(actions, self._mode)
        b = self._envs.buffers
        info = self._final_info() if self._mode == "SameStep" else {}
        return (
            self._decoded(b.observations),
            b.rewards.copy(),
            b.terminated.copy(),
            b.truncated.copy(),
            info,
        )

    def get_state(self) -> bytes:
        """Returns everything that decides what happens next, including the random generators."""
        self._require_begun("get_state")
        return bytes(self._envs.state_dict()["state"])

    def set_state(self, state: bytes) -> Array:
        """Restores what `get_state` returned, and returns the observations of that state.

        The state must come from environments with the same id, keyword arguments, time limit and
        number of instances.
        """
        self._envs.restore_bytes(state)
        return self._decoded(self._envs.buffers.observations)

    def render(self) -> None:
        """Raises a `FastRLError`. To render, make the environments with `backend="gymnasium"`."""
        raise FastRLError('native environments do not render: make them with backend="gymnasium"')

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, self.get_state() if self._envs.has_begun else None

    def __setstate__(self, state: bytes) -> None:
        self.set_state(state)

    def _open(self, task: Any, count: int, threads: int) -> Any:
        return NativeEnvs(task, count, threads)

    def _decoded(self, rows: Array) -> Array:
        return rows.copy()

    def _require_begun(self, what: str) -> None:
        if not self._envs.has_begun:
            raise FastRLError(f"{what} needs a reset of all the environments first")

    def _indices_to_reset(self, reset_mask: Any) -> Sequence[int]:
        if reset_mask is None:
            return range(self.num_envs)
        mask = np.asarray(reset_mask)
        if mask.dtype != np.bool_ or mask.shape != (self.num_envs,):
            raise FastRLError(
                f"reset_mask must be {self.num_envs} bools, not {mask.dtype} of shape {mask.shape}"
            )
        if not mask.all():
            self._require_begun("a partial reset")
        indices: list[int] = np.flatnonzero(mask).tolist()
        return indices

    def _seeds(self, seed: Any) -> Sequence[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if not isinstance(seed, list | tuple | range) and np.ndim(seed) == 0:
            first = _SEED.parse("seed", seed)
            return range(first, first + self.num_envs)
        if len(seed) != self.num_envs:
            raise FastRLError(f"got {len(seed)} seeds for {self.num_envs} environments")
        return [s if s is None else _SEED.parse(f"seed[{i}]", s) for i, s in enumerate(seed)]

    def _final_info(self) -> Info:
        b = self._envs.buffers
        ended = b.terminated | b.truncated
        if not ended.any():
            return {}
        final = np.full(self.num_envs, None, object)
        observations = self._decoded(b.final_observations[ended])
        for row, index in enumerate(np.flatnonzero(ended).tolist()):
            final[index] = take(observations, row)
        return {
            "final_obs": final,
            "_final_obs": ended,
            "final_info": {},
            "_final_info": ended.copy(),
        }


class NativeEnv(gymnasium.Env[Array, Any]):
    """One instance as a `gymnasium.Env`, for the ids that only the native backend has."""

    def __init__(self, kind_id: str, **kwargs: Any) -> None:
        task = NativeTask.build(kind_id, NATIVE_ENVS[kind_id], kwargs, max_episode_steps=None)
        self._envs = NativeEnvs(task, count=1, threads=1)
        self.observation_space, self.action_space = task.spaces()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._envs.restart([0], [seed], options or {})
        return self._envs.buffers.observations[0].copy(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._envs.step(np.asarray(action)[None], "Disabled")
        b = self._envs.buffers
        return b.observations[0].copy(), float(b.rewards[0]), bool(b.terminated[0]), False, {}
