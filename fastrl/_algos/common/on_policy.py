"""What the on-policy algorithms share: the value function's update, and helpers for the actor."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrl._algos.common.advantages import critic_fields
from fastrl._algos.common.sgd import Minibatches, TrainState
from fastrl._buffers.rollout import Batch, Fields, Rollout, RolloutBuffer, row_bytes
from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.losses.ppo import ActionBounds, ReferencePolicy
from fastrl._models.losses.value import ValueLoss
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.optim import PendingMetrics
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError
from fastrl._utils.state_dict import StateDict, Stateful, StatefulGroup

_UNIT_NORMAL_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this.


def penalized_bounds(policy: Policy, settings: OnPolicySettings) -> ActionBounds | None:
    is_on = policy.distribution.gaussian and settings.bounds_loss_coef != 0
    return ActionBounds.of(policy.actions, policy.device) if is_on else None


def reference_tensors(reference: ReferencePolicy, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The inputs and the outputs of a forward pass that fills the reference policy's fields."""
    fields = {name: batch.buffer[name].flatten(0, 1) for name in reference.fields}
    return batch.buffer["observations"].flatten(0, 1), reference.outputs(fields)


def record_reference(policy: Policy, reference: ReferencePolicy, batch: Batch) -> None:
    """Makes the current policy the reference, by storing its outputs for each sample."""
    if count := len(batch.indices):
        policy.actor.bind_forward_on(*reference_tensors(reference, batch), batch.indices)(0, count)


def std_metric(policy: Policy, backend: Backend) -> Callable[[float], dict[str, float]]:
    """Returns a function from the mean entropy to the metric `std`. It may wait for a GPU."""
    log_std = policy.actor.module.log_std
    values = None if log_std is None else backend.read_later(log_std)
    return lambda entropy: std_of(policy, None if values is None else values(), entropy)


def std_of(policy: Policy, log_std: NDArray[np.float32] | None, entropy: float) -> dict[str, float]:
    """A state-dependent standard deviation has no `log_std`, and is given as its geometric mean."""
    if log_std is not None:
        return {"std": sum(map(_bounded_exp, log_std.ravel().tolist())) / log_std.size}
    if policy.actions.segments:  # The entropy includes that of the discrete actions.
        return {}
    mean_log_std = entropy / policy.distribution.size - _UNIT_NORMAL_ENTROPY
    return {"std": _bounded_exp(mean_log_std)}


def _bounded_exp(x: float) -> float:
    return math.exp(min(x, _LARGEST_EXPONENT))


class RolloutHistory(Stateful):
    """The observations and value targets of earlier rollouts.

    It keeps the targets in reward units, because the value normaliser changes in the meantime.
    """

    def __init__(self, policy: Policy, name: str) -> None:
        self._policy, self._name = policy, name
        self._fields: Fields = {
            "observations": ((policy.layout.size,), torch.float32),
            **critic_fields(policy),
        }
        self.bytes_per_sample = row_bytes(self._fields)
        self.rollouts: list[dict[str, Tensor]] = []

    def add(self, batch: Batch) -> None:
        samples = batch.buffer.gather(batch.indices, self._fields)
        samples["returns"] = self._policy.preprocessor.to_returns(samples["returns"])
        self.rollouts.append(samples)

    def as_batch(self, more_fields: Fields) -> Batch:
        """All of its samples in one new buffer, with the targets in the critic's current units."""
        policy, count = self._policy, sum(len(samples["returns"]) for samples in self.rollouts)
        # A rank may have no samples, but a buffer has at least one.
        buffer = RolloutBuffer(
            max(count, 1), 1, {**self._fields, **more_fields}, device=policy.device
        )
        for name in self._fields:
            torch.cat([samples[name] for samples in self.rollouts], out=buffer[name][:count, 0])
        if (scaler := policy.preprocessor.value_scaler) is not None:
            buffer["returns"].copy_(scaler.standardize(buffer["returns"]))
        return Batch(buffer, torch.arange(count, device=policy.device))

    def state_dict(self) -> StateDict:
        tensors = {
            f"{self._name}.{index}.{name}": tensor
            for index, samples in enumerate(self.rollouts)
            for name, tensor in samples.items()
        }
        return StateDict(per_rank=tensors)

    def load_state_dict(self, state: StateDict) -> None:
        self.rollouts, stored = [], state.per_rank
        while (returns := stored.get(f"{self._name}.{len(self.rollouts)}.returns")) is not None:
            samples = {}
            for name, (shape, dtype) in self._fields.items():
                key = f"{self._name}.{len(self.rollouts)}.{name}"
                tensor, expected = (
                    stored.get(key),
                    ((len(torch.atleast_1d(returns)), *shape), dtype),
                )
                if tensor is None or (tensor.shape, tensor.dtype) != expected:
                    raise FastRLError(f"its stored rollouts do not fit the agent, at {key}")
                samples[name] = tensor.to(self._policy.device)
            self.rollouts.append(samples)


