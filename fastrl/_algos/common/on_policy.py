"""What the on-policy algorithms share: the value function's update, and helpers for the actor."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fastrl._algos.common.advantages import critic_fields
from fastrl._algos.common.fused_advantages import advantage_estimator
from fastrl._algos.common.sgd import Minibatches, TrainState
from fastrl._buffers.rollout import Batch, Fields, Rollout, RolloutBuffer, row_bytes
from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.schedules import value_at
from fastrl._models.losses.ppo import Bounds, PpoLoss, ReferencePolicy
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.optim import PendingMetrics
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError

_UNIT_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


def penalized_bounds(policy: Policy, settings: OnPolicySettings) -> Bounds | None:
    is_on = policy.distribution.gaussian and settings.bounds_loss_coef != 0
    return Bounds.of(policy.actions, policy.device) if is_on else None


def reference_tensors(reference: ReferencePolicy, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The inputs and the outputs of a forward pass that fills the anchor's fields."""
    tables = {
        name: batch.buffer[name].flatten(0, 1) for name in ("observations", *reference.fields)
    }
    return tables["observations"], reference.outputs(tables)


def record_reference(policy: Policy, reference: ReferencePolicy, batch: Batch) -> None:
    if count := len(batch.indices):
        policy.actor.bind_forward_on(*reference_tensors(reference, batch), batch.indices)(0, count)


def std_metric(policy: Policy) -> Callable[[float], dict[str, float]]:
    """From the mean entropy to the metric std. Where that depends on the state, it is the
    geometric mean. Like `PendingMetrics`, the function may wait.
    """
    log_std = policy.actor.module.log_std
    values = None if log_std is None else policy.backend.read_later(log_std)

    def metric(entropy: float) -> dict[str, float]:
        if values is not None:
            return {"std": torch.from_numpy(values()).exp().mean().item()}
        if policy.actions.segments:  # The entropy is not the Gaussian's alone.
            return {}
        mean = entropy / policy.distribution.size - _UNIT_NORMAL_ENTROPY
        return {"std": math.exp(min(mean, 700))}

    return metric


class RolloutHistory:
    """Targets are kept in reward units, since the value normaliser moves on."""

    def __init__(self, policy: Policy, name: str) -> None:
        self._policy, self._name = policy, name
        self._fields: Fields = {
            "observations": ((policy.input_size,), torch.float32),
            **critic_fields(policy),
        }
        self.row_bytes = row_bytes(self._fields)
        self.rollouts: list[dict[str, Tensor]] = []

    def add(self, batch: Batch) -> None:
        kept = batch.buffer.gather(batch.indices, self._fields)
        self.rollouts.append(kept | {"returns": self._policy.to_returns(kept["returns"])})

    def joined(self, more_fields: Fields) -> Batch:
        policy, count = self._policy, sum(len(kept["returns"]) for kept in self.rollouts)
        # A rank may have no rows, and a buffer has at least one.
        buffer = RolloutBuffer(
            max(count, 1), 1, {**self._fields, **more_fields}, device=policy.device
        )
        for name in self._fields:
            torch.cat([kept[name] for kept in self.rollouts], out=buffer[name][:count, 0])
        if policy.value_scaler is not None:
            buffer["returns"].copy_(policy.value_scaler.standardize(buffer["returns"]))
        return Batch(buffer, torch.arange(count, device=policy.device))

    def carried(self) -> dict[str, Tensor]:
        return {
            f"{self._name}.{index}.{name}": table
            for index, kept in enumerate(self.rollouts)
            for name, table in kept.items()
        }

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self.rollouts = []
        while (rows := carried.get(f"{self._name}.{len(self.rollouts)}.returns")) is not None:
            kept = {}
            for name, (shape, dtype) in self._fields.items():
                key = f"{self._name}.{len(self.rollouts)}.{name}"
                table = carried.get(key)
                if table is None or (table.shape, table.dtype) != ((rows.numel(), *shape), dtype):
                    raise FastRLError(f"its stored rollouts do not fit the agent, at {key}")
                kept[name] = table.to(self._policy.device)
            self.rollouts.append(kept)


