"""PPO's loss as torch ops. The kernel computes the gradients too, and backward scales them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core
from fastrl.ops._checks import OUTPUT_COUNT, STAT_NAMES, PpoArguments, checked_ppo_arguments
from fastrl.ops._device import Gpu, Kernel, gpu_holding
from fastrl.ops._library import (
    KERNEL_DTYPES,
    LIBRARY,
    decompose_under_transforms,
    define,
    dense,
    has_kernel,
    is_batched_gradient,
    is_plain_eager_call,
    is_transformed,
)
from fastrl.ops._ppo_reference import PpoLosses, torch_ppo_loss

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
    """Returns the loss, the statistics and the gradients, by autograd.

    With `d_loss`, the gradients can be differentiated again.
    """
    outputs = [
        x if x is not None and x.requires_grad else None for x in (a.policy, a.log_std, a.values)
    ]
    loss, stats = torch_ppo_loss(a, segments)
    wanted = [x for x in outputs if x is not None]
    found = iter(torch.autograd.grad(loss, wanted, d_loss, create_graph=d_loss is not None))
    return loss.detach(), stats, [None if x is None else next(found) for x in outputs]


def _reference(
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
        # Few samples have any weight, so that each one's gradient is well above the tolerance.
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


PPO_LOSS = Kernel("the PPO loss", _launch, _reference, _examples)
"""Takes `(dense PpoArguments, segments, value_size)`. Returns the loss, statistics and gradients.
"""


class _GpuLoss(torch.autograd.Function):
    """Autograd spends time on each tensor argument, so the constant ones are passed in a tuple."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        gpu, ctx.arguments, stats_out = given[OUTPUT_COUNT]
        loss, stats, gradients = _launch(gpu.module, gpu.stream(), ctx.arguments)
        stats_out.append(stats)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # The kernel has no second derivative.
            return *_differentiated(ctx.arguments, d_loss)[2], None
        return *(None if saved is None else saved * d_loss for saved in ctx.saved_tensors), None


def has_gpu_kernel(gpu: Gpu, leading: Tensor) -> bool:
    return leading.dtype in KERNEL_DTYPES and PPO_LOSS.is_available(gpu)


def gpu_ppo_loss(gpu: Gpu, a: PpoArguments) -> tuple[Tensor, Tensor]:
    stats: list[Tensor] = []
    apply: Callable[..., Tensor] = _GpuLoss.apply
    return apply(a.policy, a.log_std, a.values, (gpu, a, stats)), stats[0]


_TENSOR_COUNT = PpoArguments._fields.index("clip_range")
_VALUE_TERM_ALONE = PpoArguments._make([*[None] * _TENSOR_COUNT, 0.0, None, 0.0, 0.0, False])
# empty_like is the quickest of torch's ways to allocate.
_LOSS_LIKE = {t: torch.empty((), dtype=t, device="cpu") for t in (torch.float32, torch.float64)}
_STATS_LIKE = {dtype: like.new_empty(len(STAT_NAMES)) for dtype, like in _LOSS_LIKE.items()}


def ppo_loss(arguments: PpoArguments) -> tuple[Tensor, Tensor]:
    """Returns the loss and the vector of statistics, for arguments that are already checked."""
    leading, is_eager = _leading(arguments), is_plain_eager_call(*arguments[:_TENSOR_COUNT])
    if is_eager and (gpu := gpu_holding(leading)) is not None:
        if has_gpu_kernel(gpu, leading):
            return gpu_ppo_loss(gpu, dense_arguments(arguments))
        return torch_ppo_loss(arguments)
    # On a GPU, a compiler fuses the reference implementation with the surrounding ops.
    if not has_kernel(leading):
        return torch_ppo_loss(arguments)
    if is_eager:
        return _call_directly(dense_arguments(arguments), arguments.log_std is not None)
    if is_transformed():
        return torch_ppo_loss(arguments)
    loss, stats, *_ = _fused_op(*arguments)
    return loss, stats


