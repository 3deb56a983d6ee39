"""Adapts a Gymnasium `VectorEnv`, in any autoreset mode, to the `VecEnv` interface."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from fastrl._envs.gym.infos import as_batch, end_flags, final_observations_in, info_of, with_leaves
from fastrl._envs.gym.scorekeepers import VectorScorekeeper
from fastrl._envs.gym.simulator import Simulator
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
from fastrl._envs.vec_env import CopyableVecEnv, StepBuffers, detached
from fastrl._utils.errors import FastRLError, RunError, log

AnyVectorEnv = VectorEnv[Any, Any, Any]
_LONGEST_PARTIAL_EPISODE = 100_000


def declared_mode(name: str, env: AnyVectorEnv) -> AutoresetMode | None:
    # The attribute comes first: some releases share one metadata dict among all instances.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode) if mode else None
    except ValueError:
        raise FastRLError(f"{name} has the unknown autoreset mode {mode!r}") from None


class GymVectorAdapter(CopyableVecEnv):
    """`on_close` is called by the first `close`. The adapter does not close `env` itself."""

    scorekeeper: VectorScorekeeper
    _bound = ("_methods", "_final_writer", "_on_close")
    _on_close: Callable[[], None] | None = None

    def __init__(
        self, name: str, env: AnyVectorEnv, codec: StepCodec, on_close: Callable[[], None]
    ) -> None:
        super().__init__(name, StepBuffers.allocate(env.num_envs, codec.size))
        self.env, self.codec, self._on_close = env, codec, on_close
        mode = declared_mode(name, env)
        self.mode, self._is_mode_known = mode or AutoresetMode.NEXT_STEP, mode is not None
        self.scorekeeper = VectorScorekeeper(env, self.mode)
        self._bind()
        self.tensor_device: torch.device | None = None
        """The device of the environment's observations, if they are tensors."""
        self._takes_tensors = True if isinstance(env, Simulator) else None
        self._can_reset = not isinstance(env, Simulator) or env.can_reset
        self._resets = self._steps_left_out = 0
        self.partial_episodes: Array | None = None
        """Flags the instances whose episode began before the reset, and is to be left out."""
        self._has_missed_finals = False

    def _bind(self) -> None:
        self._methods = methods_of(self.env) if self.codec.task_spec.masks else Methods()
        self._final_writer = StepWriter(self.codec, self.buffers, [Methods()] * self.count)

    @property
    def keeps_infos(self) -> bool:
        return self._final_infos is not None

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._final_writer.clear()
        observations, info = self.scorekeeper.reset(lambda: self.env.reset(seed=seed))
        self._seed, self._resets = seed, self._resets + 1
        self._write_observations(observations, as_batch(info), slice(None))
        self._require_legal()
        first = pick(observations, self.codec.observations.leaves[0].path, "the observation")
        self.tensor_device = first.device if torch.is_tensor(first) else None
        if not self._can_reset:
            self.partial_episodes = np.ones(self.count, bool) if one_episode else None
            self._steps_left_out = 0
            if self._resets == 2 and not one_episode:
                log.warning(
                    f"{self.name} has no reset(), so training goes on with the episodes in"
                    " progress, and reports only a part of their returns"
                )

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

        return assemble(self.codec.spaces[1], moved)

    def notice_mode(self, info: Any) -> None:
        """Without a declared mode, final observations in the info mean same-step autoreset."""
        if not self._is_mode_known and final_observations_in(info) is not None:
            self.mode, self._is_mode_known = AutoresetMode.SAME_STEP, True

    def note_final_infos(self, ended: Array, info: Any) -> None:
        if self._final_infos is not None:
            batch = info.get("final_info", {}) if self.mode is AutoresetMode.SAME_STEP else info
            self._final_infos += [detached(info_of(int(i), batch)) for i in np.flatnonzero(ended)]

    def warn_of_missing_finals(self) -> None:
        if self.codec.is_for_training and not self._has_missed_finals:
            self._has_missed_finals = True
            log.warning(
                f'{self.name} gives no final observation (info["final_obs"]), so a truncated'
                " episode bootstraps from the observation before its last step, as in rsl_rl"
            )

    def step(self, actions: Any) -> None:
        b = self.buffers
        observations, rewards, terminated, truncated, given_info = self._step_env(actions)
        info = as_batch(given_info)
        self.notice_mode(info)
        terminated = self.flags("terminated", terminated)
        truncated = self.flags("truncated", truncated)
        if self.mode is AutoresetMode.NEXT_STEP:
            b.valid[:] = ~(b.terminated | b.truncated)
        elif self.partial_episodes is not None:
            self._leave_out(self.partial_episodes, terminated | truncated)
        if self._final_writer.has_reward_parts:
            rewards = self._sum_rewards(rewards)
        b.rewards[:] = np.where(b.valid, self._rewards(rewards), 0)
        np.logical_and(terminated, b.valid, out=b.terminated)
        np.logical_and(truncated, b.valid, out=b.truncated)
        ended = b.terminated | b.truncated
        self.scorekeeper.after_step(ended, b.terminated, given_info)
        if has_ended := ended.any():
            self.note_final_infos(ended, info)
        if has_ended and self.mode is AutoresetMode.SAME_STEP:
            # This comes first, since it may need the observations from before the step.
            self._take_final_observations(ended, info)
        self._write_observations(observations, info, slice(None))
        if has_ended and self.mode is not AutoresetMode.SAME_STEP:
            self._end_episodes(ended)
        self._require_legal()

    def _leave_out(self, partial: Array, ended: Array) -> None:
        self.buffers.valid[:] = ~partial
        partial &= ~ended
        self._steps_left_out += bool(partial.any())
        if self._steps_left_out == _LONGEST_PARTIAL_EPISODE:
            raise RunError(
                f"{self.name} has no reset(), and an episode in progress has not ended after"
                f" {_LONGEST_PARTIAL_EPISODE:,} steps, so no whole episode can be played"
            )

    def close(self) -> None:
        on_close, self._on_close = self._on_close, None
        if on_close is not None:
            on_close()

    def _end_episodes(self, ended: Array) -> None:
        """Ends the episodes of an environment whose step returned their final observations."""
        b, codec = self.buffers, self.codec
        if codec.task_spec.masks:
            masks = b.observations[:, codec.mask]
            masks[ended & ~codec.masks.allows_action(masks).all(1)] = 1
        b.final_observations[ended] = b.observations[ended]
        if self.mode is AutoresetMode.DISABLED:
            fresh, fresh_info = self.env.reset(options={"reset_mask": ended.copy()})
            self._write_observations(fresh, as_batch(fresh_info), ended)

    def _take_final_observations(self, ended: Array, info: dict[str, Any]) -> None:
        b, finals, infos = self.buffers, final_observations_in(info), info.get("final_info", {})
        self.repeats_last_observation = finals is None
        if finals is None:
            b.final_observations[ended] = b.observations[ended]
            if (b.truncated & ~b.terminated).any():
                self.warn_of_missing_finals()
            return
        # One copy from a GPU is much quicker than a copy for each episode.
        finals = with_leaves(finals, lambda x: as_array(x) if torch.is_tensor(x) else x)
        for index in np.flatnonzero(ended).tolist():
            final_info = info_of(index, infos) if self._final_writer.extra_writers else {}
            try:
                final = info_of(index, finals) if isinstance(finals, Mapping) else finals[index]
                self._final_writer.write_final(
                    index, final, final_info, b.terminated[index], b.truncated[index]
                )
            except (FastRLError, IndexError) as error:
                raise RunError(f"{self.name}, environment {index}, final_obs: {error}") from None

    def _write_observations(self, observations: Any, info: Any, chosen: Array | slice) -> None:
        codec, rows = self.codec, self.buffers.observations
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
        codec = self.codec.masks
        if (masks := find_mask(info, self._methods)) is None:
            if not (self.buffers.terminated | self.buffers.truncated).all():
                raise FastRLError(NO_MASK)
            masks = [None] * self.count
        if isinstance(masks, list) or getattr(masks, "dtype", None) == np.dtype(object):
            masks = [np.zeros(codec.size) if mask is None else mask for mask in masks]
        return codec.rows(masks, self.count)

    def _require_legal(self) -> None:
        if self.codec.task_spec.masks:
            masks = self.buffers.observations[:, self.codec.mask]
            require_legal(self.codec, masks, lambda index: f"{self.name}, environment {index}")

    def _sum_rewards(self, rewards: Any) -> Any:
        given, parts = as_array(rewards), self.buffers.observations[:, self.codec.rewards]
        if given.shape != parts.shape or given.dtype.kind not in "biuf":
            raise RunError(f"{self.name}: rewards must have shape {parts.shape}, not {given.shape}")
        parts[:] = np.where(self.buffers.valid[:, None], given, 0)
        return given.sum(1, np.float64)

    def _rewards(self, values: Any) -> Array:
        column = as_array(values)
        if column.size != self.count or column.dtype.kind not in "biuf":
            raise RunError(
                f"{self.name}: rewards must be {self.count} numbers, not {column.dtype} of shape"
                f" {column.shape}"
            )
        return column.reshape(self.count)

    def flags(self, field: str, values: Any) -> Array:
        try:
            return end_flags(field, values, self.count)
        except FastRLError as error:
            raise RunError(f"{self.name}, {error}") from None
