"""The ops under torch's own tools: opcheck, gradcheck, torch.compile and dispatch modes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastrl import ops

from support import cases
from support.references import assert_close


def arguments_for(name, dtype):
    if name.startswith("ppo"):
        gaussian = name.endswith("gaussian")
        outputs, recorded = cases.minibatch(6, 3, gaussian=gaussian, dtype=dtype)
        return [*(output.requires_grad_() for output in outputs), *recorded]
    rollout = cases.rollout((5, 3), dtype, end_rate=0.25)
    floats = [tensor.clone().requires_grad_() for tensor in rollout[:3]]
    return [*floats, *rollout[3:]] if name == "gae" else [floats[0], 0.9, rollout[3]]


def differentiable_results(name, *arguments):
    if name.startswith("ppo"):
        return getattr(ops, name)(*arguments, ent_coef=0.1)[0]
    results = getattr(ops, name)(*arguments)
    return torch.stack(results) if name == "gae" else results


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fastrl":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


every_op = pytest.mark.parametrize("name", [name for name in ops.__all__ if name != "reference"])


@every_op
@pytest.mark.parametrize("dtype", cases.TOLERANCE)
@pytest.mark.slow
def test_opcheck(name, dtype):
    arguments = arguments_for(name, dtype)
    with Recording() as mode:
        getattr(ops, name)(*arguments)
    assert len(mode.calls) == 1
    for op, args in {
        **dict(mode.calls),
        getattr(torch.ops.fastrl, name).default: arguments,
    }.items():
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_opcheck_with_out():
    with Recording() as mode:
        ops.gae(*cases.rollout((5, 3)), out=(torch.empty(5, 3), torch.empty(5, 3)))
    assert set(torch.library.opcheck(*mode.calls[0]).values()) == {"SUCCESS"}


@every_op
def test_gradcheck(name):
    arguments = arguments_for(name, torch.float64)
    assert torch.autograd.gradcheck(lambda *a: differentiable_results(name, *a), arguments)
    with Recording():
        assert torch.autograd.gradcheck(lambda *a: differentiable_results(name, *a), arguments)


@every_op
def test_torch_ops_take_the_same_arguments(name):
    arguments = arguments_for(name, torch.float32)
    options = {"clip_range_vf": 0.1, "old_values": torch.zeros(6)} if "ppo" in name else {}
    direct = getattr(ops, name)(*arguments, **options)
    dispatched = getattr(torch.ops.fastrl, name)(*arguments, **options)
    assert torch.equal(direct[0], dispatched[0])
    if options:
        assert dispatched[1].tolist() == [float(value) for value in direct[1].values()]


@pytest.mark.slow
def test_torch_compile_fullgraph():
    # Inductor would spend longer on probing the CPU and starting workers than on these kernels.
    options = {"cpp.vec_isa_ok": False, "compile_threads": 1}
    names = [name for name in ops.__all__ if name != "reference"]
    arguments = [arguments_for(name, torch.float32) for name in names]
    leaves = [a for group in arguments for a in group if getattr(a, "requires_grad", False)]
    rollout, out = cases.rollout((5, 3)), (torch.zeros(5, 3), torch.zeros(5, 3))

    def everything():
        ops.gae(*rollout, out=out)
        results = [differentiable_results(names[i], *arguments[i]) for i in range(len(names))]
        return sum(result.square().sum() for result in results) + out[1].sum()

    compiled = torch.compile(everything, fullgraph=True, options=options)()
    assert torch.equal(out[0], ops.gae(*rollout)[0])
    eager = everything()
    assert_close(compiled, eager, 1e-5)
    for pair in zip(*(torch.autograd.grad(y, leaves) for y in (compiled, eager)), strict=True):
        assert_close(*pair, 1e-5)


@pytest.mark.slow
def test_torch_compile_with_changing_shapes_and_coefficients():
    def loss(outputs, recorded, clip_range):
        return ops.ppo_loss_categorical(*outputs, *recorded, clip_range=clip_range)

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, clip_range in ((5, 0.2), (9, 0.1), (12, 0.3)):
        batch = cases.minibatch(rows, 3, gaussian=False)
        assert compiled(*batch, clip_range) == loss(*batch, clip_range)


def test_writing_to_out_invalidates_a_graph_that_saved_it():
    out = torch.ones(5, 3), torch.ones(5, 3)
    product = torch.ones(5, 3, requires_grad=True) * out[0]
    ops.gae(*cases.rollout((5, 3)), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
