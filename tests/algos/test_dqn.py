"""DQN and QR-DQN: their updates against the papers' in float64, and their exploration."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from torch import nn
from torch.nn import functional

import fastrl
from fastrl import FastRLError

from support import references
from support.internals import algorithm_of, minibatch_of, settings_of, snapshot_of
from support.off_policy import make, replay_of, whole_state
from support.references import assert_close
from support.rich_envs import Rich
from support.toy_envs import Counter, Endless, same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
both = pytest.mark.parametrize("member", ["dqn", "qrdqn"])
STEPS, RATE = 4, 0.01
CASES = {
    "dqn": ("dqn", {}),
    "dqn extended": ("dqn", {"double_q": True, "dueling": True, "n_steps": 3}),
    "dqn prioritised": ("dqn", {"prioritized_replay": True, "max_grad_norm": 0.1}),
    "qrdqn": ("qrdqn", {"double_q": False, "dueling": False}),
    "qrdqn extended": ("qrdqn", {"prioritized_replay": True}),
}


def quantiles_of(weights, inputs):
    """[samples, quantiles, 4 actions], for the three features at the start of each input vector."""
    outputs = references.mlp_outputs(weights, inputs[:, :3], "relu")
    advantages = outputs["policy"].view(len(inputs), -1, 4)
    if "value" not in outputs:
        return advantages
    return outputs["value"][:, :, None] + advantages - advantages.mean(2, keepdim=True)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("member", "settings"), CASES.values(), ids=CASES)
def test_updates_equal_the_papers(member, settings, backend):
    env = partial(Rich, actions=Discrete(4), masks="info")
    shape = {"learning_starts": 20, "gradient_steps": STEPS, "target_update_interval": 1000}
    shape |= {"learning_rate": RATE, "gamma": 0.9, "reward_scale": 0.4, "net_backend": backend}
    agent = make(member, env, **shape, **settings)
    s, start, batches = settings_of(agent), agent.state_dict(), []
    algorithm, batch = algorithm_of(agent), minibatch_of(agent)
    draw = algorithm._draw

    def recording(*arguments):
        draw(*arguments)
        fields = (batch.buffer[name][0] for name in ("observations", "actions", "weights"))
        kept = (*fields, batch.next_observations, batch.rewards, batch.discounts)
        batches.append([tensor.double() for tensor in kept])

    algorithm._draw = recording
    *_, report = agent.iterate(22)
    assert len(batches) == STEPS

    weights = {name: value.double().requires_grad_() for name, value in start.items()}
    target, rows, losses = references.frozen(weights), torch.arange(16), []
    optimizer = torch.optim.Adam(weights.values(), RATE, eps=1e-8 if member == "dqn" else 0.01 / 16)
    for inputs, actions, importance, following, rewards, discounts in batches:
        with torch.no_grad():
            is_legal = following[:, 3:] != 0
            q = quantiles_of(weights if s.double_q else target, following).mean(1)
            best = torch.where(is_legal, q, -torch.inf).argmax(1)
            future = quantiles_of(target, following)[rows, :, best]
            returns = rewards[:, None] + discounts[:, None] * future
        taken = quantiles_of(weights, inputs)[rows, :, actions.long()]
        if member == "dqn":
            each = functional.smooth_l1_loss(taken, returns, reduction="none")[:, 0]
        else:
            each = references.quantile_losses(taken, returns)
        loss = (importance * each if s.prioritized_replay else each).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights.values(), s.max_grad_norm or torch.inf)
        optimizer.step()
        losses.append(loss.item())

    assert report["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    for name, value in start.items():
        assert_close(agent.state_dict()[name] - value, weights[name] - value, 2e-3)
    if s.prioritized_replay:
        assert_close(batch.td_errors[0], (returns - taken).mean(1).abs(), 1e-3)
        assert importance.min() < 0.99


@pytest.mark.parametrize(("n_envs", "train_freq"), [(1, 1), (2, 1), (2, 5)])
def test_the_target_network_is_updated_by_the_count_of_timesteps(n_envs, train_freq):
    shape = {"n_envs": n_envs, "train_freq": train_freq, "learning_rate": 0}
    agent = make("dqn", target_update_interval=4, tau=0.5, **shape)
    name = "actor.layers.0.bias"
    algorithm_of(agent)._target_networks[0].network.parameters.zero_()
    target = snapshot_of(agent.learn(20)).tensors[f"algorithm.target.{name}"]
    assert_close(target, (1 - 0.5**5) * agent.state_dict()[name], 1e-6)


def preferring_action_1(env, **settings):
    agent = make("dqn", env, learning_rate=0, **settings)
    weights = {name: 0 * value for name, value in agent.state_dict().items()}
    weights["actor.layers.1.bias"][1] = 1
    agent.load_state_dict(weights)
    return agent


@pytest.mark.parametrize("backend", ["native", "gymnasium"])
def test_epsilon_is_1_at_first_and_then_falls_linearly(backend):
    schedule = {"exploration_initial_eps": 0.8, "exploration_final_eps": 0.2}
    schedule |= {"exploration_fraction": 0.5, "learning_starts": 1000, "report_steps": 1000}
    agent = preferring_action_1(
        "CartPole-v1", n_envs=20, buffer_size=4000, env_backend=backend, **schedule
    )
    rates = [report["exploration_rate"] for report in agent.iterate(4000)]
    assert rates == pytest.approx([0.506, 0.206, 0.2, 0.2])
    others = replay_of(agent)["actions"].view(20, 4, 50) == 0
    assert (2 * others.float().mean((0, 2))).tolist() == pytest.approx(
        [1, 0.35, 0.2, 0.2], abs=0.07
    )


def test_a_sampled_prediction_is_epsilon_greedy_among_the_legal_actions(tmp_path):
    agent = preferring_action_1(partial(Counter, action_space=Discrete(4, start=5)))
    observations = np.zeros((6000, 1))
    assert (agent.predict(observations, deterministic=False)[0] == 6).all()
    agent.learn(20).save(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent")

    def shares(**options):
        actions = loaded.predict(observations, **options)[0]
        return np.bincount(actions - 5, minlength=4) / len(actions)

    assert shares().tolist() == [0, 1, 0, 0]
    assert shares(deterministic=False) == pytest.approx([0.075, 0.775, 0.075, 0.075], abs=0.015)
    masked = shares(deterministic=False, action_masks=np.tile([0, 1, 0, 1], (6000, 1)))
    assert masked == pytest.approx([0, 0.85, 0, 0.15], abs=0.015) and not masked[::2].any()


@both
def test_resuming_is_exact_while_epsilon_falls(member, tmp_path):
    settings = {"total_timesteps": 160, "exploration_initial_eps": 1, "exploration_fraction": 0.9}
    settings |= {"prioritized_replay": True, "train_freq": 4, "target_update_interval": 14}
    make(member, **settings).learn(56).save(tmp_path / "agent")
    resumed = fastrl.load(tmp_path / "agent").learn(104)
    assert same_tensors(whole_state(resumed), whole_state(make(member, **settings).learn(160)))


class OnlyTheSecondIsLegal(Endless):
    def action_masks(self):
        return [0, 1]


@both
def test_an_illegal_actions_value_never_reaches_the_target(member):
    settings = {"gamma": 0.5, "learning_rate": "lin_0.1", "report_steps": 1000, "dueling": False}
    agent = make(member, OnlyTheSecondIsLegal, net_arch=[], **settings)
    weights = agent.state_dict()
    weights["actor.layers.0.bias"][::2] = 50
    agent.load_state_dict(weights)
    learnt = agent.learn(1200).state_dict()
    q = learnt["actor.layers.0.weight"][:, 0] + learnt["actor.layers.0.bias"]
    assert q[1::2].mean() == pytest.approx(2, rel=0.05) and q[::2].min() > 40


def test_quantiles_learn_the_distribution_of_the_return():
    class Coin(Endless):
        def step(self, action):
            return self.observe(), 40.0 * (self.np_random.random() < 0.25), True, False, {}

    settings = {"n_quantiles": 4, "n_envs": 8, "buffer_size": 4000, "batch_size": 64}
    settings |= {"learning_rate": "lin_0.5", "dueling": False, "report_steps": 4000}
    weights = make("qrdqn", Coin, net_arch=[], **settings).learn(4000).state_dict()
    quantiles = (weights["actor.layers.0.weight"][:, 0] + weights["actor.layers.0.bias"]).view(4, 2)
    assert (quantiles[:3].abs() < 1.5).all() and (quantiles[3] - 40).abs().max() < 1.5


@both
@pytest.mark.parametrize("lowers", [True, False])
def test_own_modules_train_and_load(member, lowers, tmp_path):
    count = 5 if member == "qrdqn" else 1

    def modules():
        encoder = nn.Sequential(nn.Linear(4, 3), nn.Tanh() if lowers else nn.BatchNorm1d(3))
        actor = nn.Sequential(nn.Linear(3, 2 * count), nn.Unflatten(1, (count, 2)))
        return {"encoder": encoder, "actor": actor, "critic": nn.Linear(3, count)}

    agent = make(member, dueling=True, **modules())
    start = agent.state_dict()
    agent.learn(40).save(tmp_path / "agent")
    assert agent.backend["net_backend"] == ("native" if lowers else "torch")
    assert all(not value.equal(start[name]) for name, value in agent.state_dict().items())
    loaded = fastrl.load(tmp_path / "agent", **modules())
    assert same_tensors(whole_state(loaded.learn(20)), whole_state(agent.learn(20)))


@pytest.mark.parametrize(
    ("member", "settings", "message"),
    [
        ("dqn", {"env": "Pendulum-v1"}, "needs Discrete actions.*sac, tqc"),
        ("dqn", {"critic": nn.Linear(4, 1)}, "dueling is off"),
        ("dqn", {"n_quantiles": 3}, "which is for tqc, qrdqn"),
        ("dqn", {"exploration_final_eps": 1.5}, "exploration_final_eps must be"),
        ("qrdqn", {"actor": nn.Linear(4, 2)}, r"must return shape \[2, 10\]"),
        ("qrdqn", {"n_quantiles": 0}, "n_quantiles must be"),
    ],
)
def test_what_cannot_work_is_refused(member, settings, message):
    with pytest.raises(FastRLError, match=message):
        make(member, **settings)


def test_q_values_that_are_not_finite_stop_the_collector():
    agent = make("dqn")
    agent.load_state_dict({name: value + 1e30 for name, value in agent.state_dict().items()})
    with pytest.raises(FastRLError, match="NaN or an infinity"):
        agent.learn(20)
