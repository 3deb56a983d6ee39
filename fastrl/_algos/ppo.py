"""Proximal policy optimisation (Schulman et al. 2017). A2C is its one unclipped step."""

import math
from collections.abc import Mapping

from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._algos.common.adaptive_kl import AdaptiveCoefficient
from fastrl._algos.common.on_policy import ValueFunctionUpdate, penalized_bounds, std_metric
from fastrl._algos.common.sgd import Minibatches, TrainState
from fastrl._algos.ppo_variants import VARIANTS
from fastrl._buffers.rollout import Rollout
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.ppo import PpoLoss
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.optim import PendingMetrics
from fastrl._models.policy import Policy
from fastrl.ops._adam import HIGHEST_RATE, LOWEST_RATE

_KL_MARGIN = 1.5


class PPOAlgorithm:
    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        self._policy, self._settings = policy, settings
        self.minibatches = Minibatches(settings.seed, policy.comm)
        self.baseline = ValueFunctionUpdate(policy, settings, self.minibatches)
        self._actor = TrainState(policy.actor, settings, policy.backend)
        self._variant = VARIANTS[settings.variant](policy, settings)
        self._bounds = penalized_bounds(policy, settings)
        reference = self._variant.reference
        self.fields = {**self.baseline.fields, **(reference.fields if reference else {})}
        self.kept_bytes_per_row = self.baseline.kept_bytes_per_row
        self._adaptive = None
        if settings.desired_kl is not None:
            start = value_at(settings.learning_rate, 0)
            self._adaptive = AdaptiveCoefficient("adaptive_rate", start, LOWEST_RATE, HIGHEST_RATE)

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        s, policy = self._settings, self._policy
        rate = self._adaptive.value if self._adaptive else value_at(s.learning_rate, progress)
        objective = PpoLoss(
            distribution=policy.distribution,
            value_size=policy.task_spec.rewards,
            trains_critic=s.actor_value_head or not s.separate_critic,
            clip_range=self._variant.clip_range(progress),
            clip_range_vf=None if s.separate_critic else value_at(s.clip_range_vf, progress),
            vf_coef=value_at(s.vf_coef, progress),
            ent_coef=value_at(s.ent_coef, progress),
            normalize_advantage=s.normalize_advantage,
            reference=self._variant.reference,
            bounds=self._bounds,
            bounds_coef=value_at(s.bounds_loss_coef, progress),
            custom_loss=None if s.loss is None else s.loss.function,
        )
        critic_before = self.baseline.before_actor(rollout, rate, progress)
        actor = self._fit_actor(objective, rollout, rate, progress)
        critic_after = self.baseline.after_actor(rollout, rate, progress)
        std = std_metric(policy)

        metrics = actor()
        if self._adaptive:
            self._adaptive.set(metrics["learning_rate"])
        if s.actor_value_head:
            metrics["actor_value_loss"] = metrics["value_loss"]
        metrics |= critic_before() | critic_after()
        if s.separate_critic and policy.critic is not None:
            metrics["loss"] += objective.vf_coef * metrics["value_loss"]
        if objective.clip_range < math.inf:
            metrics["clip_range"] = objective.clip_range
        else:
            del metrics["clip_fraction"]
        return {**metrics, **std(metrics["entropy"]), "ent_coef": objective.ent_coef}

    def _fit_actor(
        self, objective: PpoLoss, rollout: Rollout, rate: float, progress: float
    ) -> PendingMetrics:
        """Until the epochs are done or the policy has moved too far."""
        s, target_kl = self._settings, value_at(self._settings.target_kl, progress)
        rule = self._actor.rule(rate, progress)._replace(
            kl_limit=math.inf if target_kl is None else _KL_MARGIN * target_kl,
            desired_kl=value_at(s.desired_kl, progress),
            adapts_per_epoch=s.adapt_every == "epoch",
        )
        plan = UpdatePlan(objective, rollout, s.batch_size, s.n_epochs)
        return self._variant.fit(self._actor, self.minibatches, plan, rule, progress)

    def tensors(self) -> dict[str, Tensor]:
        return self._actor.tensors("optimizer") | self.baseline.tensors()

    def carried(self) -> dict[str, Tensor]:
        rate = self._adaptive.carried() if self._adaptive else {}
        return self.baseline.carried() | self._variant.carried() | rate

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self.baseline.resume(carried)
        self._variant.resume(carried)
        if self._adaptive:
            self._adaptive.resume(carried)

    def forget_weights(self) -> None:
        self._variant.forget_weights()
