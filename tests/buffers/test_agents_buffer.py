"""`agent.replay_buffer`: reading an agent's transitions, and adding demonstrations."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector.utils import batch_space
from torch.utils._pytree import tree_map

import fastrl

from support.goal_envs import Trail
from support.internals import minibatch_of
from support.off_policy import MEMBERS, make, replay_of, whole_state
from support.rich_envs import IMAGE, NESTED, VECTOR, Rich
from support.toy_envs import same_tensors

pytestmark = pytest.mark.usefixtures("one_thread")
WIDE = Box(np.float32([-1, 10]), np.float32([5, 11]))


def demonstrations(agent, count, length=5):
    """Random episodes of that length, which terminate. Transition i has the reward i."""
    seen, actions = batch_space(agent.observation_space, count + 1), agent.action_space
    seen.seed(0), (actions := batch_space(actions, count)).seed(0)
    seen = seen.sample()
    return {
        "observations": tree_map(lambda x: np.asarray(x)[:-1], seen),
        "next_observations": tree_map(lambda x: np.asarray(x)[1:], seen),
        "actions": actions.sample(),
        "rewards": np.arange(count),
        "terminated": np.arange(count) % length == length - 1,
        "truncated": np.zeros(count, bool),
    }


def part(steps, index):
    return tree_map(lambda x: x[index], steps)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("member", "env", "settings"),
    [
        ("sac", {"actions": WIDE}, {"normalize_obs": True, "reward_scale": 9}),
        ("td3", {"actions": WIDE, "seen": NESTED, "state": "key"}, {"central_critic": True}),
        ("dqn", {"actions": Discrete(3, start=2), "seen": Discrete(9, start=-3)}, {}),
        ("dqn", {"seen": MultiDiscrete([3, 4]), "masks": "key"}, {}),
        ("qrdqn", {"seen": IMAGE}, {"cnn": False, "prioritized_replay": True}),
    ],
)
def test_what_is_added_comes_back_in_the_environments_terms(member, env, settings, n_envs):
    agent = make(member, lambda: Rich(**env), n_envs=n_envs, buffer_size=48, **settings)
    buffer, steps = agent.replay_buffer, demonstrations(agent, 48)
    assert isinstance(buffer, fastrl.ReplayBuffer) and (len(buffer), buffer.n_envs) == (0, n_envs)
    for index in (0, slice(1, 4), slice(4, 4), slice(4, 48)):
        buffer.add(**part(steps, index))
    assert len(agent.replay_buffer) == 48
    batch = buffer.sample(400)
    rows = batch["rewards"].long().numpy()
    assert set(rows) == set(range(48)) and batch.keys() == {*steps, "discounts"}
    for name, wanted in part(steps, rows).items():
        wanted = tree_map(torch.from_numpy, wanted)
        torch.testing.assert_close(batch[name], wanted, check_dtype=name != "rewards")
    assert buffer.sample(3, length=2)["actions"].shape[:2] == (2, 3)


@pytest.mark.parametrize("member", MEMBERS)
def test_reading_shows_the_agents_steps_and_leaves_its_training_alone(member):
    agent, twin = make(member).learn(40), make(member).learn(40)
    batch = agent.replay_buffer.sample(30)
    assert len(agent.replay_buffer) == 40 and agent.replay_buffer.nbytes > 0
    assert all(agent.action_space.contains(action) for action in batch["actions"].numpy())
    assert all(agent.observation_space.contains(seen) for seen in batch["observations"].numpy())
    assert same_tensors(whole_state(agent.learn(20)), whole_state(twin.learn(20)))


@pytest.mark.parametrize("one_by_one", [False, True])
def test_n_step_returns_follow_a_demonstration_to_its_end_and_no_further(one_by_one):
    agent = make("sac", n_envs=4, buffer_size=400, n_steps=3, gamma=0.5, batch_size=500)
    agent.learn(20)
    steps = demonstrations(agent, 23)
    steps["rewards"] = steps["rewards"] + 100
    for index in range(23) if one_by_one else [slice(None)]:
        agent.replay_buffer.add(**part(steps, index))
    agent.learn(4)
    assert agent.num_timesteps == 24
    wanted = set()
    for first in range(23):
        last = min(first + 2, first // 5 * 5 + 4, 22)
        total = sum((100 + i) * 0.5 ** (i - first) for i in range(first, last + 1))
        wanted.add((total, 0 if last % 5 == 4 else 0.5 ** (last - first + 1)))
    batch = minibatch_of(agent)
    drawn = zip(batch.rewards.tolist(), batch.discounts.tolist(), strict=True)
    assert {pair for pair in drawn if pair[0] > 0} == wanted


@pytest.mark.parametrize("settings", [{"n_envs": 1}, {"prioritized_replay": True, "n_steps": 2}])
def test_an_agent_learns_what_only_the_demonstrations_show(settings):
    """The environment never gives this observation, or this reward."""
    agent = make("dqn", Rich, learning_starts=0, buffer_size=999, learning_rate=0.05, **settings)
    seen, actions = np.full((300, 3), 5.0), np.arange(300) % 3
    flags = {"terminated": np.ones(300), "truncated": np.zeros(300)}
    rewards = np.where(actions == 2, -20.0, -30.0)
    agent.replay_buffer.add(
        observations=seen, next_observations=seen, actions=actions, rewards=rewards, **flags
    )
    agent.update_settings(gradient_steps=20)
    assert agent.learn(40).predict(seen[0])[0] == 2
    assert agent.value(seen[0]) == pytest.approx(-20, abs=2)


@pytest.mark.parametrize("seen", [VECTOR, IMAGE])
@pytest.mark.parametrize("in_parallel", [False, True])
def test_frames_are_stacked_within_each_episode(seen, in_parallel):
    agent = make("dqn", lambda: Rich(seen), frame_stack=3, cnn=False)
    steps = demonstrations(agent, 20)
    for index in [[i, i + 10] for i in range(10)] if in_parallel else [slice(7), slice(7, 20)]:
        agent.replay_buffer.add(**part(steps, index))
    batch = agent.replay_buffer.sample(200)
    rows = batch["rewards"].long().numpy()[:, None]
    frames = np.concatenate([steps["observations"], steps["next_observations"][-1:]])
    for name, offsets in (("observations", [-2, -1, 0]), ("next_observations", [-1, 0, 1])):
        assert np.array_equal(batch[name], frames[np.maximum(rows + offsets, rows // 5 * 5)])
    assert len(agent.learn(20).replay_buffer) == 40


def test_her_relabels_a_demonstration_with_its_own_goals():
    agent = make("sac", Trail, her="final", max_episode_steps=None, batch_size=200)
    goals = np.stack([np.full(6, 7.0), np.arange(6)], 1)
    seen = {"observation": np.zeros((6, 2)), "achieved_goal": goals, "desired_goal": 0 * goals}
    steps = demonstrations(agent, 5)
    steps |= {"observations": part(seen, slice(5)), "next_observations": part(seen, slice(1, 6))}
    agent.replay_buffer.add(**steps)
    inputs = minibatch_of(agent.learn(20)).observations
    assert {tuple(row[4:].tolist()) for row in inputs if row[2] == 7} == {(0, 0), (7, 5)}


@pytest.mark.parametrize("trained", [0, 20])
def test_demonstrations_survive_files_and_copies(trained, tmp_path, caplog):
    agent, file = make("sac", prioritized_replay=True), tmp_path / "agent.safetensors"
    if trained:
        agent.learn(trained).save(file)
        agent = fastrl.load(file)
    agent.replay_buffer.add(**demonstrations(agent, 17))
    agent.save(file)
    twins = fastrl.load(file), fastrl.load(file), copy.deepcopy(agent)
    assert len(twins[0].replay_buffer) == trained + 17
    other = make("sac", n_envs=1)
    other.replay_buffer.load_state_dict(agent.replay_buffer.state_dict())
    assert len(copy.deepcopy(other).replay_buffer) == trained + 17
    agent.learn(20)
    assert all(same_tensors(whole_state(twin.learn(20)), whole_state(agent)) for twin in twins)
    assert not caplog.messages


def test_a_run_that_fails_after_an_addition_saves_the_buffer_of_its_last_update(tmp_path):
    def add_and_fail(run, report):
        if report["timesteps"] == 80:
            run.agent.replay_buffer.add(**demonstrations(run.agent, 50))
            raise KeyError

    with pytest.raises(KeyError):
        fastrl.train(make("sac", total_timesteps=200), add_and_fail, run_dir=tmp_path, quiet=True)
    found = fastrl.load(tmp_path).replay_buffer.state_dict()
    assert same_tensors(found, replay_of(make("sac").learn(60)))


def test_too_many_transitions_get_a_warning(caplog):
    agent = make("sac")
    agent.replay_buffer.add(**demonstrations(agent, 60))
    assert "holds only 50 of the 60" in caplog.text and len(agent.replay_buffer) == 50


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.full((5, 1), 2.1)}, "action 0 is outside Box"),
        ({"actions": np.zeros((4, 1))}, "5 observations, but the action is given for 4"),
        ({"observations": np.zeros((5, 2))}, "in observations, the observation has shape"),
        ({"next_observations": np.zeros((4, 3))}, "5 observations and 4 next_observations"),
        ({"next_observations": np.full((5, 3), np.nan)}, "next_observations holds NaN"),
        ({"rewards": [0, 0, 0, 0, 1e99]}, "rewards holds NaN, or a value too large"),
        ({"rewards": np.zeros((5, 1))}, r"rewards must have shape \[5\]"),
        ({"terminated": None}, "terminated is not an array of numbers"),
        ({"action": 0}, "no field 'action'; did you mean actions"),
    ],
)
def test_bad_transitions_are_refused_whole(change, message):
    agent = make("sac")
    with pytest.raises(fastrl.FastRLError, match=message):
        agent.replay_buffer.add(**demonstrations(agent, 5) | change)
    assert len(agent.replay_buffer) == 0


@pytest.mark.parametrize(
    ("member", "env", "settings", "message"),
    [
        ("acer", {}, {}, "ACER needs the probabilities"),
        ("dqn", {"masks": "info"}, {}, "action masks are not the observation's key"),
        ("sac", {"actions": WIDE, "state": "info"}, {"central_critic": True}, "privileged state"),
    ],
)
def test_a_buffer_that_needs_more_than_a_transition_refuses(member, env, settings, message):
    agent = make(member, lambda: Rich(**env), **settings)
    with pytest.raises(fastrl.FastRLError, match=message):
        agent.replay_buffer.add(**demonstrations(agent, 5))


def test_other_refusals():
    agent = fastrl.A2C("CartPole-v1")
    assert not hasattr(agent, "replay_buffer")
    with pytest.raises(fastrl.FastRLError, match="a2c is on-policy"):
        agent.replay_buffer.sample(1)
    plain = fastrl.ReplayBuffer(9, 1, {"observations": ((3,), torch.float32)})
    with pytest.raises(fastrl.FastRLError, match="pass the transitions to add"):
        make("sac").replay_buffer.load_state_dict(plain.state_dict())
