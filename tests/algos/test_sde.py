"""Generalised state-dependent exploration (gSDE). tests/models/test_layers.py has its layer."""

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import nn

import fastrl
from fastrl import FastRLError
from fastrl._models.modules.sde import SdeLogStd
from fastrl._utils.seeding import RngStream, stream_key

from support import off_policy, on_policy, references
from support.internals import (
    collect,
    collect_episodes,
    collects_in_one_call,
    policy_of,
    settings_of,
)
from support.references import assert_close
from support.toy_envs import Spaces, same_tensors

LANDER = "LunarLanderContinuous-v3"
KEY = stream_key(0, RngStream.SDE_MATRICES)


def with_uneven_std(agent):
    weights = agent.state_dict()
    weights["log_std_head.log_std"].normal_(-1, 0.5, generator=torch.Generator().manual_seed(0))
    agent.load_state_dict(weights)
    return agent


def means_and_noise(weights, activation, observations, drawn_at, first_env=0):
    """For one step of some environments, with a network of one hidden layer, in float64."""
    w = {name: tensor.double() for name, tensor in weights.items()}
    hidden = observations.double() @ w["actor.layers.0.weight"].T + w["actor.layers.0.bias"]
    features, std = activation(hidden), w["log_std_head.log_std"].exp()
    normals = references.drawn_normals(len(features), std.numel(), KEY, drawn_at, first_env)
    noise = (features[:, :, None] * std * normals.view(-1, *std.shape)).sum(1)
    means = features @ w["actor.layers.1.weight"].T + w["actor.layers.1.bias"]
    return means, noise, (features**2 @ std**2 + 1e-6).sqrt()


@pytest.mark.parametrize("use_expln", [False, True])
@pytest.mark.parametrize("learns_features", [False, True])
def test_the_distribution_and_its_gradients_are_those_of_stable_baselines3(
    use_expln, learns_features
):
    ours = SdeLogStd(5, 3, 0, use_expln=use_expln, learns_features=learns_features).double()
    ours.log_std.data.normal_(0, 2)
    features = torch.randn(7, 5, dtype=torch.float64, requires_grad=True)
    theirs = StateDependentNoiseDistribution(3, use_expln=use_expln, learn_features=learns_features)
    theirs.proba_distribution(torch.zeros(7, 3).double(), ours.log_std, features)
    found, expected = ours(features), theirs.distribution.stddev.log()
    gradients = [
        torch.autograd.grad(y.sin().sum(), (features, ours.log_std), materialize_grads=True)
        for y in (found, expected)
    ]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("sample_freq", [-1, 1, 4])
@pytest.mark.parametrize("path", [{}, {"env_backend": "gymnasium"}, {"net_backend": "torch"}])
def test_a_rollouts_noise_is_linear_in_the_features_with_weights_that_last(sample_freq, path):
    settings = {"n_envs": 3, "n_steps": 6, "batch_size": 6, "sde_sample_freq": sample_freq}
    agent = with_uneven_std(on_policy.make("ppo", LANDER, use_sde=True, **settings, **path))
    assert collects_in_one_call(agent) == (not path)
    for first_step in (0, 6):
        buffer = collect(agent).buffer
        for step in range(6):
            drawn_at = first_step + (step - step % sample_freq if sample_freq > 0 else 0)
            means, noise, std = means_and_noise(
                agent.state_dict(), torch.tanh, buffer["observations"][step], drawn_at
            )
            assert_close(buffer["actions"][step], means + noise, 1e-5)
            log_probs = torch.distributions.Normal(means, std).log_prob(means + noise).sum(1)
            assert_close(buffer["log_probs"][step], log_probs, 1e-4)


def test_with_whole_episodes_the_weights_last_for_an_episode():
    settings = {"n_envs": 1, "batch_episodes": 1, "max_episode_steps": 150}
    agent = with_uneven_std(on_policy.make("ppo", "Pendulum-v1", use_sde=True, **settings))
    buffer = collect_episodes(agent, 1).buffer
    for step in (0, 70, 149):  # The first episodes' steps are numbered from 2**25.
        observations = buffer["observations"][step]
        means, noise, _ = means_and_noise(agent.state_dict(), torch.tanh, observations, 2**25)
        assert_close(buffer["actions"][step], means + noise, 1e-5)


