import math

import pytest
import torch
from torch import nn

from fastrl import FastRLError
from fastrl._algos import trpo
from fastrl._algos.trpo import conjugate_gradient
from fastrl._distributed.base import SINGLE_PROCESS

from support import references
from support.internals import collect, collector_of, policy_of
from support.on_policy import ENVS, in_float64, make, rows_of, updates
from support.references import assert_close
from support.toy_envs import Counter


def actor_of(agent):
    return policy_of(agent).actor.parameters.clone()


def written_out(env, **settings):
    """The actor's weights, the observations and the surrogate of the first update."""
    twin = make("npg", env, **settings)
    weights, rollout = in_float64(twin), collect(twin)
    advantages = references.rollout_targets(weights, rollout, 0.99, 0.95)[0]
    advantages = (advantages - advantages.mean()) / advantages.std()
    inputs, actions, old = rows_of(rollout, "observations", "actions", "log_probs")

    def surrogate(weights):
        return (
            (references.policy_of(weights, inputs).log_prob(actions) - old).exp() * advantages
        ).mean()

    return {n: w for n, w in weights.items() if not n.startswith("critic")}, inputs, surrogate


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize(("damping", "target_kl"), [(0.1, 0.01), (0.5, 0.002)])
def test_a_step_is_the_natural_gradient_by_a_dense_float64_solve(env, damping, target_kl):
    settings = {"cg_max_steps": 100, "cg_damping": damping, "target_kl": target_kl}
    weights, inputs, surrogate = written_out(env, **settings)
    gradient = references.flat_gradient(surrogate(weights), weights)
    identity = torch.eye(len(gradient), dtype=torch.float64)
    fisher = torch.stack([references.kl_hessian_product(weights, inputs, row) for row in identity])
    x = torch.linalg.solve(fisher + damping * identity, gradient)

    agent = make("npg", env, **settings)
    start, (report,) = actor_of(agent), updates(agent)
    assert_close(actor_of(agent) - start, x * math.sqrt(2 * target_kl / (x @ gradient)), 1e-3)
    after = in_float64(agent)
    assert report["kl"] == pytest.approx(
        references.mean_kl(weights, after, inputs).item(), rel=1e-3
    )
    assert report["surrogate"] == pytest.approx(surrogate(after).item(), rel=1e-3)
    assert report["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-3)
    assert report["cg_steps"] < 100 and report["backtracks"] == report["step_skipped"] == 0


OVERSHOOTING = {"target_kl": 0.3, "cg_damping": 1e-4, "cg_max_steps": 30}


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_accepted_step_keeps_the_limit_and_improves(env, backend):
    agent = make("trpo", env, net_backend=backend, sub_sampling_factor=5, **OVERSHOOTING)
    backtracks = 0
    for _ in range(10):
        before, (report,) = in_float64(agent), updates(agent)
        inputs = collector_of(agent).buffer["observations"].flatten(0, 1)
        assert references.mean_kl(before, in_float64(agent), inputs) <= 0.3 + 1e-6
        assert report["surrogate"] > 0 or report["step_skipped"]
        backtracks += report["backtracks"]
    assert backtracks > 0


@pytest.mark.parametrize("factor", [0.8, 0.3])
def test_the_search_shrinks_the_step_that_npg_takes_whole(factor):
    searching = make("trpo", "Pendulum-v1", line_search_shrinking_factor=factor, **OVERSHOOTING)
    plain, start = make("npg", "Pendulum-v1", **OVERSHOOTING), actor_of(searching)
    (report,), (whole,) = updates(searching), updates(plain)
    assert report["backtracks"] > 0 and whole["kl"] > 0.3 >= report["kl"]
    assert_close(
        actor_of(searching) - start,
        factor ** report["backtracks"] * (actor_of(plain) - start),
        1e-5,
    )


def assert_skipped(agent, caplog, cause):
    start, reports = actor_of(agent), updates(agent, 2)
    assert actor_of(agent).equal(start)
    assert all(report["step_skipped"] == 1 and report["kl"] == 0 for report in reports)
    (line,) = caplog.messages
    assert "skipped" in line and cause in line
    return reports[0]


@pytest.mark.parametrize("member", ["trpo", "npg"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_constant_advantages_skip_the_step_and_the_critic_still_learns(member, backend, caplog):
    agent = make(member, lambda: Counter(1, offset=1), net_backend=backend)
    before = agent.value([1.0])
    assert_skipped(agent, caplog, "gradient is zero")
    assert agent.value([1.0]) != before


@pytest.mark.parametrize("member", ["trpo", "npg"])
@pytest.mark.parametrize("factor", [-1, 0, math.nan])
def test_curvature_that_is_not_positive_skips_the_step(member, factor, caplog, monkeypatch):
    monkeypatch.setattr(trpo.TRPOAlgorithm, "_damped_fisher", lambda *_: lambda v: factor * v)
    assert assert_skipped(make(member), caplog, "curvature")["cg_steps"] == 0


def test_a_search_that_fails_leaves_the_policy(caplog):
    agent = make("trpo", "Pendulum-v1", line_search_max_iter=2, **OVERSHOOTING | {"target_kl": 1e4})
    assert assert_skipped(agent, caplog, "line search found no")["backtracks"] == 2


def test_npg_refuses_a_step_whose_divergence_overflows(caplog):
    actor = nn.Linear(4, 2)
    actor.register_forward_hook(lambda _, x, logits: logits**3)
    agent = make("npg", actor=actor, target_kl=3e38, cg_damping=1e-30)
    assert_skipped(agent, caplog, "line search found no")


def test_an_interrupted_search_leaves_the_policy(monkeypatch):
    measure = trpo.measure

    def interrupt(*arguments, differentiate=False):
        if differentiate:
            return measure(*arguments, differentiate=True)
        raise KeyboardInterrupt

    monkeypatch.setattr(trpo, "measure", interrupt)
    agent = make("trpo")
    start = actor_of(agent)
    with pytest.raises(KeyboardInterrupt):
        updates(agent)
    assert actor_of(agent).equal(start)


def test_fisher_products_take_a_subsample_and_one_forward_pass(monkeypatch):
    agent, seen = make("trpo", sub_sampling_factor=5, cg_max_steps=3), []
    bind = policy_of(agent).actor.bind_fisher
    monkeypatch.setattr(
        policy_of(agent).actor, "bind_fisher", lambda *a: seen.append(a[2]) or bind(*a)
    )
    reports = updates(agent, 2)
    assert [len(rows.unique()) for rows in seen] == [26, 26] and not seen[0].equal(seen[1])
    assert [(r["cg_steps"], r["critic_gradient_steps"]) for r in reports] == [(3, 6)] * 2


def test_conjugate_gradient_is_exact_after_as_many_steps_as_eigenvalues():
    basis = torch.linalg.qr(torch.randn(20, 20, dtype=torch.float64))[0]
    matrix = basis * torch.tensor([1.0, 2, 5, 30]).repeat(5) @ basis.T
    target = torch.randn(20, dtype=torch.float64)
    x, curvature, iterations = conjugate_gradient(matrix.mv, target, 20, SINGLE_PROCESS)
    assert_close(x, torch.linalg.solve(matrix, target), 1e-10)
    assert iterations == 4 and curvature == pytest.approx(x @ matrix @ x)


def test_an_actor_without_a_second_derivative_is_named():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, d: d))

    class Actor(nn.Linear):
        def forward(self, x):
            return Once.apply(super().forward(x))

    with pytest.raises(FastRLError, match="differentiates the actor's backward pass"):
        updates(make("trpo", actor=Actor(4, 2)))
