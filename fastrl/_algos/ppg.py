"""Phasic policy gradient (Cobbe et al. 2020): PPO with a separate critic, and an auxiliary phase.

After every `n_policy_updates` updates of PPO, the auxiliary phase goes over the observations s and
the value targets R of those rollouts. An extra value head teaches the actor's features to predict
R, while a KL divergence keeps the policy where it was:

    actor's loss  = mean((V_aux(s) - R)^2) / 2 + clone_coef * KL(pi before the phase || pi)
    critic's loss = vf_coef * mean((V(s) - R)^2)
"""

from fastrl._algos.base import Metrics
from fastrl._algos.common.on_policy import RolloutHistory, record_reference
from fastrl._algos.common.sgd import TrainState
from fastrl._algos.ppo import PPOAlgorithm
from fastrl._buffers.rollout import Rollout, row_bytes
from fastrl._config.ppo import PPGSettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.losses.ppo import PpoLoss, ReferencePolicy
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.policy import Policy


class PPGAlgorithm(PPOAlgorithm):
    _settings: PPGSettings

    def __init__(self, policy: Policy, settings: PPGSettings, backend: Backend) -> None:
        super().__init__(policy, settings, backend)
        self._history = RolloutHistory(policy, "phase")
        self._before_phase = ReferencePolicy(policy.distribution, policy.device)
        self._aux_actor = TrainState(policy.actor, "aux_optimizer", settings, backend)
        self.stateful_parts = [*self.stateful_parts, self._aux_actor, self._history]
        # The history exists three times: itself, in a checkpoint, and as the phase's batch.
        stored = 3 * self._history.bytes_per_sample + row_bytes(self._before_phase.fields)
        self.extra_bytes_per_sample += settings.n_policy_updates * stored

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        metrics = super().update(rollout, progress)
        self._history.add(rollout)
        if len(self._history.rollouts) >= self._settings.n_policy_updates:
            metrics |= self._auxiliary_phase(metrics["learning_rate"] or 0.0, progress)
        return metrics

    def _auxiliary_phase(self, rate: float, progress: float) -> dict[str, float]:
        s, policy = self._settings, self._policy
        batch = self._history.as_batch(self._before_phase.fields)  # [n_policy_updates * T * N]
        self._history.rollouts.clear()
        batch_size = s.aux_batch_size or s.batch_size

        record_reference(policy, self._before_phase, batch)
        self._before_phase.kl_coef.fill_(value_at(s.clone_coef, progress))
        joint_loss = PpoLoss(
            distribution=policy.distribution,
            value_size=policy.task_spec.rewards,
            has_policy_term=False,
            vf_coef=0.5,
            reference=self._before_phase,
        )
        aux_rate = rate if s.aux_learning_rate is None else value_at(s.aux_learning_rate, progress)
        plan = UpdatePlan(joint_loss, batch, batch_size, s.n_aux_epochs)
        actor_metrics = self._aux_actor.fit(
            self._minibatches, plan, self._aux_actor.rule(aux_rate, progress)
        )
        critic_metrics = self._critic.fit(batch, batch_size, s.n_aux_epochs, rate, progress)
        self.on_weights_replaced()  # PPO-EWMA's average restarts here, as in Hilton et al. 2021.

        actor, critic = actor_metrics(), critic_metrics()
        names = ("value_loss", "kl", "grad_norm", "gradient_steps")
        metrics = {f"aux_{name}": actor[name] for name in names}
        metrics["aux_critic_loss"] = critic["value_loss"]
        if "critic_grad_norm" in critic:
            metrics["aux_critic_grad_norm"] = critic["critic_grad_norm"]
        return metrics
