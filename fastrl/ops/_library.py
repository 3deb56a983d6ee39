"""The `torch.ops.fastrl` namespace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("fastrl", "DEF")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
KERNEL_DTYPES = (torch.float32, torch.float64)


def has_kernel(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in KERNEL_DTYPES


def dense(tensor: Tensor) -> Tensor:
    """Returns the tensor as the core takes it: contiguous, and not a lazily negated view."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def is_plain_eager_call(*tensors: object) -> bool:
    """Whether no compiler, tracer, mode or tensor subclass expects to see the op.

    A call may then skip the dispatcher, which costs more than the kernel does on small inputs.
    """
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers an op for all devices. `torch.library.custom_op` has far more overhead per call."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastrl::{name}", fake, lib=LIBRARY)
    if backward is not None:
        torch.library.register_autograd(
            f"fastrl::{name}", backward, setup_context=setup_context, lib=LIBRARY
        )
    op: Callable[..., Any] = getattr(torch.ops.fastrl, name).default
    return op
