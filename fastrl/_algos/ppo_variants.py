"""PPO's two variants. Each keeps an update near a reference policy in its own way."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastrl._algos.common.adaptive_kl import AdaptiveCoefficient
from fastrl._algos.common.on_policy import record_reference, reference_tensors
from fastrl._algos.common.sgd import Minibatches, TrainState, measure
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.losses.ppo import PpoLoss, ReferencePolicy
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.optim import ComputeGradients, PendingMetrics, StepRule
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError
from fastrl._utils.state_dict import StateDict, Stateful, with_prefix
from fastrl.ops._adam import Stats

_PENALTY_FACTOR = 1.5


class Variant(Stateful):
    reference: ReferencePolicy

    @abstractmethod
    def fit(
        self,
        actor: TrainState,
        minibatches: Minibatches,
        plan: UpdatePlan,
        rule: StepRule,
        progress: float,
    ) -> PendingMetrics:
        """Takes the place of `actor.fit`, and fills the reference policy's fields for the loss."""


class KlPenalty(Variant):
    """PPO with an adaptive KL penalty (Heess et al. 2017). The ratio is not clipped.

    With KL = KL(policy before the update || policy), the loss gains

        weight * KL + hinge * max(KL - 2 * target, 0)^2

    After an update, the weight is multiplied by 1.5 if KL > 2 * target, and divided by 1.5 if
    KL < target / 2.
    """

    def __init__(self, policy: Policy, settings: PPOSettings, backend: Backend) -> None:
        self._policy, self._settings, self._backend = policy, settings, backend
        self.reference = ReferencePolicy(policy.distribution, policy.device)
        limits = settings.kl_penalty_min, settings.kl_penalty_max
        self._weight = AdaptiveCoefficient("kl_penalty", settings.kl_penalty_init, *limits)

    def fit(
        self,
        actor: TrainState,
        minibatches: Minibatches,
        plan: UpdatePlan,
        rule: StepRule,
        progress: float,
    ) -> PendingMetrics:
        s, policy, weight, loss = self._settings, self._policy, self._weight.value, plan.loss
        assert isinstance(loss, PpoLoss)
        target = value_at(s.kl_penalty_target, progress)
        record_reference(policy, self.reference, plan.batch)
        self.reference.kl_coef.fill_(weight)

        def with_hinge(compute_gradients: ComputeGradients, order: Tensor) -> ComputeGradients:
            return self._add_hinge(compute_gradients, loss.stat_names.index("kl"), 2 * target)

        fitted = actor.fit(minibatches, plan, rule, with_hinge if s.kl_penalty_hinge else None)
        policy_terms = replace(loss, has_value_term=False, custom_loss=None)
        afterwards = measure(policy.actor, policy_terms, plan.batch, self._backend.comm)

        def metrics() -> dict[str, float]:
            found, kl = fitted(), afterwards()["kl"]
            if kl > 2 * target:
                self._weight.set(weight * _PENALTY_FACTOR)
            elif kl < target / 2:
                self._weight.set(weight / _PENALTY_FACTOR)
            return found | {"kl": kl, "kl_penalty": weight}

        return metrics

    def _add_hinge(
        self, compute_gradients: ComputeGradients, kl_index: int, threshold: float
    ) -> ComputeGradients:
        """The hinge's derivative depends on the minibatch's KL over all ranks. So a first pass
        measures that KL, and a second one takes the gradient with the derivative added to the
        penalty's weight.
        """
        hinge, kl_coef = self._settings.kl_penalty_hinge, self.reference.kl_coef
        weight, backend = kl_coef.clone(), self._backend

        def hinged(start: int, stop: int) -> Stats:
            stats: Any = compute_gradients(start, stop)
            excess = stats[kl_index] - threshold
            if isinstance(excess, Tensor):
                # A single GPU takes the second pass rather than wait to learn whether it is needed.
                excess = excess.relu()
                is_needed = backend.comm.size == 1 or bool(backend.read_later(excess > 0)())
            else:
                is_needed = excess > 0
            if is_needed:
                kl_coef.add_(2 * hinge * excess)
                compute_gradients(start, stop)
                kl_coef.copy_(weight)
                stats[0] += hinge * excess * excess
            return stats  # type: ignore[no-any-return]

        return hinged

    def state_dict(self) -> StateDict:
        return self._weight.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        self._weight.load_state_dict(state)


class MovingProximalPolicy(Variant):
    """PPO-EWMA (Hilton et al. 2021). The ratio that is clipped is to a proximal policy, whose
    weights are a moving average over the gradient steps so far:

        proximal = sum(decay^i * weights[now - i]) / sum(decay^i)
    """

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        self._decay = settings.ewma_decay
        self.reference = ReferencePolicy(policy.distribution, policy.device, is_proximal=True)
        self._average = TargetNetwork(policy.actor, "proximal")
        self._denominator: float | None = None
        """The sum of decay^i, or None before the average has begun."""

    def fit(
        self,
        actor: TrainState,
        minibatches: Minibatches,
        plan: UpdatePlan,
        rule: StepRule,
        progress: float,
    ) -> PendingMetrics:
        average = self._average
        if self._denominator is None:
            average.hard_update()
        else:
            average.copy_untrained()
        # A GPU says only afterwards how many steps it took, so each step's value is kept.
        denominators = [1.0 if self._denominator is None else self._denominator]

        def with_proximal(compute_gradients: ComputeGradients, order: Tensor) -> ComputeGradients:
            tensors = reference_tensors(self.reference, plan.batch)
            record_proximal = average.network.bind_forward_on(*tensors, order)

            def compute(start: int, stop: int) -> Stats:
                if start < stop:
                    record_proximal(start, stop)
                return compute_gradients(start, stop)

            return compute

        def update_average() -> None:
            denominators.append(self._decay * denominators[-1] + 1)
            average.polyak_update(1 / denominators[-1], unless=actor.optimizer.stopped)

        fitted = actor.fit(minibatches, plan, rule, with_proximal, update_average)

        def metrics() -> dict[str, float]:
            found = fitted()
            self._denominator = denominators[int(found["gradient_steps"])]
            found["proximal_kl"] = found.pop("kl")
            return found

        return metrics

    def restart(self) -> None:
        """The next update begins the average again, from the actor's weights."""
        self._denominator = None

    def _weights(self) -> dict[str, Tensor]:
        network = self._average.network
        return with_prefix("proximal.", network.by_name(network.parameters))

    def state_dict(self) -> StateDict:
        if self._denominator is None:
            return StateDict()
        total = torch.tensor(self._denominator, dtype=torch.float64, device="cpu")
        return StateDict(per_rank={"proximal_total": total, **self._weights()})

    def load_state_dict(self, state: StateDict) -> None:
        self._denominator, stored = None, state.per_rank
        if "proximal_total" not in stored:
            return
        for name, weights in self._weights().items():
            if name not in stored or stored[name].shape != weights.shape:
                raise FastRLError(f"its moving average does not fit the agent, at {name}")
            weights.copy_(stored[name])
        self._denominator = float(stored["proximal_total"])
