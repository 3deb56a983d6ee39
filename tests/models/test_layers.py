"""The native network's layers, against torch's own in float64."""

import copy
from functools import partial, partialmethod

import numpy as np
import pytest
import torch
from torch import nn

from fastrl._models.networks.builder import NetworkBuilder
from fastrl._models.networks.native import NativeNetwork

from support import cases, references
from support.networks import make_policy
from support.references import assert_close

pytestmark = pytest.mark.usefixtures("one_thread")
ACTIVATIONS = (
    *(nn.Tanh, nn.Sigmoid, nn.ReLU, nn.ELU, nn.GELU, nn.SiLU, nn.LeakyReLU),
    *(partial(nn.GELU, "tanh"), partial(nn.ELU, 0.3), partial(nn.LeakyReLU, 0.2)),
    partial(nn.Hardtanh, -0.7, 0.7),
)
SIZES = [size for size in cases.ODD_SIZES if size > 2]


class Branches(nn.Module):
    """Slices, a concatenation, a residual connection, and a layer that is used twice."""

    def __init__(self, size, activation):
        super().__init__()
        self.shared, self.of_a_slice = nn.Linear(size, size), nn.Linear(size - 1, 2, bias=False)
        self.activation = activation

    def forward(self, x):
        twice = self.shared(self.activation(self.shared(x)))
        mixed = torch.cat([self.of_a_slice(x[:, 1:]), twice[:, :-2]], 1)
        return x - 0.5 * mixed


def random_encoder(rng, size):
    layers = []
    for _ in range(rng.integers(1, 6)):
        kind, activation = rng.integers(4), ACTIVATIONS[rng.integers(len(ACTIVATIONS))]()
        if kind == 0:
            before, size = size, int(rng.choice(SIZES))
            layer = nn.Sequential(nn.Linear(before, size, bool(rng.integers(4))), activation)
        elif kind == 1:
            has_gain, has_bias = (bool(flag) for flag in rng.integers(3, size=2))
            layer = nn.LayerNorm(size, 0.1, has_gain, has_bias)
        else:
            layer = activation if kind == 2 else Branches(size, activation)
        for parameter in layer.parameters():
            parameter.requires_grad_(bool(rng.integers(5)))
        layers.append(layer)
    return nn.Sequential(*layers)


def random_policy(rng, **settings):
    inputs, use_sde = int(rng.choice(SIZES)), settings.get("use_sde", False)
    policy = make_policy(
        inputs,
        int(rng.choice([2, 4, 7])),
        gaussian=use_sde or bool(rng.integers(2)),
        encoder=random_encoder(rng, inputs) if rng.integers(3) else None,
        net_arch=tuple(rng.choice(SIZES, rng.integers(1, 3)).tolist()),
        activation=str(rng.choice(["tanh", "gelu", "silu", "leaky_relu"])),
        layer_norm=bool(rng.integers(2)),
        residual_blocks=int(rng.integers(2)),
        std_mode="learned" if use_sde else str(rng.choice(["learned", "fixed", "state_dependent"])),
        net_backend="native",
        **settings,
    )
    assert isinstance(policy.actor, NativeNetwork)
    return policy


def random_inputs(rng, network, count):
    inputs, flag = torch.randn(count, network.input_spec.row_size), network.input_spec
    if flag.continues_sequence is not None:
        ends = rng.random(count) < rng.choice([0.02, 0.2, 0.9])
        inputs[:, flag.continues_sequence] = torch.from_numpy(~ends)
    return inputs


def in_float64(network, inputs, heads, *, in_order=True):
    """Returns the outputs of torch's layers, and the weights and the inputs that they came from."""
    module, spec, rows = copy.deepcopy(network.module).double(), network.input_spec, inputs.double()
    numbers = rows[:, spec.numbers].clone().requires_grad_()
    outputs = module(numbers.clone(), heads, spec.rnn_state(rows, in_order=in_order))
    return outputs, dict(module.named_parameters()), numbers


def check_backward(rng, policy):
    network = policy.actor
    inputs = random_inputs(rng, network, int(rng.choice([*cases.ODD_SIZES, 400])))
    heads = [head for head in (*policy.distribution.heads, "value") if rng.integers(2)] or ["value"]
    expected, weights, numbers = in_float64(network, inputs, heads)
    outputs, backward = network.vjp(inputs, heads, to_inputs=True)
    seeds = {head: torch.randn(output.shape) for head, output in outputs.items()}
    network.gradients.fill_(torch.nan)
    input_gradients = backward(seeds)
    for head in heads:
        assert_close(outputs[head], expected[head], 5e-5, 0.1)
    loss = sum((expected[head] * seeds[head]).sum() for head in heads) + 0 * numbers.sum()
    assert_close(input_gradients, torch.autograd.grad(loss, numbers, retain_graph=True)[0], 1e-4)
    assert_close(network.gradients, references.flat_gradient(loss, weights), 1e-4, 0.1)


def check_fisher(rng, policy):
    network, heads = policy.actor, policy.distribution.heads
    inputs = random_inputs(rng, network, int(rng.choice([5, 64, 300])))
    vector = torch.randn_like(network.parameters)
    network.bind_fisher(policy.distribution, inputs, torch.arange(len(inputs)))(vector)
    outputs, weights, _ = in_float64(network, inputs, heads)
    now = references.distribution(*(outputs[head] for head in heads))
    fixed = references.distribution(*(outputs[head].detach() for head in heads))
    kl = torch.distributions.kl_divergence(fixed, now).mean()
    slope = references.flat_gradient(kl, weights, create_graph=True)
    assert_close(
        network.gradients, references.flat_gradient(slope @ vector.double(), weights), 3e-4
    )


