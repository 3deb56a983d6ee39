"""Phasic policy gradient (Cobbe et al. 2020): PPO, with an auxiliary phase now and then.

That phase teaches the actor's features the value targets of the rollouts since the last one,
through a head of its own, while a KL to the policy as it stood keeps the behaviour:

    (aux_value - target)^2 / 2 + clone_coef * KL(before || policy)
"""

from collections.abc import Mapping

from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._algos.common.on_policy import RolloutHistory, record_reference
from fastrl._algos.common.sgd import TrainState
from fastrl._algos.ppo import PPOAlgorithm
from fastrl._buffers.rollout import Rollout, row_bytes
from fastrl._config.ppo import PPGSettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.ppo import PpoLoss, ReferencePolicy
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.policy import Policy


class PPGAlgorithm:
    def __init__(self, policy: Policy, settings: PPGSettings) -> None:
        self._policy, self._settings = policy, settings
        self._ppo = PPOAlgorithm(policy, settings)
        self._archive = RolloutHistory(policy, "phase")
        self._reference = ReferencePolicy(policy.distribution, policy.device)
        self._auxiliary = TrainState(policy.actor, settings, policy.backend)
        self.fields = self._ppo.fields
        # The archive, a checkpoint's copy of it, and the auxiliary phase's.
        stored = 3 * self._archive.row_bytes + row_bytes(self._reference.fields)
        self.kept_bytes_per_row = self._ppo.kept_bytes_per_row + settings.n_policy_updates * stored

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        metrics = self._ppo.update(rollout, progress)
        self._archive.add(rollout)
        if len(self._archive.rollouts) >= self._settings.n_policy_updates:
            metrics |= self._auxiliary_phase(metrics["learning_rate"] or 0.0, progress)
        return metrics

    def _auxiliary_phase(self, rate: float, progress: float) -> dict[str, float]:
        s, policy, ppo = self._settings, self._policy, self._ppo
        batch = self._archive.joined(self._reference.fields)
        self._archive.rollouts.clear()
        record_reference(policy, self._reference, batch)
        self._reference.set_coefficient(value_at(s.clone_coef, progress))
        joint = PpoLoss(
            distribution=policy.distribution,
            value_size=policy.task_spec.rewards,
            trains_actor=False,
            vf_coef=0.5,
            reference=self._reference,
        )
        passes = (batch, s.aux_batch_size or s.batch_size, s.n_aux_epochs)
        own_rate = rate if s.aux_learning_rate is None else value_at(s.aux_learning_rate, progress)
        rule = self._auxiliary.rule(own_rate, progress)
        of_actor = self._auxiliary.fit(ppo.minibatches, UpdatePlan(joint, *passes), rule)
        of_critic = ppo.baseline.fit(*passes, rate, progress)
        actor, critic = of_actor(), of_critic()
        ppo.forget_weights()  # A moving average restarts here, as in Hilton et al. 2021.
        found = {
            "value_loss": actor["value_loss"],
            "kl": actor["kl"],
            "grad_norm": actor["grad_norm"],
            "gradient_steps": actor["gradient_steps"],
            "critic_loss": critic["value_loss"],
            **{name: value for name, value in critic.items() if name == "critic_grad_norm"},
        }
        return {f"aux_{name}": value for name, value in found.items()}

    def tensors(self) -> dict[str, Tensor]:
        return self._ppo.tensors() | self._auxiliary.tensors("aux_optimizer")

    def carried(self) -> dict[str, Tensor]:
        return self._ppo.carried() | self._archive.carried()

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._ppo.resume(carried)
        self._archive.resume(carried)

    def forget_weights(self) -> None:
        self._ppo.forget_weights()
