"""PPO's loss on a GPU. Nothing here reads a value, so nothing waits for the device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._gpu.device import Gpu, Kernel
from fastrl.ops._arguments import OUTPUT_COUNT, STAT_NAMES, PpoArguments
from fastrl.ops._library import KERNEL_DTYPES
from fastrl.ops._torch_loss import torch_ppo_loss

Gradients = Sequence[Tensor | None]


def _launch(
    module: Any,
    stream: int,
    given: Sequence[Any],
    segments: Sequence[int] = (),
    value_size: int = 1,
) -> tuple[Tensor, Tensor, Gradients]:
    policy, log_std, values, *recorded = given
    leading = values if policy is None else policy
    gradients = [
        None if like is None else torch.empty_like(like) for like in (policy, None, values)
    ]
    if log_std is not None:
        gradients[1] = policy.new_empty((len(policy), log_std.shape[-1]))
    loss, stats = leading.new_empty(()), leading.new_empty(len(STAT_NAMES))
    scratch = leading.new_empty(module.SCRATCH_SIZE, dtype=torch.float64)
    size = 0 if policy is None else policy.shape[1]
    batch = module.PpoBatch(size, log_std is not None, *recorded, segments, value_size)
    batch.loss(policy, log_std, values, *gradients, loss, stats, scratch, stream)
    if log_std is not None and log_std.ndim == 1:
        gradients[1] = torch.sum(gradients[1], 0)  # type: ignore[arg-type]
    return loss, stats, gradients


def _differentiated(
    a: PpoArguments, d_loss: Tensor | None = None, segments: Sequence[int] = ()
) -> tuple[Tensor, Tensor, Gradients]:
    """By autograd. With `d_loss`, the gradients can be differentiated again."""
    outputs = [
        x if x is not None and x.requires_grad else None for x in (a.policy, a.log_std, a.values)
    ]
    loss, stats = torch_ppo_loss(a, segments)
    wanted = [x for x in outputs if x is not None]
    found = iter(torch.autograd.grad(loss, wanted, d_loss, create_graph=d_loss is not None))
    return loss.detach(), stats, [None if x is None else next(found) for x in outputs]


def _twin(
    given: Sequence[Any], segments: Sequence[int] = (), value_size: int = 1
) -> tuple[Tensor, Tensor, Gradients]:
    leaves = [None if x is None else x.detach().requires_grad_() for x in given[:OUTPUT_COUNT]]
    with torch.enable_grad():
        return _differentiated(PpoArguments._make([*leaves, *given[OUTPUT_COUNT:]]), None, segments)


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    rows, coefficients = 300, (0.2, 0.3, 0.5, 0.1, True)
    for dtype in (np.float32, np.float64):
        policy, noise = rng.standard_normal((2, rows, 3)).astype(dtype)
        values, old_log_probs, *targets = rng.standard_normal((5, rows)).astype(dtype)
        # Few rows count, so that each one's gradient is well above the check's tolerance.
        weights = (rng.random(rows) < 0.1).astype(dtype)
        classes, masks = rng.integers(2, size=rows), rng.random((rows, 3)) < [1, 1, 0.5]
        recorded = (old_log_probs - 2, *targets)
        yield ((policy, None, values, classes, *recorded, masks, weights, *coefficients),)
        yield (
            (policy, noise[0] / 4, values, policy + noise, *recorded, None, None, *coefficients),
        )
        mixed = np.stack([classes, policy[:, 2] + noise[:, 2]], 1).astype(dtype)
        outputs, vectors = (policy, noise[0, :1] / 4, noise), (noise[::-1].copy(), policy)
        yield (*outputs, mixed, *recorded[:2], *vectors, None, weights, *coefficients), (2,), 3


PPO_LOSS = Kernel("the PPO loss", _launch, _twin, _examples)
"""(dense PpoArguments, segments, value_size) gives the loss, the statistics and the gradients."""


class _Loss(torch.autograd.Function):
    """Autograd charges for each tensor that it is shown, so the others go around it."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        gpu, ctx.arguments, beside = given[OUTPUT_COUNT]
        loss, stats, gradients = _launch(gpu.module, gpu.stream(), ctx.arguments)
        beside.append(stats)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # The kernel has no second derivative.
            return *_differentiated(ctx.arguments, d_loss)[2], None
        return *(None if saved is None else saved * d_loss for saved in ctx.saved_tensors), None


def has_gpu_kernel(gpu: Gpu, leading: Tensor) -> bool:
    return leading.dtype in KERNEL_DTYPES and PPO_LOSS.serves(gpu)


def gpu_ppo_loss(gpu: Gpu, a: PpoArguments) -> tuple[Tensor, Tensor]:
    stats: list[Tensor] = []
    apply: Callable[..., Tensor] = _Loss.apply
    return apply(a.policy, a.log_std, a.values, (gpu, a, stats)), stats[0]
