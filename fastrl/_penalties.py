"""What may join PPO's loss. csrc/cpu/simd/penalties.h has the same for the native network."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastrl._distributions import Distribution, Tensors
from fastrl._spaces import ActionCodec
from fastrl._storage import Fields, allocate

_SOFT_BOUND = 1.1
_LOG_OF_LARGEST_RATIO = math.log(100)
# The proximal policy cancels out of the gradient, so this only keeps the factors finite.
_FARTHEST_LOG_RATIO = 8.0


class Anchor:
    """Another policy, whose outputs are fields of the rollout. The loss gains
    kl_coef * KL(anchor || policy). If it is proximal, the ratio to it is what is clipped.
    """

    def __init__(
        self, distribution: Distribution, device: torch.device, *, is_proximal: bool = False
    ) -> None:
        self.is_proximal = is_proximal
        self.field_names = {head: f"anchor_{head}" for head in distribution.heads}
        self.fields: Fields = {
            self.field_names[head]: ((size,), torch.float32)
            for head, size in distribution.head_sizes.items()
        }
        self.kl_coef = allocate((), torch.float64, device)

    def outputs(self, tables: Tensors) -> dict[str, Tensor]:
        return {head: tables[name] for head, name in self.field_names.items()}

    def set_coefficient(self, value: float | Tensor) -> None:
        """It reaches objectives that are already bound."""
        if isinstance(value, Tensor):
            self.kl_coef.copy_(value)
        else:
            self.kl_coef.fill_(value)


def decoupled(log_probs: Tensor, proximal: Tensor, behaviour: Tensor) -> tuple[Tensor, Tensor]:
    """The old log-probabilities and the advantages' weights that turn PPO's surrogate into the
    decoupled one (Hilton et al. 2021), with their limit of 100 on the importance ratio.
    """
    near = (log_probs - proximal).clamp(-_FARTHEST_LOG_RATIO, _FARTHEST_LOG_RATIO)
    weights = ((log_probs - behaviour).clamp(max=_LOG_OF_LARGEST_RATIO) - near).exp()
    return log_probs - near, weights


@dataclass(frozen=True, eq=False)
class Bounds:
    """(mean - centre) * scale puts the bounds at -1 and 1. An open dimension has scale 0."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, actions: ActionCodec, device: torch.device) -> "Bounds":
        low, high = (bound.astype(np.float64) / 2 for bound in (actions.low, actions.high))
        is_closed = actions.is_bounded & (low < high)
        centre, scale = (low + high) * is_closed, is_closed / np.where(is_closed, high - low, 1)
        return cls(*(torch.tensor(x, dtype=torch.float32, device=device) for x in (centre, scale)))

    def loss(self, policy: Tensor) -> Tensor:
        means = policy[:, -len(self.centre) :]
        excess = (((means - self.centre) * self.scale).abs() - _SOFT_BOUND).relu()
        return excess.square().sum(1).mean()
