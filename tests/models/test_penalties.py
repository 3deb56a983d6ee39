import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import kl_divergence

from fastrl._buffers.rollout import CPU
from fastrl._envs.spaces import ActionCodec
from fastrl._models.losses.ppo import ActionBounds, PpoLoss, ReferencePolicy

from support import cases, references
from support.networks import assert_gradients, float64_weights, random_policy, random_rollout


def decoupled_loss(now, proximal, batch):
    """Hilton et al.'s objective, with the limit on the importance ratio."""
    advantages = batch["advantages"]
    if len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_probs, proximal = (policy.log_prob(batch["actions"]) for policy in (now, proximal))
    behaviour = torch.maximum(batch["log_probs"], log_probs.detach() - math.log(100))
    ratio = (log_probs - proximal).exp()
    clipped = torch.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    return -((proximal - behaviour).exp() * clipped).mean()


def check_penalized_gradient(rng, backend):
    policy, activation = random_policy(rng, net_backend=backend)
    network, actions = policy.actor, policy.distribution
    has_policy_term = bool(rng.integers(4))
    reference = ReferencePolicy(actions, CPU, is_proximal=has_policy_term and bool(rng.integers(2)))
    reference.kl_coef.fill_(kl_coef := float(rng.choice([0, 0.7])))
    bounds = None
    if actions.gaussian and rng.integers(2):
        bounds = ActionBounds(0.1 * torch.randn(actions.size), 10 * torch.rand(actions.size))
    rollout, order = random_rollout(policy, 400, reference.fields), torch.randperm(400)
    rollout["log_probs"][::7] -= 6 * reference.is_proximal
    outputs = network.forward(rollout["observations"][:, 0], actions.heads)
    for head, name in reference.field_names.items():
        rollout[name][:, 0] = outputs[head] + 0.1 * torch.randn_like(outputs[head])
    options = {"clip_range": 0.2, "vf_coef": 0.6, "ent_coef": 0.05, "normalize_advantage": True}
    objective = PpoLoss(
        distribution=actions,
        has_policy_term=has_policy_term,
        reference=reference,
        bounds=bounds,
        bounds_coef=0.3,
        **options,
    )
    start, count = int(rng.integers(50)), int(rng.choice([*cases.ODD_SIZES, 350]))
    stats = network.bind_loss(objective, rollout, order)(start, start + count)

    batch = {n: x.double() for n, x in rollout.gather(order[start : start + count]).items()}
    weights = float64_weights(network)
    outputs = references.mlp_outputs(weights, batch["observations"], activation)
    now = references.distribution(outputs["policy"], outputs.get("log_std"))
    other = references.distribution(*reference.outputs(batch).values())
    recorded = (batch[name] for name in ("actions", "log_probs", "advantages", "returns"))
    expected = references.ppo_loss(now, outputs["value"][:, 0], *recorded, **options)[1]
    if reference.is_proximal:
        expected["policy_loss"] = decoupled_loss(now, other, batch)
        del expected["clip_fraction"]
    if not has_policy_term:
        expected = {"value_loss": expected["value_loss"], "policy_loss": 0, "entropy": 0}
    expected["kl"] = kl_divergence(other, now).mean()
    if bounds:
        scaled = (outputs["policy"] - bounds.centre) * bounds.scale
        expected["bounds_loss"] = ((scaled.abs() - 1.1).clip(min=0) ** 2).sum(1).mean()
    factors = {
        "policy_loss": 1,
        "value_loss": 0.6,
        "entropy": -0.05,
        "kl": kl_coef,
        "bounds_loss": 0.3,
    }
    expected["loss"] = sum(factor * expected.get(name, 0) for name, factor in factors.items())
    assert_gradients(network, expected["loss"], weights)
    found = dict(zip(objective.stat_names, stats, strict=True))
    for name, value in expected.items():
        assert found[name] == pytest.approx(torch.as_tensor(value).item(), rel=2e-4, abs=2e-5)

    network.gradients.fill_(7)
    measured = network.bind_loss(objective, rollout, order, differentiate=False)
    assert measured(start, start + count) == pytest.approx(stats, rel=1e-5, abs=1e-6)
    assert (network.gradients == 7).all()


def test_the_fused_penalties_match_float64(isa):
    rng = np.random.default_rng(2)
    for _ in range(40):
        check_penalized_gradient(rng, "native")


def test_the_torch_penalties_match_float64():
    rng = np.random.default_rng(3)
    for _ in range(40):
        check_penalized_gradient(rng, "torch")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_forward_pass_on_some_rows_writes_those_alone(backend):
    network = random_policy(np.random.default_rng(0), net_backend=backend)[0].actor
    inputs, order = torch.randn(300, *network.module.input_shape), torch.randperm(300)
    expected = network.forward(inputs, network.head_sizes)
    outputs = {head: torch.zeros_like(table) for head, table in expected.items()}
    network.bind_forward_on(inputs, outputs, order)(0, 150)
    for table in expected.values():
        table[order[150:]] = 0
    torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_bounds_are_measured_in_half_ranges_and_open_ones_cost_nothing(dtype):
    most = np.inf if dtype is np.float16 else 3.4e38
    low, high = np.array([[-1, 2, -np.inf, 0, 3, -most], [1, 6, np.inf, np.inf, 3, most]], dtype)
    bounds = ActionBounds.of(ActionCodec(spaces.Box(low, high, dtype=dtype)), CPU)
    assert bounds.penalty(torch.tensor([[1.1, 1.8, 1e9, -1e9, 0, 1e9]])) == pytest.approx(
        0, abs=1e-12
    )
    assert bounds.penalty(torch.tensor([[-2.1, 8, 0, 0, 0, 0]])) == pytest.approx(1 + 0.9**2)
