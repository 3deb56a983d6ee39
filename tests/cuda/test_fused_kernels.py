"""The fused network's kernels against float64 references, and their population axis."""

import math

import numpy as np
import pytest
import torch

import fastrl
from fastrl._buffers.rollout import Batch
from fastrl._models.losses.ppo import ActionBounds, PpoLoss
from fastrl._models.losses.value import ValueLoss
from fastrl._models.networks.base import UpdatePlan
from fastrl._models.networks.fused import FusedNetwork
from fastrl._models.optim import Adam, StepRule
from fastrl.ops._advantages import (
    DISCOUNT_REWARDS,
    ESTIMATE_ADVANTAGES,
    STANDARDIZE_RETURNS,
    ReturnCoefficients,
)

from support import cases, references
from support.cuda_emulator import on_the_host
from support.networks import float64_weights, make_policy, random_rollout
from support.populations import Population
from support.references import assert_close

KEY, FIRST, STEP = 0xF234_5678_9ABC_DEF0, 1000, 2**32 + 5
OPTIONS = {"clip_range": 0.2, "vf_coef": 0.7, "ent_coef": 0.05}
WIDTHS = [size for size in cases.ODD_SIZES if size <= 33]


class RandomNetwork:
    """A fused network of a random form, and a copy on the host that makes rollouts for it."""

    def __init__(self, rng, gpu, **fixed):
        settings = {
            "inputs": int(rng.choice(WIDTHS)),
            "actions": int(rng.choice([1, 2, 4, 7])),
            "gaussian": bool(rng.integers(2)),
            "net_arch": tuple(rng.choice(WIDTHS, rng.integers(4)).tolist()),
            "activation": str(rng.choice(["tanh", "relu", "elu"])),
            "shared_trunk": bool(rng.integers(2)),
            "std_mode": str(rng.choice(["learned", "fixed", "state_dependent"])),
            "normalize_obs": bool(rng.integers(2)),
        } | fixed
        self.inputs, self._activation = settings["inputs"], settings["activation"]
        self.policy = make_policy(**settings, device=str(gpu.device))
        with on_the_host():
            self.on_host = make_policy(**settings, device="cpu")
        self.network = self.policy.actor
        assert isinstance(self.network, FusedNetwork)
        self._scaler = self.policy.preprocessor.obs_groups.scalers.get("obs_normalizer")
        if self._scaler:
            self._scaler.update((0.1 * torch.randn(50, self.inputs) + 0.5).to(gpu.device))
        self.weights = float64_weights(self.on_host.actor)

    def float64_outputs(self, inputs):
        inputs = inputs.double()
        if self._scaler:
            mean, variance = self._scaler.mean.cpu(), self._scaler.variance.cpu()
            inputs = ((inputs - mean) / (variance + 1e-8).sqrt()).clip(-10, 10)
        return references.mlp_outputs(self.weights, inputs, self._activation)

    def rollout(self, rows):
        """On the host, and on the network's device."""
        with on_the_host():
            rollout = random_rollout(self.on_host, rows)
        tables = rollout._fields
        fields = {name: (table.shape[2:], table.dtype) for name, table in tables.items()}
        on_device = fastrl.RolloutBuffer(rows, 1, fields, device=self.policy.device)
        for name, table in tables.items():
            on_device[name].copy_(table)
        return rollout, on_device


