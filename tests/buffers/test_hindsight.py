"""Hindsight experience replay."""

import pickle
from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import fastrl
from fastrl._algos.common import replay_sampler
from fastrl._buffers.ring import Copy, Drawn
from fastrl._buffers.rollout import CPU
from fastrl._utils.errors import RunError
from fastrl._utils.extension import core

from support.goal_envs import (
    RandomGoals,
    Trail,
    TrailThatEnds,
    TrailThatEndsOneByOne,
    TrailWithAbstractEnd,
)
from support.internals import policy_of, replay_sampler_of
from support.off_policy import SMALL, make, replay_of, whole_state
from support.toy_envs import same_tensors

NEVER = 10**6
GAMMA = 0.5


def filled(env=TrailThatEnds, her="future", **settings):
    """An agent whose buffer has wrapped around, and that has not trained."""
    return make("sac", env, her=her, learning_starts=NEVER, **settings).learn(200)


def draw(agent, size=1000):
    """Returns the observations and the next observations as dicts, and the rest of a draw."""
    layout, drawn = policy_of(agent).layout, Drawn.empty(1, size, CPU)
    copies = [Copy(n, torch.zeros(size, 8), 1) for n in ("observations", "next_observations")]
    replay = replay_sampler_of(agent)
    weights = None if replay.priorities is None else torch.zeros(size)
    replay.bind_draw(drawn, copies, 1, weights)(7, GAMMA)
    leaves = layout.codec.observations.leaves
    found = [{x.path[0]: c.target[:, 1:][:, x.columns].numpy() for x in leaves} for c in copies]
    return *found, Drawn._make(tensor[0].numpy() for tensor in drawn)


def stored_steps(agent):
    """Maps each episode to the steps of it whose outcomes the buffer holds."""
    leaves = policy_of(agent).layout.codec.observations.leaves
    (columns,) = (leaf.columns for leaf in leaves if leaf.path == ("achieved_goal",))
    steps = {}
    for episode, count in replay_of(agent)["observations"][:, columns].tolist():
        steps.setdefault(episode, []).append(count + 1)
    return steps


@pytest.mark.parametrize("her", ["future", "final", "episode"])
def test_goals_are_drawn_uniformly_from_the_steps_that_the_strategy_allows(her):
    agent, size = filled(her=her, n_sampled_goal=10**9), 40_000
    steps, expected = stored_steps(agent), {}
    for episode, counts in steps.items():
        for count in counts:
            later = [other for other in counts if other >= count]
            goals = {"future": later, "final": counts[-1:], "episode": counts}[her]
            expected |= {(episode, count, episode, g): size / 50 / len(goals) for g in goals}
    seen, following, _ = draw(agent, size)
    assert (seen["desired_goal"] == following["desired_goal"]).all()
    found = Counter(map(tuple, np.c_[following["achieved_goal"], seen["desired_goal"]].tolist()))
    assert found.keys() == expected.keys()
    assert all(abs(found[key] - mean) < 4.5 * mean**0.5 for key, mean in expected.items())


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("n_sampled_goal", [1, 4])
def test_one_sample_in_n_sampled_goal_plus_one_keeps_its_goal(n_sampled_goal, prioritized):
    agent = filled(n_sampled_goal=n_sampled_goal, prioritized_replay=prioritized)
    seen, _, _ = draw(agent)
    length, crashes = seen["observation"].T
    is_unreachable = (length % 2 == 1) | (crashes == 1)
    kept = (seen["desired_goal"][is_unreachable, 1] == -1).mean()
    assert kept == pytest.approx(1 / (1 + n_sampled_goal), abs=0.05)


@pytest.mark.parametrize("env", [TrailThatEnds, TrailThatEndsOneByOne, Trail, TrailWithAbstractEnd])
def test_rewards_and_terminations_follow_the_new_goal(env, caplog):
    agent = filled(env, "episode", reward_shift=1, reward_scale=0.5, reward_clip=1.5)
    seen, following, drawn = draw(agent)
    distance = np.abs(following["achieved_goal"] - seen["desired_goal"]).sum(1)
    assert drawn.rewards == pytest.approx(((1 - distance) * 0.5).clip(-1.5, 1.5))
    length, crashes = seen["observation"].T
    is_last = following["achieved_goal"][:, 1] == length
    expected = is_last & ((crashes == 1) | (length % 2 == 0))
    if env in (TrailThatEnds, TrailThatEndsOneByOne):
        assert (expected & (distance > 0) & (crashes == 0)).any()
        expected = (distance == 0) | (is_last & (crashes == 1))
    assert (drawn.terminated == expected).all()
    assert (drawn.discounts == GAMMA * ~expected).all()
    assert not caplog.messages


@pytest.mark.parametrize(
    "goal",
    [
        spaces.Discrete(50, start=-3),
        spaces.MultiDiscrete([[3, 9], [4, 2]], start=[[1, 0], [0, -5]]),
        spaces.MultiBinary(11),
        spaces.Box(-99, 99, (2, 3), np.int16),
        spaces.Box(0, 255, (3, 3, 1), np.uint8),
    ],
    ids=str,
)
def test_goals_come_back_as_the_environment_gave_them(goal):
    env = RandomGoals(goal)
    make("td3", env, n_envs=1, her="future", cnn=False).learn(20)
    for batch in env.asked[-1]:
        assert (batch.dtype, batch.shape[1:]) == (goal.dtype, goal.shape)
        assert all(any((one == known).all() for known in env.achieved) for one in batch)


