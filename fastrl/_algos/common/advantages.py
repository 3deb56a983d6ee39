"""Generalised advantage estimation for a rollout, with reward shaping and the normalisers.

`ops/reference.py` has the recursion itself in torch. Tensors are [T, N], for T steps of N
environments, with a last axis for the components of a vector reward.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, Rollout, allocate
from fastrl._models.backend import Backend
from fastrl._models.normalizers import RewardScaler, RunningMoments
from fastrl._models.optim import PendingMetrics
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.state_dict import StateDict, Stateful
from fastrl.ops._scan import forward_cumsum, unchecked_gae

_SCALAR = ((), torch.float32)
TARGET_FIELDS: Fields = dict.fromkeys(("values", "advantages", "returns"), _SCALAR)


def critic_fields(policy: Policy) -> Fields:
    """The fields that fitting the critic needs, besides the observations."""
    returns = {"returns": (policy.task_spec.value_shape, torch.float32)}
    return {**returns, "episode_steps": _SCALAR} if policy.critic is None else returns


class _Workspace:
    """Views and memory for one buffer. Making them anew would dominate a small rollout's time."""

    def __init__(self, policy: Policy, rollout: Rollout) -> None:
        buffer = self.buffer = rollout.buffer
        steps, envs = buffer.n_steps, buffer.n_envs
        # The last row is for the observations that the rollout's last step produced.
        outputs = allocate((steps + 1, envs, *policy.task_spec.value_shape), device=policy.device)
        self.values, self.next_values, self.last_values = outputs[:-1], outputs[1:], outputs[-1]
        self.returns_and_errors = allocate((steps * envs, 2), device=policy.device)
        self.returns, self.errors = (
            column.view(steps, envs) for column in self.returns_and_errors.unbind(1)
        )
        self.observations = buffer["observations"].flatten(0, 1)
        self.critic_passes: list[Callable[[], None]] = []
        if (critic := policy.critic) is not None:
            pairs = (self.observations, self.values), (rollout.last_observations, self.last_values)
            self.critic_passes = [
                critic.bind_forward(x, {"value": y.view(len(x), -1)}) for x, y in pairs
            ]


