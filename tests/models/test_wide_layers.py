"""The products that only wide dense layers take: over live units, binary, and in bfloat16."""

import numpy as np
import pytest
import torch

import fastrl
from fastrl import FastRLError
from fastrl._utils.extension import core

from support import references
from support.networks import assert_gradients, float64_weights, make_policy
from support.references import assert_close

pytestmark = pytest.mark.usefixtures("one_thread")
WIDTHS = (32, 33, 48, 64, 71, 112)
COUNTS = (1, 15, 16, 33, 64, 100, 200)


def backward(network, inputs, seeds):
    network.gradients.fill_(torch.nan)
    return network.vjp(inputs, seeds, to_inputs=True)[1](seeds)


@pytest.mark.parametrize("dead_share", [0, 0.3, 0.9, 1])
def test_relu_gradients_with_dead_units_and_single_outputs(isa, dead_share):
    rng = np.random.default_rng(0)
    for count in COUNTS:
        widths, actions = tuple(rng.choice(WIDTHS, rng.integers(2, 4)).tolist()), count % 2 + 1
        network = make_policy(5, actions, True, net_arch=widths, activation="relu").actor
        for tower in (network.module.actor, network.module.critic):
            bias = tower.layers[-2].bias.data
            bias[torch.rand(len(bias)) < dead_share] = -1e3
        inputs = torch.randn(count, 5)
        seeds = {"policy": torch.randn(count, actions), "value": torch.randn(count, 1)}
        found = backward(network, inputs, seeds)

        weights, exact = float64_weights(network), inputs.double().requires_grad_()
        outputs = references.mlp_outputs(weights, exact, "relu")
        loss = sum((outputs[head] * seed).sum() for head, seed in seeds.items())
        assert_close(found, torch.autograd.grad(loss, exact, retain_graph=True)[0], 3e-5)
        assert_gradients(network, loss, weights)


def rounded(tensor):
    return tensor.float().bfloat16().double()


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(rounded(x), rounded(weight))
        return rounded(x) @ rounded(weight).T

    @staticmethod
    def backward(ctx, d_y):
        x, weight = ctx.saved_tensors
        return rounded(d_y) @ weight, rounded(d_y).T @ x


def eighths(*shape):
    """Sums of a few of these are exact in float32, so both sides round the same numbers."""
    return torch.randint(-40, 40, shape) / 8


@pytest.mark.parametrize("count", COUNTS)
def test_bfloat16_rounds_the_factors_of_a_wide_layer_and_nothing_else(isa, count):
    """Without AVX512-BF16, the kernels emulate its instruction."""
    network = make_policy(3, 2, net_arch=(48, 35 + count), activation="relu").actor
    first, wide, last = network.module.actor.layers
    for tensor in (first.weight, first.bias, last.weight):
        tensor.data.copy_(eighths(*tensor.shape))
    wide.bias.data[::3] = -1e4
    inputs, seeds = eighths(count, 3), {"policy": eighths(count, 2)}
    acting = network.forward(inputs, seeds)["policy"]
    network.use_bfloat16()
    found = backward(network, inputs, seeds)

    weights, exact = float64_weights(network), inputs.double().requires_grad_()
    w, b = ([weights[f"actor.layers.{i}.{kind}"] for i in range(3)] for kind in ("weight", "bias"))
    hidden = (RoundedProduct.apply((exact @ w[0].T + b[0]).relu(), w[1]) + b[1]).relu()
    loss = ((hidden @ w[2].T + b[2]) * seeds["policy"]).sum()
    assert_close(found, torch.autograd.grad(loss, exact, retain_graph=True)[0], 1e-5)
    assert_gradients(network, loss, weights)
    assert torch.equal(network.forward(inputs, seeds)["policy"], acting)


SAC = {"preset": False, "net_arch": [32, 32], "batch_size": 32, "learning_starts": 10}


def test_bfloat16_trains_nearly_as_float32_does(monkeypatch):
    monkeypatch.setattr(core, "has_bfloat16", lambda: True)
    plain, halved = (
        list(fastrl.SAC("Pendulum-v1", bfloat16=on, **SAC).iterate(40))[-1] for on in (False, True)
    )
    for name in ("value_loss", "critic_grad_norm", "grad_norm"):
        assert halved[name] != plain[name]
        assert halved[name] == pytest.approx(plain[name], rel=0.02)


@pytest.mark.parametrize(
    ("settings", "cause"), [({}, "AVX512-BF16"), ({"net_backend": "torch"}, "the native network")]
)
def test_bfloat16_says_when_it_cannot_be_had(settings, cause, monkeypatch, caplog):
    monkeypatch.setattr(core, "has_bfloat16", lambda: False)
    fastrl.SAC("Pendulum-v1", bfloat16=True, **SAC, **settings)
    assert cause in caplog.text
    assert "using float32 instead" in caplog.text
    with pytest.raises(FastRLError, match=cause):
        fastrl.SAC("Pendulum-v1", bfloat16=True, strict=True, **SAC, **settings)
