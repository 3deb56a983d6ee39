import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import fastrl
from fastrl import PPO, FastRLError
from fastrl._training.evaluation import Evaluation

from support.toy_envs import Counter, Faulty, in_turn, replacing, same_tensors


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_raw_returns_with_no_length_favoured(mode):
    agent = PPO(Counter, normalize_reward=True, n_steps=8).learn(64)
    envs = [Counter(1, reward=5.0), Counter(40, reward=5.0)]
    source = in_turn(*envs)
    if mode is not None:
        source = SyncVectorEnv([in_turn(env) for env in envs], autoreset_mode=mode)
    result = fastrl.evaluate(agent, source, episodes=6, n_envs=2)
    assert result.lengths.tolist() == [1, 40] * 3 and result.returns.tolist() == [5, 200] * 3
    assert (result.mean, result.std) == (102.5, 97.5)


def test_the_seed_decides_the_episodes_whatever_the_number_of_copies():
    agent = PPO("Pendulum-v1", max_episode_steps=10)
    one, five = (fastrl.evaluate(agent, episodes=7, n_envs=n).returns for n in (1, 5))
    np.testing.assert_allclose(one, five, rtol=1e-6)
    others = fastrl.evaluate(agent, episodes=7, seed=1).returns
    sampled = fastrl.evaluate(agent, episodes=7, deterministic=False).returns
    assert len({*one, *others, *sampled}) == 21


def test_evaluating_and_predicting_do_not_disturb_training():
    plain, watched = (PPO("Pendulum-v1", n_steps=16, max_episode_steps=9) for _ in range(2))
    for _ in watched.iterate(384):
        fastrl.evaluate(watched, episodes=2, deterministic=False)
        watched.predict(np.ones(3), deterministic=False)
    assert same_tensors(watched.state_dict(), plain.learn(384).state_dict())


def test_evaluating_on_the_training_environment_itself_restarts_its_episode():
    env = Counter(5)
    agent = PPO(env, n_steps=8, batch_size=8).learn(8)
    fastrl.evaluate(agent, env, episodes=2)
    assert not env.closed
    assert next(agent.iterate(8))["episode_length"] == 5


def test_endless_episodes_are_cut_aloud(caplog):
    agent = PPO(Counter)
    assert fastrl.evaluate(agent, Counter(-1), 1, max_episode_steps=9).lengths.tolist() == [9]
    assert not caplog.messages
    assert fastrl.evaluate(agent, Counter(-1), 1).lengths.tolist() == [10_000]
    assert "declares no time limit" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "CartPole-v1"}, "CartPole-v1 has the observation space"),
        ({"episodes": 0}, "episodes must be"),
        ({"env": Faulty(replacing(1, np.nan))}, "step 7: the reward holds NaN"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(FastRLError, match=message):
        fastrl.evaluate(PPO(Counter), **options)


@pytest.mark.parametrize("count", [2, 3, 4, 9, 100, 50_001])
def test_the_confidence_interval_is_students(count):
    stats = pytest.importorskip("scipy.stats")
    returns = np.random.default_rng(count).normal(0, 30, count)
    low, high = Evaluation(returns, np.ones(count)).confidence_interval
    assert (low + high) / 2 == pytest.approx(returns.mean())
    margin = stats.t.ppf(0.975, count - 1) * stats.sem(returns)
    assert (high - low) / 2 == pytest.approx(margin, rel=1e-4)