@pytest.mark.parametrize(
    ("settings", "drawn_at"),
    [
        ({"train_freq": 4}, [0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8]),
        ({"train_freq": 6, "sde_sample_freq": 4}, [0, 0, 0, 0, 4, 4, 6, 6, 6, 6, 10, 10]),
        ({"train_freq": (1, "episode")}, [0] * 9 + [9] * 3),
        ({"train_freq": (1, "episode"), "sde_sample_freq": 5}, [0] * 5 + [5] * 4 + [9] * 3),
    ],
)
@pytest.mark.parametrize("at_warmup", [False, True])
def test_sac_squashes_a_clipped_mean_plus_the_noise(settings, drawn_at, at_warmup):
    settings = settings | {"n_envs": 1, "learning_starts": 40, "use_sde_at_warmup": at_warmup}
    agent = with_uneven_std(off_policy.make("sac", LANDER, use_sde=True, **settings))
    weights = agent.state_dict()
    weights["actor.layers.1.bias"][0] = 5
    agent.load_state_dict(weights)
    stored = off_policy.replay_of(agent.learn(12))
    observations, actions = (stored[name] for name in ("observations", "actions"))
    for step in range(9):
        means, noise, _ = means_and_noise(weights, torch.relu, observations[[step]], drawn_at[step])
        is_from_sde = actions[step].allclose((means.clamp(-2, 2) + noise).tanh().float(), atol=1e-5)
        assert is_from_sde == at_warmup
    assert agent.predict(observations[0].numpy())[0][0] == pytest.approx(np.tanh(2))


@pytest.mark.parametrize("member", ["sac", "tqc"])
def test_off_policy_updates_equal_torchs_and_resume_exactly(member, tmp_path):
    settings = {"use_sde": True, "use_expln": True, "train_freq": 5, "sde_sample_freq": 3}
    native, on_torch = (
        off_policy.make(member, LANDER, net_backend=backend, **settings)
        for backend in ("native", "torch")
    )
    start = native.state_dict()["log_std_head.log_std"]
    assert (start == -3).all()
    torch.testing.assert_close(
        native.learn(40).state_dict(), on_torch.learn(40).state_dict(), rtol=1e-3, atol=1e-4
    )
    assert not native.state_dict()["log_std_head.log_std"].equal(start)
    native.save(tmp_path / "agent")
    resumed = fastrl.load(tmp_path / "agent", threads=2).learn(40)
    assert same_tensors(*map(off_policy.whole_state, (resumed, native.learn(40))))


@pytest.mark.parametrize(
    "network",
    [
        {"rnn": "lstm", "rnn_size": 5},
        {"shared_trunk": True},
        {"net_arch": []},
        {"actor": nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 1))},
    ],
)
def test_any_network_acts_with_the_probabilities_that_its_update_computes(network):
    settings = {"learning_rate": 0, "n_epochs": 1, "use_sde": True, "sde_sample_freq": 4}
    agent = on_policy.make("ppo", "Pendulum-v1", **settings, **network)
    assert (agent.backend["collector"], agent.backend["update"]) == ("fused", "fused")
    assert on_policy.updates(agent)[0]["approx_kl"] < 1e-9


def test_it_works_behind_a_cnn():
    env = Spaces(
        gymnasium.spaces.Box(0, 255, (3, 36, 36), np.uint8), gymnasium.spaces.Box(-1, 1, (2,))
    )
    settings = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "net_arch": [], "learning_rate": 0}
    agent = fastrl.PPO(env, use_sde=True, **settings)
    assert next(agent.iterate(8))["approx_kl"] < 1e-9
    assert agent.state_dict()["log_std_head.log_std"].shape[1] == 2
    assert policy_of(agent).task_spec.cnn


def test_what_it_cannot_go_with_is_refused_and_idle_settings_are_named(caplog):
    with pytest.raises(FastRLError, match="use_sde needs Box actions"):
        fastrl.PPO("CartPole-v1", use_sde=True, preset=False)
    with pytest.raises(FastRLError, match="std_mode cannot be fixed"):
        fastrl.PPO("Pendulum-v1", use_sde=True, std_mode="fixed", preset=False)
    agent = off_policy.make("sac", sde_sample_freq=4)
    assert caplog.messages == ["sde_sample_freq has no effect, since use_sde is off"]
    assert settings_of(agent).log_std_init == 0
