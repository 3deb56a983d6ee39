"""PPO's variants: three ways of keeping an update near an earlier policy."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastrl._algos.common.adaptive_kl import Steered
from fastrl._algos.common.descent import Descent, Number, where
from fastrl._algos.common.on_policy import anchor_at_present, anchor_tables
from fastrl._algos.common.sgd import Wrapper, measure
from fastrl._buffers.rollout import Rollout
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.ppo import Anchor, PpoObjective
from fastrl._models.networks.target import MovingAverage
from fastrl._models.optim import Accumulate
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError


class Clipping:
    """The ratio to the policy that acted is clipped (Schulman et al. 2017)."""

    anchor: Anchor | None = None

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        self._policy, self._settings = policy, settings

    def clip_range(self, progress: float) -> float:
        return value_at(self._settings.clip_range, progress)

    def begin(
        self, objective: PpoObjective, rollout: Rollout, descent: Descent, progress: float
    ) -> Wrapper | None:
        """Before an update's first minibatch."""
        return None

    def after_step(self, descent: Descent) -> None:
        pass

    def finish(
        self, objective: PpoObjective, rollout: Rollout, metrics: dict[str, Number], progress: float
    ) -> None:
        """After its last. It may change the metrics."""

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

    anchor: Anchor

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        super().__init__(policy, settings)
        self.anchor = Anchor(policy.distribution, policy.device)
        limits = settings.kl_penalty_min, settings.kl_penalty_max
        self._weight = Steered("kl_penalty", settings.kl_penalty_init, *limits, loosens=False)

    def clip_range(self, progress: float) -> float:
        return math.inf

    def begin(
        self, objective: PpoObjective, rollout: Rollout, descent: Descent, progress: float
    ) -> Wrapper | None:
        anchor, hinge = self.anchor, self._settings.kl_penalty_hinge
        self._weight.begin_update(descent)
        weight = self._weight.value
        knee = 2 * value_at(self._settings.kl_penalty_target, progress)
        kl = objective.stat_names.index("kl")
        anchor_at_present(self._policy, anchor, rollout)
        anchor.set_coefficient(weight)

        def with_hinge(accumulate: Accumulate, order: Tensor) -> Accumulate:
            def hinged(start: int, stop: int) -> Any:
                # The hinge's slope depends on the mean KL over all ranks, and adds to the weight.
                stats = accumulate(start, stop)
                if descent.may_hold(is_over := stats[kl] > knee):
                    excess = where(is_over, stats[kl] - knee, 0.0)
                    anchor.set_coefficient(weight + 2 * hinge * excess)
                    accumulate(start, stop)
                    anchor.set_coefficient(weight)
                    stats[0] += hinge * excess * excess
                return stats

            return hinged

        return with_hinge if hinge else None

    def finish(
        self, objective: PpoObjective, rollout: Rollout, metrics: dict[str, Number], progress: float
    ) -> None:
        s, policy = self._settings, self._policy
        only_actor = replace(objective, trains_critic=False, own_loss=None)
        kl = measure(policy.actor, only_actor, rollout, policy.comm)["kl"]
        metrics |= {"kl": kl, "kl_penalty": self._weight.value}
        self._weight.steer(kl, value_at(s.kl_penalty_target, progress))

    def carried(self) -> dict[str, Tensor]:
        return self._weight.carried()

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._weight.resume(carried)


class MovingProximalPolicy(Clipping):
    """PPO-EWMA (Hilton et al. 2021): the ratio that is clipped is to the policy with the weights

    sum(decay^i weights[now - i]) / sum(decay^i), over the gradient steps so far.
    """

    anchor: Anchor

    def __init__(self, policy: Policy, settings: PPOSettings) -> None:
        super().__init__(policy, settings)
        self.anchor = Anchor(policy.distribution, policy.device, is_proximal=True)
        self._average = MovingAverage(policy.actor)
        self._total: Number | None = None
        """That denominator, once the average has begun."""

    def begin(
        self, objective: PpoObjective, rollout: Rollout, descent: Descent, progress: float
    ) -> Wrapper:
        network = self._average.network
        if self._total is None:
            self._average.restart()
        else:
            self._average.copy_untrained()
        self._total = descent.number(1.0 if self._total is None else self._total)

        def with_anchor(accumulate: Accumulate, order: Tensor) -> Accumulate:
            forward = network.bind_forward_on(*anchor_tables(self.anchor, rollout), order)

            def anchored(start: int, stop: int) -> Any:
                if start < stop:
                    forward(start, stop)
                return accumulate(start, stop)

            return anchored

        return with_anchor

    def after_step(self, descent: Descent) -> None:
        assert self._total is not None
        total, was_taken = self._settings.ewma_decay * self._total + 1, descent.is_running
        self._average.move(where(was_taken, 1 / total, 0.0))
        self._total = where(was_taken, total, self._total)

    def finish(
        self, objective: PpoObjective, rollout: Rollout, metrics: dict[str, Number], progress: float
    ) -> None:
        metrics["proximal_kl"] = metrics.pop("kl")

    def _weights(self) -> dict[str, Tensor]:
        network = self._average.network
        return {f"proximal.{name}": v for name, v in network.by_name(network.parameters).items()}

    def carried(self) -> dict[str, Tensor]:
        if self._total is None:
            return {}
        total = torch.tensor(float(self._total), dtype=torch.float64, device="cpu")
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