class AdvantageEstimator(Stateful):
    """Fills a rollout's `values`, `advantages` and `returns`.

    `values` and `returns` are in the units that the critic outputs. Each component of a vector
    reward has a value and a return, and the advantage is the sum of the components' advantages.
    """

    def __init__(self, policy: Policy, backend: Backend, *, reward_to_go: bool) -> None:
        """With `reward_to_go`, the returns are discounted rewards, and not advantages + values."""
        self._policy, self._preprocessor, self._backend = policy, policy.preprocessor, backend
        self._reward_to_go, self._has_components = reward_to_go, policy.task_spec.rewards > 1
        targets = critic_fields(policy)
        self.fields: Fields = {**TARGET_FIELDS, **targets, "values": targets["returns"]}
        self._running_returns: Tensor | None = None
        """The discounted sum of each environment's episode so far, for normalising rewards."""
        self._variances = RunningMoments(2, backend.comm, policy.device)
        self._read_variances = backend.bind_read_later(self._variances.variance)
        self._workspace: _Workspace | None = None

    def compute(self, rollout: Rollout, gamma: float, gae_lambda: float) -> PendingMetrics:
        """Fills the fields, and returns the metric `explained_variance`."""
        preprocessor, buffer = self._preprocessor, rollout.buffer
        if self._workspace is None or self._workspace.buffer is not buffer:
            self._workspace = _Workspace(self._policy, rollout)
        workspace, returns = self._workspace, buffer["returns"]

        rewards = buffer["reward_parts" if self._has_components else "rewards"]
        rewards = preprocessor.reward_shaping.before_normalizing(rewards)
        if preprocessor.reward_scaler is not None:
            rewards = self._normalize_rewards(preprocessor.reward_scaler, rewards, rollout, gamma)
        self._rewards = preprocessor.reward_shaping.after_normalizing(rewards)
        if self._policy.critic is None:
            _count_episode_steps(rollout)

        values = self._fill_targets(rollout, gamma, gae_lambda, rollout.values)

        workspace.returns.copy_(_summed(returns))
        torch.sub(workspace.returns, _summed(values), out=workspace.errors)
        # Ranks exchange moments in each of these two steps, so a GPU must keep the same order.
        metrics = self._explained_variance(workspace.returns_and_errors, rollout)
        if (scaler := preprocessor.value_scaler) is not None:
            scaler.update(returns.view(len(workspace.observations), -1), rollout.indices)
            returns.copy_(scaler.standardize(returns))
        return metrics

    def recompute(self, rollout: Rollout, gamma: float, gae_lambda: float) -> None:
        """Fills the latest rollout's fields again, from the critic as it is now.

        The normalisers have already seen this rollout, so they do not change.
        """
        returns = rollout.buffer["returns"]
        self._fill_targets(rollout, gamma, gae_lambda)
        if (scaler := self._preprocessor.value_scaler) is not None:
            returns.copy_(scaler.standardize(returns))

    def revise_advantages(self, rollout: Rollout, gamma: float, gae_lambda: float) -> None:
        """Computes the advantages of the latest rollout again, after the critic has been fitted."""
        assert self._workspace is not None
        buffer = rollout.buffer
        values, next_values = self._evaluate_critic(rollout, self._workspace)
        steps = (self._rewards, values, next_values, buffer["terminated"], buffer["truncated"])
        advantages = unchecked_gae(*steps, gamma, gae_lambda)[0]
        self._require_finite(advantages)
        buffer["advantages"].copy_(_summed(advantages))

    def _fill_targets(
        self, rollout: Rollout, gamma: float, gae_lambda: float, known_values: Tensor | None = None
    ) -> Tensor:
        """Fills the advantages and the unnormalised returns. Returns V(s[t]) in the same units."""
        assert self._workspace is not None
        buffer, returns = rollout.buffer, rollout.buffer["returns"]
        values, next_values = self._evaluate_critic(rollout, self._workspace, known_values)
        steps = (self._rewards, values, next_values, buffer["terminated"], buffer["truncated"])
        advantages = torch.empty_like(returns) if self._has_components else buffer["advantages"]
        unchecked_gae(*steps, gamma, gae_lambda, (advantages, returns))
        if self._has_components:
            buffer["advantages"].copy_(_summed(advantages))
        if self._reward_to_go:
            self._require_finite(returns)
            returns.copy_(unchecked_gae(*steps, gamma, 1.0)[1])
        return values

    def _evaluate_critic(
        self, rollout: Rollout, workspace: _Workspace, known_values: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns V(s[t]) and V(s[t + 1]), in the units of the rewards that training sees."""
        policy, buffer, truncated = self._policy, rollout.buffer, rollout.truncated_indices
        passes = workspace.critic_passes
        if known_values is not None:  # Only the last observations are left to evaluate.
            workspace.values.copy_(known_values.view_as(workspace.values))
            passes = passes[1:]
        for forward in passes:
            forward()
        final_steps = None
        if policy.critic is None:  # A linear baseline also reads the time.
            steps = buffer["episode_steps"]
            values = policy.critic_outputs(workspace.observations, steps.view(-1))
            workspace.values.view(-1).copy_(values)
            workspace.last_values[:] = policy.critic_outputs(
                rollout.last_observations, steps[-1] + 1
            )
            final_steps = steps.view(-1)[truncated] + 1
        buffer["values"].copy_(workspace.values)
        next_values = workspace.next_values
        if truncated.numel():
            # The next observation in the buffer begins a new episode, so it cannot serve here.
            next_values = next_values.clone()
            finals = policy.critic_outputs(rollout.final_observations, final_steps)
            next_values.flatten(0, 1)[truncated] = finals
        to_returns = self._preprocessor.to_returns
        return to_returns(workspace.values), to_returns(next_values)

    def _explained_variance(self, returns_and_errors: Tensor, rollout: Rollout) -> PendingMetrics:
        """On the CPU, it also raises if the returns are not finite."""
        self._variances.clear()
        try:
            self._variances.update(returns_and_errors, rollout.indices)
        except FastRLError:
            self._require_finite(returns_and_errors)
            raise
        variances = self._read_variances()

        def metrics() -> dict[str, float]:
            total, unexplained = variances().tolist()
            return {"explained_variance": 1 - unexplained / total if total > 0 else math.nan}

        return metrics

    def _require_finite(self, tensor: Tensor) -> None:
        if self._backend.finds_not_finite(tensor):
            raise RunError(
                "training diverged: the returns overflow float32 or the critic's outputs are NaN."
                " Lower learning_rate, or scale large rewards with normalize_reward"
            )

    def _earlier_returns(self, rollout: Rollout) -> Tensor | None:
        """The running returns, if this rollout continues the episodes that they belong to."""
        earlier = self._running_returns
        if rollout.earlier_lengths is None or earlier is None:
            return None
        return earlier if earlier.shape == (rollout.buffer.n_envs,) else None

    def _normalize_rewards(
        self, scaler: RewardScaler, rewards: Tensor, rollout: Rollout, gamma: float
    ) -> Tensor:
        ended = rollout.buffer["terminated"] | rollout.buffer["truncated"]
        self._running_returns = scaler.observe(
            _summed(rewards), ended, rollout.indices, gamma, self._earlier_returns(rollout)
        )
        return torch.div(rewards, scaler.divisor_for(rewards))

    def state_dict(self) -> StateDict:
        if self._running_returns is None:
            return StateDict()
        return StateDict(per_rank={"discounted_returns": self._running_returns})

    def load_state_dict(self, state: StateDict) -> None:
        self._running_returns = state.per_rank.get("discounted_returns")


def _summed(tensor: Tensor) -> Tensor:
    """Sums over the components of a vector reward, if there are any."""
    return tensor.sum(2) if tensor.ndim == 3 else tensor


def _count_episode_steps(rollout: Rollout) -> None:
    """Fills `episode_steps` with how many steps of its episode come before each sample."""
    buffer = rollout.buffer
    ones = torch.ones_like(buffer["rewards"], dtype=torch.float64)
    if rollout.earlier_lengths is not None:
        ones[0] += rollout.earlier_lengths
    counts = forward_cumsum(ones, 1.0, buffer["terminated"] | buffer["truncated"])
    buffer["episode_steps"].copy_(counts - 1)
