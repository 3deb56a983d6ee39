"""Advantages and value targets for a rollout."""

import math

import numpy as np
import torch
from torch import Tensor

from fastrl import ops
from fastrl._algos.descent import Number, where
from fastrl._errors import RunError
from fastrl._gpu.device import gpu_holding
from fastrl._normalize import RewardScaler, RunningMoments
from fastrl._policy import Policy
from fastrl._rollout import Rollout
from fastrl._storage import Fields
from fastrl.ops._scan import forward_cumsum

TARGET_FIELDS: Fields = dict.fromkeys(("values", "advantages", "returns"), ((), torch.float32))


class Targets:
    """Fills TARGET_FIELDS. `values` and `returns` are in the units that the critic outputs."""

    def __init__(self, policy: Policy, *, reward_to_go: bool) -> None:
        self._policy = policy
        self._reward_to_go = reward_to_go
        self.running_returns: Tensor | None = None
        """The discounted sum of each environment's episode so far, for normalising rewards."""

    def compute(self, rollout: Rollout, gamma: float, gae_lambda: float) -> Number:
        """Returns the share of the targets' variance that the critic explains, or NaN of none."""
        policy, buffer = self._policy, rollout.buffer
        advantages, returns = buffer["advantages"], buffer["returns"]
        rewards = policy.reward_shaping.before_normalizing(buffer["rewards"])
        if policy.reward_scaler is not None:
            rewards = self._scale_rewards(policy.reward_scaler, rewards, rollout, gamma)
        rewards = policy.reward_shaping.after_normalizing(rewards)

        def estimate(observations: Tensor) -> Tensor:
            return policy.to_returns(policy.critic_outputs(observations))

        buffer["values"].view(-1).copy_(policy.critic_outputs(buffer["observations"].flatten(0, 1)))
        values = policy.to_returns(buffer["values"])
        next_values = torch.cat([values[1:], estimate(rollout.last_observations)[None]])
        next_values.view(-1)[rollout.truncated_rows] = estimate(rollout.final_observations)

        steps = (rewards, values, next_values, buffer["terminated"], buffer["truncated"])
        ops.gae(*steps, gamma, gae_lambda, out=(advantages, returns))
        if self._reward_to_go:
            returns.copy_(ops.gae(*steps, gamma, gae_lambda=1.0)[1])

        # On a device, the optimiser finds that out without a wait of its own.
        on_host = gpu_holding(returns) is None
        if on_host and not all(np.isfinite(x.numpy()).all() for x in (returns, advantages)):
            raise RunError(
                "training diverged: the returns overflow float32 or the critic's outputs are NaN."
                " Lower learning_rate, or scale large rewards with normalize_reward"
            )
        spreads = RunningMoments(2, policy.comm, policy.device)
        spreads.update(torch.stack([returns, returns - values], -1).view(-1, 2), rollout.rows)
        total, unexplained = spreads.variance.tolist() if on_host else spreads.variance
        if policy.value_scaler is not None:
            policy.value_scaler.update(returns.view(-1, 1), rollout.rows)
            returns.copy_(policy.value_scaler.standardize(returns))
        return 1 - unexplained / where(total > 0, total, math.nan)

    def _scale_rewards(
        self, scaler: RewardScaler, rewards: Tensor, rollout: Rollout, gamma: float
    ) -> Tensor:
        ended = rollout.buffer["terminated"] | rollout.buffer["truncated"]
        terms, earlier = rewards.double(), self.running_returns
        if rollout.continues and earlier is not None and earlier.shape == terms[0].shape:
            terms[0] += gamma * earlier.to(terms.device)
        discounted = forward_cumsum(terms, gamma, ended)
        self.running_returns = discounted[-1].masked_fill(ended[-1], 0)
        scaler.update(discounted.view(-1, 1), rollout.rows)
        return torch.div(rewards, scaler.divisor_for(rewards))
