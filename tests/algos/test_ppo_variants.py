"""A2C, PPO's variants and PPG, against their papers' updates written out in float64."""

import pytest
import torch

import fastrl

from support import references
from support.internals import collect, collector_of, policy_of, snapshot_of
from support.on_policy import ENVS, ROWS, in_float64, make, rows_of, updates
from support.references import assert_close
from support.toy_envs import same_tensors

FULL_BATCH = {"batch_size": None, "n_epochs": 6, "learning_rate": 0.01}


class WrittenOut:
    """The first rollout of an agent, and its weights."""

    def __init__(self, member, env, gae_lambda=0.95, **settings):
        self.agent, twin = (make(member, env, **settings) for _ in range(2))
        self.weights, rollout = in_float64(twin), collect(twin)
        self.start = references.frozen(self.weights)
        self.raw_advantages, self.returns = references.rollout_targets(
            self.weights, rollout, 0.99, gae_lambda
        )
        self.advantages = (
            self.raw_advantages - self.raw_advantages.mean()
        ) / self.raw_advantages.std()
        self.inputs, self.actions, self.old = rows_of(
            rollout, "observations", "actions", "log_probs"
        )
        self.optimizer = torch.optim.Adam(self.weights.values(), 0.01, eps=1e-5)

    def log_probs(self, weights=None):
        return references.policy_of(weights or self.weights, self.inputs).log_prob(self.actions)

    def step(self, policy_loss):
        values = references.mlp_outputs(self.weights, self.inputs, "tanh")["value"][:, 0]
        self.optimizer.zero_grad()
        (policy_loss + 0.5 * (values - self.returns).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.weights.values(), 0.5)
        self.optimizer.step()

    def check(self):
        (report,) = updates(self.agent)
        for name, value in self.agent.state_dict().items():
            assert_close(value - self.start[name], self.weights[name] - self.start[name], 2e-3)
        return report


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("optimizer", [{}, {"rms_prop_eps": 1e-2}, {"use_rms_prop": False}])
def test_a2c_takes_one_step_on_the_plain_policy_gradient(env, optimizer):
    paper = WrittenOut("a2c", env, 1.0, learning_rate=0.01, ent_coef=0.1, **optimizer)
    if optimizer.get("use_rms_prop", True):
        paper.optimizer = torch.optim.RMSprop(
            paper.weights.values(), 0.01, eps=optimizer.get("rms_prop_eps", 1e-5)
        )
    entropy = references.policy_of(paper.weights, paper.inputs).entropy().mean()
    paper.step(-(paper.raw_advantages * paper.log_probs()).mean() - 0.1 * entropy)
    report = paper.check()
    assert report["gradient_steps"] == 1 and "clip_fraction" not in report


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("hinge", [0, 5000])
def test_the_kl_penalty_and_its_hinge(env, hinge):
    settings = {**FULL_BATCH, "kl_penalty_init": 0.7, "kl_penalty_hinge": hinge}
    paper, excesses = WrittenOut("kl_penalty", env, **settings), []
    for _ in range(6):
        kl = references.mean_kl(paper.start, paper.weights, paper.inputs)
        excesses.append((kl - 2e-4).clip(min=0))
        surrogate = ((paper.log_probs() - paper.old).exp() * paper.advantages).mean()
        paper.step(-surrogate + 0.7 * kl + hinge * excesses[-1] ** 2)
    assert excesses[0] == 0 < max(excesses)
    final = references.mean_kl(paper.start, paper.weights, paper.inputs).item()
    assert paper.check()["kl"] == pytest.approx(final, rel=1e-2)


@pytest.mark.parametrize(
    ("target", "expected"), [(1e-9, [1, 1.5, 2.25, 3, 3]), (10, [1, 1 / 1.5, 0.5, 0.5, 0.5])]
)
def test_the_penalty_adapts_within_its_bounds(target, expected):
    agent = make("kl_penalty", kl_penalty_target=target, kl_penalty_min=0.5, kl_penalty_max=3)
    assert [report["kl_penalty"] for report in updates(agent, 5)] == pytest.approx(expected)