def check_input_gradients(rng, policy):
    network = policy.actor
    inputs, width = random_inputs(rng, network, 70), int(rng.integers(1, 4))
    outputs, seeds, found = (
        {"value": torch.empty(70, 1)},
        torch.randn(70, 1),
        torch.empty(70, width),
    )
    network.gradients.fill_(7)
    network.bind_input_gradients(inputs, outputs, {"value": seeds}, found)()
    expected, _, numbers = in_float64(network, inputs, ["value"])
    (wanted,) = torch.autograd.grad((expected["value"] * seeds).sum(), numbers)
    assert_close(found, wanted[:, -width:], 1e-4, float(wanted.abs().max()))
    assert (network.gradients == 7).all()


def check_one_step(rng, policy):
    network = policy.actor
    inputs = random_inputs(rng, network, int(rng.choice([*cases.ODD_SIZES, 200])))
    outputs = {head: torch.empty(len(inputs), size) for head, size in network.head_sizes.items()}
    network.bind_forward(inputs, outputs)()
    expected = in_float64(network, inputs, outputs, in_order=False)[0]
    for head, output in outputs.items():
        assert_close(output, expected[head], 5e-5, 0.1)


@pytest.mark.parametrize("check", [check_backward, check_fisher, check_input_gradients])
def test_random_feed_forward_networks(isa, check):
    rng = np.random.default_rng(1)
    for _ in range(8):
        check(rng, random_policy(rng))


@pytest.mark.parametrize("check", [check_backward, check_fisher, check_one_step])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_random_recurrent_networks(isa, kind, check):
    rng = np.random.default_rng(2)
    for size in (1, 16, 21, 70):
        check(rng, random_policy(rng, rnn=kind, rnn_size=size))


@pytest.mark.parametrize("check", [check_backward, check_fisher, check_one_step])
@pytest.mark.parametrize("learns_features", [False, True])
def test_random_networks_with_gsde(isa, learns_features, check, monkeypatch):
    # The policy here is PPO's, so this gives it SAC's kind of head.
    arguments = partialmethod(NetworkBuilder.log_std_arguments, is_for_sac=learns_features)
    monkeypatch.setattr(NetworkBuilder, "log_std_arguments", arguments)
    rng = np.random.default_rng(3)
    for index in range(4):
        check(rng, random_policy(rng, use_sde=True, use_expln=bool(index % 2)))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_and_its_derivative_hold_from_tiny_inputs_to_huge_ones(isa, activation):
    sizes = torch.cat([torch.linspace(0.01, 12, 500), torch.logspace(-20, 18, 100)])
    inputs = torch.cat([sizes, -sizes])[:, None].repeat(1, 2)
    network = make_policy(2, 2, actor=activation(), net_backend="native").actor
    outputs, backward = network.vjp(inputs, ["policy"], to_inputs=True)
    derivatives = backward({"policy": torch.ones_like(inputs)})
    exact = inputs.double().requires_grad_()
    expected = activation()(exact)
    (slopes,) = torch.autograd.grad(expected.sum(), exact)
    torch.testing.assert_close(outputs["policy"].double(), expected.detach(), rtol=2e-6, atol=5e-7)
    torch.testing.assert_close(derivatives.double(), slopes, rtol=0, atol=3e-6)


def test_layer_norm_keeps_its_precision_far_from_zero(isa):
    network = make_policy(33, 33, actor=nn.LayerNorm(33), net_backend="native").actor
    inputs = 1e4 + torch.randn(20, 33)
    found = network.forward_in_order(inputs, ["policy"])["policy"]
    assert_close(found, in_float64(network, inputs, ["policy"])[0]["policy"], 1e-5)


def test_a_recurrent_gradient_has_the_same_bits_for_any_number_of_threads():
    gradients = []
    for threads in (1, 3):
        network = make_policy(rnn="lstm", rnn_size=20, layer_norm=True, threads=threads).actor
        torch.manual_seed(0)
        inputs = random_inputs(np.random.default_rng(3), network, 2000)
        network.vjp(inputs, ["value"])[1]({"value": torch.randn(2000, 1)})
        gradients.append(network.gradients)
    assert gradients[0].any() and gradients[0].equal(gradients[1])


def test_the_built_in_layers_are_those_of_their_papers():
    functional = nn.functional
    settings = {"net_arch": (6, 4), "activation": "silu", "layer_norm": True, "residual_blocks": 1}
    network, x = make_policy(**settings).actor, torch.randn(9, 5)
    weights = {name: tensor.double() for name, tensor in network.named_tensors().items()}

    def linear(name, x):
        return functional.linear(x, weights[f"actor.{name}.weight"], weights[f"actor.{name}.bias"])

    def norm(name, x):
        centred = x - x.mean(1, keepdim=True)
        scaled = centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt()
        return scaled * weights[f"actor.{name}.weight"] + weights[f"actor.{name}.bias"]

    h = linear("layers.1", functional.silu(norm("norms.0", linear("layers.0", x.double()))))
    wide = functional.silu(linear("blocks.0.widen", norm("blocks.0.norm", h)))
    expected = linear("layers.2", norm("blocks.1", h + linear("blocks.0.narrow", wide)))
    assert wide.shape == (9, 16)
    assert_close(network.forward(x, ["policy"])["policy"], expected, 1e-5)
