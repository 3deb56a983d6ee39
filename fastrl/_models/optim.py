"""Averages a gradient over the ranks, clips it and takes Adam's step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._utils.errors import RunError
from fastrl._utils.extension import core
from fastrl.ops._adam import (
    FIRST_STAT,
    MOST_STATS,
    AdamNumbers,
    AdamTensors,
    Control,
    Stats,
    bind_adam,
)
from fastrl.ops._device import bind_read_later, bind_upload, gpu_holding, gpu_of, read, read_later

ComputeGradients = Callable[[int, int], Stats]
"""Sets the gradient for the samples from `start` to `stop`, and returns their statistics."""
PendingMetrics = Callable[[], dict[str, float]]
"""Metrics that a GPU may still be computing. Calling it waits for them.

An update gathers all of these before it calls any, so that it waits only once.
"""


def as_stats(values: Tensor) -> Stats:
    """Converts statistics to the form that their device's optimiser takes."""
    return values.tolist() if gpu_holding(values) is None else values.float()


def pending_stats(names: Sequence[str], stats: Stats) -> PendingMetrics:
    if not isinstance(stats, Tensor):
        return lambda: dict(zip(names, stats, strict=True))
    values = read_later(stats)
    return lambda: dict(zip(names, values().tolist(), strict=True))


class _GradientMean:
    """Packs a gradient for the all-reduce on a GPU, as `core.GradientMean` does on the CPU."""

    def __init__(self, gradients: Tensor, message: Tensor) -> None:
        self._gradients, size = gradients, len(gradients)
        self._weighted, self._stats, self._rows = message[:size], message[size:-1], message[-1]

    def pack(self, rows: int, stats: Tensor, /) -> None:
        torch.mul(self._gradients, rows, out=self._weighted)
        if len(stats):
            torch.mul(stats, rows, out=self._stats)
        self._rows.fill_(rows)

    def unpack(self) -> Tensor:
        torch.div(self._weighted, self._rows, out=self._gradients)
        return self._stats / self._rows


def mean_over_ranks(
    compute_gradients: ComputeGradients, gradients: Tensor, stat_count: int, comm: Communicator
) -> ComputeGradients:
    """Wraps `compute_gradients` so that its gradient and statistics are means over all ranks.

    Each call makes one all-reduce, weighted by the ranks' numbers of samples. A rank may have none.
    """
    if comm.size == 1:
        return compute_gradients
    on_host = gpu_of(gradients.device) is None
    message = gradients.new_empty(len(gradients) + stat_count + 1)
    mean: Any = (core.GradientMean if on_host else _GradientMean)(gradients, message)
    sent = message.numpy() if on_host else message

    def accumulate_over_ranks(start: int, stop: int) -> Stats:
        if start < stop:
            mean.pack(stop - start, compute_gradients(start, stop))
        else:
            message.zero_()
        comm.sum_gradient(sent)
        stats: Stats = mean.unpack()
        return stats

    return accumulate_over_ranks


_BETAS = (0.9, 0.999)
_EPSILON = 1e-5
_RMS_PROP_BETAS = (0.0, 0.99)


def adam_numbers(rms_prop_epsilon: float | None, epsilon: float) -> AdamNumbers:
    if rms_prop_epsilon is None:
        return (*_BETAS, epsilon, True)
    return (*_RMS_PROP_BETAS, rms_prop_epsilon, False)


def diverged(norm: float) -> RunError:
    return RunError(
        f"training diverged: the gradient's norm is {norm}, so this step was not taken."
        " Lower learning_rate, or scale large inputs with normalize_obs or normalize_reward"
    )


class StepRule(NamedTuple):
    """How an optimiser steps during one update."""

    learning_rate: float
    max_grad_norm: float = math.inf
    weight_decay: float = 0.0
    kl_limit: float = math.inf
    """A minibatch with a larger `approx_kl` takes no step, and ends the update."""
    desired_kl: float | None = None
    """The learning rate adapts to keep `approx_kl` near this."""
    adapts_per_epoch: bool = False