def test_the_penalty_holds_the_kl_near_its_target():
    for target in (1e-3, 1e-2):
        agent = make(
            "kl_penalty",
            "Pendulum-v1",
            kl_penalty_target=target,
            n_epochs=10,
            learning_rate=0.01,
            normalize_value=True,
        )
        late = torch.tensor([report["kl"] for report in updates(agent, 40)[15:]])
        assert target / 2 < late.median() < 2 * target


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("decay", [0.889, 0.3, 1])
def test_ewma_clips_about_the_bias_corrected_average(env, decay):
    paper = WrittenOut(
        "ewma", env, **FULL_BATCH, **({} if decay == 0.889 else {"ewma_decay": decay})
    )
    history = [paper.start]

    def average():
        shares = [decay**age for age in range(len(history))][::-1]
        return {
            n: sum(s * w[n] for s, w in zip(shares, history, strict=True)) / sum(shares)
            for n in paper.start
        }

    for _ in range(6):
        proximal = paper.log_probs(average())
        ratio = (paper.log_probs() - proximal).exp()
        clipped = torch.minimum(ratio * paper.advantages, ratio.clip(0.99, 1.01) * paper.advantages)
        paper.step(-((proximal - paper.old).exp() * clipped).mean())
        history.append(references.frozen(paper.weights))
    assert paper.check()["clip_fraction"] > 0
    stored = snapshot_of(paper.agent).tensors
    for name, value in average().items():
        assert_close(stored[f"carried.proximal.{name}"], value, 1e-3)


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_at_decay_zero_ewma_is_the_unclipped_importance_sampled_gradient(env, backend):
    """The proximal policy is then the present one, so no ratio to it is ever clipped."""
    decoupled = make("ewma", env, ewma_decay=0, net_backend=backend)
    unclipped, clipped = (make("ppo", env, clip_range=c, net_backend=backend) for c in (1e30, 0.01))
    assert all(report["clip_fraction"] == 0 for report in updates(decoupled, 2))
    torch.testing.assert_close(decoupled.state_dict(), unclipped.learn(2 * ROWS).state_dict())
    assert any(report["clip_fraction"] > 0 for report in updates(clipped, 2))


def test_new_weights_restart_the_average():
    agent = make("ewma", learning_rate=0).learn(ROWS)
    agent.load_state_dict({name: value + 1 for name, value in agent.state_dict().items()})
    assert updates(agent)[0]["proximal_kl"] == 0


def test_a_checkpoint_may_change_its_variant(tmp_path):
    make("ppo").learn(ROWS).save(tmp_path / "agent")
    for variant, metric in (
        ("ewma", "proximal_kl"),
        ("kl_penalty", "kl"),
        ("clip", "clip_fraction"),
    ):
        agent = fastrl.load(tmp_path / "agent", variant=variant)
        assert metric in updates(agent)[0]
        agent.save(tmp_path / "agent")


def test_ppgs_policy_phase_is_ppo_with_a_critic_of_its_own():
    phasic = make("ppg", n_policy_updates=3, n_critic_updates=4)
    plain = make("ppo", n_critic_updates=4, normalize_value=True).learn(2 * ROWS).state_dict()
    head = {name: value for name, value in phasic.state_dict().items() if name not in plain}
    assert list(head) == ["aux_critic.layers.0.weight", "aux_critic.layers.0.bias"]
    assert same_tensors(phasic.learn(2 * ROWS).state_dict(), plain | head)
    assert ["aux_kl" in report for report in updates(phasic, 7)] == [True, False, False] * 2 + [
        True
    ]


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("clone_coef", [0, 30])
def test_ppgs_auxiliary_phase(env, clone_coef):
    settings = {
        "batch_size": None,
        "n_aux_epochs": 5,
        "clone_coef": clone_coef,
        "aux_learning_rate": 0.01,
    }
    twin, tables = make("ppg", env, **settings, n_policy_updates=3), []
    for _ in range(2):
        updates(twin)
        buffer = collector_of(twin).buffer
        returns = policy_of(twin).preprocessor.to_returns(buffer["returns"])
        tables.append([x.flatten(0, 1).double() for x in (buffer["observations"], returns)])
    weights = in_float64(twin)
    start, (inputs, returns) = references.frozen(weights), map(torch.cat, zip(*tables, strict=True))
    targets = (returns - returns.mean()) / returns.std(correction=0)
    actor = [w for n, w in weights.items() if w.requires_grad and not n.startswith("critic")]
    optimizer = torch.optim.Adam(actor, 0.01, eps=1e-5)
    for _ in range(5):
        errors = references.mlp_outputs(weights, inputs, "tanh")["aux_value"][:, 0] - targets
        optimizer.zero_grad()
        (
            errors.square().mean() / 2 + clone_coef * references.mean_kl(start, weights, inputs)
        ).backward()
        torch.nn.utils.clip_grad_norm_(actor, 0.5)
        optimizer.step()

    agent = make("ppg", env, **settings)
    assert updates(agent, 2)[-1]["aux_gradient_steps"] == 5
    for name, value in agent.state_dict().items():
        if name.startswith("critic"):
            assert (value - start[name]).abs().max() > 1e-3
        else:
            assert_close(value - start[name], weights[name] - start[name], 5e-3)
    assert not any(name.startswith("carried.phase") for name in snapshot_of(agent).tensors)


def test_ppgs_auxiliary_minibatches_have_their_own_size():
    assert updates(make("ppg", aux_batch_size=100), 2)[-1]["aux_gradient_steps"] == 2 * 3


def test_stored_rollouts_that_are_damaged_are_named(tmp_path):
    snapshot = snapshot_of(make("ppg").learn(ROWS))
    snapshot.tensors["carried.phase.0.observations"] = torch.zeros(3, 4)
    (tmp_path / "agent").write_bytes(snapshot.to_bytes())
    with pytest.raises(fastrl.FastRLError, match=r"phase\.0\.observations"):
        fastrl.load(tmp_path / "agent")
