"""Actions of several parts, masks in the input vector, and vector values, against float64."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from fastrl import FastRLError, RolloutBuffer
from fastrl._algos.common.advantages import AdvantageEstimator
from fastrl._buffers.rollout import CPU
from fastrl._collect.base import collected_fields
from fastrl._config.ppo import PPOSettings
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.backend import choose_backend
from fastrl._models.distributions import Distribution
from fastrl._models.losses.ppo import ActionBounds, PpoLoss, ReferencePolicy
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.policy import StateValuePolicy
from fastrl._models.preprocessing import workload_of
from fastrl._utils.extension import core

from support import cases, references
from support.networks import assert_gradients, float64_weights
from support.references import assert_close

ROWS = 200


class Case:
    def __init__(self, rng, backend):
        self.counts = rng.integers(1, 6, rng.integers(1, 5)).tolist()
        dims, self.inputs = int(rng.choice([0, 0, 1, 5])), int(rng.choice(cases.ODD_SIZES))
        parts = [MultiDiscrete(self.counts), *[Box(-1, 1, (dims or 1,))] * bool(dims)]
        actions = Discrete(self.counts[0]) if len(self.counts) == 1 and not dims else Tuple(parts)
        settings = PPOSettings(
            net_backend=backend,
            net_arch=(int(rng.choice(cases.ODD_SIZES)),),
            std_mode=str(rng.choice(["learned", "state_dependent"])),
            threads=2,
        )
        task_spec = TaskSpec(masks=bool(rng.integers(3)), rewards=int(rng.choice([1, 2, 5])))
        spaces = (Box(-9, 9, (self.inputs,)), actions)
        workload = workload_of(spaces, settings, task_spec)
        backend = choose_backend(settings, workload)
        policy = self.policy = StateValuePolicy(workload.layout, CustomModules(), settings, backend)
        policy.actor.parameters += 0.1 * torch.randn_like(policy.actor.parameters)
        self.reference = ReferencePolicy(
            policy.distribution, CPU, is_proximal=bool(rng.integers(2))
        )
        targets = AdvantageEstimator(policy, backend, reward_to_go=False).fields
        self.rollout = RolloutBuffer(
            ROWS, 1, {**collected_fields(policy), **targets, **self.reference.fields}
        )
        for name in ("observations", *targets):
            self.rollout[name].normal_()
        self.rows = self.rollout["observations"][:, 0]
        if task_spec.masks:
            masks = self.rows[:, policy.layout.mask].bernoulli_(0.6)
            masks[:, np.cumsum(self.counts) - 1] = 1
        self.weights = float64_weights(policy.actor)

    def outputs(self, rows, weights=None):
        outputs = references.mlp_outputs(
            weights or self.weights, rows[:, : self.inputs].double(), "tanh"
        )
        return outputs, self.product(outputs, rows)

    def product(self, outputs, rows):
        masks = rows[:, self.policy.layout.mask] != 0 if self.policy.task_spec.masks else None
        return references.Product(outputs["policy"], outputs.get("log_std"), self.counts, masks)

    def record(self):
        """Policy samples with ratios inside and outside the clip, and a nearby reference policy."""
        distribution, network = self.policy.distribution, self.policy.actor
        outputs, actions = network.forward(self.rows, distribution.heads), self.rollout["actions"]
        assert distribution.sampler(
            outputs, *(self.rollout[n].transpose(0, 1) for n in distribution.fields), 7, 2
        ).sample(0, 0)
        expected = self.outputs(self.rows)[1].log_prob(actions[:, 0].double())
        assert_close(self.rollout["log_probs"][:, 0], expected, 2e-5, 1)
        self.rollout["log_probs"][:, 0] -= torch.tensor([-0.5, -0.1, 0.1, 0.5]).repeat(ROWS // 4)
        for head, name in self.reference.field_names.items():
            self.rollout[name][:, 0] = outputs[head] + 0.01 * torch.randn_like(outputs[head])


def check_gradient(rng, backend):
    case = Case(rng, backend)
    case.record()
    policy, reference = case.policy, case.reference if rng.integers(2) else None
    dims = policy.distribution.dims
    bounds = (
        ActionBounds(torch.zeros(dims), torch.full((dims,), 9.0)) if dims and reference else None
    )
    options = {"clip_range": 0.2, "vf_coef": 0.6, "ent_coef": 0.05, "normalize_advantage": True}
    options["clip_range_vf"] = 0.3 if rng.integers(2) else None
    case.reference.kl_coef.fill_(0.7)
    own = {"value_size": policy.task_spec.rewards, "reference": reference, "bounds": bounds}
    objective = PpoLoss(distribution=policy.distribution, bounds_coef=0.3, **own, **options)
    order, count = torch.randperm(ROWS), int(rng.choice([*cases.ODD_SIZES, 190]))
    stats = policy.actor.bind_loss(objective, case.rollout, order)(3, 3 + count)

    batch = {n: x.double() for n, x in case.rollout.gather(order[3 : 3 + count]).items()}
    outputs, now = case.outputs(batch["observations"])
    other = case.product(case.reference.outputs(batch), batch["observations"])
    actions, old, advantages = (batch[n] for n in ("actions", "log_probs", "advantages"))
    if reference and reference.is_proximal:
        if count > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        advantages, old = (
            advantages * (other.log_prob(actions) - old).exp(),
            other.log_prob(actions),
        )
        options["normalize_advantage"] = False
    values = outputs["value"].view_as(batch["returns"])
    loss, _ = references.ppo_loss(
        now,
        values,
        actions,
        old,
        advantages,
        batch["returns"],
        old_values=batch["values"],
        **options,
    )
    if reference:
        loss = loss + 0.7 * now.divergence_from(other).mean()
    if bounds:
        loss = (
            loss
            + 0.3 * (9 * outputs["policy"][:, -dims:].abs() - 1.1).relu().square().sum(1).mean()
        )
    assert_close(stats[0], loss, 3e-5, 1)
    assert_gradients(policy.actor, loss, case.weights)


def check_fisher_product(rng, backend):
    case, rows = Case(rng, backend), torch.randperm(ROWS)[: rng.choice(cases.ODD_SIZES)]
    network, vector = case.policy.actor, torch.randn_like(case.policy.actor.parameters)
    network.bind_fisher(case.policy.distribution, case.rows, rows)(vector)
    now, fixed = (
        case.outputs(case.rows[rows], w)[1] for w in (None, references.frozen(case.weights))
    )
    slope = references.flat_gradient(
        now.divergence_from(fixed).mean(), case.weights, create_graph=True
    )
    assert_close(
        network.gradients, references.flat_gradient(slope @ vector.double(), case.weights), 5e-5
    )


@pytest.mark.parametrize("check", [check_gradient, check_fisher_product])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_both_networks_match_float64(isa, backend, check):
    rng = np.random.default_rng(0)
    for _ in range(30 if backend == "native" else 15):
        check(rng, backend)


def test_the_parts_are_drawn_independently_and_never_against_a_mask(isa):
    logits = torch.tensor([0.5, 0.5, 0.2, 0.0, 0.8]).log()
    outputs = {"policy": torch.cat([logits, torch.ones(1)]).repeat(20_000, 1)}
    outputs["log_std"] = torch.zeros(20_000, 1)
    first, second, value = Distribution(6, True, (2, 3)).sample(outputs, 5, 0).T
    shares = torch.bincount((3 * first + second).long(), minlength=6) / 20_000
    assert shares.tolist() == pytest.approx([0.1, 0, 0.4] * 2, abs=0.012) and not shares[1::3].any()
    assert np.corrcoef([first, second, value])[2, :2] == pytest.approx([0, 0], abs=0.025)
    assert [value.mean(), value.std()] == pytest.approx([1, 1], abs=0.025)


@pytest.mark.parametrize("segments", [(3, 1), (3, 3), (5, 0), (6, -1), (2**40,)])
def test_segments_that_do_not_fit_are_refused(segments):
    tables = torch.zeros(4, 5), None, torch.zeros(1, 4, len(segments)), torch.zeros(1, 4)
    with pytest.raises(FastRLError):
        core.Sampler(*tables, 0, 1, None, segments)


@pytest.mark.parametrize("row", [(2, 0, 0), (5, 4, 2), (5, -1, 2), (9, 3, 3), (5, 3, -1)])
def test_a_mask_outside_the_input_vector_is_refused(row):
    graph = core.Graph(3, torch.zeros(1))
    heads = {"policy": graph.add_dense(core.INPUT, torch.zeros(2, 3), None, "none")}
    with pytest.raises(FastRLError, match="row"):
        core.Network(graph, heads, torch.zeros(1), None, None, None, row, None, 1)
