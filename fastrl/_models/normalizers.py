"""Running statistics over all ranks, and the normalisers of observations, rewards and values."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import CPU, allocate
from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._envs.spaces import Array
from fastrl._utils.extension import core
from fastrl.ops._device import gpu_of
from fastrl.ops._moments import VARIANCE_EPSILON, refresh_scaling, update_moments
from fastrl.ops._scan import forward_cumsum

OBSERVATION_CLIP = 10.0
_NO_LIMIT = 3.4e38


class _Merge:
    """Adds the moments that each rank has put in `cleared()` to the running ones, on the host."""

    def __init__(self, running: list[Tensor], comm: Communicator) -> None:
        self._running, self._comm, size = running, comm, len(running[1])
        self._flat = running[0].new_zeros(1 + 2 * size)
        self._own = [self._flat[0], *self._flat[1:].chunk(2)]
        is_remote = gpu_of(self._flat.device) is not None
        on_host = [tensor.to(CPU, copy=is_remote) for tensor in (*running, *self._own)]
        self._copies = on_host if is_remote else []
        self._message = np.zeros(len(self._flat))
        self._compiled = core.MomentsMerge(
            on_host[:3], on_host[3:], torch.from_numpy(self._message)
        )

    def run(self) -> None:
        for copy, tensor in zip(self._copies, self._running + self._own, strict=False):
            copy.copy_(tensor)
        self._exchange()
        if self._compiled.recentre():
            self._exchange()
        self._compiled.unpack()
        for copy, tensor in zip(self._copies, self._running, strict=False):
            tensor.copy_(copy)

    def cleared(self) -> list[Tensor]:
        self._flat.zero_()
        return self._own

    def _exchange(self) -> None:
        self._compiled.pack()
        self._comm.sum(self._message)


class RunningMoments:
    """Each column's mean and variance over all ranks' samples, in float64. At first, 0 and 1."""

    def __init__(
        self, size: int, comm: Communicator = SINGLE_PROCESS, device: torch.device = CPU
    ) -> None:
        self._gpu = gpu_of(device)
        self.count = allocate((), torch.float64, device)
        self.mean = allocate((size,), torch.float64, device)
        self.variance = allocate((size,), torch.float64, device).fill_(1)
        self._moments = [self.count, self.mean, self.variance]
        self._merge = _Merge(self._moments, comm) if comm.size > 1 else None

    def update(self, samples: Tensor, rows: Tensor | None = None) -> None:
        """Adds the `rows` of a [samples, size] tensor, or all of its rows."""
        moments = self._moments if self._merge is None else self._merge.cleared()
        update_moments(moments, samples, rows)
        if self._merge is not None:
            self._merge.run()
        self.refresh()

    def clear(self) -> None:
        self.count.zero_()
        self.mean.zero_()
        self.variance.fill_(1)

    def refresh(self) -> None:
        """Brings whatever a subclass derives from the moments up to date."""


class Scaling(NamedTuple):
    """clamp((x - shift) * scale, -limit, limit). Networks read these tensors in place, so
    observations are stored and passed unnormalised.
    """

    shift: Tensor
    scale: Tensor
    limit: Tensor

    def apply(self, inputs: Tensor) -> Tensor:
        shift, scale, limit = (tensor.to(inputs.device) for tensor in self)
        return ((inputs - shift) * scale).clamp(-limit, limit)

    def copy(self) -> "Scaling":
        return Scaling(*(tensor.clone() for tensor in self))


class ObservationScaler(RunningMoments):
    """Standardises the `chosen` columns, and passes the others unchanged.

    `with_actions` is the same scaling for a critic's inputs, which end in that many `actions`.
    """

    def __init__(
        self,
        chosen: Array,
        comm: Communicator = SINGLE_PROCESS,
        device: torch.device = CPU,
        actions: int = 0,
        clip: float = OBSERVATION_CLIP,
    ) -> None:
        super().__init__(size := len(chosen), comm, device)
        self.chosen = torch.from_numpy(chosen).to(device)
        whole = [allocate((size + actions,), device=device).fill_(x) for x in (0, 1, _NO_LIMIT)]
        self.scaling, self.with_actions = Scaling(*(x[:size] for x in whole)), Scaling(*whole)
        self.scaling.limit.masked_fill_(self.chosen, min(clip, _NO_LIMIT))

    def refresh(self) -> None:
        refresh_scaling(self.mean, self.variance, self.chosen, *self.scaling[:2])


class _ReturnMoments(RunningMoments):
    """The moments of returns. On a GPU they stay tensors, so that using them does not wait."""

    def __init__(self, comm: Communicator, device: torch.device, components: int = 1) -> None:
        super().__init__(components, comm, device)

    def _mean_and_std(self, like: Tensor) -> tuple[Any, Any]:
        device = like.device
        if len(self.mean) > 1:
            return self.mean.to(like), (self.variance + VARIANCE_EPSILON).sqrt().to(like)
        if self._gpu is None:
            return self.mean.item(), math.sqrt(self.variance.item() + VARIANCE_EPSILON)
        return self.mean[0].to(device), (self.variance[0] + VARIANCE_EPSILON).sqrt().to(device)


class ValueScaler(_ReturnMoments):
    """Converts between returns and the standardised values that the critic outputs."""

    def standardize(self, returns: Tensor) -> Tensor:
        mean, std = self._mean_and_std(returns)
        return torch.div(returns - mean, std)

    def restore(self, outputs: Tensor) -> Tensor:
        mean, std = self._mean_and_std(outputs)
        return torch.add(outputs * std, mean)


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


class RewardScaler(_ReturnMoments):
    """Divides rewards by the standard deviation of the episodes' running discounted returns."""

    def observe(
        self, rewards: Tensor, ended: Tensor, rows: Tensor, gamma: float, earlier: Tensor | None
    ) -> Tensor:
        """Updates the moments from steps of [T, N]. `earlier` is each episode's discounted sum
        before those steps, and the result is its sum after them.
        """
        terms = rewards.double()
        if earlier is not None:
            terms[0] += gamma * earlier.to(terms.device)
        discounted = forward_cumsum(terms, gamma, ended)
        self.update(discounted.view(-1, 1), rows)
        return discounted[-1].masked_fill(ended[-1], 0)

    def divisor_for(self, rewards: Tensor) -> Any:
        mean, std = self._mean_and_std(rewards)
        # Where returns barely vary, the standard deviation alone would scale them to many
        # thousands.
        return (max if self._gpu is None else torch.maximum)(std, 0.1 * abs(mean))


class MinibatchStandardizer:
    """Standardises a field in place, by each minibatch's mean and deviation over all ranks.

    The sums must pass through the host anyway, so a GPU's field is standardised on the host.
    """

    def __init__(self, field: Tensor, order: Tensor, bounds: list[int], comm: Communicator) -> None:
        self._field, self._order, self._comm = field, order, comm
        self._is_remote = gpu_of(field.device) is not None
        self._original = field.to(CPU, copy=True)
        self._host_field, self._host_order = (
            t.to(CPU, copy=self._is_remote) for t in (field, order)
        )
        self._sums = np.zeros((len(bounds) - 1, 4))
        self._compiled = core.MinibatchStandardizer(
            self._original, self._host_order, bounds, torch.from_numpy(self._sums), self._host_field
        )

    def apply(self) -> None:
        """Standardises every minibatch of the current order, with one all-reduce for them all."""
        if self._is_remote:
            self._host_order.copy_(self._order)
        self._compiled.add_up()
        self._comm.sum(self._sums)
        self._compiled.standardize()
        if self._is_remote:
            self._field.copy_(self._host_field)

    def close(self) -> None:
        """Restores the field's original values."""
        self._field.copy_(self._original)
