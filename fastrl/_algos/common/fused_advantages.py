"""The advantage estimator on a GPU: one kernel in place of a few dozen torch ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrl._algos.common.advantages import AdvantageEstimator
from fastrl._buffers.rollout import Rollout
from fastrl._models.networks.base import Network
from fastrl._models.normalizers import RunningMoments
from fastrl._models.optim import PendingMetrics
from fastrl._models.policy import Policy
from fastrl.ops._advantages import ADVANTAGE_KERNELS, Normalizer, ReturnCoefficients


def advantage_estimator(policy: Policy, *, reward_to_go: bool) -> AdvantageEstimator:
    """The fused one, wherever the backend has its kernels and a network gives single values."""
    kernels = [k for k in map(policy.backend.bind_kernel, ADVANTAGE_KERNELS) if k is not None]
    if len(kernels) < len(ADVANTAGE_KERNELS) or policy.critic is None or policy.value_shape:
        return AdvantageEstimator(policy, reward_to_go=reward_to_go)
    return FusedAdvantageEstimator(policy, policy.critic, kernels, reward_to_go=reward_to_go)


class _KernelTables:
    """One buffer's tables as the kernels take them: [1, steps, envs], for a population of one."""

    def __init__(self, critic: Network, rollout: Rollout) -> None:
        buffer = self.buffer = rollout.buffer
        values = buffer["values"][None]
        self.rewards = [buffer[name][None] for name in ("rewards", "terminated", "truncated")]
        self.advantages, self.returns = buffer["advantages"][None], buffer["returns"][None]
        self.returns_and_errors = values.new_zeros((*values.shape, 2))
        self.discounted_sums = torch.zeros_like(values, dtype=torch.float64)
        last_values, self.final_values = torch.zeros_like(values[:, 0]), torch.zeros_like(values)
        self.critic_outputs = (values, last_values, self.final_values)
        passes = (
            (buffer["observations"].flatten(0, 1), values),
            (rollout.last_observations, last_values),
        )
        self.passes = [critic.bind_forward(x, {"value": y.view(-1, 1)}) for x, y in passes]


def _statistics(normalizer: RunningMoments | None) -> Normalizer:
    return None if normalizer is None else (normalizer.mean, normalizer.variance)


class FusedAdvantageEstimator(AdvantageEstimator):
    def __init__(
        self,
        policy: Policy,
        critic: Network,
        kernels: list[Callable[..., Any]],
        *,
        reward_to_go: bool,
    ) -> None:
        super().__init__(policy, reward_to_go=reward_to_go)
        self._critic = critic
        self._discount, self._estimate, self._standardize = kernels
        self._bound: _KernelTables | None = None
        size = len(ReturnCoefficients._fields)
        self._coefficients = critic.parameters.new_zeros((1, size), dtype=torch.float64)
        self._write_coefficients = policy.backend.bind_upload(self._coefficients[0])

    def compute(self, rollout: Rollout, gamma: float, gae_lambda: float) -> PendingMetrics:
        policy, shaping = self._policy, self._policy.reward_shaping
        if self._bound is None or self._bound.buffer is not rollout.buffer:
            self._bound = _KernelTables(self._critic, rollout)
        tables, target_lambda = self._bound, 1.0 if self._reward_to_go else gae_lambda
        clip = shaping.clip or math.inf
        self._write_coefficients(
            ReturnCoefficients(gamma, gae_lambda, target_lambda, shaping.shift, shaping.scale, clip)
        )
        if policy.reward_scaler is not None:
            sums, earlier = tables.discounted_sums, self._earlier_returns(rollout)
            running = torch.zeros_like(sums[0, 0]) if earlier is None else earlier.to(sums)
            self._discount((*tables.rewards, self._coefficients), running[None], sums)
            self.running_returns = running
            policy.reward_scaler.update(sums.view(-1, 1), rollout.indices)

        self._trace(rollout, tables, tables.returns, tables.returns_and_errors)
        if policy.value_scaler is not None:
            policy.value_scaler.update(tables.returns.view(-1, 1), rollout.indices)
            self._standardize(tables.returns.view(1, -1), _statistics(policy.value_scaler))
        return self._explained_variance(tables.returns_and_errors.view(-1, 2), rollout)

    def revise_advantages(self, rollout: Rollout, gamma: float, gae_lambda: float) -> None:
        assert self._bound is not None
        self._trace(rollout, self._bound, None, None)

    def _trace(self, rollout: Rollout, tables: _KernelTables, *targets: Tensor | None) -> None:
        """Runs the critic and then GAE. `targets` get the returns, and those with their errors."""
        for forward in tables.passes:
            forward()
        if len(rollout.truncated_indices):
            finals = self._critic.forward(rollout.final_observations, ("value",))["value"]
            tables.final_values.view(-1, 1).index_copy_(0, rollout.truncated_indices, finals)
        normalizers = map(_statistics, (self._policy.reward_scaler, self._policy.value_scaler))
        rewards = (*tables.rewards, self._coefficients)
        self._estimate(rewards, *normalizers, tables.critic_outputs, tables.advantages, *targets)