@pytest.mark.parametrize("kind", ["DDPG", "TD3", "SAC", "TQC", "DQN", "QRDQN"])
def test_every_algorithm_resumes_exactly_with_her_priorities_and_normalisers(kind, tmp_path):
    env = partial(TrailThatEnds, spaces.Discrete(3) if "DQN" in kind else None)
    normalized = {"normalize_obs": True, "normalize_reward": True}
    settings = SMALL | normalized | {"batch_size": 8, "total_timesteps": 160, "train_freq": 2}
    agent = getattr(fastrl, kind)(env, her="future", prioritized_replay=True, **settings).learn(80)
    # Gymnasium's episodes cannot be stored, so all three go on with new ones.
    agent.close()
    agent.save(tmp_path / "agent")
    others = [fastrl.load(tmp_path / "agent", env), pickle.loads(pickle.dumps(agent))]
    expected = whole_state(agent.learn(80))
    assert all(same_tensors(whole_state(other.learn(80)), expected) for other in others)
    plain = getattr(fastrl, kind)(env, prioritized_replay=True, **settings).learn(80)
    plain.close()
    assert not same_tensors(plain.learn(80).state_dict(), agent.state_dict())


@pytest.mark.slow
def test_workers_and_vector_environments_give_the_same_run():
    def batch(kind):
        return kind([TrailThatEnds] * 2, autoreset_mode="SameStep")

    vector, settings = gymnasium.vector, {"her": "future", "max_episode_steps": None}
    agents = [
        make("sac", "Trail-v0", **settings),
        make("sac", "Trail-v0", env_workers=1, **settings),
        make("sac", batch(vector.SyncVectorEnv), **settings),
        make("sac", lambda: batch(vector.AsyncVectorEnv), **settings),
    ]
    for agent in agents:
        agent.learn(40).close()
        assert same_tensors(agent.state_dict(), agents[0].state_dict())


def test_a_buffer_on_the_host_serves_an_agent_on_another_device(monkeypatch):
    settings = {"her": "future", "prioritized_replay": True}
    expected = whole_state(make("sac", TrailThatEnds, **settings).learn(60))
    monkeypatch.setattr(replay_sampler._Mirrors, "_is_there", lambda *_: False)
    assert same_tensors(whole_state(make("sac", TrailThatEnds, **settings).learn(60)), expected)


def test_a_wrapper_that_changes_rewards_is_warned_of_unless_it_computes_them_too(caplog):
    class Doubled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward - 1

    class Consistent(Doubled):
        def compute_reward(self, *arguments):
            return self.reward(self.env.compute_reward(*arguments))

    make("sac", lambda: Consistent(Trail()), her="final").learn(40)
    assert not caplog.messages
    make("sac", lambda: Doubled(Trail()), her="final").learn(40)
    assert len(caplog.messages) == 1 and "will not match the real ones" in caplog.text


@pytest.mark.parametrize(
    "setting",
    [{"n_steps": 2}, {"frame_stack": 2}, {"obs_differences": 1}, {"central_critic": True}],
)
def test_settings_that_would_keep_the_real_goal_are_refused(setting):
    with pytest.raises(fastrl.FastRLError, match=f"her cannot be used with {next(iter(setting))}"):
        make("sac", Trail, her="future", **setting)


def test_other_algorithms_and_environments_are_refused():
    def changed(**attributes):
        env = Trail()
        vars(env).update(attributes)
        return env

    unlike = spaces.Dict({**Trail().observation_space, "desired_goal": spaces.Box(0, 1, (3,))})
    for env, message in (
        ("Pendulum-v1", "needs a goal environment"),
        (lambda: changed(compute_reward=None), "needs compute_reward"),
        (lambda: changed(observation_space=unlike), "must be alike"),
    ):
        with pytest.raises(fastrl.FastRLError, match=message):
            make("sac", env, her="future")
    with pytest.raises(fastrl.FastRLError, match="her"):
        make("acer", her="future")


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda a, b, info: -np.linalg.norm(a - b), "a reward for each goal"),
        (lambda a, b, info: info[0]["speed"], "empty infos.*speed"),
        (lambda a, b, info: np.full(len(a), np.nan), "compute_reward returned nan"),
    ],
)
def test_a_compute_reward_that_cannot_serve_is_reported(compute, message):
    env = Trail()
    env.compute_reward = compute
    with pytest.raises(RunError, match=message):
        make("sac", env, n_envs=1, her="future").learn(20)


def test_the_binding_checks_its_arguments():
    ring = replay_sampler_of(filled()).ring
    rows, samples, goals = (torch.zeros(4, dtype=torch.int64) for _ in range(3))
    for bad in (
        (3, 4, 0, rows, samples, goals),
        (0, 0, 0, rows, samples, goals),
        (0, 4, 0, rows, samples[:3], goals),
        (0, 4, 0, rows, samples, samples),
        (0, 4, 0, rows + len(ring.codes), samples, goals),
    ):
        with pytest.raises(fastrl.FastRLError):
            core.GoalDraw(ring.state, ring.capacity, *bad).run(0)