class Adam:
    """Adam with decoupled weight decay, on the CPU or on a GPU. The caller fills `gradients`.

    With `rms_prop_epsilon` it is RMSprop: Adam without momentum or bias correction.
    """

    def __init__(
        self,
        parameters: Tensor,
        gradients: Tensor,
        threads: int,
        comm: Communicator = SINGLE_PROCESS,
        rms_prop_epsilon: float | None = None,
        epsilon: float = _EPSILON,
    ) -> None:
        self.comm = comm
        self.means, self.squares = torch.zeros_like(parameters), torch.zeros_like(parameters)
        self.steps = parameters.new_zeros((), dtype=torch.int64)
        self._control = parameters.new_zeros(FIRST_STAT + MOST_STATS, dtype=torch.float64)
        self._entries = Control(*self._control[:FIRST_STAT])
        self._write_control = bind_upload(self._control)
        self._read_control = bind_read_later(self._control)
        self._write_rates = bind_upload(self._control[:3])
        own = (parameters, self.means, self.squares, self.steps, self._control)
        self.tensors = AdamTensors(*(tensor[None] for tensor in own))
        self.numbers = adam_numbers(rms_prop_epsilon, epsilon)
        self._step = bind_adam(self.tensors, self.numbers, gradients, threads)
        self.begin(StepRule(0.0))

    def begin(self, rule: StepRule) -> None:
        """Starts an update: the statistics are cleared, and any stop is lifted."""
        self._rule = rule
        rate, max_norm, weight_decay, kl_limit, desired_kl, per_epoch = rule
        if desired_kl is None:
            desired_kl = -1
        control = Control(rate, max_norm, weight_decay, kl_limit, desired_kl, per_epoch)
        self._write_control([*control, *[0.0] * MOST_STATS])

    def set_rates(self, rule: StepRule) -> None:
        """Changes the learning rate, the largest norm and the weight decay within an update."""
        if rule != self._rule:
            self._rule = rule
            self._write_rates(rule[:3])

    def step(self, stats: Stats, ends_epoch: bool = False) -> bool:
        """Records a minibatch's statistics, and steps. Returns whether the update goes on.

        After a stop, a GPU skips the steps by itself, so its caller may go on without waiting.
        """
        took_step = self._step(stats, ends_epoch)
        if took_step is None:
            return not self.must_leave()
        if not took_step:
            _require_finite(float(self._entries.norm_sum))
        return took_step

    def must_leave(self) -> bool:
        """Whether a GPU has stopped its update, and must leave the loop with the other ranks.

        A rank on a CPU leaves at once. Reading the flag costs little, since ranks wait at every
        step anyway.
        """
        return self.comm.size > 1 and self.has_reached_kl_limit()

    def has_reached_kl_limit(self) -> bool:
        """It waits for a GPU, but only if the rule has a limit."""
        return self._rule.kl_limit < math.inf and bool(read(self._entries.stopped))

    @property
    def stopped(self) -> Tensor:
        """1 if the update has stopped, and otherwise 0."""
        return self._entries.stopped  # type: ignore[no-any-return]

    def metrics(self, stat_names: Sequence[str]) -> PendingMetrics:
        """The means of the statistics since `begin`, the step count, and the latest learning rate.

        The means include a minibatch that stopped the update, and are left out if there was no
        minibatch. Reading the metrics raises if a gradient was not finite.
        """
        entries = self._read_control()
        return lambda: control_metrics(entries().tolist(), stat_names)


def control_metrics(values: Sequence[float], stat_names: Sequence[str]) -> dict[str, float]:
    """`Adam.metrics`, from the values of a control tensor."""
    control, sums = Control(*values[:FIRST_STAT]), values[FIRST_STAT:]
    _require_finite(control.norm_sum)
    means = {}
    if control.minibatches:
        means = {n: s / control.minibatches for n, s in zip(stat_names, sums, strict=False)}
        means["grad_norm"] = control.norm_sum / max(control.steps, 1)
    return means | {"gradient_steps": int(control.steps), "learning_rate": control.learning_rate}


def _require_finite(norm: float) -> None:
    if not math.isfinite(norm):
        raise diverged(norm)
