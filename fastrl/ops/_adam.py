"""Gradient clipping and Adam's step, with the KL early stop and the adaptive learning rate.

The state of those rules, and the sums of the statistics, live in a `control` tensor, so that a GPU
decides each step without the host. csrc/ops/adam/step_control.h defines its layout.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._utils.extension import core
from fastrl.ops._device import Kernel, gpu_holding

Stats = Sequence[float] | Tensor
"""A minibatch's mean statistics: floats on the CPU, and a float32 tensor on a GPU."""

MOST_STATS = 8
_APPROX_KL = 4
_NORM_EPSILON = 1e-6
RATE_FACTOR, LOWEST_RATE, HIGHEST_RATE = 1.5, 1e-6, 1e-2


class Control(NamedTuple):
    """The entries of a control tensor. The sums of the statistics follow them."""

    learning_rate: Any
    max_norm: Any = math.inf
    weight_decay: Any = 0.0
    kl_limit: Any = math.inf
    desired_kl: Any = -1.0
    """The learning rate adapts to keep the KL divergence near this, unless it is negative."""
    adapts_per_epoch: Any = 0.0
    stopped: Any = 0.0
    minibatches: Any = 0.0
    steps: Any = 0.0
    norm_sum: Any = 0.0
    epoch_kl_sum: Any = 0.0
    epoch_minibatches: Any = 0.0


FIRST_STAT = len(Control._fields)


class AdamTensors(NamedTuple):
    """Adam's state. Each tensor has a leading axis for the members of a population."""

    parameters: Tensor
    means: Tensor
    squares: Tensor
    step_counts: Tensor
    controls: Tensor


AdamNumbers = tuple[float, float, float, bool]
"""beta1, beta2, epsilon, and whether the moments' bias is corrected."""


def bind_adam(
    tensors: AdamTensors, numbers: AdamNumbers, gradients: Tensor, threads: int
) -> Callable[[Any, bool], bool | None]:
    """Returns `step(stats, ends_epoch)`, to call with each minibatch's `Stats`.

    On the CPU, `step` returns whether it updated the parameters. On a GPU it returns None, since
    finding out would wait for the device.
    """
    gpu = gpu_holding(gradients)
    if gpu is None:
        return core.Adam(tensors, numbers, gradients, threads).step
    if not ADAM.is_available(gpu):
        return lambda stats, ends_epoch: _reference(tensors, numbers, gradients, stats, ends_epoch)
    compiled = _bind_kernel(gpu.module, tensors, numbers, gradients)
    return lambda stats, ends_epoch: compiled.step(stats, ends_epoch, gpu.stream())


def _bind_kernel(module: Any, tensors: Any, numbers: AdamNumbers, gradients: Tensor) -> Any:
    scratch = gradients.new_empty(module.SCRATCH_SIZE, dtype=torch.float64)
    return module.Adam(tensors, numbers, gradients, scratch)


def _launch(module: Any, stream: int, *arguments: Any) -> None:
    *bound, stats, ends_epoch = arguments
    _bind_kernel(module, *bound).step(stats, ends_epoch, stream)


def _adapt_rate(control: Control, kl: Tensor, is_due: Tensor) -> None:
    rate, desired = control.learning_rate, control.desired_kl
    adapted = torch.where(kl < desired / 2, rate * RATE_FACTOR, rate)
    adapted = torch.where(kl > desired * 2, rate / RATE_FACTOR, adapted)
    rate.copy_(adapted.clamp(LOWEST_RATE, HIGHEST_RATE).where(is_due, rate))


def _reference(
    tensors: Sequence[Tensor],
    numbers: AdamNumbers,
    gradients: Tensor,
    stats: Tensor | None,
    ends_epoch: bool,
) -> None:
    parameters, means, squares, step_count, entries = (tensor[0] for tensor in tensors)
    beta1, beta2, epsilon, corrects_bias = numbers
    control, stat_sums = Control(*entries[:FIRST_STAT]), entries[FIRST_STAT:]
    padded = torch.zeros_like(stat_sums)
    if stats is not None:
        padded[: len(stats)] = stats
    kl, norm = padded[_APPROX_KL], torch.linalg.vector_norm(gradients, dtype=torch.float64)

    is_running = control.stopped == 0
    is_within_limit = is_running & ~(kl > control.kl_limit)
    takes_step = is_within_limit & norm.isfinite()
    control.minibatches.add_(is_running)
    stat_sums += padded.where(is_running, 0)
    control.norm_sum.add_(norm.where(is_within_limit, 0))
    control.stopped.copy_(~takes_step)
    control.steps.add_(takes_step)
    step_count += takes_step

    adapts = takes_step & (control.desired_kl >= 0)
    _adapt_rate(control, kl, adapts & (control.adapts_per_epoch == 0))
    clipped = gradients * (control.max_norm / (norm + _NORM_EPSILON)).clamp(max=1)
    mean, square = means.lerp(clipped, 1 - beta1), squares.lerp(clipped.square(), 1 - beta2)
    first, second = (1 - corrects_bias * beta ** step_count.double() for beta in (beta1, beta2))
    direction = mean / first / ((square / second).sqrt() + epsilon)
    change = control.learning_rate * (control.weight_decay * parameters + direction)
    for old, new in ((means, mean), (squares, square), (parameters, parameters - change)):
        old.copy_(new.where(takes_step, old))

    adapts_later = adapts & (control.adapts_per_epoch != 0)
    control.epoch_kl_sum.add_(kl.where(adapts_later, 0))
    control.epoch_minibatches.add_(adapts_later)
    if ends_epoch:
        _adapt_rate(control, control.epoch_kl_sum / control.epoch_minibatches, adapts_later)
        control.epoch_kl_sum.masked_fill_(adapts_later, 0)
        control.epoch_minibatches.masked_fill_(adapts_later, 0)


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    *state, gradients = rng.random((4, 1, 700), np.float32)
    stats, adam, rms_prop = (
        rng.random(6, np.float32),
        (0.9, 0.999, 1e-5, True),
        (0, 0.99, 1e-5, False),
    )
    for control, numbers in (
        (Control(0.1, 5.0, 0.1), adam),
        (Control(0.1, 5.0), rms_prop),
        (Control(5e-3, desired_kl=9.0), adam),
        (Control(5e-3, desired_kl=1e-9, adapts_per_epoch=1), adam),
        (Control(0.1, kl_limit=0), adam),
        (Control(0.1, stopped=1), adam),
    ):
        controls = np.array([[*control, *np.ones(MOST_STATS)]])
        yield (*state, np.array([3]), controls), numbers, gradients[0], stats, True


ADAM = Kernel("Adam", _launch, _reference, _examples)
"""Takes `(AdamTensors, AdamNumbers, gradients, stats, ends_epoch)`."""
