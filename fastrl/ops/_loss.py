"""PPO's loss as torch ops. The kernel gives the gradients with the loss; backward scales them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrl._compiled import core
from fastrl._errors import FastRLError
from fastrl._gpu.device import gpu_holding
from fastrl.ops._arguments import OUTPUT_COUNT, STAT_NAMES, PpoArguments, checked_ppo_arguments
from fastrl.ops._gpu_loss import gpu_ppo_loss, has_gpu_kernel
from fastrl.ops._library import LIBRARY, define, dense, has_kernel, is_unobserved
from fastrl.ops._ppo_signatures import PpoLosses
from fastrl.ops._torch_loss import torch_ppo_loss

_TENSOR_COUNT = PpoArguments._fields.index("clip_range")
# empty_like is the quickest of torch's ways to allocate.
_LOSS_LIKE = {t: torch.empty((), dtype=t, device="cpu") for t in (torch.float32, torch.float64)}
_STATS_LIKE = {dtype: like.new_empty(len(STAT_NAMES)) for dtype, like in _LOSS_LIKE.items()}


def ppo_loss(arguments: PpoArguments) -> tuple[Tensor, Tensor]:
    """The loss and the vector of statistics, for arguments that are already checked."""
    leading, unobserved = _leading(arguments), is_unobserved(*arguments[:_TENSOR_COUNT])
    if unobserved and (gpu := gpu_holding(leading)) is not None:
        if has_gpu_kernel(gpu, leading):
            return gpu_ppo_loss(gpu, dense_arguments(arguments))
        return torch_ppo_loss(arguments)
    if not has_kernel(leading):  # On a GPU, a compiler fuses the twin with its neighbours.
        return torch_ppo_loss(arguments)
    if unobserved:
        return _call_directly(dense_arguments(arguments), arguments.log_std is not None)
    loss, stats, *_ = _fused_op(*arguments)
    return loss, stats


def _check_and_evaluate(given: PpoArguments, gaussian: bool) -> tuple[Tensor, Tensor]:
    """The core checks too, and far faster, so it is asked first.

    What it refuses goes the long way, to be converted or to get a fuller message.
    """
    returns: Any = given.returns
    is_whole = given.actions is not None and returns is not None
    if is_whole and is_unobserved(*given[:_TENSOR_COUNT]):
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
    """The recorded side of the loss, which must be contiguous. The network's side is not read."""
    recorded: tuple[Any, ...] = (*a[OUTPUT_COUNT:], segments, value_size)
    return core.PpoBatch(action_size, gaussian, *recorded)


def _leading(arguments: Sequence[Any]) -> Tensor:
    leading: Tensor = arguments[2] if arguments[0] is None else arguments[0]
    return leading


def dense_arguments(given: Sequence[Any]) -> PpoArguments:
    return PpoArguments._make([dense(x) if isinstance(x, Tensor) else x for x in given])


def _own_batch(a: PpoArguments, gaussian: bool) -> core.PpoBatch:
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
            " use its twin in fastrl.ops.reference"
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
        _run_kernel(_own_batch(arguments, gaussian), arguments, gradients, loss, stats)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        if is_unobserved(d_loss) and d_loss.item() == 1:
            return *ctx.saved_tensors, None
        return *(None if saved is None else saved * d_loss for saved in ctx.saved_tensors), None


def _empty_results(*given: Any) -> tuple[Tensor, ...]:
    """Loss, statistics, and a gradient for each network output; an absent one's is empty."""
    shapes = [(0,) if output is None else output.shape for output in given[:OUTPUT_COUNT]]
    return tuple(_leading(given).new_empty(shape) for shape in [(), (len(STAT_NAMES),), *shapes])


def run_kernel(batch: core.PpoBatch, a: PpoArguments) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The loss, the statistics and the gradients, for dense outputs and their bound batch."""
    loss, stats, *gradients = _empty_results(*a)
    _run_kernel(batch, a, gradients, loss, stats)
    return loss, stats, gradients


def _run_fused(*given: Any) -> tuple[Tensor, ...]:
    a = dense_arguments(given)
    loss, stats, gradients = run_kernel(_own_batch(a, a.log_std is not None), a)
    return loss, stats, *gradients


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
    setup_context=_save_gradients,
    backward=_scale_gradients,
)

_losses = PpoLosses(_check_and_evaluate)
ppo_loss_categorical = _losses.ppo_loss_categorical
ppo_loss_gaussian = _losses.ppo_loss_gaussian


def _define_public(function: Any, outputs: str) -> None:
    """The op takes the function's arguments, and returns the statistics as one vector."""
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


_define_public(ppo_loss_categorical, "logits")
_define_public(ppo_loss_gaussian, "mean log_std")
