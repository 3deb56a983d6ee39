"""What `policy.get_distribution` returns: torch's distributions, with SB3's methods."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Discrete, MultiBinary
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from fastrl._envs.spaces import ActionCodec

# It is finite, so that the entropy's gradient is too.
_MASKED_LOGIT = -1e8


class ActionDistribution:
    def __init__(self, codec: ActionCodec, outputs: Mapping[str, Tensor], masks: Any) -> None:
        policy = outputs["policy"]
        if masks is not None:
            is_legal = torch.as_tensor(masks, device=policy.device).reshape(policy.shape) != 0
            policy = torch.where(is_legal, policy, _MASKED_LOGIT)
        self._is_discrete = isinstance(codec.space, Discrete)
        self.distribution: Any
        """One of torch's distributions, or for a `MultiDiscrete` space a list of them."""
        if codec.continuous:
            self.distribution = Normal(policy, outputs["log_std"].exp(), validate_args=False)
        elif isinstance(codec.space, MultiBinary):
            self.distribution = Bernoulli(logits=policy[:, 1::2] - policy[:, ::2])
        elif self._is_discrete:
            self.distribution = Categorical(logits=policy, validate_args=False)
        else:
            self.distribution = [Categorical(logits=x) for x in policy.split(codec.segments, 1)]

    def _each(self, compute: Any) -> Tensor:
        """Calls `compute(distribution, index)`, and stacks the results if there are several."""
        if not isinstance(self.distribution, list):
            whole: Tensor = compute(self.distribution, None)
            return whole
        return torch.stack([compute(part, i) for i, part in enumerate(self.distribution)], 1)

    def _summed(self, entries: Tensor) -> Tensor:
        return entries if self._is_discrete else entries.sum(1)

    def log_prob(self, actions: Tensor) -> Tensor:
        if self._is_discrete:
            return self._each(lambda part, _: part.log_prob(actions.reshape(-1)))
        flat = actions.flatten(1).float()
        return self._each(lambda part, i: part.log_prob(flat if i is None else flat[:, i])).sum(1)

    def entropy(self) -> Tensor:
        return self._summed(self._each(lambda part, _: part.entropy()))

    def sample(self) -> Tensor:
        return self._each(lambda part, _: part.rsample() if part.has_rsample else part.sample())

    def mode(self) -> Tensor:
        return self._each(lambda part, _: part.mode)

    def get_actions(self, deterministic: bool = False) -> Tensor:
        return self.mode() if deterministic else self.sample()
