import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import fastrl
from fastrl import PPO, FastRLError

from support.internals import collect
from support.toy_envs import Spaces, same_tensors


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, outputs))


def test_own_networks_learn_in_place():
    actor, critic = mlp(2), mlp(1)
    settings = {
        "n_steps": 128,
        "batch_size": 256,
        "n_epochs": 4,
        "learning_rate": 1e-2,
        "threads": 1,
    }
    agent = PPO("CartPole-v1", actor=actor, critic=critic, **settings)
    for _ in agent.iterate(15 * 1024):
        actor.zero_grad()
    assert fastrl.evaluate(agent, episodes=8).mean > 150
    assert torch.equal(agent.state_dict()["actor.0.weight"], actor[0].weight)


def test_an_encoder_sees_shaped_observations_and_is_saved_with_its_buffers(tmp_path):
    def encoder():
        layers = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.ReLU())
        layers[0].bias.requires_grad_(False)
        return layers

    env, own = Spaces(Box(0, 255, (2, 5, 5), np.uint8), Box(-1, 1, (2,))), encoder()
    agent = PPO(env, encoder=own, n_steps=32, batch_size=16, n_epochs=1)
    before = agent.state_dict()
    after = agent.learn(32).state_dict()
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {"encoder.0.bias"}
    assert after["encoder.1.num_batches_tracked"] == 2

    agent.save(tmp_path / "agent")
    with pytest.raises(FastRLError, match="this one needs encoder="):
        fastrl.load(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent", encoder=encoder())
    assert same_tensors(loaded.state_dict(), after)
    observation = env.observation_space.sample()
    np.testing.assert_array_equal(loaded.predict(observation)[0], agent.predict(observation)[0])


def test_a_module_that_works_in_place_cannot_spoil_the_rollout():
    agent = PPO(Spaces(Box(-2, -1, (4,)), Discrete(2)), encoder=nn.ReLU(inplace=True), n_steps=64)
    assert (collect(agent).buffer["observations"] <= -1).all()


def test_a_module_that_was_disconnected_is_noticed():
    actor = mlp(2)
    agent = PPO("CartPole-v1", actor=actor)
    actor.double().float()
    with pytest.raises(FastRLError, match="no longer lies in the agent's buffer"):
        agent.learn(1)


shared = nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actor": mlp(3)}, r"actor must return shape \[2, 2\], not \[2, 3\]"),
        ({"critic": mlp(2)}, r"critic must return shape \[2, 1\]"),
        ({"encoder": nn.Linear(5, 5)}, r"encoder failed on float32 inputs of shape \[2, 4\]"),
        ({"encoder": nn.LSTM(4, 4)}, "must return a float32 tensor, not tuple"),
        ({"actor": mlp(2).double()}, "is torch.float64, not float32"),
        ({"actor": nn.Linear}, "must be a torch.nn.Module instance"),
        ({"encoder": nn.Mish(), "net_backend": "native"}, "net_backend native cannot be used"),
        ({"actor": mlp(2), "shared_trunk": True}, "pass an encoder"),
        ({"encoder": shared, "n_critic_updates": 2}, "cannot share parameters"),
        (
            {
                "actor": nn.Sequential(shared, mlp(2)),
                "critic": nn.Sequential(shared, mlp(1)),
                "n_critic_updates": 2,
            },
            "cannot share parameters",
        ),
    ],
)
def test_misfits_are_refused_at_construction(options, message):
    with pytest.raises(FastRLError, match=message):
        PPO("CartPole-v1", **options)
