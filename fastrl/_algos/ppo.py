"""Proximal policy optimisation (Schulman et al. 2017)."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fastrl._algos.adaptive_rate import AdaptiveRate
from fastrl._algos.base import Metrics
from fastrl._algos.descent import Number, begin_descent, settled
from fastrl._algos.minibatches import Minibatches
from fastrl._algos.targets import TARGET_FIELDS, Targets
from fastrl._errors import log
from fastrl._nets.base import Network
from fastrl._objectives import PpoObjective
from fastrl._optim import Adam
from fastrl._policy import Policy
from fastrl._rollout import Rollout
from fastrl._settings.ppo import PPOSettings
from fastrl._settings.schedule import value_at

_KL_MARGIN = 1.5
_KL = PpoObjective.stat_names.index("approx_kl")


class PPOAlgorithm:
    fields = TARGET_FIELDS

    def __init__(self, policy: Policy, settings: PPOSettings, threads: int) -> None:
        self._policy, self._settings = policy, settings
        self.rollout_steps = settings.rollout_steps
        self._targets = Targets(policy, reward_to_go=settings.value_target == "reward_to_go")
        self._minibatches = Minibatches(settings.seed, settings.batch_size, policy.comm)
        self._optimizers = {
            n: Adam(n.parameters, n.gradients, threads, policy.comm) for n in policy.networks
        }
        self._adaptive = None
        if settings.desired_kl is not None:
            start = value_at(settings.learning_rate, 0)
            self._adaptive = AdaptiveRate(start, per_epoch=settings.adapt_every == "epoch")
        if (settings.batch_size or 0) > settings.minibatch_rows:
            log.warning(
                "batch_size %d is more than a rollout's %d rows, so a minibatch is all of them",
                settings.batch_size,
                settings.minibatch_rows,
            )

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        s, policy = self._settings, self._policy
        gamma, gae_lambda = value_at(s.gamma, progress), value_at(s.gae_lambda, progress)
        explained_variance = self._targets.compute(rollout, gamma, gae_lambda)

        objective = PpoObjective(
            distribution=policy.distribution,
            trains_critic=not s.separate_critic,
            clip_range=value_at(s.clip_range, progress),
            clip_range_vf=value_at(s.clip_range_vf, progress),
            vf_coef=value_at(s.vf_coef, progress),
            ent_coef=value_at(s.ent_coef, progress),
            normalize_advantage=s.normalize_advantage,
        )
        rate = self._adaptive.rate if self._adaptive else value_at(s.learning_rate, progress)
        metrics = self._fit(policy.actor, objective, rollout, s.n_epochs, rate, progress)

        if s.separate_critic:
            if s.critic_learning_rate is not None:
                rate = value_at(s.critic_learning_rate, progress)
            value_only = replace(objective, trains_actor=False, trains_critic=True)
            epochs = s.n_critic_updates or s.n_epochs
            critic = self._fit(policy.critic, value_only, rollout, epochs, rate, progress)
            metrics["loss"] = metrics["loss"] + critic["loss"]
            metrics["value_loss"] = critic["value_loss"]
            for name in ("learning_rate", "grad_norm", "gradient_steps"):
                metrics[f"critic_{name}"] = critic[name]

        if (log_std := policy.actor.module.log_std) is not None:
            metrics["std"] = log_std.detach().exp().mean()
        coefficients = {"clip_range": objective.clip_range, "ent_coef": objective.ent_coef}
        return settled({**metrics, "explained_variance": explained_variance, **coefficients})

    def _fit(
        self,
        network: Network,
        objective: PpoObjective,
        rollout: Rollout,
        epochs: int,
        learning_rate: Number,
        progress: float,
    ) -> dict[str, Number]:
        """Descends the objective until the epochs are done or the policy has moved too far."""
        optimizer = self._optimizers[network]
        max_grad_norm = value_at(self._settings.max_grad_norm, progress)
        optimizer.learning_rate = learning_rate
        optimizer.max_grad_norm = math.inf if max_grad_norm is None else max_grad_norm
        optimizer.weight_decay = value_at(self._settings.weight_decay, progress)
        target_kl = value_at(self._settings.target_kl, progress) if objective.trains_actor else None
        desired_kl = value_at(self._settings.desired_kl, progress) or 0
        adaptive = self._adaptive if objective.trains_actor else None
        descent = begin_descent(optimizer)
        if adaptive:
            adaptive.begin_update(descent)

        for stats, ends_epoch in self._minibatches.gradients(
            network, optimizer, objective, rollout, epochs
        ):
            descent.note(stats)
            if target_kl is not None and descent.stop_if(stats[_KL] > _KL_MARGIN * target_kl):
                break
            if adaptive:
                adaptive.before_step(stats[_KL], desired_kl, descent.is_running)
                optimizer.learning_rate = adaptive.rate
            descent.step()
            if adaptive and ends_epoch:
                adaptive.after_epoch(desired_kl, descent.is_running)

        rate = adaptive.rate if adaptive else learning_rate
        return {**descent.metrics(objective.stat_names), "learning_rate": rate}

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"shuffles": self._minibatches.shuffles}
        names = ("optimizer", "critic_optimizer")
        for prefix, (network, optimizer) in zip(names, self._optimizers.items(), strict=False):
            tensors[f"{prefix}.steps"] = optimizer.steps
            for moment, flat in (("mean", optimizer.means), ("square", optimizer.squares)):
                tensors |= {f"{prefix}.{moment}.{n}": v for n, v in network.by_name(flat).items()}
        return tensors

    def carried(self) -> dict[str, Tensor]:
        carried = {}
        if self._targets.running_returns is not None:
            carried["discounted_returns"] = self._targets.running_returns
        if self._adaptive:
            rates = [self._adaptive.start, float(self._adaptive.rate)]
            carried["adaptive_rate"] = torch.tensor(rates, dtype=torch.float64, device="cpu")
        return carried

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._targets.running_returns = carried.get("discounted_returns")
        if self._adaptive and "adaptive_rate" in carried:
            start, rate = carried["adaptive_rate"].tolist()
            if start == self._adaptive.start:  # Another learning_rate asks for a new start.
                self._adaptive.rate = float(rate)