def test_the_forward_pass_and_the_policys_samples(kernels):
    rng = np.random.default_rng(0)
    for rows in (1, 3, 8, 9, 63, 64, 65, 130, 17, 33, 5, 100):
        case = RandomNetwork(rng, kernels)
        inputs = torch.randn(rows, case.inputs)
        expected = case.float64_outputs(inputs)
        for head, output in case.network.forward(inputs, case.network.head_sizes).items():
            assert_close(output, expected[head], 2e-5, 0.1)

        policy, log_std = expected["policy"].detach(), expected.get("log_std")
        drawn = torch.zeros(rows, dtype=torch.int64) if log_std is None else policy.float() * 0
        actions, log_probs = drawn.to(kernels.device), torch.zeros(rows, device=kernels.device)
        case.network.act(inputs.to(kernels.device), (KEY, FIRST, STEP), actions, log_probs)
        if log_std is None:
            assert actions.tolist() == references.drawn_classes(policy, KEY, STEP, FIRST)
        else:
            noise = references.drawn_normals(*policy.shape, KEY, STEP, FIRST)
            assert_close(actions.cpu(), policy + noise * log_std.exp(), 2e-5, 0.1)
        exact = references.distribution(policy, log_std).log_prob(cases.widened(actions.cpu()))
        assert_close(log_probs.cpu(), exact, 1e-4, 0.1)


def check_gradient(rng, gpu, case, rows):
    rollout, on_device = case.rollout(rows + 20)
    chosen = torch.randperm(rows + 20)[:rows]
    actor, critic = [(True, True), (True, True), (True, False), (False, True)][rng.integers(4)]
    options = OPTIONS | {
        "clip_range_vf": [None, 0.4][rng.integers(2)],
        "normalize_advantage": bool(rng.integers(2)),
    }
    distribution, bounds = case.policy.distribution, None
    if actor and distribution.gaussian and rng.integers(2):
        centre, scale = torch.full((2, distribution.size), 0.1), 20
        bounds = ActionBounds(centre[0].to(gpu.device), (scale * centre[1]).to(gpu.device))
    objective = PpoLoss(
        distribution=distribution,
        has_value_term=critic,
        bounds=bounds,
        bounds_coef=0.3,
        **options,
    )
    if not actor:
        objective = ValueLoss(options["vf_coef"], options["clip_range_vf"])
    optimizer = Adam(case.network.parameters, case.network.gradients, 1)
    optimizer.begin(StepRule(0.0))
    plan = UpdatePlan(objective, Batch(on_device, chosen.to(gpu.device)), None, 1)
    assert case.network.run_fused_update(plan, optimizer, KEY, 1) == 0

    def field(name):
        return cases.widened(rollout[name][chosen, 0])

    outputs = case.float64_outputs(field("observations"))
    _, terms = references.ppo_loss(
        references.distribution(outputs["policy"], outputs.get("log_std")),
        outputs["value"][:, 0],
        *map(field, ("actions", "log_probs", "advantages", "returns")),
        old_values=field("values"),
        **options,
    )
    terms = {n: term * (critic if n == "value_loss" else actor) for n, term in terms.items()}
    loss = terms["policy_loss"] + 0.7 * terms["value_loss"] - 0.05 * terms["entropy"]
    if bounds:
        excess = ((outputs["policy"] - 0.1).abs() * 2 - 1.1).relu()
        terms["bounds_loss"] = excess.square().sum(1).mean()
        loss = loss + 0.3 * terms["bounds_loss"]
    if not actor:
        terms = {"value_loss": terms["value_loss"]}
    metrics = optimizer.metrics(objective.stat_names)()
    found = [metrics[name] for name in ("loss", *terms)]
    assert_close(found, torch.stack([loss, *terms.values()]), 3e-5)
    # After one step from rest, Adam's first moment is a tenth of the gradient.
    gradient = references.flat_gradient(loss, case.weights)
    assert_close(10 * optimizer.means.cpu(), gradient, 3e-5, 0.1)
    assert metrics["grad_norm"] == pytest.approx(gradient.norm().item(), 1e-4, 1e-6)


def test_the_updates_gradient_and_statistics(kernels):
    rng = np.random.default_rng(1)
    for rows in (1, 2, 5, 63, 64, 65, 129, 200) * 3:
        check_gradient(rng, kernels, RandomNetwork(rng, kernels), rows)


@pytest.mark.parametrize(
    ("rows", "net_arch"),
    [(70, (64, 64)), (128 * 64 + 70, (3,))],
    ids=["the presets' network", "several tiles for a block"],
)
def test_the_gradient_at_larger_sizes(kernels, rows, net_arch):
    rng = np.random.default_rng(2)
    check_gradient(rng, kernels, RandomNetwork(rng, kernels, inputs=8, net_arch=net_arch), rows)


