import numpy as np
import pytest
import torch

from fastrl._utils.extension import core

from support import cases, references
from support.networks import assert_gradients, float64_weights, random_policy
from support.references import assert_close
from support.td_checks import check_squashing, check_weighted_cumsum, normals


@pytest.mark.parametrize("check", [check_squashing, check_weighted_cumsum])
def test_against_float64(isa, check):
    rng = np.random.default_rng(0)
    for _ in range(40):
        check(rng)


def test_the_noise_is_standard_normal_and_follows_its_coordinates():
    draws = normals(1, 2, 40_001)
    moments = [(draws**power).mean().item() for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.1)
    assert normals(1, 2, 7).equal(draws[:7])
    for other in (draws.roll(1), normals(1, 3, 40_001), normals(2, 2, 40_001)):
        assert (draws * other).mean().abs() < 0.02


def test_nan_from_either_critic_reaches_the_target():
    returns, values = torch.zeros(2), torch.tensor([[torch.nan, 1], [1, torch.nan]])
    core.TdTargets(torch.zeros(2), torch.ones(2), values, None, None, returns).run()
    assert returns.isnan().all()


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_lerp(isa, share):
    average, original = torch.randn(2, 101)
    expected = (1 - share) * average.double() + share * original.double()
    core.PolyakUpdate(average, original).run(share)
    assert_close(average, expected, 0 if share in (0, 1) else 2e-7)


def check_tape(rng, backend):
    policy, activation = random_policy(rng, net_backend=backend)
    network, rows = policy.actor, int(rng.choice([*cases.ODD_SIZES, 300]))
    inputs, width = torch.zeros(rows, policy.layout.size), int(rng.integers(policy.layout.size)) + 1
    outputs, seeds = (
        {h: torch.randn(rows, n) for h, n in network.head_sizes.items()} for _ in range(2)
    )
    slopes = torch.zeros(rows, width)
    to_weights = network.bind_saved_forward(inputs, outputs, seeds)
    to_inputs = network.bind_input_gradients(inputs, outputs, seeds, slopes)
    weights, wide = float64_weights(network), inputs.normal_().double().requires_grad_()
    expected = references.mlp_outputs(weights, wide, activation)
    loss = sum((expected[head] * seeds[head]).sum() for head in seeds)

    to_weights.forward()
    network.gradients.fill_(7)
    for output in outputs.values():
        output.zero_()
    to_inputs()
    assert (network.gradients == 7).all()
    assert_close(
        slopes, torch.autograd.grad(loss, wide, retain_graph=True)[0][:, -width:], 3e-5, 0.1
    )
    to_weights.backward()
    assert_gradients(network, loss, weights)
    for head, output in outputs.items():
        assert_close(output, expected[head], 2e-5, 0.1)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_tape_goes_back_to_the_weights_and_slopes_to_the_last_inputs(isa, backend):
    rng = np.random.default_rng(4)
    for _ in range(30):
        check_tape(rng, backend)
