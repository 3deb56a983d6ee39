"""PPO's loss as torch ops. The kernel gives the gradients with the loss; backward scales them."""

from typing import Any

import torch
from torch import Tensor

from fastrl._compiled import core
from fastrl._errors import FastRLError
from fastrl.ops._arguments import STAT_NAMES, PpoArguments
from fastrl.ops._library import LIBRARY, define, dense, has_kernel, is_unobserved
from fastrl.ops._ppo_signatures import PpoLosses
from fastrl.ops._torch_loss import torch_ppo_loss

_OUTPUT_COUNT = 3  # policy, log_std and values lead the arguments.
_TENSOR_COUNT = PpoArguments._fields.index("clip_range")


def ppo_loss(arguments: PpoArguments) -> tuple[Tensor, Tensor]:
    """The loss and the vector of statistics, for arguments that are already checked."""
    leading = arguments.values if arguments.policy is None else arguments.policy
    assert leading is not None
    if not has_kernel(leading):
        return torch_ppo_loss(arguments)
    if is_unobserved(*arguments[:_TENSOR_COUNT]):
        loss, stats = _DirectLoss.apply(*arguments[:_OUTPUT_COUNT], arguments)
    else:
        loss, stats, *_ = _fused_op(*arguments)
    return loss, stats


def bind_batch(a: PpoArguments, action_size: int, *, gaussian: bool) -> core.PpoBatch:
    """The recorded side of the loss, which must be contiguous. The network's side is not read."""
    return core.PpoBatch(
        action_size,
        gaussian,
        a.actions,
        a.old_log_probs,
        a.advantages,
        a.returns,
        a.old_values,
        a.action_masks,
        a.weights,
        a.clip_range,
        a.clip_range_vf or 0.0,
        a.vf_coef,
        a.ent_coef,
        a.normalize_advantage,
    )


def _empty_results(*given: Any) -> tuple[Tensor, ...]:
    """Loss, statistics, and a gradient for each network output; an absent one's is empty."""
    leading = given[2] if given[0] is None else given[0]
    shapes = [(0,) if output is None else output.shape for output in given[:_OUTPUT_COUNT]]
    return tuple(leading.new_empty(shape) for shape in [(), (len(STAT_NAMES),), *shapes])


def _run_fused(*given: Any) -> tuple[Tensor, ...]:
    a = PpoArguments._make([dense(x) if isinstance(x, Tensor) else x for x in given])
    results = loss, stats, d_policy, d_log_std, d_values = _empty_results(*given)
    action_size = 0 if a.policy is None else a.policy.shape[-1]
    batch = bind_batch(a, action_size, gaussian=a.log_std is not None)
    threads = torch.get_num_threads()
    batch.loss(a.policy, a.log_std, a.values, d_policy, d_log_std, d_values, loss, stats, threads)
    return results


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, d_loss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise FastRLError(
            "the compiled PPO loss has no second derivative: with create_graph=True,"
            " use its twin in fastrl.ops.reference"
        )
    gradients = [
        gradient * d_loss if needed and d_loss is not None else None
        for gradient, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    ]
    return *gradients, *[None] * (len(ctx.needs_input_grad) - _OUTPUT_COUNT)


class _DirectLoss(torch.autograd.Function):
    """The op `_ppo_loss` without the dispatcher, and with fewer tensors for autograd to track."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, Tensor]:
        loss, stats, *gradients = _run_fused(*given[-1])
        ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        return loss, stats

    backward = staticmethod(_scale_gradients)  # type: ignore[assignment]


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

_losses = PpoLosses(ppo_loss)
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
