"""Discounted sums and GAE as torch ops."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._utils.extension import core
from fastrl.ops import reference
from fastrl.ops._checks import broadcast_flags, check_discount_cumsum, check_gae
from fastrl.ops._device import Kernel, gpu_holding
from fastrl.ops._library import (
    KERNEL_DTYPES,
    define,
    dense,
    is_batched_gradient,
    is_plain_eager_call,
    is_transformed,
    needs_gradient,
)


def _rollouts(rng: np.random.Generator) -> Iterator[tuple[Any, Any]]:
    for shape in ((11, 150), (140, 3)):
        for dtype in (np.float32, np.float64):
            yield rng.standard_normal((5, *shape)).astype(dtype), rng.random((2, *shape)) < 0.05


def _sum_into(x: Any, gamma: float, dones: Any, out: Any) -> None:
    out.copy_(reference.discount_cumsum(x, gamma, dones))


def _gae_into(*arguments: Any) -> None:
    inputs: tuple[Any, ...] = (*arguments[:-2], arguments[-2:])
    reference.gae(*inputs)


def _weighted_sum_into(x: Any, factors: Any, out: Any) -> None:
    out.copy_(x)
    for t in reversed(range(len(x) - 1)):
        out[t].addcmul_(factors[t], out[t + 1])


DISCOUNT_CUMSUM = Kernel(
    "discount_cumsum",
    lambda module, stream, *arguments: module.discount_cumsum(*arguments, stream),
    _sum_into,
    lambda rng: ((x[0], 0.9, flags[0], x[1]) for x, flags in _rollouts(rng)),
)
GAE = Kernel(
    "gae",
    lambda module, stream, *arguments: module.gae(*arguments, stream),
    _gae_into,
    lambda rng: ((*x[:3], *flags, 0.99, 0.9, *x[3:]) for x, flags in _rollouts(rng)),
)
WEIGHTED_CUMSUM = Kernel(
    "weighted_cumsum",
    lambda module, stream, *arguments: module.weighted_cumsum(*arguments, stream),
    _weighted_sum_into,
    lambda rng: ((x[0], np.tanh(x[1]), x[2]) for x, _ in _rollouts(rng) if x.dtype == np.float32),
)


_GAE_TENSORS = (
    "Tensor rewards, Tensor values, Tensor next_values, Tensor terminated, Tensor truncated"
)


def discount_cumsum(x: Tensor, gamma: float, dones: Tensor | None = None) -> Tensor:
    """Computes the discounted sum of `x` from each step to the end of its episode.

        y[t] = x[t] + gamma * y[t + 1] * (not dones[t])

    The result is differentiable with respect to `x`.

    Args:
        x: a time-major tensor of shape `[T]`, `[T, N]` or `[T, N, V]`, for `T` steps, `N`
            environment instances and `V` reward components.
        gamma: the discount factor, from 0 to 1.
        dones: non-zero where a step is the last of its episode. It has the shape of `x`, but may
            be `[T, N]` if `x` is `[T, N, V]`.

    Returns:
        `y`, with the shape and the dtype of `x`.
    """
    check_discount_cumsum(x, gamma, dones)
    if is_plain_eager_call(x, dones) and not needs_gradient(x):
        return _compute_discount_cumsum(x, gamma, dones)
    if is_transformed():
        return reference.discount_cumsum(x, gamma, dones)
    sums: Tensor = _discount_cumsum_op(x, gamma, dones)
    return sums


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes generalised advantage estimates (Schulman et al. 2016) and value targets.

        done[t]       = terminated[t] or truncated[t]
        delta[t]      = rewards[t] + gamma * next_values[t] * (not terminated[t]) - values[t]
        advantages[t] = delta[t] + gamma * gae_lambda * advantages[t + 1] * (not done[t])
        returns[t]    = advantages[t] + values[t]

    The results are differentiable with respect to `rewards`, `values` and `next_values`, unless you
    pass `out`.

    Args:
        rewards: a time-major tensor of shape `[T]`, `[T, N]` or `[T, N, V]`. The other tensors
            have the same shape, but the two flags may be `[T, N]` if it is `[T, N, V]`.
        values: the value of the observation that each step started from.
        next_values: the value of the observation that each step produced, before any reset.
        terminated: non-zero where the task ended the episode, so that there is no bootstrap.
        truncated: non-zero where a time limit ended it. The step bootstraps from `next_values`.
        gamma: the discount factor, from 0 to 1.
        gae_lambda: GAE's lambda, from 0 (one-step TD errors) to 1 (Monte Carlo returns).
        out: two tensors to write the results into. They must share no memory with the inputs.

    Returns:
        `(advantages, returns)`, each with the shape and the dtype of `rewards`.
    """
    inputs = (rewards, values, next_values, terminated, truncated, gamma, gae_lambda)
    check_gae(*inputs, out)
    if is_plain_eager_call(*inputs[:5], *(out or ())) and not needs_gradient(*inputs[:3]):
        return unchecked_gae(*inputs, out)
    if is_transformed():
        return reference.gae(*inputs, out)
    if out is None:
        results: tuple[Tensor, Tensor] = _gae_op(*inputs)
        return results
    _gae_into_op(*inputs, *out)
    return out[0], out[1]


def forward_cumsum(x: Tensor, gamma: float, dones: Tensor | None) -> Tensor:
    """The adjoint of `discount_cumsum`: y[t] = x[t] + gamma * y[t - 1] * (not dones[t - 1])."""
    starts = None if dones is None else dones.roll(1, 0).flip(0)
    is_batched = not torch.compiler.is_compiling() and is_batched_gradient(x)
    backward_sum = reference.discount_cumsum if is_batched else discount_cumsum
    return backward_sum(x.flip(0), gamma, starts).flip(0)