@pytest.mark.parametrize("shape", [(1, 1), (7, 33), (40, 300)])
@pytest.mark.parametrize("normalizes", [False, True])
def test_advantages_match_float64(kernels, shape, normalizes):
    rewards, values, finals = torch.randn(3, *shape)
    last, (terminated, truncated) = torch.randn(shape[1]), torch.rand(2, *shape) < 0.2
    c = ReturnCoefficients(0.9, 0.8, 0.5, 0.25, 3.0, 2.0)
    coefficients = torch.tensor(c, dtype=torch.float64)

    def of_one_member(*tensors):
        return [tensor[None].to(kernels.device, copy=True) for tensor in tensors]

    given = of_one_member(rewards, terminated, truncated, coefficients)
    shaped, total = (rewards.double() + 0.25) * 3, torch.randn(shape[1], dtype=torch.float64)
    running, sums = of_one_member(total, shaped)
    DISCOUNT_REWARDS(kernels, given, running, sums)
    for step in range(shape[0]):
        total = 0.9 * total + shaped[step]
        assert_close(sums[0, step].cpu(), total, 1e-6)
        total = total * ~(terminated | truncated)[step]
    assert_close(running[0].cpu(), total, 1e-6)

    moments = torch.tensor([[1.0, 4.0], [-3.0, 25.0]], dtype=torch.float64)
    normalizers = [of_one_member(*pair) if normalizes else None for pair in moments]
    reward_std, mean, std = (2, -3, 5) if normalizes else (1, 0, 1)
    advantages, returns, errors = of_one_member(rewards, rewards, torch.zeros(*shape, 2))
    critic_outputs = of_one_member(values, last, finals)
    ESTIMATE_ADVANTAGES(kernels, given, *normalizers, critic_outputs, advantages, returns, errors)
    following = finals.where(truncated, torch.cat([values[1:], last[None]]))
    steps = ((shaped / reward_std).clip(-2, 2), values * std + mean, following * std + mean)
    excess, targets = references.gae(*steps, terminated, truncated, 0.9, 0.5)
    assert_close(
        advantages[0].cpu(), references.gae(*steps, terminated, truncated, 0.9, 0.8)[0], 1e-5
    )
    assert_close(returns[0].cpu(), targets, 1e-5)
    assert_close(errors[0].cpu(), np.stack([targets, excess], -1), 1e-5)
    if normalizes:
        STANDARDIZE_RETURNS(kernels, returns.view(1, -1), normalizers[1])
        assert_close(returns[0].cpu(), (targets - mean) / std, 1e-5)


def test_each_epoch_has_its_own_well_mixed_permutation(kernels):
    population = Population(kernels, "CartPole-v1", [0], envs=5, steps=20)
    population.collect()
    orders = []
    for shuffle in range(12):
        population.update(epochs=1, batch_size=50, first_shuffle=shuffle)
        orders.append(population.order[0].tolist())
    assert all(sorted(order) == list(range(100)) for order in orders)
    # Each of these has a standard deviation of 0.1 for independent, uniform permutations.
    correlations = np.corrcoef([range(100), *orders]) - np.eye(13)
    assert np.abs(correlations).max() < 0.4


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_each_member_of_a_population_gets_the_bits_that_it_gets_alone(kernels, env_id):
    def trained(members):
        population = Population(kernels, env_id, members, envs=9, steps=8)
        for iteration in range(2):
            population.collect()
            population.update(epochs=3, batch_size=40, first_shuffle=3 * iteration)
        return population.results()

    together = trained([0, 1, 2])
    for member in range(3):
        for name, alone in trained([member]).items():
            assert together[name][member].equal(alone[0]), name
    first, stopped, last = together["step_counts"].tolist()
    assert first == last == 12 and 0 < stopped < 12
    assert math.isfinite(together["parameters"].sum())
