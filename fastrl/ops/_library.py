"""The `torch.ops.fastrl` namespace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

LIBRARY = torch.library.Library("fastrl", "DEF")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
KERNEL_DTYPES = (torch.float32, torch.float64)
# Every eager call asks these, and looking them up costs as much as calling them.
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_has_transforms = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
"""Whether a tensor comes from autograd's `is_grads_batched`, which has a `vmap` of its own."""


def has_kernel(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in KERNEL_DTYPES


def dense(tensor: Tensor) -> Tensor:
    """Returns the tensor as the core takes it: contiguous, and not a lazily negated view."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def is_plain_eager_call(*tensors: object) -> bool:
    """Whether no compiler, tracer, transform, mode or tensor subclass expects to see the op.

    A call may then skip the dispatcher, which costs more than the kernel does on small inputs.
    """
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or _count_dispatch_modes()
        or _has_function_mode()
        or _has_transforms()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in progress."""
    return _has_transforms() or forward_ad._current_level >= 0


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def decompose_under_transforms(name: str, in_torch: Callable[..., Any]) -> None:
    """Makes `torch.func` transform `in_torch` in place of the op.

    This dispatch key comes before every transform, so one registration serves any nesting of them.
    """
    LIBRARY.impl(name, in_torch, "FuncTorchDynamicLayerFrontMode")


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    in_torch: Callable[..., Any],
    *,
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers an op for all devices. `torch.library.custom_op` has far more overhead per call.

    `in_torch` computes the same in plain torch, for `torch.func` and for forward-mode derivatives.
    """
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op: Callable[..., Any] = getattr(torch.ops.fastrl, name).default
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastrl::{name}", fake, lib=LIBRARY)
    decompose_under_transforms(name, in_torch)
    autograd_kernel = _autograd_kernel(op, in_torch, setup_context, backward)
    LIBRARY.impl(name, autograd_kernel, "Autograd", with_keyset=True)
    return op


def _autograd_kernel(
    op: Any,
    in_torch: Callable[..., Any],
    setup_context: Callable[..., None] | None,
    backward: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """Does the job of `torch.library.register_autograd`, which silently drops forward tangents."""
    defaults = tuple(argument.default_value for argument in op._schema.arguments)

    def with_defaults(given: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher drops the trailing arguments that equal their defaults."""
        return *given, *defaults[len(given) :]

    def forward(ctx: Any, *inputs: Any) -> Any:
        assert setup_context is not None
        with torch._C._AutoDispatchBelowAutograd():
            results = op(*inputs)
        setup_context(ctx, inputs, results)
        return results

    # Autograd names its nodes after the class, so each op has a class of its own.
    methods = {"forward": staticmethod(forward), "backward": backward and staticmethod(backward)}
    function: Any = type(op.name().replace("::", "_"), (torch.autograd.Function,), methods)

    def kernel(keys: Any, *given: Any) -> Any:
        if is_transformed():
            return in_torch(*with_defaults(given))
        if backward is not None and torch.is_grad_enabled() and torch._C._any_requires_grad(*given):
            return function.apply(*with_defaults(given))
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *given)

    return kernel
