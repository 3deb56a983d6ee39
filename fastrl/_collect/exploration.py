"""The actions that DDPG, TD3 and SAC try: random ones at first, then the actor's with noise."""

import math

import numpy as np
import torch

from fastrl._compiled import core
from fastrl._distributions import Tensors
from fastrl._seeds import Purpose, stream_key
from fastrl._settings.off_policy import QLearningSettings
from fastrl._settings.schedule import value_at
from fastrl._storage import RolloutBuffer, allocate


class Explorer:
    """It stands in for a distribution's sampler."""

    def __init__(
        self, settings: QLearningSettings, outputs: Tensors, buffer: RolloutBuffer, rank: int
    ) -> None:
        self._settings, self._buffer = settings, buffer
        self.random_steps = 0
        """Of each environment."""
        shape = outputs["policy"].shape
        self._key, actor_key = (
            stream_key(settings.seed, Purpose.TRAINING_ACTIONS, 2 * rank + i) for i in (0, 1)
        )
        self._draws, chosen = allocate(shape), allocate(shape)
        self.noise = allocate(shape, torch.float64)
        """Ornstein-Uhlenbeck noise's state."""
        self._squash = core.Squash(
            outputs["policy"], outputs.get("log_std"), chosen, allocate(shape[:1]), actor_key
        )
        self._arrays = chosen.numpy(), self._draws.numpy(), self.noise.numpy()
        self._actions = list(buffer["actions"].numpy())
        self._flags = buffer["terminated"].numpy(), buffer["truncated"].numpy()
        self._is_correlated = settings.noise_type == "ornstein-uhlenbeck"
        self.schedule(0)

    def schedule(self, progress: float) -> None:
        s = self._settings
        self._std = value_at(s.noise_std, progress) if s.noise_type else 0.0

    def sample(self, step: int, noise_step: int) -> bool:
        """Returns whether the actor's outputs were finite."""
        chosen, draws, noise = self._arrays
        actions = self._actions[step]
        if noise_step < self.random_steps:
            core.draw_table(self._draws, self._key, noise_step, False)
            actions[:] = 2 * draws - 1
            return True
        is_finite = self._squash.draw(noise_step, 0, 0)
        if not self._settings.noise_type:
            actions[:] = chosen
            return is_finite
        core.draw_table(self._draws, self._key, noise_step, True)
        if self._is_correlated:
            if step:
                self.forget_ended(step - 1)
            s = self._settings
            noise *= 1 - s.noise_theta * s.noise_dt
            noise += self._std * math.sqrt(s.noise_dt) * draws
        noisy = chosen + (noise if self._is_correlated else self._std * draws)
        actions[:] = np.minimum(np.maximum(noisy, -1), 1)
        return is_finite

    def forget_ended(self, step: int) -> None:
        """The noise of each episode starts from 0."""
        if self._is_correlated:
            self._arrays[2][self._flags[0][step] | self._flags[1][step]] = 0
