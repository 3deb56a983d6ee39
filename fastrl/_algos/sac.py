"""Soft actor-critic, with a learned temperature alpha (Haarnoja et al. 2018).

The policy is a tanh-Gaussian: a = tanh(mean(s) + std(s) * noise). A gradient step draws B
transitions (s, a, r, s') from the replay buffer, and then updates in this order:

    target       y = r + gamma * (min_i Q'_i(s', a') - alpha * log pi(a' | s')),   a' ~ pi(. | s')
    critics      loss_i = mean((Q_i(s, a) - y)^2) / 2
    actor        loss = mean(alpha * log pi(a | s) - min_i Q_i(s, a)),             a ~ pi(. | s)
    temperature  loss = log(alpha) * (entropy - target_entropy)
    targets      Q'_i = (1 - tau) * Q'_i + tau * Q_i

After a termination the target is r alone. With `n_steps`, r sums that many discounted rewards.
"""

import math
from collections.abc import Callable

from fastrl._algos.common.off_policy import OffPolicyActorCritic
from fastrl._algos.common.q_updates import ActorUpdate, NextActions
from fastrl._buffers.rollout import allocate
from fastrl._config.off_policy import SACSettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.optim import Adam, StepRule
from fastrl._models.policy import ContinuousQPolicy
from fastrl._utils.state_dict import StateDict, Stateful
from fastrl.ops._adam import Stats
from fastrl.ops._td import bind_td_targets, bind_temperature_gradient

# A temperature of 0 has no logarithm. The exponential of this value is 0 in float32.
_LOG_OF_ZERO = -200.0


class SACAlgorithm(OffPolicyActorCritic):
    _settings: SACSettings

    def __init__(self, policy: ContinuousQPolicy, settings: SACSettings, backend: Backend) -> None:
        super().__init__(policy, settings, backend)
        batch, self._temperature = self._batch, Temperature(policy, settings)
        log_alpha = self._temperature.log_alpha
        self._next_actions = NextActions(policy.actor, policy, settings, backend, batch)
        self._compute_targets = self._bind_targets(backend)
        self._actor = ActorUpdate(policy, settings, backend, batch, policy.critics, log_alpha)
        self.stateful_parts = [*self.stateful_parts, self._actor, self._temperature]

    def _bind_targets(self, backend: Backend) -> Callable[[], None]:
        return bind_td_targets(
            self._batch.rewards,  # r, [B]
            self._batch.discounts,  # gamma, or 0 after a termination, [B]
            self._critics.next_values,  # Q'_i(s', a'), [critics, B]
            self._next_actions.log_probs,  # log pi(a' | s'), [B]
            self._temperature.log_alpha,
            out=self._batch.targets,  # y, [B]
            graphs=backend.graphs,
        )

    def _gradient_step(self, step: int) -> None:
        self._next_actions.sample(step)
        self._critics.evaluate_target_networks()
        self._compute_targets()
        self._critics.step()
        actor_stats = self._actor.step(step)
        self._temperature.step(actor_stats)
        if step % self._settings.target_update_interval == 0:
            self._polyak_update()

    def apply_schedules(self, progress: float) -> None:
        super().apply_schedules(progress)
        self._temperature.apply_schedules(progress)

    def _actor_metrics(self) -> dict[str, float]:
        return self._actor.metrics() | {"ent_coef": float(self._temperature.log_alpha[0].exp())}


class Temperature(Stateful):
    """alpha is learnt if `ent_coef` is `auto` or `auto_START`, and otherwise it is `ent_coef`."""

    def __init__(self, policy: ContinuousQPolicy, settings: SACSettings) -> None:
        self._settings = s = settings
        self.log_alpha, gradient = (allocate((1,), device=policy.device) for _ in range(2))
        self._optimizer = Adam(self.log_alpha, gradient, 1, epsilon=s.adam_epsilon)
        if isinstance(s.ent_coef, str):
            start = s.ent_coef.partition("_")[2]
            self.log_alpha.fill_(math.log(float(start or 1)))
        target = -policy.actions.size if isinstance(s.target_entropy, str) else s.target_entropy
        self._set_gradient = bind_temperature_gradient(gradient, float(target))

    def apply_schedules(self, progress: float) -> None:
        s = self._settings
        rate = s.learning_rate if s.ent_coef_learning_rate is None else s.ent_coef_learning_rate
        self._optimizer.begin(StepRule(value_at(rate, progress)))
        if not isinstance(s.ent_coef, str):
            alpha = value_at(s.ent_coef, progress)
            self.log_alpha.fill_(math.log(alpha) if alpha else _LOG_OF_ZERO)

    def step(self, actor_stats: Stats) -> None:
        if isinstance(self._settings.ent_coef, str):
            self._set_gradient(actor_stats)
            self._optimizer.step(actor_stats)

    def state_dict(self) -> StateDict:
        return StateDict(
            shared={
                "temperature.log": self.log_alpha,
                "temperature.steps": self._optimizer.steps,
                "temperature.mean": self._optimizer.means,
                "temperature.square": self._optimizer.squares,
            }
        )
