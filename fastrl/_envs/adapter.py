"""A caller's own gymnasium VectorEnv, in any autoreset mode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from fastrl._envs.base import Info, StepBuffers, VecEnv, detached
from fastrl._errors import FastRLError, RunError
from fastrl._spaces import Array, ObservationCodec, as_array

AnyVectorEnv = VectorEnv[Any, Any, Any]


def _autoreset_mode(name: str, env: AnyVectorEnv) -> AutoresetMode:
    # The attribute comes first: some releases share one metadata dict among all instances.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    except ValueError:
        raise FastRLError(f"{name} has the unknown autoreset mode {mode!r}") from None


def _info_of(index: int, batch: Any) -> Info:
    """One environment's part of a batched info, where `_key` says which of them have `key`."""
    if not isinstance(batch, Mapping):
        return dict(batch[index] or {})
    info = {}
    for key, values in batch.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in batch
        if is_mask or (f"_{key}" in batch and not batch[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            info[key] = _info_of(index, values)
        else:
            is_batched = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
            info[key] = values[index] if is_batched and index < len(values) else values
    return info


class AdaptedEnvs(VecEnv):
    def __init__(self, name: str, env: AnyVectorEnv, *, owned: bool = False) -> None:
        self._codec = ObservationCodec(env.single_observation_space)
        super().__init__(name, StepBuffers.carve(env.num_envs, self._codec.size))
        self.env, self._owned = env, owned
        self.mode = _autoreset_mode(name, env)
        self._write_final = self._codec.writer(self.buffers.final_observations)
        self.tensor_device: torch.device | None = None
        """Where its observations are, if they are tensors."""
        self._takes_tensors: bool | None = None

    @property
    def keeps_infos(self) -> bool:
        return self._final_infos is not None

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.buffers.clear_outcomes()
        observations, self._seed = self.env.reset(seed=seed)[0], seed
        self.buffers.observations[:] = self._rows(observations)
        self.tensor_device = observations.device if torch.is_tensor(observations) else None

    def _step_env(self, actions: Array) -> tuple[Any, ...]:
        """Tensors on a GPU ask for actions there. On the CPU, only a first try can tell."""
        device = self.tensor_device
        if device is None or self._takes_tensors is False:
            return self.env.step(actions)
        if self._takes_tensors is None and device.type == "cpu":
            try:
                result, self._takes_tensors = self.env.step(actions), False
            except Exception:
                self.env.reset(seed=self._seed)
                result, self._takes_tensors = self.env.step(torch.from_numpy(actions)), True
            return result
        return self.env.step(torch.from_numpy(actions).to(device))

    def note_final_infos(self, ended: Array, info: Any) -> None:
        if self._final_infos is not None:
            batch = info.get("final_info", {}) if self.mode is AutoresetMode.SAME_STEP else info
            self._final_infos += [detached(_info_of(int(i), batch)) for i in np.flatnonzero(ended)]

    def step(self, actions: Array) -> None:
        b = self.buffers
        observations, rewards, terminated, truncated, info = self._step_env(actions)
        if self.mode is AutoresetMode.NEXT_STEP:
            b.valid[:] = ~(b.terminated | b.truncated)
        b.observations[:] = self._rows(observations)
        b.rewards[:] = np.where(b.valid, self._column("rewards", rewards), 0)
        np.logical_and(self._column("terminated", terminated), b.valid, out=b.terminated)
        np.logical_and(self._column("truncated", truncated), b.valid, out=b.truncated)
        ended = b.terminated | b.truncated
        if not ended.any():
            return
        b.final_observations[ended] = b.observations[ended]
        self.note_final_infos(ended, info)
        if self.mode is AutoresetMode.SAME_STEP:
            self._take_final_observations(ended, info)
        elif self.mode is AutoresetMode.DISABLED:
            fresh, _ = self.env.reset(options={"reset_mask": ended.copy()})
            b.observations[ended] = self._rows(fresh)[ended]

    def close(self) -> None:
        if self._owned:
            self.env.close()

    def _take_final_observations(self, ended: Array, info: dict[str, Any]) -> None:
        if "final_obs" not in info:
            raise RunError(f'{self.name} resets in the same step, but gives no info["final_obs"]')
        for index in np.flatnonzero(ended).tolist():
            try:
                self._write_final(index, info["final_obs"][index])
            except FastRLError as error:
                raise RunError(f"{self.name}, environment {index}, final_obs: {error}") from None

    def _rows(self, observations: Any) -> Array:
        try:
            rows, _ = self._codec.encode(observations)
        except FastRLError as error:
            raise RunError(f"{self.name}: {error}") from None
        if len(rows) != self.count:
            raise RunError(f"{self.name} gave {len(rows)} observations, not {self.count}")
        return rows

    def _column(self, field: str, values: Any) -> Array:
        column = as_array(values)
        if column.size != self.count or column.dtype.kind not in "biuf":
            raise RunError(
                f"{self.name}: {field} must be {self.count} numbers, not {column.dtype} of shape"
                f" {column.shape}"
            )
        return column.reshape(self.count)