def _check_and_evaluate(given: PpoArguments, gaussian: bool) -> tuple[Tensor, Tensor]:
    """Tries the compiled code first, since it checks the arguments far faster than Python does.

    Arguments that it refuses go through the Python checks, which convert them or explain the error.
    """
    returns: Any = given.returns
    has_targets = given.actions is not None and returns is not None
    if has_targets and is_plain_eager_call(*given[:_TENSOR_COUNT]):
        try:
            if (gpu := gpu_holding(returns)) is None:
                return _call_directly(given, gaussian)
            if gaussian == (given.log_std is not None) and has_gpu_kernel(gpu, returns):
                return gpu_ppo_loss(gpu, given)
        except (ValueError, TypeError, AttributeError, LookupError, RuntimeError):
            pass
    return ppo_loss(checked_ppo_arguments(given, gaussian=gaussian))


def bind_batch(
    a: PpoArguments,
    action_size: int,
    *,
    gaussian: bool,
    segments: Sequence[int] = (),
    value_size: int = 1,
) -> core.PpoBatch:
    """Binds the rollout's tensors, which must be contiguous. It ignores the network's outputs."""
    recorded: tuple[Any, ...] = (*a[OUTPUT_COUNT:], segments, value_size)
    return core.PpoBatch(action_size, gaussian, *recorded)


def _leading(arguments: Sequence[Any]) -> Tensor:
    leading: Tensor = arguments[2] if arguments[0] is None else arguments[0]
    return leading


def dense_arguments(given: Sequence[Any]) -> PpoArguments:
    return PpoArguments._make([dense(x) if isinstance(x, Tensor) else x for x in given])


def _batch_for(a: PpoArguments, gaussian: bool) -> core.PpoBatch:
    return bind_batch(a, 0 if a.policy is None else a.policy.shape[-1], gaussian=gaussian)


def _run_kernel(
    batch: core.PpoBatch,
    a: PpoArguments,
    gradients: Sequence[Tensor | None],
    loss: Tensor,
    stats: Tensor,
) -> None:
    d_policy, d_log_std, d_values = gradients
    threads = torch.get_num_threads()
    batch.loss(a.policy, a.log_std, a.values, d_policy, d_log_std, d_values, loss, stats, threads)


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise FastRLError(
            "the compiled PPO loss has no second derivative: with create_graph=True,"
            " use its reference implementation in fastrl.ops.reference"
        )


def _call_directly(a: PpoArguments, gaussian: bool) -> tuple[Tensor, Tensor]:
    stats = torch.empty_like(_STATS_LIKE[_leading(a).dtype])
    apply: Callable[..., Tensor] = _DirectLoss.apply
    return apply(a.policy, a.log_std, a.values, (a, gaussian, stats)), stats


class _DirectLoss(torch.autograd.Function):
    """The op `_ppo_loss` without the dispatcher, and with fewer tensors for autograd to track."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        policy, log_std, values, (arguments, gaussian, stats) = given
        gradients = (
            None if policy is None else torch.empty_like(policy),
            None if log_std is None else torch.empty_like(log_std),
            None if values is None else torch.empty_like(values),
        )
        loss = torch.empty_like(_LOSS_LIKE[stats.dtype])
        _run_kernel(_batch_for(arguments, gaussian), arguments, gradients, loss, stats)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        if is_plain_eager_call(d_loss) and not is_batched_gradient(d_loss) and d_loss.item() == 1:
            return *ctx.saved_tensors, None
        return *(None if saved is None else saved * d_loss for saved in ctx.saved_tensors), None


def _empty_results(*given: Any) -> tuple[Tensor, ...]:
    """Allocates the loss, the statistics and each output's gradient (empty if it is absent)."""
    shapes = [(0,) if output is None else output.shape for output in given[:OUTPUT_COUNT]]
    return tuple(_leading(given).new_empty(shape) for shape in [(), (len(STAT_NAMES),), *shapes])


