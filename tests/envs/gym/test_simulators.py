"""Batched simulators train exactly as the same task does in ordinary environments."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.wrappers import OrderEnforcing, TimeLimit

import fastrl
from fastrl import PPO, SAC, FastRLError

from support.internals import collect
from support.on_policy import Listener
from support.simulators import (
    COUNT,
    FALL,
    LIMIT,
    IsaacLike,
    ManiSkillLike,
    ManiSkillVectorLike,
    MjlabLike,
    RslRl2Like,
    RslRlLike,
    walkers,
)
from support.toy_envs import Counter, replacing, same_tensors

SMALL = {"n_steps": 8, "batch_size": 12, "n_epochs": 1, "net_arch": [4], "threads": 1}
SMALL_SAC = {"net_arch": [4], "learning_starts": 6, "batch_size": 8, "buffer_size": 90}
WITH_FINALS = {
    "isaac": partial(IsaacLike, gives_finals=True),
    "mjlab without auto_reset": partial(MjlabLike, auto_reset=False),
    "maniskill": ManiSkillLike,
    "maniskill vector": ManiSkillVectorLike,
}
WITHOUT_FINALS = {
    "isaac without finals": IsaacLike,
    "wrapped": lambda: OrderEnforcing(IsaacLike()),
    "mjlab": MjlabLike,
    "rsl_rl": RslRlLike,
    "rsl_rl 2": RslRl2Like,
}
SHAPES = WITH_FINALS | WITHOUT_FINALS
LENGTHS = [FALL, LIMIT, LIMIT]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("kind", "settings"), [(PPO, SMALL), (SAC, SMALL_SAC)])
def test_each_shape_trains_as_ordinary_environments_do(shape, kind, settings, caplog):
    settings = settings | {"central_critic": True}
    found = kind(SHAPES[shape](), **settings).learn(24).learn(24)
    assert caplog.text.count("no final observation") == (shape in WITHOUT_FINALS)
    wanted = kind(walkers(shows_end=shape in WITH_FINALS), **settings).learn(24).learn(24)
    assert same_tensors(found.state_dict(), wanted.state_dict())


def test_a_stack_of_frames_bootstraps_from_the_stack_before_the_step():
    rollout = collect(PPO(IsaacLike(), frame_stack=2, **SMALL))
    before = rollout.buffer["observations"].flatten(0, 1)[rollout.truncated_indices]
    assert len(before) == 2 and torch.equal(rollout.final_observations, before)


@pytest.mark.parametrize("shape", SHAPES)
def test_evaluation_plays_whole_episodes(shape, caplog):
    agent = PPO(env := SHAPES[shape](), central_critic=True, **SMALL).learn(24)
    caplog.clear()
    wanted = fastrl.evaluate(agent, walkers(shows_end=True), episodes=5)
    for given in (None, env):
        found = fastrl.evaluate(agent, given, episodes=5)
        assert found.lengths.tolist() == [*LENGTHS, FALL, LIMIT]
        assert found.returns == pytest.approx(wanted.returns)
    assert not caplog.text and not getattr(env, "unwrapped", env).closes


def test_a_simulator_without_reset_says_that_it_continues_its_episodes(caplog):
    agent = PPO(RslRlLike(), **SMALL).learn(24)
    assert "no reset()" not in caplog.text
    fastrl.evaluate(agent, episodes=1)
    agent.learn(24)
    assert "no reset()" in caplog.text


def test_a_limit_on_evaluation_counts_from_the_start_of_a_whole_episode(monkeypatch):
    agent = PPO(RslRlLike(), **SMALL).learn(24)
    assert fastrl.evaluate(agent, episodes=3, max_episode_steps=4).lengths.tolist() == [FALL, 4, 4]
    monkeypatch.setattr("fastrl._envs.gym.vector._LONGEST_PARTIAL_EPISODE", 2)
    with pytest.raises(FastRLError, match="has not ended after 2 steps"):
        fastrl.evaluate(agent, RslRlLike())


def test_whole_episodes_leave_out_those_that_had_begun():
    listener = Listener()
    agent = PPO(RslRlLike(), batch_episodes=3, **SMALL)
    agent.learn(2 * sum(LENGTHS), callback=listener)
    assert [episode.length for episode in listener.episodes] == 2 * LENGTHS
    assert listener.episodes[0].info["log"] == {"speed": 1.0}


def test_the_critics_group_is_kept_from_the_actor_unless_the_user_says_otherwise(caplog):
    seen = {"policy": np.ones(2), "critic": np.ones(3)}
    changed = seen | {"critic": np.full(3, 9.0)}
    agent = PPO(IsaacLike(), **SMALL)
    assert not caplog.text and agent.value(seen) != agent.value(changed)
    action = agent.predict(seen, deterministic=True)[0]
    assert action == agent.predict({"policy": torch.ones(2)}, deterministic=True)[0]
    for settings in ({"central_critic": False}, {"shared_trunk": True}):
        caplog.clear()
        PPO(IsaacLike(), **SMALL, **settings)
        assert "the actor reads IsaacLike's observation group critic" in caplog.text


@pytest.fixture
def registered():
    gymnasium.register("Walkers-v0", IsaacLike, disable_env_checker=True)
    yield "Walkers-v0"
    del gymnasium.registry["Walkers-v0"]


def test_an_id_makes_one_simulator_and_its_checkpoint_makes_it_again(registered, tmp_path):
    agent = PPO(registered, env_kwargs={"num_envs": 6}, **SMALL).learn(48)
    agent.save(tmp_path / "agent")
    loaded = fastrl.load(tmp_path / "agent").learn(48)
    assert loaded.num_timesteps == 96
    assert fastrl.evaluate(loaded, episodes=6).lengths.tolist() == [FALL] + [LIMIT] * 5
    assert fastrl.evaluate(loaded, registered, episodes=3).lengths.tolist() == LENGTHS
    with pytest.raises(FastRLError, match="a batch already"):
        fastrl.envs.make(registered, 2)


def test_a_function_is_called_once_and_what_it_made_is_closed():
    made = []

    def make():
        made.append(IsaacLike())
        return made[-1]

    agent = PPO(make, **SMALL).learn(24)
    fastrl.evaluate(agent, episodes=2)
    assert [env.closes for env in made] == [0]
    agent.close()
    agent.learn(24)
    assert [env.closes for env in made] == [1, 0]


def test_the_seed_reaches_the_simulator():
    envs = [IsaacLike() for _ in range(3)]
    for env, seed in zip(envs, (1, 1, 2), strict=True):
        PPO(env, seed=seed, **SMALL).learn(24)
    assert envs[0].seeds[-1] == envs[1].seeds[-1] != envs[2].seeds[-1]


def test_gymnasiums_time_limit_ends_the_whole_batch():
    listener = Listener()
    PPO(TimeLimit(IsaacLike(), 4), **SMALL).learn(24, callback=listener)
    found = [(e.env_index, e.length, e.terminated) for e in listener.episodes]
    assert found == 2 * [(0, FALL, True), (0, 1, False), (1, 4, False), (2, 4, False)]


def test_unbounded_actions_get_bounds_only_for_an_algorithm_that_needs_them(caplog):
    class Unbounded(IsaacLike):
        single_action_space = Box(-np.inf, np.inf, (1,))

    assert PPO(Unbounded(), **SMALL).action_space == Unbounded.single_action_space
    agent = SAC(Unbounded(), **SMALL_SAC).learn(12)
    assert agent.action_space == Box(-1, 1, (1,)) and "using -1 to 1" in caplog.text
    assert fastrl.evaluate(agent, Unbounded(), episodes=3).lengths.tolist() == LENGTHS
    with pytest.raises(FastRLError, match="needs bounded actions"):
        SAC(Unbounded(), strict=True, **SMALL_SAC)


class Arrays:
    """It works in NumPy, and declares only the batch's action space."""

    num_envs, action_space = 2, MultiDiscrete([4, 4])

    def reset(self):
        return np.zeros((2, 3))

    def step(self, actions):
        assert type(actions) is np.ndarray and actions.shape == (2,)
        return np.zeros((2, 3)), np.ones(2), np.ones(2), False, {}


