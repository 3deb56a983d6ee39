import numpy as np
import pytest
import torch

from support import references
from support.internals import algorithm_of, minibatch_of, policy_of, settings_of
from support.off_policy import make
from support.references import assert_close


def retrace_by_recursion(batch, q, ratios, next_values):
    targets = torch.zeros_like(q)
    for t in reversed(range(len(q))):
        future = next_values[t]
        if t + 1 < len(q):
            future = future + batch["continues"][t] * ratios[t + 1].clip(max=1) * (
                targets[t + 1] - q[t + 1]
            )
        targets[t] = batch["rewards"][t] + batch["discounts"][t] * future
    return targets


def gradient_by_the_paper(weights, average, batch, s):
    def heads(weights, observations):
        outputs = references.mlp_outputs(weights, observations.double(), "tanh")
        return outputs["policy"].softmax(-1), outputs["value"]

    def taken(table):
        return table.gather(-1, batch["actions"][..., None])[..., 0]

    probs, q = heads(weights, batch["observations"])
    p = probs.detach().requires_grad_()
    with torch.no_grad():
        v, ratios = (p * q).sum(-1), p / batch["behaviour"].double().softmax(-1)
        next_values = torch.mul(*heads(weights, batch["next_observations"])).sum(-1)
        targets = retrace_by_recursion(batch, taken(q), taken(ratios), next_values)
        sampled = taken(ratios).clip(max=s.importance_clip) * (targets - v)
        correction = p * (1 - s.importance_clip / ratios).clip(min=0) * (q - v[..., None])
        average = heads(average, batch["observations"])[0]
    objective = sampled * taken(p).log() + ((correction - s.ent_coef * p) * p.log()).sum(-1)
    (z,) = torch.autograd.grad(objective.sum(), p)
    projected = False
    if s.trust_region is not None:
        (k,) = torch.autograd.grad((average * (average / p).log()).sum(), p)
        excess = ((k * z).sum(-1, keepdim=True) - s.trust_region).clip(min=0)
        z, projected = z - excess / (k * k).sum(-1, keepdim=True) * k, bool(excess.any())
        assert ((k * z).sum(-1) <= s.trust_region + 1e-9).all()
    losses = s.vf_coef * (taken(q) - targets) ** 2 - (z * probs).sum(-1)
    return (
        references.flat_gradient((losses * batch["valid"]).mean(), weights),
        projected,
        bool(correction.any()),
    )


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"importance_clip": 1.02, "trust_region": 0.05},
        {"trust_region": None, "shared_trunk": True},
    ],
)
def test_each_gradient_is_the_papers(backend, settings, monkeypatch):
    agent = make(
        "acer",
        "Acrobot-v1",
        net_backend=backend,
        batch_size=3,
        learning_rate=0.01,
        gamma=0.9,
        **settings,
    )
    algorithm, network, seen = algorithm_of(agent), policy_of(agent).actor, []
    differentiate, average = (
        algorithm._compute_gradients,
        {n: w.double() for n, w in agent.state_dict().items()},
    )

    def checked(*rows):
        weights = {n: w.double().requires_grad_() for n, w in agent.state_dict().items()}
        if seen:
            average.update({n: 0.99 * average[n] + 0.01 * w.detach() for n, w in weights.items()})
        stats = differentiate(*rows)
        expected, *branches = gradient_by_the_paper(
            weights, average, minibatch_of(agent), settings_of(agent)
        )
        assert_close(network.gradients, expected, 1e-4)
        seen.append([*branches, not minibatch_of(agent)["valid"].all()])
        return stats

    monkeypatch.setattr(algorithm, "_compute_gradients", checked)
    agent.learn(80)
    projected, corrected, padded = np.any(seen, axis=0)
    assert padded and (projected and corrected) >= ("importance_clip" in settings)


def test_a_rollout_is_on_policy_and_replays_are_a_poisson_number():
    agent = make("acer", replay_ratio=3, report_steps=10, learning_starts=30, net_arch=[])
    reports = list(agent.iterate(2000))
    counts = np.array([report["gradient_steps"] - 1 for report in reports])
    assert counts[:3].tolist() == [0, 0, 0] and reports[0]["importance_ratio"] == pytest.approx(1)
    assert (counts[3:].mean(), counts[3:].var()) == pytest.approx((3, 3), abs=0.7)


def test_a_policy_that_has_all_but_dropped_an_action_stays_finite():
    agent = make("acer").learn(40)
    agent.load_state_dict(
        agent.state_dict() | {"actor.layers.1.bias": torch.tensor([500.0, -500.0])}
    )
    assert all(tensor.isfinite().all() for tensor in agent.learn(40).state_dict().values())
