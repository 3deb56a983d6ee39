"""The argument checks that the compiled ops and their reference implementations share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl._utils.errors import FastRLError
from fastrl.ops._library import needs_gradient

# In the order that the kernels write them.
STAT_NAMES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
OUTPUT_COUNT = 3  # PpoArguments begins with the network's outputs: policy, log_std and values.
_INFINITY = float("inf")


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise FastRLError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise FastRLError(f"{name} must be a dense tensor")


def check_number(name: str, value: Any, low: float = -_INFINITY, high: float = _INFINITY) -> None:
    try:
        if low <= value <= high:
            return
    except (TypeError, ValueError, RuntimeError):
        pass
    raise FastRLError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")


def _check_leading(name: str, tensor: Any) -> None:
    """Checks the tensor that sets an op's dtype, device and shape."""
    check_tensor(name, tensor)
    if not tensor.is_floating_point():
        raise FastRLError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
    if tensor.ndim == 0:
        raise FastRLError(f"{name} must have at least one dimension")


def _check_like(
    name: str, tensor: Any, leading: Tensor, *shapes: Sequence[int], any_dtype: bool = False
) -> None:
    check_tensor(name, tensor)
    if tensor.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise FastRLError(f"{name} must have shape {wanted}, not {list(tensor.shape)}")
    if tensor.dtype != leading.dtype and (not any_dtype or tensor.is_complex()):
        raise FastRLError(f"{name} is {tensor.dtype}, but the other tensors are {leading.dtype}")
    if tensor.device != leading.device:
        raise FastRLError(f"{name} is on {tensor.device}, but the others are on {leading.device}")


def _check_flags(name: str, flags: Any, leading: Tensor) -> None:
    shape = leading.shape
    shapes = (shape, shape[:2], (*shape[:2], 1)) if len(shape) == 3 else (shape,)
    _check_like(name, flags, leading, *shapes, any_dtype=True)


def broadcast_flags(flags: Tensor, like: Tensor) -> Tensor:
    """Converts flags that have been checked to booleans of `like`'s shape."""
    if flags.dtype != torch.bool:
        flags = flags != 0
    if flags.shape == like.shape:
        return flags
    return (flags.unsqueeze(-1) if flags.ndim < like.ndim else flags).expand(like.shape)


def _check_time_major(name: str, tensor: Any) -> None:
    _check_leading(name, tensor)
    if tensor.ndim > 3:
        raise FastRLError(f"{name} must be [T], [T, N] or [T, N, V], not {list(tensor.shape)}")


def check_discount_cumsum(x: Any, gamma: Any, dones: Any) -> None:
    _check_time_major("x", x)
    check_number("gamma", gamma, 0, 1)
    if dones is not None:
        _check_flags("dones", dones, x)


def check_gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    gamma: Any,
    gae_lambda: Any,
    out: Any = None,
) -> None:
    _check_time_major("rewards", rewards)
    _check_like("values", values, rewards, rewards.shape)
    _check_like("next_values", next_values, rewards, rewards.shape)
    _check_flags("terminated", terminated, rewards)
    _check_flags("truncated", truncated, rewards)
    check_number("gamma", gamma, 0, 1)
    check_number("gae_lambda", gae_lambda, 0, 1)
    if out is None:
        return
    # Not `tuple | list`, which torch 2.9 cannot compile.
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise FastRLError("out must be a pair of tensors: (advantages, returns)")
    _check_like("out[0]", out[0], rewards, rewards.shape)
    _check_like("out[1]", out[1], rewards, rewards.shape)
    if out[0] is out[1]:
        raise FastRLError("out[1] shares memory with out[0]")
    if needs_gradient(rewards, values, next_values, *out):
        raise FastRLError("gae with out= records no gradient: detach its tensors, or drop out=")


class PpoArguments(NamedTuple):
    """Everything that PPO's loss takes. It has a policy part, a value part, or both.

    `policy` holds logits or, if there is a `log_std`, the means of a Gaussian.
    """

    policy: Tensor | None
    log_std: Tensor | None
    values: Tensor | None
    actions: Tensor | None
    old_log_probs: Tensor | None
    advantages: Tensor | None
    returns: Tensor | None
    old_values: Tensor | None
    action_masks: Tensor | None
    weights: Tensor | None
    clip_range: float
    clip_range_vf: float | None
    vf_coef: float
    ent_coef: float
    normalize_advantage: bool


def checked_ppo_arguments(given: PpoArguments, *, gaussian: bool) -> PpoArguments:
    """Checks the user's arguments, and flattens their batch dimensions into one.

    In the result, `log_std` is `[A]` or `[B, A]`, for `B` samples and `A` action dimensions.
    """
    policy: Any = given.policy
    policy_name = "mean" if gaussian else "logits"
    _check_leading(policy_name, policy)
    policy_shape = policy.shape
    batch_shape, size = policy_shape[:-1], policy_shape[-1]
    if len(policy_shape) < 2 or policy.numel() == 0:
        raise FastRLError(
            f"{policy_name} must be [samples, actions] and not empty, not {list(policy_shape)}"
        )
    _check_like("values", given.values, policy, batch_shape)
    _check_like("old_log_probs", given.old_log_probs, policy, batch_shape)
    _check_like("advantages", given.advantages, policy, batch_shape)
    _check_like("returns", given.returns, policy, batch_shape)
    check_number("clip_range", given.clip_range, 0)
    check_number("vf_coef", given.vf_coef)
    check_number("ent_coef", given.ent_coef)

    actions: Any = given.actions
    log_std: Any = given.log_std
    masks, weights, old_values = given.action_masks, given.weights, given.old_values
    if gaussian:
        _check_like("log_std", log_std, policy, (size,), (1, size), policy_shape)
        _check_like("actions", actions, policy, policy_shape)
        if log_std.ndim == 2 and log_std.shape != policy_shape:
            log_std = log_std[0]
    else:
        _check_like("actions", actions, policy, batch_shape, any_dtype=True)
        if actions.dtype != torch.int64:
            if actions.is_floating_point() or actions.dtype == torch.bool:
                raise FastRLError(f"actions must have an integer dtype, not {actions.dtype}")
            actions = actions.long()
    if masks is not None:
        if gaussian:
            raise FastRLError("action_masks apply to discrete actions only")
        _check_like("action_masks", masks, policy, policy_shape, any_dtype=True)
        masks = broadcast_flags(masks, policy)
    if weights is not None:
        _check_like("weights", weights, policy, batch_shape, any_dtype=True)
        weights = weights.to(policy.dtype)
    if old_values is not None:
        _check_like("old_values", old_values, policy, batch_shape)
    if given.clip_range_vf is None:
        old_values = None
    elif old_values is None:
        raise FastRLError("clip_range_vf needs old_values")
    else:
        check_number("clip_range_vf", given.clip_range_vf, 0)

    tensors: list[Any] = [
        policy,
        log_std,
        given.values,
        actions,
        *given[4:7],
        old_values,
        masks,
        weights,
    ]
    if len(batch_shape) > 1:
        tensors = [
            t if t is None or t.ndim == 1 else t.flatten(0, len(batch_shape) - 1) for t in tensors
        ]
    return PpoArguments(*tensors, *given[len(tensors) :])


def named_stats(stats: Tensor) -> dict[str, Tensor]:
    return dict(zip(STAT_NAMES, stats.unbind(), strict=True))
