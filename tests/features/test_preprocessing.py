"""Schedules as functions, the adaptive rate, reward shaping and frame stacking."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

import fastrl
from fastrl import PPO, FastRLError

from support.internals import collect, collector_of
from support.toy_envs import Counter, Squares


def test_a_function_gets_the_progress_that_remains():
    agent = PPO(Counter, n_steps=8, ent_coef=lambda left: torch.tensor(left) / 2)
    assert [report["ent_coef"] for report in agent.iterate(256)] == [0.5, 0.375, 0.25, 0.125]


@pytest.mark.parametrize("result", [1.5, np.nan, None, "soon"])
def test_what_a_function_returns_is_checked(result):
    with pytest.raises(FastRLError, match="what the function for gamma returns must be"):
        PPO(Counter, n_steps=8, gamma=lambda left: result).learn(64)


@pytest.mark.parametrize(("every", "changes"), [("minibatch", 6), ("epoch", 3)])
def test_the_rate_adapts_that_often_and_carries_over(every, changes):
    settings = {"n_steps": 16, "n_epochs": 3, "learning_rate": 1e-6, "adapt_every": every}
    rates = [r["learning_rate"] for r in PPO(Counter, desired_kl=1, **settings).iterate(256)]
    assert rates == pytest.approx([1e-6 * 1.5**changes, 1e-6 * 1.5 ** (2 * changes)])


@pytest.mark.parametrize("target", [0.002, 0.02])
def test_the_adaptive_rate_controls_the_kl_divergence(target):
    agent = PPO("Pendulum-v1", desired_kl=target, n_epochs=5, batch_size=1024)
    reports = list(agent.iterate(81_920))
    assert target / 3 < np.median([report["approx_kl"] for report in reports]) < 2 * target


def test_an_adaptive_rate_takes_no_schedule():
    with pytest.raises(FastRLError, match="must be where it starts"):
        PPO(Counter, desired_kl=0.01, learning_rate="lin_1e-3")


@pytest.mark.parametrize(
    ("shaping", "seen", "value"),
    [
        ({"reward_scale": 0.25}, 1, 4),
        ({"reward_shift": -6, "reward_scale": 0.5}, -1, -2),
        ({"reward_shift": 1, "reward_scale": 2, "reward_clip": 1.5}, 1.5, 0.75),
    ],
)
def test_training_sees_shaped_rewards_and_reports_stay_raw(shaping, seen, value):
    agent = PPO(partial(Counter, 1, reward=4.0), n_steps=8, learning_rate=3e-3, **shaping)
    *_, report = agent.iterate(1280)
    assert report["episode_return"] == 4
    np.testing.assert_allclose(collector_of(agent).buffer["returns"], seen, rtol=1e-5)
    assert agent.value([0]) == pytest.approx(value, rel=0.02)


# Of the observations 1, 4, 9 and 16, in episodes of three steps.
HISTORIES = [
    ({"frame_stack": 3}, [[1, 1, 1], [1, 1, 4], [1, 4, 9], [4, 9, 16]]),
    ({"obs_differences": 2}, [[1, 0, 0], [4, 3, 3], [9, 5, 2], [16, 7, 2]]),
    (
        {"frame_stack": 2, "obs_differences": 1},
        [[1, 0, 1, 0], [1, 0, 4, 3], [4, 3, 9, 5], [9, 5, 16, 7]],
    ),
]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(("settings", "inputs"), HISTORIES)
def test_a_frame_stack_never_crosses_an_episodes_end(settings, inputs, mode):
    env = Squares() if mode is None else SyncVectorEnv([Squares], autoreset_mode=mode)
    rollout = collect(PPO(env, n_steps=8, batch_size=8, **settings))
    assert rollout.buffer["observations"][rollout.indices, 0][:6].tolist() == 2 * inputs[:3]
    assert rollout.final_observations.tolist() == 2 * inputs[3:]


@pytest.mark.parametrize(("settings", "inputs"), HISTORIES)
def test_predict_and_evaluate_see_what_training_saw(settings, inputs):
    seen, actor = [], nn.Linear(len(inputs[0]), 2)
    agent = PPO(Squares, actor=actor, **settings)
    actor.register_forward_pre_hook(lambda _, x: seen.extend(x[0].tolist()))
    state = None
    for observation in (1, 4, 9, 1, 4):
        _, state = agent.predict([observation], state, episode_start=observation == 1)
    fastrl.evaluate(agent, episodes=1)
    assert seen == inputs[:3] + inputs[:2] + inputs[:3]


def test_a_dropped_or_foreign_state_is_noticed(caplog):
    agent = PPO(Squares, frame_stack=2)
    for _ in range(30):
        _, state = agent.predict([[1], [4]])
    (line,) = caplog.messages
    assert "without the state" in line
    with pytest.raises(FastRLError, match="state must be what predict returned"):
        agent.predict([1], state)
    with pytest.raises(FastRLError, match="episode_start must have 2 flags"):
        agent.predict([[1], [4]], state, [True])


def test_images_are_stacked_along_a_new_axis():
    class Pictures(Counter):
        def __init__(self):
            super().__init__(length=9)
            self.observation_space = spaces.Box(0, 999, (5, 3))

        def observe(self):
            return np.arange(15, dtype=np.float32).reshape(5, 3) + 100 * self.count

    encoder, seen = nn.Sequential(nn.Conv2d(4, 2, 3), nn.Flatten()), []
    agent = PPO(Pictures, encoder=encoder, frame_stack=4, n_envs=1, n_steps=6, batch_size=6)
    encoder.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone()))
    collect(agent)
    picture = torch.arange(15.0).view(5, 3)
    for step in range(6):
        oldest_first = [picture + 100 * max(step - age, 0) for age in (3, 2, 1, 0)]
        assert seen[step].equal(torch.stack(oldest_first)[None])


def test_uniform_weights_follow_torchs_default():
    state = PPO(Counter, ortho_init=False, net_arch=[400, 300]).state_dict()
    for name in ("actor.layers.1.weight", "actor.layers.1.bias"):
        assert state[name].abs().max() <= 0.05
        assert state[name].std() == pytest.approx(0.05 / 3**0.5, rel=0.1)
