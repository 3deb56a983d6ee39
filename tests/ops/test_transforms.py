"""The ops agree with their references under `torch.func` and forward-mode differentiation."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from fastrl import FastRLError, ops

from support import cases

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script", "ignore:Attempted to insert a get_attr"
)
NAMES = [name for name in ops.__all__ if name != "reference"]
FORMS = {"python": ops, "dispatched": torch.ops.fastrl}
every_op = pytest.mark.parametrize("name", NAMES)
every_form = pytest.mark.parametrize("form", FORMS)


def arguments_for(name):
    torch.manual_seed(0)
    if name.startswith("ppo"):
        gaussian = name.endswith("gaussian")
        outputs, recorded = cases.minibatch(4, 3, gaussian=gaussian, dtype=torch.float64)
        return [*outputs, *recorded]
    rollout = cases.rollout((4, 2), torch.float64, end_rate=0.25)
    return list(rollout) if name == "gae" else [rollout[0], 0.9, rollout[3]]


def as_vector(results):
    if isinstance(results, torch.Tensor):
        return results.flatten()
    parts = results.values() if isinstance(results, dict) else results
    return torch.cat([as_vector(part) for part in parts])


def function_of_a_vector(namespace, name):
    """Returns the op as a non-linear function of all its differentiable inputs, and a point."""
    arguments = arguments_for(name)
    count = {"discount_cumsum": 1, "ppo_loss_categorical": 2}.get(name, 3)
    varied = arguments[:count]

    def function(x):
        parts = x.split([tensor.numel() for tensor in varied])
        inputs = [part.view_as(tensor) for part, tensor in zip(parts, varied, strict=True)]
        return as_vector(getattr(namespace, name)(*inputs, *arguments[count:])).sin()

    return function, as_vector(varied)


def total(function):
    return lambda x: function(x).sum()


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def pulled_back(function, x):
    y, pull = func.vjp(function, x)
    return pull(y)


def backward_through_vmap(function, x):
    batch = torch.stack([x, x / 2]).requires_grad_()
    return torch.autograd.grad(func.vmap(function)(batch).sum(), batch)


TRANSFORMS = {
    "grad": lambda f, x: func.grad(total(f))(x),
    "vjp": pulled_back,
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "vmap": lambda f, x: func.vmap(f, in_dims=1)(torch.stack([x, x / 2], 1)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(total(f)))(torch.stack([x, x / 2])),
    "jacrev of grad": lambda f, x: func.jacrev(func.grad(total(f)))(x),
    "jacfwd of jacfwd": lambda f, x: func.jacfwd(func.jacfwd(total(f)))(x),
    "functionalize of grad": lambda f, x: func.functionalize(func.grad(total(f)))(x),
    "backward through vmap": backward_through_vmap,
    "forward_ad": tangent,
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
}


@every_op
@every_form
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_gives_what_it_gives_of_the_reference(name, form, transform):
    found, wanted = (
        TRANSFORMS[transform](*function_of_a_vector(namespace, name))
        for namespace in (FORMS[form], ops.reference)
    )
    torch.testing.assert_close(found, wanted)


@every_op
def test_forward_mode_agrees_with_the_kernels_own_backward(name):
    function, x = function_of_a_vector(ops, name)
    wanted = torch.autograd.functional.jacobian(function, x) @ x.cos()
    torch.testing.assert_close(tangent(function, x), wanted)


@every_form
def test_the_tangent_of_a_discounted_sum(form):
    ones = torch.ones(3)
    _, found = func.jvp(lambda x: FORMS[form].discount_cumsum(x, 0.9), (ones,), (ones,))
    assert found.tolist() == pytest.approx([2.71, 1.9, 1])


@every_op
@pytest.mark.parametrize("namespace", [*FORMS.values(), ops.reference], ids=[*FORMS, "reference"])
def test_vmap_over_any_one_tensor_is_a_loop(name, namespace):
    arguments = dict(enumerate(arguments_for(name)))
    positional = len(arguments)
    if name.startswith("ppo"):
        arguments["weights"] = torch.tensor([1.0, 0.0, 2.0, 0.5])
    if name.endswith("categorical"):
        arguments["action_masks"] = torch.ones(4, 3, dtype=torch.bool)

    def call(key, value):
        given = arguments | {key: value}
        first = [given.pop(index) for index in range(positional)]
        return as_vector(getattr(namespace, name)(*first, **given))

    for key, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor):
            members = [tensor, tensor.flip(0)]
            found = func.vmap(lambda value, key=key: call(key, value))(torch.stack(members))
            torch.testing.assert_close(found, torch.stack([call(key, m) for m in members]))


def test_bad_values_are_refused_under_vmap():
    logits, values, actions, *recorded = arguments_for("ppo_loss_categorical")
    batch = torch.stack([actions, actions])
    batch[1, 2] = 7
    with pytest.raises(FastRLError, match=r"actions\[2\] is outside"):
        func.vmap(lambda a: ops.ppo_loss_categorical(logits, values, a, *recorded))(batch)


@pytest.mark.parametrize("transform", ["jvp", "vmap", "functionalize", "forward_ad"])
def test_gae_writes_to_out_under_a_transform(transform):
    rewards, *others = arguments_for("gae")

    def through_out(x):
        out = torch.zeros_like(x), torch.zeros_like(x)
        ops.gae(x, *others, out=out)
        return as_vector(out)

    def plain(x):
        return as_vector(ops.reference.gae(x, *others))

    shape = rewards.shape
    found, wanted = (
        TRANSFORMS[transform](lambda x, f=f: f(x.view(shape)), rewards.flatten())
        for f in (through_out, plain)
    )
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gae", "ppo_loss_categorical"])
def test_linearize_gives_the_tangent_of_the_reference(name):
    function, x = function_of_a_vector(ops, name)
    wanted = tangent(*function_of_a_vector(ops.reference, name))
    torch.testing.assert_close(func.linearize(function, x)[1](x.cos()), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["discount_cumsum", "ppo_loss_categorical"])
def test_a_traced_graph_can_be_transformed_and_a_transform_compiled(name):
    function, x = function_of_a_vector(ops, name)
    wanted, graph = func.jacrev(function)(x), make_fx(function)(x)
    torch.testing.assert_close(func.jacfwd(graph)(x), wanted)
    torch.testing.assert_close(tangent(graph, x), wanted @ x.cos())
    compiled = torch.compile(func.grad(total(function)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), wanted.sum(0))
