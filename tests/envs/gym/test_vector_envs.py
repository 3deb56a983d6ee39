"""What a user's `VectorEnv` may give: lists of infos, scores, time limits and end flags."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward, vector

import fastrl
from fastrl import PPO, FastRLError
from fastrl._envs.make import choose_env_factory

from support.on_policy import Listener
from support.rich_envs import Rich
from support.toy_envs import Counter, Telling, replacing, same_tensors

SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "net_arch": [4], "threads": 1}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_list_of_infos_gives_what_a_dict_gives(mode):
    def trained(make, wrap, **settings):
        env, listener = wrap(SyncVectorEnv([make] * 2, autoreset_mode=mode)), Listener()
        return PPO(env, **SMALL, **settings).learn(32, callback=listener), listener

    found, wanted = (
        trained(partial(Rich, state="info"), wrap, central_critic=True)[0].state_dict()
        for wrap in (vector.DictInfoToList, VectorWrapper)
    )
    assert same_tensors(found, wanted)
    found, wanted = (trained(Telling, w)[1].steps for w in (vector.DictInfoToList, VectorWrapper))
    assert found and found == wanted


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("records_inside", [False, True])
@pytest.mark.parametrize("outermost", [VectorWrapper, vector.DictInfoToList])
def test_recorded_scores_are_reported_and_evaluated(mode, records_inside, outermost):
    def make():
        env = TransformReward(Counter(4), lambda _: 10.0)
        return RecordEpisodeStatistics(env) if records_inside else env

    env = SyncVectorEnv([make] * 2, autoreset_mode=mode)
    if not records_inside:
        env = vector.RecordEpisodeStatistics(env)
    agent = PPO(outermost(vector.ClipReward(env, -1, 1)), **SMALL)
    assert next(agent.iterate(16))["episode_return"] == 40
    assert fastrl.evaluate(agent, episodes=3).returns.tolist() == [40] * 3


def limited(*limits):
    return SyncVectorEnv(
        [lambda n=n: TimeLimit(Counter(99), n) if n else Counter() for n in limits]
    )


@pytest.mark.parametrize(
    ("make", "has_limit"),
    [
        (lambda: limited(3, 4), True),
        (lambda: vector.ClipReward(limited(3, 3), -1, 1), True),
        (lambda: limited(3, None), False),
        (lambda: gymnasium.make_vec("CartPole-v1", 2), True),
        (lambda: fastrl.envs.make("CartPole-v1", 2), True),
    ],
)
def test_time_limits_inside_are_seen(make, has_limit):
    assert choose_env_factory(make(), {}).has_time_limit == has_limit


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_the_time_limit_of_a_pool_is_seen():
    envpool = pytest.importorskip("envpool")
    for limit, has_limit in ((7, True), (2**31 - 1, False)):
        own = envpool.make("CartPole-v1", "gymnasium", num_envs=2, max_episode_steps=limit)
        made = fastrl.envs.make("CartPole-v1", 2, "envpool", max_episode_steps=limit)
        assert [choose_env_factory(e, {}).has_time_limit for e in (own, made)] == [has_limit] * 2


def test_evaluation_plays_up_to_the_limit_inside(monkeypatch, caplog):
    monkeypatch.setattr("fastrl._training.evaluation._UNLIMITED_EPISODE_STEPS", 5)
    agent = PPO(limited(7, 7), max_episode_steps=7, **SMALL)
    assert fastrl.evaluate(agent, episodes=2).lengths.tolist() == [7, 7] and not caplog.text


@pytest.mark.parametrize(("position", "name"), [(2, "terminated"), (3, "truncated")])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (np.array([0, np.nan]), "environment 1: .* {}, not NaN"),
        ([False, None], "environment 1: .* {}, not None"),
        ([False, "False"], "environment 1: .* {}, not 'False'"),
        (None, "{}, not None"),
        (np.zeros(3, bool), "{} must be 2 flags"),
    ],
)
def test_what_is_no_flag_is_named(position, name, flags, message):
    class Broken(VectorWrapper):
        def step(self, actions):
            return replacing(position, flags)(super().step(actions))

    with pytest.raises(FastRLError, match=message.format(name)):
        PPO(Broken(SyncVectorEnv([Counter] * 2)), **SMALL).learn(16)


@pytest.mark.parametrize(
    "make", [Counter, lambda length: Counter(length), lambda length: limited(length, length)]
)
def test_env_kwargs_reach_a_class_or_a_function(make, tmp_path):
    agent = PPO(make, env_kwargs={"length": 2}, **SMALL)
    assert next(agent.iterate(16))["episode_length"] == 2
    assert fastrl.evaluate(agent, episodes=2).lengths.tolist() == [2, 2]
    agent.save(tmp_path / "agent")
    assert fastrl.evaluate(fastrl.load(tmp_path / "agent", make), episodes=1).lengths == [2]
    other = fastrl.load(tmp_path / "agent", lambda: Counter(6))
    assert fastrl.evaluate(other, episodes=1).lengths == [6]
