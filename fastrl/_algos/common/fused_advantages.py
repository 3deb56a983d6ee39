"""The advantage estimator on a GPU: one kernel in place of a few dozen torch ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastrl._algos.common.advantages import AdvantageEstimator
from fastrl._buffers.rollout import Rollout
from fastrl._config.on_policy import OnPolicySettings
from fastrl._models.backend import Backend
from fastrl._models.networks.base import Network
from fastrl._models.normalizers import RunningMoments
from fastrl._models.optim import PendingMetrics
from fastrl._models.policy import Policy
from fastrl.ops._advantages import ADVANTAGE_KERNELS, Normalizer, ReturnCoefficients


def advantage_estimator(
    policy: Policy, settings: OnPolicySettings, backend: Backend
) -> AdvantageEstimator:
    """Returns the fused estimator if the backend has its kernels and the critic has one output."""
    reward_to_go = settings.value_target == "reward_to_go"
    kernels = [k for k in map(backend.bind_kernel, ADVANTAGE_KERNELS) if k is not None]
    has_kernels = len(kernels) == len(ADVANTAGE_KERNELS)
    if not has_kernels or policy.critic is None or policy.task_spec.rewards > 1:
        return AdvantageEstimator(policy, backend, reward_to_go=reward_to_go)
    return FusedAdvantageEstimator(
        policy, backend, policy.critic, kernels, reward_to_go=reward_to_go
    )


class _KernelTensors:
    """One buffer's fields as the kernels take them: [1, T, N], for a population of one agent."""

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
        backend: Backend,
        critic: Network,
        kernels: list[Callable[..., Any]],
        *,
        reward_to_go: bool,
    ) -> None:
        super().__init__(policy, backend, reward_to_go=reward_to_go)
        self._critic = critic
        self._discount, self._estimate, self._standardize = kernels
        self._bound: _KernelTensors | None = None
        size = len(ReturnCoefficients._fields)
        self._coefficients = critic.parameters.new_zeros((1, size), dtype=torch.float64)
        self._write_coefficients = backend.bind_upload(self._coefficients[0])

    def compute(self, rollout: Rollout, gamma: float, gae_lambda: float) -> PendingMetrics:
        preprocessor, shaping = self._preprocessor, self._preprocessor.reward_shaping
        if self._bound is None or self._bound.buffer is not rollout.buffer:
            self._bound = _KernelTensors(self._critic, rollout)
        tensors, target_lambda = self._bound, 1.0 if self._reward_to_go else gae_lambda
        clip = shaping.clip or math.inf
        self._write_coefficients(
            ReturnCoefficients(gamma, gae_lambda, target_lambda, shaping.shift, shaping.scale, clip)
        )
        if preprocessor.reward_scaler is not None:
            sums, earlier = tensors.discounted_sums, self._earlier_returns(rollout)
            running = torch.zeros_like(sums[0, 0]) if earlier is None else earlier.to(sums)
            self._discount((*tensors.rewards, self._coefficients), running[None], sums)
            self._running_returns = running
            preprocessor.reward_scaler.update(sums.view(-1, 1), rollout.indices)

        self._run_gae(rollout, tensors, tensors.returns, tensors.returns_and_errors)
        # Ranks exchange moments in each of these two steps, so their order must be the CPU's.
        metrics = self._explained_variance(tensors.returns_and_errors.view(-1, 2), rollout)
        if preprocessor.value_scaler is not None:
            preprocessor.value_scaler.update(tensors.returns.view(-1, 1), rollout.indices)
            self._standardize(tensors.returns.view(1, -1), _statistics(preprocessor.value_scaler))
        return metrics

    def recompute(self, rollout: Rollout, gamma: float, gae_lambda: float) -> None:
        assert self._bound is not None
        returns = self._bound.returns
        self._run_gae(rollout, self._bound, returns, self._bound.returns_and_errors)
        if (scaler := self._preprocessor.value_scaler) is not None:
            self._standardize(returns.view(1, -1), _statistics(scaler))

    def revise_advantages(self, rollout: Rollout, gamma: float, gae_lambda: float) -> None:
        assert self._bound is not None
        self._run_gae(rollout, self._bound, None, None)

    def _run_gae(self, rollout: Rollout, tensors: _KernelTensors, *targets: Tensor | None) -> None:
        """Runs the critic and then GAE. `targets` receive the returns, and the returns with their
        errors.
        """
        for forward in tensors.passes:
            forward()
        if len(rollout.truncated_indices):
            finals = self._critic.forward(rollout.final_observations, ("value",))["value"]
            tensors.final_values.view(-1, 1).index_copy_(0, rollout.truncated_indices, finals)
        normalizers = map(
            _statistics, (self._preprocessor.reward_scaler, self._preprocessor.value_scaler)
        )
        rewards = (*tensors.rewards, self._coefficients)
        self._estimate(rewards, *normalizers, tensors.critic_outputs, tensors.advantages, *targets)