def weighted_cumsum(x: Tensor, factors: Tensor) -> Tensor:
    """y[t] = x[t] + factors[t] * y[t + 1], for contiguous float32 tensors of one shape."""
    sums = torch.empty_like(x)
    if (gpu := gpu_holding(x)) is None:
        core.weighted_cumsum(x, factors, sums, torch.get_num_threads())
    else:
        WEIGHTED_CUMSUM(gpu, x, factors, sums)
    return sums


def _compiled_for(tensor: Tensor, kernel: Kernel) -> tuple[Any, int] | None:
    """Returns the compiled module for `tensor`, and its scans' last argument, or None.

    That argument is the number of threads on the CPU, and the stream on a GPU.
    """
    if tensor.dtype not in KERNEL_DTYPES:
        return None
    if (gpu := gpu_holding(tensor)) is None:
        return core, torch.get_num_threads()
    return (gpu.module, gpu.stream()) if kernel.is_available(gpu) else None


def _dense_flags(flags: Tensor, like: Tensor) -> Tensor:
    return dense(broadcast_flags(flags, like))


def _empty_sums(x: Tensor, gamma: float, dones: Tensor | None = None) -> Tensor:
    check_discount_cumsum(x, gamma, dones)
    return x.new_empty(x.shape)


def _compute_discount_cumsum(x: Tensor, gamma: float, dones: Tensor | None) -> Tensor:
    if (compiled := _compiled_for(x, DISCOUNT_CUMSUM)) is None:
        return reference.discount_cumsum(x, gamma, dones)
    x = dense(x)
    sums = torch.empty_like(x)
    ends = None if dones is None else _dense_flags(dones, x)
    compiled[0].discount_cumsum(x, gamma, ends, sums, compiled[1])
    return sums


def _run_discount_cumsum(x: Tensor, gamma: float, dones: Tensor | None = None) -> Tensor:
    check_discount_cumsum(x, gamma, dones)
    return _compute_discount_cumsum(x, gamma, dones)


def _save_discount_cumsum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.gamma = inputs[1]
    ctx.save_for_backward(inputs[2])


def _discount_cumsum_backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
    return forward_cumsum(d_sums, ctx.gamma, *ctx.saved_tensors), None, None


def _gae_inputs(*given: Any) -> tuple[Any, ...]:
    """Restores the trailing arguments that the dispatcher drops if they equal their defaults."""
    inputs = (*given, *(0.99, 0.95)[len(given) - 5 :])
    check_gae(*inputs)
    return inputs


def _empty_gae(*given: Any) -> tuple[Tensor, Tensor]:
    rewards = _gae_inputs(*given)[0]
    return rewards.new_empty(rewards.shape), rewards.new_empty(rewards.shape)


def unchecked_gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    gae_lambda: float,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    if (compiled := _compiled_for(rewards, GAE)) is None:
        return reference.gae(
            rewards, values, next_values, terminated, truncated, gamma, gae_lambda, out
        )
    in_place = out is not None and all(t.is_contiguous() and not t.is_neg() for t in out)
    rewards = dense(rewards)
    results = out if out and in_place else (torch.empty_like(rewards), torch.empty_like(rewards))
    compiled[0].gae(
        rewards,
        dense(values),
        dense(next_values),
        _dense_flags(terminated, rewards),
        _dense_flags(truncated, rewards),
        gamma,
        gae_lambda,
        *results,
        compiled[1],
    )
    if out is None:
        return results
    # Nothing else tells autograd that these tensors changed.
    torch.autograd.graph.increment_version(out)
    return (out[0], out[1]) if in_place else (out[0].copy_(results[0]), out[1].copy_(results[1]))


def _run_gae(*given: Any) -> tuple[Tensor, Tensor]:
    return unchecked_gae(*_gae_inputs(*given))


def _run_gae_into(*given: Any) -> None:
    arguments: tuple[Any, ...] = (*given[:-2], given[-2:])
    unchecked_gae(*arguments)


def _save_gae(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.gamma, ctx.gae_lambda = inputs[5:]
    ctx.save_for_backward(*inputs[3:5])


def _gae_backward(ctx: Any, d_advantages: Tensor, d_returns: Tensor) -> tuple[Tensor | None, ...]:
    terminated, truncated = (broadcast_flags(flags, d_returns) for flags in ctx.saved_tensors)
    decay = ctx.gamma * ctx.gae_lambda
    d_errors = forward_cumsum(d_advantages + d_returns, decay, terminated | truncated)
    d_next_values = ctx.gamma * d_errors.masked_fill(terminated, 0)
    return d_errors, d_returns - d_errors, d_next_values, None, None, None, None


_discount_cumsum_op = define(
    "discount_cumsum(Tensor x, float gamma, Tensor? dones=None) -> Tensor",
    _run_discount_cumsum,
    _empty_sums,
    reference.discount_cumsum,
    setup_context=_save_discount_cumsum,
    backward=_discount_cumsum_backward,
)
_gae_op = define(
    f"gae({_GAE_TENSORS}, float gamma=0.99, float gae_lambda=0.95) -> (Tensor, Tensor)",
    _run_gae,
    _empty_gae,
    reference.gae,
    setup_context=_save_gae,
    backward=_gae_backward,
)
_gae_into_op = define(
    f"_gae_into({_GAE_TENSORS}, float gamma, float gae_lambda,"
    " Tensor(a!) advantages, Tensor(b!) returns) -> ()",
    _run_gae_into,
    lambda *given: None,
    _gae_into,
)
