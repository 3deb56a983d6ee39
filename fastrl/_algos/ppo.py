"""Proximal policy optimisation (Schulman et al. 2017), and A2C (Mnih et al. 2016).

An update takes a rollout of T steps from N environments, as tensors of [T, N, ...].

1. Generalised advantage estimation, backwards in time and within each episode:

       delta[t] = r[t] + gamma * V(s[t + 1]) - V(s[t])
       A[t]     = delta[t] + gamma * gae_lambda * A[t + 1]
       R[t]     = A[t] + V(s[t])

2. `n_epochs` passes over the T * N samples in shuffled minibatches, with an Adam step on each:

       ratio = pi(a | s) / pi_old(a | s)
       loss  = -mean(min(ratio * A, clip(ratio, 1 - clip_range, 1 + clip_range) * A))
               + vf_coef * mean((V(s) - R)^2)
               - ent_coef * mean(entropy of pi(. | s))

With `recompute_advantage`, step 1 is repeated before each later pass (Andrychowicz et al. 2021).

A2C is the case of one epoch, one minibatch and no clipping.
"""

import math
from functools import partial

from fastrl._algos.base import Metrics, OnPolicyAlgorithm
from fastrl._algos.common.adaptive_kl import AdaptiveCoefficient
from fastrl._algos.common.fused_advantages import advantage_estimator
from fastrl._algos.common.on_policy import ValueFunctionUpdate, penalized_bounds, std_metric
from fastrl._algos.common.sgd import Minibatches, TrainState
from fastrl._algos.ppo_variants import KlPenalty, MovingProximalPolicy, Variant
from fastrl._buffers.rollout import Rollout
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.losses.ppo import PpoLoss
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.optim import PendingMetrics, StepRule
from fastrl._models.policy import Policy
from fastrl.ops._adam import HIGHEST_RATE, LOWEST_RATE

# As in Stable-Baselines3, an update ends once a minibatch's KL passes target_kl times this.
KL_MARGIN = 1.5


class PPOAlgorithm(OnPolicyAlgorithm):
    def __init__(self, policy: Policy, settings: PPOSettings, backend: Backend) -> None:
        self._policy, self._settings, self._backend = policy, settings, backend
        self._minibatches = Minibatches(settings.seed, backend.comm)
        self._gae = advantage_estimator(policy, settings, backend)
        self._actor = TrainState(policy.actor, "optimizer", settings, backend)
        self._critic = ValueFunctionUpdate(policy, settings, backend, self._minibatches)
        self._bounds = penalized_bounds(policy, settings)

        self._variant: Variant | None = None
        if settings.variant == "kl_penalty":
            self._variant = KlPenalty(policy, settings, backend)
        elif settings.variant == "ewma":
            self._variant = MovingProximalPolicy(policy, settings)
        self._adaptive_rate = None
        if settings.desired_kl is not None:
            start = value_at(settings.learning_rate, 0)
            self._adaptive_rate = AdaptiveCoefficient(
                "adaptive_rate", start, LOWEST_RATE, HIGHEST_RATE
            )

        variant_fields = self._variant.reference.fields if self._variant else {}
        self.fields = {**self._gae.fields, **variant_fields}
        self.extra_bytes_per_sample = self._critic.extra_bytes_per_sample
        self.stateful_parts = [self._actor, self._minibatches, self._critic, self._gae]
        self.stateful_parts += [part for part in (self._variant, self._adaptive_rate) if part]

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        s = self._settings
        gamma, gae_lambda = value_at(s.gamma, progress), value_at(s.gae_lambda, progress)
        rate = value_at(s.learning_rate, progress)
        if self._adaptive_rate:
            rate = self._adaptive_rate.value

        # Step 1 fills the rollout's values V, advantages A and returns R, each [T, N].
        pending = [self._gae.compute(rollout, gamma, gae_lambda)]
        if self._critic.comes_before_actor:
            pending.append(self._critic.fit_rollout(rollout, rate, progress))
            self._gae.revise_advantages(rollout, gamma, gae_lambda)

        # Step 2 takes the minibatch steps. A separate critic takes its own afterwards.
        loss = self._loss(progress)
        recompute = None
        if s.recompute_advantage:
            recompute = partial(self._gae.recompute, rollout, gamma, gae_lambda)
        plan = UpdatePlan(loss, rollout, s.batch_size, s.n_epochs, between_epochs=recompute)
        rule = self._step_rule(rate, progress)
        if self._variant is None:
            actor_metrics = self._actor.fit(self._minibatches, plan, rule)
        else:
            actor_metrics = self._variant.fit(self._actor, self._minibatches, plan, rule, progress)
        if self._critic.comes_after_actor:
            pending.append(self._critic.fit_rollout(rollout, rate, progress))

        metrics = self._read_metrics(loss, actor_metrics, pending)
        if self._adaptive_rate:
            self._adaptive_rate.set(metrics["learning_rate"])
        return {**metrics}

    def _loss(self, progress: float) -> PpoLoss:
        s = self._settings
        return PpoLoss(
            distribution=self._policy.distribution,
            value_size=self._policy.task_spec.rewards,
            has_value_term=s.actor_value_head or not s.separate_critic,
            clip_range=math.inf if s.variant == "kl_penalty" else value_at(s.clip_range, progress),
            clip_range_vf=None if s.separate_critic else value_at(s.clip_range_vf, progress),
            vf_coef=value_at(s.vf_coef, progress),
            ent_coef=value_at(s.ent_coef, progress),
            normalize_advantage=s.normalize_advantage,
            reference=self._variant.reference if self._variant else None,
            bounds=self._bounds,
            bounds_coef=value_at(s.bounds_loss_coef, progress),
            custom_loss=None if s.loss is None else s.loss.function,
        )

    def _step_rule(self, rate: float, progress: float) -> StepRule:
        """The optimiser applies the KL stop and the adaptive rate, so that a GPU need not wait."""
        s = self._settings
        target_kl = value_at(s.target_kl, progress)
        return self._actor.rule(rate, progress)._replace(
            kl_limit=math.inf if target_kl is None else KL_MARGIN * target_kl,
            desired_kl=value_at(s.desired_kl, progress),
            adapts_per_epoch=s.adapt_every == "epoch",
        )

    def _read_metrics(
        self, loss: PpoLoss, actor_metrics: PendingMetrics, others: list[PendingMetrics]
    ) -> dict[str, float]:
        s, std = self._settings, std_metric(self._policy, self._backend)
        metrics = actor_metrics()
        if s.actor_value_head:
            metrics["actor_value_loss"] = metrics["value_loss"]
        for pending in others:
            metrics |= pending()
        if s.separate_critic and self._policy.critic is not None:
            metrics["loss"] += loss.vf_coef * metrics["value_loss"]
        if loss.clip_range < math.inf:
            metrics["clip_range"] = loss.clip_range
        else:
            del metrics["clip_fraction"]
        return {**metrics, **std(metrics["entropy"]), "ent_coef": loss.ent_coef}

    def on_weights_replaced(self) -> None:
        if isinstance(self._variant, MovingProximalPolicy):
            self._variant.restart()