class ValueFunctionUpdate:
    """`rate` is the actor's, which a critic takes unless it has its own."""

    def __init__(
        self, policy: Policy, settings: OnPolicySettings, minibatches: Minibatches
    ) -> None:
        self._policy, self._settings, self._minibatches = policy, settings, minibatches
        reward_to_go = settings.value_target == "reward_to_go"
        self._targets = advantage_estimator(policy, reward_to_go=reward_to_go)
        self.fields = self._targets.fields
        self._learner = None
        if policy.critic is not None and settings.separate_critic:
            self._learner = TrainState(
                policy.critic, settings, policy.backend, settings.critic_max_grad_norm
            )
        self._previous = (
            RolloutHistory(policy, "previous_rollout") if settings.baseline_fit == "both" else None
        )
        # Two rollouts, and their joined copy.
        self.kept_bytes_per_row = 4 * self._previous.row_bytes if self._previous else 0

    def before_actor(self, rollout: Rollout, rate: float, progress: float) -> PendingMetrics:
        """Fills `fields`."""
        s = self._settings
        discounts = value_at(s.gamma, progress), value_at(s.gae_lambda, progress)
        explained_variance = self._targets.compute(rollout, *discounts)
        if s.baseline_fit == "previous":
            return explained_variance
        batch: Batch = rollout
        if self._previous:
            self._previous.add(rollout)
            batch = self._previous.joined({})
            del self._previous.rollouts[:-1]
        fitted = self._fit_rollout(batch, rate, progress)
        self._targets.revise_advantages(rollout, *discounts)
        return lambda: explained_variance() | fitted()

    def after_actor(self, rollout: Rollout, rate: float, progress: float) -> PendingMetrics:
        is_due = self._settings.separate_critic and self._settings.baseline_fit == "previous"
        return self._fit_rollout(rollout, rate, progress) if is_due else dict

    def _fit_rollout(self, batch: Batch, rate: float, progress: float) -> PendingMetrics:
        s = self._settings
        epochs, clip_range = s.n_critic_updates or s.passes, value_at(s.clip_range_vf, progress)
        return self.fit(
            batch, s.critic_batch_size or s.batch_size, epochs, rate, progress, clip_range
        )

    def fit(
        self,
        batch: Batch,
        size: int | None,
        epochs: int,
        rate: float,
        progress: float,
        clip_range: float | None = None,
    ) -> PendingMetrics:
        policy, s = self._policy, self._settings
        if self._learner is None:
            assert policy.linear_baseline is not None
            names = ("observations", "episode_steps", "returns")
            rows, steps, returns = batch.buffer.gather(batch.indices, names).values()
            inputs = policy.obs_groups.critic.inputs(rows)
            loss = policy.linear_baseline.fit(inputs, steps, returns, policy.comm)
            return lambda: {"value_loss": loss}
        if s.critic_learning_rate is not None:
            rate = value_at(s.critic_learning_rate, progress)
        objective = PpoLoss(
            distribution=policy.distribution,
            value_size=policy.task_spec.rewards,
            trains_actor=False,
            clip_range_vf=clip_range,
            vf_coef=value_at(s.vf_coef, progress),
        )
        plan, rule = UpdatePlan(objective, batch, size, epochs), self._learner.rule(rate, progress)
        fitted = self._learner.fit(self._minibatches, plan, rule)

        def metrics() -> dict[str, float]:
            found = fitted()
            own = {
                f"critic_{n}": found[n] for n in ("learning_rate", "grad_norm", "gradient_steps")
            }
            return {"value_loss": found["value_loss"], **own}

        return metrics

    def tensors(self) -> dict[str, Tensor]:
        own = self._learner.tensors("critic_optimizer") if self._learner else {}
        return {"shuffles": self._minibatches.shuffles, **own}

    def carried(self) -> dict[str, Tensor]:
        carried = self._previous.carried() if self._previous else {}
        if self._targets.running_returns is not None:
            carried["discounted_returns"] = self._targets.running_returns
        return carried

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._targets.running_returns = carried.get("discounted_returns")
        if self._previous:
            self._previous.resume(carried)