class ValueFunctionUpdate(StatefulGroup):
    """Fits a separate critic to the value targets: a network by SGD, or a linear baseline by least
    squares. A critic that shares the actor's optimiser learns from PPO's loss instead.
    """

    def __init__(
        self, policy: Policy, settings: OnPolicySettings, backend: Backend, minibatches: Minibatches
    ) -> None:
        self._policy, self._settings, self._minibatches = policy, settings, minibatches
        self._comm = backend.comm
        self._critic = self._history = None
        self.extra_bytes_per_sample = 0
        if policy.critic is not None and settings.separate_critic:
            self._critic = TrainState(
                policy.critic, "critic_optimizer", settings, backend, settings.critic_max_grad_norm
            )
        if settings.baseline_fit == "both":
            self._history = RolloutHistory(policy, "previous_rollout")
            # It holds two rollouts, and a joined copy of them.
            self.extra_bytes_per_sample = 4 * self._history.bytes_per_sample
        self.stateful_parts = [part for part in (self._critic, self._history) if part]
        self.comes_before_actor = settings.baseline_fit != "previous"
        self.comes_after_actor = settings.separate_critic and not self.comes_before_actor

    def fit_rollout(self, rollout: Rollout, actor_rate: float, progress: float) -> PendingMetrics:
        """Fits the rollout, and with `baseline_fit="both"`, the one before it as well."""
        s = self._settings
        batch: Batch = rollout
        if self._history:
            self._history.add(rollout)
            batch = self._history.as_batch({})
            del self._history.rollouts[:-1]
        size, epochs = s.critic_batch_size or s.batch_size, s.n_critic_updates or s.passes
        clip_range = value_at(s.clip_range_vf, progress)
        return self.fit(batch, size, epochs, actor_rate, progress, clip_range)

    def fit(
        self,
        batch: Batch,
        batch_size: int | None,
        epochs: int,
        actor_rate: float,
        progress: float,
        clip_range: float | None = None,
    ) -> PendingMetrics:
        """The critic takes the actor's learning rate unless `critic_learning_rate` is set."""
        if self._critic is None:
            return self._fit_linear_baseline(batch)
        s, rate = self._settings, actor_rate
        if s.critic_learning_rate is not None:
            rate = value_at(s.critic_learning_rate, progress)
        loss = ValueLoss(value_at(s.vf_coef, progress), clip_range)
        plan, rule = UpdatePlan(loss, batch, batch_size, epochs), self._critic.rule(rate, progress)
        fitted = self._critic.fit(self._minibatches, plan, rule)

        def metrics() -> dict[str, float]:
            found = fitted()
            names = ("learning_rate", "grad_norm", "gradient_steps")
            return {"value_loss": found["value_loss"], **{f"critic_{n}": found[n] for n in names}}

        return metrics

    def _fit_linear_baseline(self, batch: Batch) -> PendingMetrics:
        policy, names = self._policy, ("observations", "episode_steps", "returns")
        assert policy.linear_baseline is not None
        observations, steps, returns = batch.buffer.gather(batch.indices, names).values()
        inputs = policy.preprocessor.obs_groups.critic.inputs(observations)
        error = policy.linear_baseline.fit(inputs, steps, returns, self._comm)
        return lambda: {"value_loss": error}