def test_a_simulator_may_work_in_arrays():
    agent = PPO(Arrays(), **SMALL)
    assert (agent.observation_space.shape, agent.action_space) == ((3,), Discrete(4))
    assert next(agent.iterate(16))["episodes"] == 16


def test_a_simulator_that_declares_next_step_autoreset_is_believed():
    class Late(Arrays):
        metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}

    assert next(PPO(Late(), **SMALL).iterate(16))["episodes"] == 8


def test_one_instance_is_still_a_batch_and_an_ordinary_num_envs_is_not():
    agent = PPO(IsaacLike(num_envs=1), **SMALL)
    assert next(agent.iterate(8))["episode_length"] == FALL
    for count in (1, 4):
        (env := Counter(4)).num_envs = count
        report = next(PPO(env, **SMALL).iterate(8))
        assert (report["timesteps"], report["episode_length"]) == (8, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_envs": 8}, "holds 3: .* own num_envs"),
        ({"env_workers": 1}, "a batch already"),
        ({"max_episode_steps": 2}, "whose time limit is 5 steps"),
    ],
)
def test_settings_that_cannot_reach_a_simulator_are_refused(settings, message):
    with pytest.raises(FastRLError, match=message):
        PPO(IsaacLike, **settings)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (RslRlLike, replacing(2, torch.full((COUNT,), torch.nan)), "for terminated, not NaN"),
        (RslRlLike, replacing(2, None), "for dones, not None"),
        (RslRlLike, replacing(3, {"time_outs": torch.ones(2)}), "time_outs must be 3 flags"),
        (IsaacLike, replacing(0, {"policy": torch.zeros(COUNT, 2)}), "lacks the key 'critic'"),
        (IsaacLike, replacing(4, None), "info must be a dict"),
        (IsaacLike, lambda result: result[:3], "step must return"),
    ],
)
def test_a_step_that_does_not_fit_is_named(kind, change, message):
    class Broken(kind):
        def step(self, actions):
            return change(super().step(actions))

    with pytest.raises(FastRLError, match=message):
        PPO(Broken(), central_critic=True, **SMALL).learn(24)


def test_observations_without_a_row_for_each_instance_are_named():
    (env := IsaacLike()).num_envs = 4
    with pytest.raises(FastRLError, match=r"\['critic'\] has shape \(3, 3\), .* the 4 instances"):
        PPO(env)
