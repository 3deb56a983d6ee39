"""Proximal policy optimisation (Schulman et al. 2017). A2C is its one unclipped step."""

import math
from collections.abc import Mapping

from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._algos.common.adaptive_kl import AdaptiveRate
from fastrl._algos.common.descent import Number, settled
from fastrl._algos.common.on_policy import Baseline, penalized_bounds, spread
from fastrl._algos.common.sgd import Learner, Minibatches
from fastrl._algos.ppo_variants import VARIANTS
from fastrl._buffers.rollout import Rollout
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.ppo import PpoObjective
from fastrl._models.policy import Policy

_KL_MARGIN = 1.5


class PPOAlgorithm:
    def __init__(self, policy: Policy, settings: PPOSettings, threads: int) -> None:
        self._policy, self._settings = policy, settings
        self.minibatches = Minibatches(settings.seed, policy.comm)
        self.baseline = Baseline(policy, settings, self.minibatches, threads)
        self._actor = Learner(policy.actor, settings, threads, policy.comm)
        self._variant = VARIANTS[settings.variant](policy, settings)
        self._bounds = penalized_bounds(policy, settings)
        anchor = self._variant.anchor
        self.fields = {**self.baseline.fields, **(anchor.fields if anchor else {})}
        self.kept_bytes_per_row = self.baseline.kept_bytes_per_row
        self._adaptive = None
        if settings.desired_kl is not None:
            start = value_at(settings.learning_rate, 0)
            self._adaptive = AdaptiveRate(start, per_epoch=settings.adapt_every == "epoch")

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        s, policy = self._settings, self._policy
        rate = self._adaptive.value if self._adaptive else value_at(s.learning_rate, progress)
        objective = PpoObjective(
            distribution=policy.distribution,
            value_size=policy.traits.rewards,
            trains_critic=s.actor_value_head or not s.separate_critic,
            clip_range=self._variant.clip_range(progress),
            clip_range_vf=None if s.separate_critic else value_at(s.clip_range_vf, progress),
            vf_coef=value_at(s.vf_coef, progress),
            ent_coef=value_at(s.ent_coef, progress),
            normalize_advantage=s.normalize_advantage,
            anchor=self._variant.anchor,
            bounds=self._bounds,
            bounds_coef=value_at(s.bounds_loss_coef, progress),
            own_loss=None if s.loss is None else s.loss.function,
        )
        critic = self.baseline.before_actor(rollout, rate, progress)
        metrics = self._descend(objective, rollout, rate, progress)
        if s.actor_value_head:
            metrics["actor_value_loss"] = metrics["value_loss"]
        metrics |= critic | self.baseline.after_actor(rollout, rate, progress)

        if s.separate_critic and policy.critic is not None:
            metrics["loss"] = metrics["loss"] + objective.vf_coef * metrics["value_loss"]
        if objective.clip_range < math.inf:
            metrics["clip_range"] = objective.clip_range
        else:
            del metrics["clip_fraction"]
        return settled(
            {**metrics, **spread(policy, metrics["entropy"]), "ent_coef": objective.ent_coef}
        )

    def _descend(
        self, objective: PpoObjective, rollout: Rollout, rate: Number, progress: float
    ) -> dict[str, Number]:
        """Until the epochs are done or the policy has moved too far."""
        s, actor, variant, adaptive = self._settings, self._actor, self._variant, self._adaptive
        target_kl = value_at(s.target_kl, progress)
        desired_kl = value_at(s.desired_kl, progress) or 0
        names = objective.stat_names
        kl, descent = names.index("approx_kl"), actor.begin(rate, progress)
        wrapper = variant.begin(objective, rollout, descent, progress)
        if adaptive:
            adaptive.begin_update(descent)

        for stats, ends_epoch in self.minibatches.gradients(
            actor.network, objective, rollout, s.batch_size, s.n_epochs, wrapper
        ):
            descent.note(stats)
            if target_kl is not None and descent.stop_if(stats[kl] > _KL_MARGIN * target_kl):
                break
            if adaptive:
                adaptive.before_step(stats[kl], desired_kl, descent.is_running)
                actor.optimizer.learning_rate = adaptive.value
            descent.step()
            variant.after_step(descent)
            if adaptive and ends_epoch:
                adaptive.after_epoch(desired_kl, descent.is_running)

        metrics = {**descent.metrics(names), "learning_rate": adaptive.value if adaptive else rate}
        variant.finish(objective, rollout, metrics, progress)
        return metrics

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
