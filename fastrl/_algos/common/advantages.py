"""Advantages and value targets for a rollout."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, Rollout, allocate
from fastrl._models.normalizers import RewardScaler, RunningMoments
from fastrl._models.optim import PendingMetrics
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl.ops._scan import forward_cumsum, unchecked_gae

_A_NUMBER = ((), torch.float32)
TARGET_FIELDS: Fields = dict.fromkeys(("values", "advantages", "returns"), _A_NUMBER)


def critic_fields(policy: Policy) -> Fields:
    """What fitting the critic takes, besides the observations."""
    returns = {"returns": (policy.value_shape, torch.float32)}
    return {**returns, "episode_steps": _A_NUMBER} if policy.critic is None else returns


class _Tables:
    """Views and memory for one buffer. Making them anew would dominate a small rollout's time."""

    def __init__(self, policy: Policy, rollout: Rollout) -> None:
        buffer = self.buffer = rollout.buffer
        self.outputs = allocate(
            (buffer.n_steps + 1, buffer.n_envs, *policy.value_shape), device=policy.device
        )
        """The critic's, for each step and for what the last one produced."""
        self.now, self.next = self.outputs[:-1], self.outputs[1:]
        self.pairs = allocate((buffer.n_steps * buffer.n_envs, 2), device=policy.device)
        self.returns, self.errors = (
            column.view_as(buffer["rewards"]) for column in self.pairs.unbind(1)
        )
        self.observations = buffer["observations"].flatten(0, 1)
        self.passes: list[Callable[[], None]] = []
        if (critic := policy.critic) is not None:
            ends = ((self.observations, self.now), (rollout.last_observations, self.outputs[-1]))
            self.passes = [critic.bind_forward(x, {"value": y.view(len(x), -1)}) for x, y in ends]


class AdvantageEstimator:
    """Fills `fields`. `values` and `returns` are in the units that the critic outputs.

    Each component of a vector reward has its own, and the advantage is the sum of theirs.
    """

    def __init__(self, policy: Policy, *, reward_to_go: bool) -> None:
        self._policy, self._reward_to_go = policy, reward_to_go
        self.fields: Fields = {
            **TARGET_FIELDS,
            **(own := critic_fields(policy)),
            "values": own["returns"],
        }
        self.running_returns: Tensor | None = None
        """The discounted sum of each environment's episode so far, for normalising rewards."""
        self._spreads = RunningMoments(2, policy.comm, policy.device)
        self._tables: _Tables | None = None

    def compute(self, rollout: Rollout, gamma: float, gae_lambda: float) -> PendingMetrics:
        """Fills `fields`. Its metric is the share of the targets' variance that is explained."""
        policy, buffer = self._policy, rollout.buffer
        if self._tables is None or self._tables.buffer is not buffer:
            self._tables = _Tables(policy, rollout)
        tables, returns = self._tables, buffer["returns"]
        rewards = policy.reward_shaping.before_normalizing(
            buffer["reward_parts" if policy.value_shape else "rewards"]
        )
        if policy.reward_scaler is not None:
            rewards = self._scale_rewards(policy.reward_scaler, rewards, rollout, gamma)
        self._rewards = policy.reward_shaping.after_normalizing(rewards)
        if policy.critic is None:
            _count_steps(rollout)

        steps = self._steps(rollout, tables)
        advantages = torch.empty_like(returns) if policy.value_shape else buffer["advantages"]
        unchecked_gae(*steps, gamma, gae_lambda, (advantages, returns))
        if policy.value_shape:
            buffer["advantages"].copy_(_summed(advantages))
        self._require_finite(returns)
        if self._reward_to_go:
            returns.copy_(unchecked_gae(*steps, gamma, 1.0)[1])
            self._require_finite(returns)

        tables.returns.copy_(_summed(returns))
        torch.sub(tables.returns, _summed(steps[1]), out=tables.errors)
        if policy.value_scaler is not None:
            policy.value_scaler.update(returns.view(len(tables.pairs), -1), rollout.indices)
            returns.copy_(policy.value_scaler.standardize(returns))
        return self._explained_variance(tables.pairs, rollout)

    def _explained_variance(self, returns_and_errors: Tensor, rollout: Rollout) -> PendingMetrics:
        self._spreads.clear()
        self._spreads.update(returns_and_errors, rollout.indices)
        variances = self._policy.backend.read_later(self._spreads.variance)

        def metrics() -> dict[str, float]:
            total, unexplained = variances().tolist()
            return {"explained_variance": 1 - unexplained / total if total > 0 else math.nan}

        return metrics

    def revise_advantages(self, rollout: Rollout, gamma: float, gae_lambda: float) -> None:
        """For the rollout last computed, by a critic that has been fitted since."""
        assert self._tables is not None
        advantages = unchecked_gae(*self._steps(rollout, self._tables), gamma, gae_lambda)[0]
        self._require_finite(advantages)
        rollout.buffer["advantages"].copy_(_summed(advantages))

    def _steps(
        self, rollout: Rollout, tables: _Tables
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """GAE's tensors."""
        policy, buffer, cut = self._policy, rollout.buffer, rollout.truncated_indices
        for forward in tables.passes:
            forward()
        final_steps = None
        if policy.critic is None:
            steps = buffer["episode_steps"]
            tables.now.view(-1).copy_(policy.critic_outputs(tables.observations, steps.view(-1)))
            tables.outputs[-1] = policy.critic_outputs(rollout.last_observations, steps[-1] + 1)
            final_steps = steps.view(-1)[cut] + 1
        buffer["values"].copy_(tables.now)
        following = tables.next
        if len(cut):
            following = following.clone()
            following.flatten(0, 1)[cut] = policy.critic_outputs(
                rollout.final_observations, final_steps
            )
        values, next_values = policy.to_returns(tables.now), policy.to_returns(following)
        return self._rewards, values, next_values, buffer["terminated"], buffer["truncated"]

    def _require_finite(self, table: Tensor) -> None:
        if self._policy.backend.finds_not_finite(table):
            raise RunError(
                "training diverged: the returns overflow float32 or the critic's outputs are NaN."
                " Lower learning_rate, or scale large rewards with normalize_reward"
            )

    def _earlier_returns(self, rollout: Rollout) -> Tensor | None:
        """`running_returns`, if the rollout's episodes carry on from them."""
        earlier = self.running_returns
        if rollout.earlier_lengths is None or earlier is None:
            return None
        return earlier if earlier.shape == (rollout.buffer.n_envs,) else None

    def _scale_rewards(
        self, scaler: RewardScaler, rewards: Tensor, rollout: Rollout, gamma: float
    ) -> Tensor:
        ended = rollout.buffer["terminated"] | rollout.buffer["truncated"]
        earlier = self._earlier_returns(rollout)
        self.running_returns = scaler.observe(
            _summed(rewards), ended, rollout.indices, gamma, earlier
        )
        return torch.div(rewards, scaler.divisor_for(rewards))


def _summed(table: Tensor) -> Tensor:
    """Over the components, if a time-major table has any."""
    return table.sum(2) if table.ndim == 3 else table


def _count_steps(rollout: Rollout) -> None:
    """How many steps of its episode come before each row."""
    buffer = rollout.buffer
    terms = torch.ones_like(buffer["rewards"], dtype=torch.float64)
    if rollout.earlier_lengths is not None:
        terms[0] += rollout.earlier_lengths
    counts = forward_cumsum(terms, 1.0, buffer["terminated"] | buffer["truncated"])
    buffer["episode_steps"].copy_(counts - 1)
