"""Running statistics, and the three things that are scaled by them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrl._compiled import core
from fastrl._storage import allocate

_VARIANCE_EPSILON = 1e-8
OBSERVATION_CLIP = 10.0


class RunningMoments:
    """Each column's mean and variance over all rows so far, in float64. At first, 0 and 1."""

    def __init__(self, size: int) -> None:
        self.count = allocate((), torch.float64)
        self.mean = allocate((size,), torch.float64)
        self.variance = allocate((size,), torch.float64).fill_(1)

    def update(self, table: Tensor, rows: Tensor | None = None) -> None:
        core.update_moments(self.count, self.mean, self.variance, table, rows)
        self.refresh()

    def refresh(self) -> None:
        """Brings whatever a subclass derives from the moments up to date."""

    def tensors(self) -> dict[str, Tensor]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}


class ObservationScaler(RunningMoments):
    """Networks read `shift` and `scale` in place, so observations are stored and passed raw."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.shift = allocate((size,))
        self.scale = allocate((size,)).fill_(1)

    def refresh(self) -> None:
        self.shift.copy_(self.mean)
        self.scale.copy_((self.variance + _VARIANCE_EPSILON).rsqrt())

    def apply(self, observations: Tensor) -> Tensor:
        shift, scale = (tensor.to(observations.device) for tensor in (self.shift, self.scale))
        return ((observations - shift) * scale).clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)


class ValueScaler(RunningMoments):
    """Between returns and the standardised values that the critic outputs."""

    def __init__(self) -> None:
        super().__init__(1)

    @property
    def std(self) -> float:
        return math.sqrt(self.variance.item() + _VARIANCE_EPSILON)

    def standardize(self, returns: Tensor) -> Tensor:
        return (returns - self.mean.item()) / self.std

    def restore(self, outputs: Tensor) -> Tensor:
        return outputs * self.std + self.mean.item()


@dataclass(frozen=True)
class RewardShaping:
    """Training sees clip(normalise((reward + shift) * scale))."""

    shift: float
    scale: float
    clip: float | None

    def before_normalizing(self, rewards: Tensor) -> Tensor:
        changes = self.shift != 0 or self.scale != 1
        return (rewards + self.shift) * self.scale if changes else rewards

    def after_normalizing(self, rewards: Tensor) -> Tensor:
        return rewards if self.clip is None else rewards.clamp(-self.clip, self.clip)


class RewardScaler(RunningMoments):
    """The moments of the discounted return so far, whose spread divides the rewards."""

    def __init__(self) -> None:
        super().__init__(1)

    @property
    def divisor(self) -> float:
        # Where returns barely vary, the spread alone would scale them to many thousands.
        floor = 0.1 * abs(self.mean.item())
        return max(math.sqrt(self.variance.item() + _VARIANCE_EPSILON), floor)