def run_kernel(batch: core.PpoBatch, a: PpoArguments) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the loss, the statistics and the gradients, for dense outputs and a bound batch."""
    loss, stats, *gradients = _empty_results(*a)
    _run_kernel(batch, a, gradients, loss, stats)
    return loss, stats, gradients


def value_loss_with_gradient(
    values: Tensor,
    returns: Tensor,
    old_values: Tensor | None,
    clip_range: float | None,
    coefficient: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mean squared error times `coefficient`, that error, and the former's gradient.

    It uses PPO's kernels, which compute only the value loss when they are given no policy.
    """
    size = 1 if values.ndim == 1 else values.shape[1]
    given = _VALUE_TERM_ALONE._replace(
        values=dense(values),
        returns=returns,
        old_values=old_values,
        clip_range_vf=clip_range,
        vf_coef=coefficient,
    )
    if (gpu := gpu_holding(values)) is None:
        batch = bind_batch(given, 0, gaussian=False, value_size=size)
        loss, stats, gradients = run_kernel(batch, given)
    else:
        loss, stats, gradients = PPO_LOSS(gpu, given, (), size)
    return loss, stats[STAT_NAMES.index("value_loss")], gradients[-1]


def _run_fused(*given: Any) -> tuple[Tensor, ...]:
    a = dense_arguments(given)
    loss, stats, gradients = run_kernel(_batch_for(a, a.log_std is not None), a)
    return loss, stats, *gradients


def _fused_in_torch(*given: Any) -> tuple[Tensor, ...]:
    """Computes what `_run_fused` does, for a traced graph that is transformed afterwards."""
    a = PpoArguments._make(given)
    names = a._fields[:OUTPUT_COUNT]
    outputs = {name: x for name, x in zip(names, a, strict=False) if x is not None}

    def evaluate(outputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return torch_ppo_loss(a._replace(**outputs))

    gradients, (loss, stats) = torch.func.grad_and_value(evaluate, has_aux=True)(outputs)
    return loss, stats, *(gradients.get(name, loss.new_empty(0)).detach() for name in names)


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, d_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    _refuse_second_derivative()
    gradients = [
        gradient * d_loss if needed and d_loss is not None else None
        for gradient, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    ]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - OUTPUT_COUNT)


_fused_op = define(
    "_ppo_loss(Tensor? policy, Tensor? log_std, Tensor? values, Tensor? actions,"
    " Tensor? old_log_probs, Tensor? advantages, Tensor? returns, Tensor? old_values,"
    " Tensor? action_masks, Tensor? weights, float clip_range, float? clip_range_vf,"
    " float vf_coef, float ent_coef, bool normalize_advantage)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_fused,
    _empty_results,
    _fused_in_torch,
    setup_context=_save_gradients,
    backward=_scale_gradients,
)

_losses = PpoLosses(_check_and_evaluate)
ppo_loss_categorical = _losses.ppo_loss_categorical
ppo_loss_gaussian = _losses.ppo_loss_gaussian


def _define_public(function: Any, outputs: str) -> None:
    """Registers `function` as a torch op, which returns the statistics as one vector."""
    options = {
        "clip_range": "float {}=0.2",
        "vf_coef": "float {}=0.5",
        "ent_coef": "float {}=0.0",
        "normalize_advantage": "bool {}=True",
        "old_values": "Tensor? {}=None",
        "clip_range_vf": "float? {}=None",
        "action_masks": "Tensor? {}=None",
        "weights": "Tensor? {}=None",
    }
    tensors = f"{outputs} values actions old_log_probs advantages returns".split()
    parameters = [f"Tensor {name}" for name in tensors] + [v.format(k) for k, v in options.items()]

    def run(*given: Any) -> tuple[Tensor, Tensor]:
        keywords = dict(zip(options, given[len(tensors) :], strict=False))
        loss, stats = function(*given[: len(tensors)], **keywords)
        return loss, torch.stack(list(stats.values()))

    name = LIBRARY.define(f"{function.__name__}({', '.join(parameters)}) -> (Tensor, Tensor)")
    LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    decompose_under_transforms(name, run)


_define_public(ppo_loss_categorical, "logits")
_define_public(ppo_loss_gaussian, "mean log_std")
