import concurrent.futures
import os
import signal

import numpy as np
import pytest
import torch

from fastrl._models.losses.base import Loss
from fastrl._models.losses.ppo import PpoLoss

from support import cases, references
from support.networks import (
    assert_gradients,
    float64_weights,
    make_policy,
    random_policy,
    random_rollout,
)
from support.references import assert_close

OPTIONS = {"clip_range": 0.2, "vf_coef": 0.7, "ent_coef": 0.05, "normalize_advantage": True}


def fused_gradient(policy, rollout):
    objective = PpoLoss(distribution=policy.distribution, clip_range_vf=None, **OPTIONS)
    order = torch.arange(rollout.n_steps).flip(0)
    stats = policy.actor.bind_loss(objective, rollout, order)(0, len(order))
    return stats, policy.actor.gradients.tolist()


def check_forward_and_backward(rng, backend):
    policy, activation = random_policy(rng, net_backend=backend)
    network = policy.actor
    inputs = torch.randn(
        int(rng.choice([*cases.ODD_SIZES, 300])), policy.layout.codec.observations.size
    )
    heads = [head for head in network.head_sizes if rng.integers(2)] or ["value"]
    weights, wide_inputs = float64_weights(network), inputs.double().requires_grad_()
    expected = references.mlp_outputs(weights, wide_inputs, activation)

    outputs, backward = network.vjp(inputs, heads, to_inputs=True)
    seeds = {head: torch.randn(output.shape) for head, output in outputs.items()}
    network.gradients.fill_(torch.nan)
    input_gradients = backward(seeds)
    for head in heads:
        assert_close(outputs[head], expected[head], 2e-5, 0.1)
    loss = sum((expected[head] * seeds[head]).sum() for head in heads) + 0 * wide_inputs.sum()
    wanted = torch.autograd.grad(loss, wide_inputs, retain_graph=True, materialize_grads=True)
    assert_close(input_gradients, wanted[0], 3e-5)
    assert_gradients(network, loss, weights)


def check_ppo_gradient(rng, backend):
    policy, activation = random_policy(
        rng, net_backend=backend, normalize_obs=bool(rng.integers(2))
    )
    if scaler := policy.preprocessor.obs_groups.scalers.get("obs_normalizer"):
        scaler.update(0.1 * torch.randn(50, policy.layout.codec.observations.size) + 0.5)
    rollout, order = random_rollout(policy, 400), torch.randperm(400)
    start, count = int(rng.integers(50)), int(rng.choice([*cases.ODD_SIZES, 350]))
    actor, critic = [(True, True), (True, False), (False, True)][rng.integers(3)]
    clip_range_vf = [None, 0.4][rng.integers(2)]
    objective = PpoLoss(
        distribution=policy.distribution,
        has_policy_term=actor,
        has_value_term=critic,
        clip_range_vf=clip_range_vf,
        **OPTIONS,
    )
    policy.actor.gradients.fill_(torch.nan)
    stats = policy.actor.bind_loss(objective, rollout, order)(start, start + count)

    def field(name):
        return cases.widened(rollout[name][order[start : start + count], 0])

    inputs, weights = field("observations"), float64_weights(policy.actor)
    if scaler:
        inputs = ((inputs - scaler.mean) / (scaler.variance + 1e-8).sqrt()).clip(-10, 10)
    outputs = references.mlp_outputs(weights, inputs, activation)
    _, terms = references.ppo_loss(
        references.distribution(outputs["policy"], outputs.get("log_std")),
        outputs["value"][:, 0],
        *map(field, ("actions", "log_probs", "advantages", "returns")),
        old_values=field("values"),
        clip_range_vf=clip_range_vf,
        **OPTIONS,
    )
    terms = {
        name: term * (critic if name == "value_loss" else actor) for name, term in terms.items()
    }
    loss = terms["policy_loss"] + 0.7 * terms["value_loss"] - 0.05 * terms["entropy"]
    assert_close(stats, torch.stack([loss, *terms.values()]), 3e-5)
    assert_gradients(policy.actor, loss, weights)


@pytest.mark.parametrize("check", [check_forward_and_backward, check_ppo_gradient])
def test_native_network_matches_float64_autograd(isa, check):
    rng = np.random.default_rng(0)
    for _ in range(60):
        check(rng, "native")


@pytest.mark.parametrize("check", [check_forward_and_backward, check_ppo_gradient])
def test_torch_network_matches_float64_autograd(check):
    rng = np.random.default_rng(1)
    for _ in range(25):
        check(rng, "torch")


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
def test_activations_are_accurate_everywhere_and_keep_nan(isa, activation):
    network = make_policy(1, 1, net_arch=(1,), activation=activation).actor
    for name, weight in network.by_name(network.parameters).items():
        weight.fill_(name.endswith("weight"))
    magnitudes = torch.cat([torch.logspace(-30, 30, 2001), torch.linspace(0, 20, 20001)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan])])[:, None]
    expected = getattr(torch.nn.functional, activation)(x.double())
    actual = network.forward(x, ["value"])["value"].double()
    torch.testing.assert_close(actual, expected, rtol=4e-7, atol=0, equal_nan=True)


def test_a_loss_written_in_torch_trains_the_native_network():
    class Huber(Loss):
        stat_names, heads, fields = ("loss",), ("value",), ("returns",)

        def evaluate(self, outputs, batch):
            loss = torch.nn.functional.huber_loss(outputs["value"][:, 0], batch["returns"])
            return loss, torch.zeros(0)

    policy = make_policy()
    rollout, weights = random_rollout(policy, 70), float64_weights(policy.actor)
    stats = policy.actor.bind_loss(Huber(), rollout, torch.arange(70))(0, 70)
    outputs = references.mlp_outputs(weights, rollout["observations"][:, 0].double(), "tanh")
    loss, _ = Huber().evaluate(outputs, {"returns": rollout["returns"][:, 0].double()})
    assert_close(stats, [loss.item()], 1e-5)
    assert_gradients(policy.actor, loss, weights)


@pytest.mark.parametrize("rows", [7, 65, 1000, 4099])
def test_the_same_bits_on_any_thread_count(isa, rows):
    rollout = random_rollout(make_policy(gaussian=True), rows)
    results = [
        fused_gradient(make_policy(gaussian=True, threads=n), rollout) for n in (1, 2, 3, 16)
    ]
    assert all(result == results[0] for result in results)


def test_python_threads_may_share_a_network():
    network, inputs = make_policy().actor, torch.randn(16, 700, 5)
    expected = [network.forward(rows, ["value"])["value"] for rows in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda rows: network.forward(rows, ["value"])["value"], inputs))
    assert torch.equal(torch.stack(actual), torch.stack(expected))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_in_a_forked_child():
    policy = make_policy()
    rollout = random_rollout(policy, 1000)
    expected = fused_gradient(policy, rollout)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        try:
            os._exit(int(fused_gradient(policy, rollout) != expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
