"""Soft actor-critic, with a learned temperature (Haarnoja et al. 2018).

The temperature's logarithm descends log(alpha) * (entropy - target_entropy).
"""

import math

from torch import Tensor

from fastrl._algos.common.off_policy import OffPolicyActorCritic
from fastrl._algos.common.q_updates import Actor, Critics
from fastrl._config.off_policy import SACSettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.td import bind_temperature_gradient
from fastrl._models.optim import Adam, StepRule
from fastrl._models.policy import QPolicy

# A temperature of 0 has no logarithm, and this one's exponential is 0 in float32.
_LOG_OF_ZERO = -200.0


class SACAlgorithm(OffPolicyActorCritic):
    def __init__(self, policy: QPolicy, settings: SACSettings) -> None:
        super().__init__(policy, settings)
        self._settings = s = settings
        self._log_alpha, gradient = self._batch.table(1), self._batch.table(1)
        self._temperature = Adam(self._log_alpha, gradient, 1, epsilon=s.adam_epsilon)
        if isinstance(s.ent_coef, str):
            self._log_alpha.fill_(math.log(float(s.ent_coef.partition("_")[2] or 1)))
        is_given = not isinstance(s.target_entropy, str)
        target_entropy = float(s.target_entropy if is_given else -policy.actions.size)
        self._set_temperature_gradient = bind_temperature_gradient(gradient, target_entropy)
        self._critics = Critics(policy, s, self._batch, policy.actor, self._log_alpha)
        self._actor = Actor(policy, s, self._batch, policy.critics, self._log_alpha)
        self._targets = self._critics.targets

    def _learn(self, step: int) -> None:
        self._critics.fit(step)
        stats = self._actor.improve(step)
        if isinstance(self._settings.ent_coef, str):
            self._set_temperature_gradient(stats)
            self._temperature.step(stats)
        if step % self._settings.target_update_interval == 0:
            self._move_targets()

    def schedule(self, progress: float) -> None:
        super().schedule(progress)
        s = self._settings
        self._temperature.begin(StepRule(value_at(s.learning_rate, progress)))
        if not isinstance(s.ent_coef, str):
            alpha = value_at(s.ent_coef, progress)
            self._log_alpha.fill_(math.log(alpha) if alpha else _LOG_OF_ZERO)

    def _metrics(self) -> dict[str, float]:
        return self._actor.metrics() | {"ent_coef": float(self._log_alpha[0].exp())}

    def tensors(self) -> dict[str, Tensor]:
        adam = self._temperature
        own = {
            "log": self._log_alpha,
            "steps": adam.steps,
            "mean": adam.means,
            "square": adam.squares,
        }
        return super().tensors() | {f"temperature.{name}": value for name, value in own.items()}
