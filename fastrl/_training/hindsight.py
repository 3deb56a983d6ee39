"""Hindsight experience replay, or HER (Andrychowicz et al. 2017).

The buffer holds only real transitions. After each draw, most of the minibatch is relabelled with a
goal g' that was achieved in the same episode:

    desired_goal of s and s' = g'
    r = compute_reward(achieved_goal of s', g')
    terminated = compute_terminated(achieved_goal of s', g'), or the episode failed in this step

An episode failed if it terminated although `compute_terminated` is false for its real goal. Without
that function, the transition keeps its flag.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.ring import Draw, Drawn, Ring
from fastrl._buffers.rollout import allocate
from fastrl._config.replay import GOAL_STRATEGIES, TransitionReplaySettings
from fastrl._envs.factory import EnvFactory
from fastrl._envs.goals import GoalColumns, GoalFunctions, goal_columns
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.vec_env import VecEnv
from fastrl._utils.errors import RunError, log
from fastrl._utils.extension import core


class Hindsight:
    """The replay buffer's `Relabeler`. Its ring is on the host, and holds whole input vectors."""

    def __init__(self, layout: InputLayout, settings: TransitionReplaySettings) -> None:
        self._codec, self._settings = layout.codec, settings
        self._achieved, self._desired = goal_columns(layout)
        self._functions: GoalFunctions | None = None
        self.reward_range = [0.0, 0.0]
        self._has_compared_rewards = False

    def connect(self, envs: VecEnv, env_factory: EnvFactory) -> None:
        """Comes whenever the training environments have been made."""
        self.disconnect()
        self._functions = GoalFunctions(envs, env_factory, self._codec)

    def disconnect(self) -> None:
        functions, self._functions = self._functions, None
        if functions is not None:
            functions.close()

    def bind(self, ring: Ring, drawn: Drawn, inputs: Sequence[Tensor], key: int) -> Draw:
        """Returns a function that relabels `drawn` and `inputs`, given the draw's own arguments."""
        self._ring, s, desired = ring, self._settings, self._desired
        assert s.her is not None
        chosen = [allocate(drawn.rows[0].shape, torch.int64) for _ in range(2)]
        strategy = GOAL_STRATEGIES.index(s.her)
        choose = core.GoalDraw(
            ring.state, ring.capacity, strategy, s.n_sampled_goal, key, drawn.rows[0], *chosen
        ).run
        all_samples, all_goal_rows = (tensor.numpy() for tensor in chosen)
        rows, next_rows, rewards, discounts, terminated = (t[0].numpy() for t in drawn[:5])
        targets = [desired.typed(tensor.numpy())[:, desired.columns] for tensor in inputs]

        def relabel(step: int, coefficients: Sequence[float]) -> None:
            gamma, shift, scale, clip = coefficients
            if not self._has_compared_rewards:
                self._compare_rewards(rows, next_rows)
            if (count := choose(step)) == 0:
                return
            samples = all_samples[:count]
            encoded = self._encoded(self._achieved, all_goal_rows[:count])
            for target in targets:
                target[samples] = encoded
            achieved, goals = (
                self._goals(self._achieved, next_rows[samples]),
                desired.decode(encoded),
            )
            shaped = (self._rewards(achieved, goals) + shift) * scale
            rewards[samples] = shaped if clip == math.inf else shaped.clip(-clip, clip)
            ends = self._terminated(achieved, goals, rows[samples], terminated[samples])
            if ends is not None:
                terminated[samples], discounts[samples] = ends, gamma * ~ends

        return relabel

    def _encoded(self, goal: GoalColumns, rows: Array) -> Array:
        """Reads a goal from the ring. Row -1 - i is place i among the final observations."""
        stored, finals = self._ring.storage["observations"].numpy(), self._ring.pool[0].numpy()
        encoded: Array = goal.typed(stored).take(rows, 0, mode="clip")[:, goal.columns]
        is_final = rows < 0
        encoded[is_final] = goal.typed(finals)[-1 - rows[is_final], goal.columns]
        return encoded

    def _goals(self, goal: GoalColumns, rows: Array) -> Array:
        return goal.decode(self._encoded(goal, rows))

    def _rewards(self, achieved: Array, goals: Array) -> Array:
        assert self._functions is not None
        rewards = self._functions.rewards(achieved, goals)
        least, greatest = float(rewards.min()), float(rewards.max())
        if not math.isfinite(least + greatest):
            value = rewards[~np.isfinite(rewards)][0]
            raise RunError(f"{self._functions.name}: compute_reward returned {value}")
        self.reward_range = [min(self.reward_range[0], least), max(self.reward_range[1], greatest)]
        return rewards

    def _terminated(self, achieved: Array, goals: Array, rows: Array, real: Array) -> Array | None:
        assert self._functions is not None
        ends = self._functions.terminated(achieved, goals)
        if ends is not None and real.any():
            real_goals = self._goals(self._desired, rows[real])
            reached = self._functions.terminated(achieved[real], real_goals)
            assert reached is not None
            ends[real] |= ~reached
        return ends

    def _compare_rewards(self, rows: Array, next_rows: Array) -> None:
        """A wrapper that changes rewards or goals does not change what `compute_reward` does."""
        assert self._functions is not None
        self._has_compared_rewards = True
        goals = self._goals(self._achieved, next_rows), self._goals(self._desired, rows)
        computed, real = self._rewards(*goals), self._ring.rewards.numpy()[rows]
        differs = ~np.isclose(computed, real, rtol=1e-3, atol=1e-4)
        # A few may differ for good reasons, such as a penalty for a crash.
        if differs.mean() > 0.5:
            log.warning(
                f"{self._functions.name}: compute_reward gives {computed[differs][0]:g} for a step"
                f" that earned {real[differs][0]:g}, so her's relabelled rewards will not match the"
                " real ones. If a wrapper changes rewards or goals, use reward_scale,"
                " normalize_reward or normalize_obs instead"
            )
