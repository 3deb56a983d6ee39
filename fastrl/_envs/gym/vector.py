"""Adapts a Gymnasium `VectorEnv`, in any autoreset mode, to the `VecEnv` interface."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

from fastrl._envs.probe import methods_of
from fastrl._envs.spaces import Array, as_array
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import Path, assemble, pick
from fastrl._envs.step_writer import (
    NO_MASK,
    Methods,
    StepWriter,
    find_mask,
    find_state,
    require_legal,
)
from fastrl._envs.vec_env import Info, StepBuffers, VecEnv, detached
from fastrl._utils.errors import FastRLError, RunError

AnyVectorEnv = VectorEnv[Any, Any, Any]


def _autoreset_mode(name: str, env: AnyVectorEnv) -> AutoresetMode:
    # The attribute comes first: some releases share one metadata dict among all instances.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode or AutoresetMode.NEXT_STEP)
    except ValueError:
        raise FastRLError(f"{name} has the unknown autoreset mode {mode!r}") from None


def _info_of(index: int, batch: Any) -> Info:
    """One instance's part of a batched info, where `_key` flags the instances that have `key`."""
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


class GymVectorAdapter(VecEnv):
    def __init__(
        self, name: str, env: AnyVectorEnv, codec: StepCodec, *, owned: bool = False
    ) -> None:
        self._codec, self._methods = codec, methods_of(env) if codec.task_spec.masks else Methods()
        super().__init__(name, StepBuffers.allocate(env.num_envs, self._codec.size))
        self.env, self._owned = env, owned
        self.mode = _autoreset_mode(name, env)
        self._final_writer = StepWriter(codec, self.buffers, [Methods()] * self.count)
        self.is_plain = (
            codec.size == codec.observations.size
            and isinstance(codec.spaces[0], Box | Discrete)
            and isinstance(codec.spaces[1], Box | Discrete)
        )
        """Whether both spaces are `Box` or `Discrete`, and a step encodes only the observation."""
        self.tensor_device: torch.device | None = None
        """The device of the environment's observations, if they are tensors."""
        self._takes_tensors: bool | None = None

    @property
    def keeps_infos(self) -> bool:
        return self._final_infos is not None

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._final_writer.clear()
        (observations, info), self._seed = self.env.reset(seed=seed), seed
        self._write_observations(observations, info, slice(None))
        self._require_legal()
        first = pick(observations, self._codec.observations.leaves[0].path, "the observation")
        self.tensor_device = first.device if torch.is_tensor(first) else None

    def _step_env(self, actions: Any) -> tuple[Any, ...]:
        """An environment that returns GPU tensors gets its actions as tensors on that GPU.

        One that returns CPU tensors gets arrays, unless its first step raises on them.
        """
        device = self.tensor_device
        if device is None or self._takes_tensors is False:
            return self.env.step(actions)
        if self._takes_tensors is None and device.type == "cpu":
            try:
                result, self._takes_tensors = self.env.step(actions), False
            except Exception:
                self.env.reset(seed=self._seed)
                result, self._takes_tensors = self.env.step(self._as_tensors(device, actions)), True
            return result
        return self.env.step(self._as_tensors(device, actions))

    def _as_tensors(self, device: torch.device, actions: Any) -> Any:
        def moved(path: Path) -> torch.Tensor:
            return torch.from_numpy(pick(actions, path, "the action")).to(device)

        return assemble(self._codec.spaces[1], moved)

    def note_final_infos(self, ended: Array, info: Any) -> None:
        if self._final_infos is not None:
            batch = info.get("final_info", {}) if self.mode is AutoresetMode.SAME_STEP else info
            self._final_infos += [detached(_info_of(int(i), batch)) for i in np.flatnonzero(ended)]

    def step(self, actions: Any) -> None:
        b = self.buffers
        observations, rewards, terminated, truncated, info = self._step_env(actions)
        if self.mode is AutoresetMode.NEXT_STEP:
            b.valid[:] = ~(b.terminated | b.truncated)
        if self._final_writer.has_reward_parts:
            rewards = self._sum_rewards(rewards)
        b.rewards[:] = np.where(b.valid, self._column("rewards", rewards), 0)
        np.logical_and(self._column("terminated", terminated), b.valid, out=b.terminated)
        np.logical_and(self._column("truncated", truncated), b.valid, out=b.truncated)
        self._write_observations(observations, info, slice(None))
        if (ended := b.terminated | b.truncated).any():
            self._end_episodes(ended, info)
        self._require_legal()

    def close(self) -> None:
        if self._owned:
            self.env.close()

    def _end_episodes(self, ended: Array, info: Any) -> None:
        b, codec = self.buffers, self._codec
        self.note_final_infos(ended, info)
        if self.mode is AutoresetMode.SAME_STEP:
            self._take_final_observations(ended, info)
            return
        if codec.task_spec.masks:
            masks = b.observations[:, codec.mask]
            masks[ended & ~codec.masks.allows_action(masks).all(1)] = 1
        b.final_observations[ended] = b.observations[ended]
        if self.mode is AutoresetMode.DISABLED:
            fresh, fresh_info = self.env.reset(options={"reset_mask": ended.copy()})
            self._write_observations(fresh, fresh_info, ended)

    def _take_final_observations(self, ended: Array, info: dict[str, Any]) -> None:
        if "final_obs" not in info:
            raise RunError(f'{self.name} resets in the same step, but gives no info["final_obs"]')
        b, finals, infos = self.buffers, info["final_obs"], info.get("final_info", {})
        for index in np.flatnonzero(ended).tolist():
            final = _info_of(index, finals) if isinstance(finals, Mapping) else finals[index]
            final_info = _info_of(index, infos) if self._final_writer.extra_writers else {}
            try:
                self._final_writer.write_final(
                    index, final, final_info, b.terminated[index], b.truncated[index]
                )
            except FastRLError as error:
                raise RunError(f"{self.name}, environment {index}, final_obs: {error}") from None

    def _write_observations(self, observations: Any, info: Any, chosen: Array | slice) -> None:
        codec, rows = self._codec, self.buffers.observations
        try:
            parts = [(slice(codec.observations.size), codec.observations.encode(observations)[0])]
            if codec.mask_key is not None:
                parts.append((codec.mask, codec.mask_key.encode(observations)[0]))
            elif codec.task_spec.masks:
                parts.append((codec.mask, self._masks(info)))
            if codec.reads_state and codec.states is not None:
                states = find_state(codec, observations, info, Methods())
                parts.append((codec.state, codec.states.encode(states)[0]))
        except FastRLError as error:
            raise RunError(f"{self.name}: {error}") from None
        for columns, part in parts:
            if len(part) != self.count:
                raise RunError(f"{self.name} gave {len(part)} observations, not {self.count}")
            rows[chosen, columns] = part[chosen]

    def _masks(self, info: Any) -> Array:
        """An instance without a mask gets zeros: an error, unless its episode has ended."""
        codec = self._codec.masks
        if (masks := find_mask(info, self._methods)) is None:
            if not (self.buffers.terminated | self.buffers.truncated).all():
                raise FastRLError(NO_MASK)
            masks = [None] * self.count
        if isinstance(masks, list) or getattr(masks, "dtype", None) == np.dtype(object):
            masks = [np.zeros(codec.size) if mask is None else mask for mask in masks]
        return codec.rows(masks, self.count)

    def _require_legal(self) -> None:
        if self._codec.task_spec.masks:
            masks = self.buffers.observations[:, self._codec.mask]
            require_legal(self._codec, masks, lambda index: f"{self.name}, environment {index}")

    def _sum_rewards(self, rewards: Any) -> Any:
        given, parts = as_array(rewards), self.buffers.observations[:, self._codec.rewards]
        if given.shape != parts.shape or given.dtype.kind not in "biuf":
            raise RunError(f"{self.name}: rewards must have shape {parts.shape}, not {given.shape}")
        parts[:] = np.where(self.buffers.valid[:, None], given, 0)
        return given.sum(1, np.float64)

    def _column(self, field: str, values: Any) -> Array:
        column = as_array(values)
        if column.size != self.count or column.dtype.kind not in "biuf":
            raise RunError(
                f"{self.name}: {field} must be {self.count} numbers, not {column.dtype} of shape"
                f" {column.shape}"
            )
        return column.reshape(self.count)
