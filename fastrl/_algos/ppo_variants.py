"""PPO's variants: three ways of keeping an update near an earlier policy."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fastrl._algos.common.adaptive_kl import AdaptiveCoefficient
from fastrl._algos.common.on_policy import record_reference, reference_tensors
from fastrl._algos.common.sgd import Minibatches, TrainState, measure
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.ppo import PpoLoss, ReferencePolicy
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.optim import ComputeGradients, PendingMetrics, StepRule
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError
from fastrl.ops._adam import Stats

_PENALTY_FACTOR = 1.5


class Clipping:
    """The ratio to the policy that acted is clipped (Schulman et al. 2017)."""

    reference: ReferencePolicy | None = None

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        self._policy, self._settings = policy, settings

    def clip_range(self, progress: float) -> float:
        return value_at(self._settings.clip_range, progress)

    def fit(
        self,
        actor: TrainState,
        minibatches: Minibatches,
        plan: UpdatePlan,
        rule: StepRule,
        progress: float,
    ) -> PendingMetrics:
        return actor.fit(minibatches, plan, rule)

    def carried(self) -> dict[str, Tensor]:
        return {}

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        pass

    def forget_weights(self) -> None:
        pass


class KlPenalty(Clipping):
    """Nothing is clipped, and the loss gains (Heess et al. 2017)

    weight * KL + hinge * max(KL - 2 target, 0)^2.
    """

    reference: ReferencePolicy

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        super().__init__(policy, settings)
        self.reference = ReferencePolicy(policy.distribution, policy.device)
        limits = settings.kl_penalty_min, settings.kl_penalty_max
        self._weight = AdaptiveCoefficient("kl_penalty", settings.kl_penalty_init, *limits)

    def clip_range(self, progress: float) -> float:
        return math.inf

    def fit(
        self,
        actor: TrainState,
        minibatches: Minibatches,
        plan: UpdatePlan,
        rule: StepRule,
        progress: float,
    ) -> PendingMetrics:
        s, policy, reference, weight = (
            self._settings,
            self._policy,
            self.reference,
            self._weight.value,
        )
        objective, target = plan.objective, value_at(s.kl_penalty_target, progress)
        assert isinstance(objective, PpoLoss)
        record_reference(policy, reference, plan.batch)
        reference.set_coefficient(weight)

        def with_hinge(compute_gradients: ComputeGradients, order: Tensor) -> ComputeGradients:
            index = objective.stat_names.index("kl")
            return reference.with_hinge(
                compute_gradients, index, s.kl_penalty_hinge, 2 * target, policy.comm
            )

        fitted = actor.fit(minibatches, plan, rule, with_hinge if s.kl_penalty_hinge else None)
        only_actor = replace(objective, trains_critic=False, custom_loss=None)
        afterwards = measure(policy.actor, only_actor, plan.batch, policy.comm)

        def metrics() -> dict[str, float]:
            found, kl = fitted(), afterwards()["kl"]
            if kl > 2 * target:
                self._weight.set(weight * _PENALTY_FACTOR)
            elif kl < target / 2:
                self._weight.set(weight / _PENALTY_FACTOR)
            return found | {"kl": kl, "kl_penalty": weight}

        return metrics

    def carried(self) -> dict[str, Tensor]:
        return self._weight.carried()

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._weight.resume(carried)


class MovingProximalPolicy(Clipping):
    """PPO-EWMA (Hilton et al. 2021): the ratio that is clipped is to the policy with the weights

    sum(decay^i weights[now - i]) / sum(decay^i), over the gradient steps so far.
    """

    reference: ReferencePolicy

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        super().__init__(policy, settings)
        self.reference = ReferencePolicy(policy.distribution, policy.device, is_proximal=True)
        self._average = TargetNetwork(policy.actor)
        self._total: float | None = None
        """That denominator, once the average has begun."""

    def fit(
        self,
        actor: TrainState,
        minibatches: Minibatches,
        plan: UpdatePlan,
        rule: StepRule,
        progress: float,
    ) -> PendingMetrics:
        average, decay = self._average, self._settings.ewma_decay
        if self._total is None:
            average.restart()
        else:
            average.copy_untrained()
        totals = [1.0 if self._total is None else self._total]

        def with_anchor(compute_gradients: ComputeGradients, order: Tensor) -> ComputeGradients:
            forward = average.network.bind_forward_on(
                *reference_tensors(self.reference, plan.batch), order
            )

            def anchored(start: int, stop: int) -> Stats:
                if start < stop:
                    forward(start, stop)
                return compute_gradients(start, stop)

            return anchored

        def move_average() -> None:
            totals.append(decay * totals[-1] + 1)
            average.move(1 / totals[-1], unless=actor.optimizer.stopped)

        fitted = actor.fit(minibatches, plan, rule, with_anchor, move_average)

        def metrics() -> dict[str, float]:
            found = fitted()
            self._total = totals[int(found["gradient_steps"])]
            found["proximal_kl"] = found.pop("kl")
            return found

        return metrics

    def _weights(self) -> dict[str, Tensor]:
        network = self._average.network
        return {f"proximal.{name}": v for name, v in network.by_name(network.parameters).items()}

    def carried(self) -> dict[str, Tensor]:
        if self._total is None:
            return {}
        total = torch.tensor(self._total, dtype=torch.float64, device="cpu")
        return {"proximal_total": total, **self._weights()}

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._total = None
        if "proximal_total" not in carried:
            return
        for name, weights in self._weights().items():
            if name not in carried or carried[name].shape != weights.shape:
                raise FastRLError(f"its moving average does not fit the agent, at {name}")
            weights.copy_(carried[name])
        self._total = float(carried["proximal_total"])

    def forget_weights(self) -> None:
        self._total = None


VARIANTS = {"clip": Clipping, "kl_penalty": KlPenalty, "ewma": MovingProximalPolicy}
