"""Statistics over all ranks, and what is scaled by them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastrl._comm.base import ALONE, Communicator
from fastrl._compiled import core
from fastrl._spaces import Array
from fastrl._storage import allocate

_VARIANCE_EPSILON = 1e-8
OBSERVATION_CLIP = 10.0


class RunningMoments:
    """Each column's mean and variance over all ranks' rows so far, in float64. At first 0 and 1."""

    def __init__(self, size: int, comm: Communicator = ALONE) -> None:
        self._comm = comm
        self.count = allocate((), torch.float64)
        self.mean = allocate((size,), torch.float64)
        self.variance = allocate((size,), torch.float64).fill_(1)

    def update(self, table: Tensor, rows: Tensor | None = None) -> None:
        if self._comm.size == 1:
            core.update_moments(self.count, self.mean, self.variance, table, rows)
        else:
            count, mean, variance = map(torch.zeros_like, (self.count, self.mean, self.variance))
            core.update_moments(count, mean, variance, table, rows)
            self._merge_ranks(count.item(), mean.numpy(), variance.numpy())
        self.refresh()

    def _merge_ranks(self, rows: float, own_mean: Array, own_variance: Array) -> None:
        """Two sums: the spread is measured from the new mean, so no offset can swamp it."""
        seen, mean, variance = self.count.item(), self.mean.numpy(), self.variance.numpy()
        sums = np.append(rows * (own_mean - mean), rows)
        self._comm.sum(sums)
        if sums[-1] == 0:
            return
        total = seen + sums[-1]
        shift = sums[:-1] / total
        squares = rows * (own_variance + (own_mean - mean - shift) ** 2)
        self._comm.sum(squares)
        variance[:] = (seen * (variance + shift**2) + squares) / total
        mean += shift
        self.count.fill_(total)

    def refresh(self) -> None:
        """Brings whatever a subclass derives from the moments up to date."""

    def tensors(self) -> dict[str, Tensor]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}


class ObservationScaler(RunningMoments):
    """Networks read `shift` and `scale` in place, so observations are stored and passed raw."""

    def __init__(self, size: int, comm: Communicator = ALONE) -> None:
        super().__init__(size, comm)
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

    def __init__(self, comm: Communicator) -> None:
        super().__init__(1, comm)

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

    def __init__(self, comm: Communicator) -> None:
        super().__init__(1, comm)

    @property
    def divisor(self) -> float:
        # Where returns barely vary, the spread alone would scale them to many thousands.
        floor = 0.1 * abs(self.mean.item())
        return max(math.sqrt(self.variance.item() + _VARIANCE_EPSILON), floor)


class MinibatchStandardizer:
    """Standardises a field in place, by each minibatch's mean and deviation over all ranks."""

    def __init__(self, field: Tensor, order: Tensor, bounds: list[int], comm: Communicator) -> None:
        self._field, self._original, self._comm = field, field.clone(), comm
        self._sums = np.zeros((len(bounds) - 1, 4))
        sums = torch.from_numpy(self._sums)
        self._compiled = core.MinibatchStandardizer(self._original, order, bounds, sums, field)

    def apply(self) -> None:
        """For the order as it now stands, in one exchange."""
        self._compiled.add_up()
        self._comm.sum(self._sums)
        self._compiled.standardize()

    def close(self) -> None:
        self._field.copy_(self._original)
