"""Warnings for on-policy training that fails without an error."""

import pytest
from gymnasium import spaces

import fastrl

from support.on_policy import ENVS, MEMBERS, SMALL, make, updates
from support.toy_envs import Counter

pytestmark = pytest.mark.usefixtures("one_thread")


def warnings_of(caplog, agent, count=3):
    updates(agent, count)
    return caplog.messages


@pytest.mark.parametrize("member", MEMBERS)
@pytest.mark.parametrize("env", ENVS)
def test_ordinary_training_gets_no_warning(member, env, caplog):
    assert not warnings_of(caplog, make(member, env), 12)


@pytest.mark.parametrize("member", MEMBERS)
def test_huge_rewards_get_one_warning_whose_remedy_works(member, caplog):
    def env():
        return Counter(reward=1e6)

    (warning,) = warnings_of(caplog, make(member, env, normalize_value=False))
    assert "returns are too large" in warning and "turn on normalize_value" in warning
    assert ("drown" in warning) == (member not in ("ppg", "trpo", "npg"))
    caplog.clear()
    assert not warnings_of(caplog, make(member, env, normalize_value=True))


def test_a_linear_baseline_copes_with_huge_rewards(caplog):
    agent = fastrl.TRPO("CartPole-v1", **SMALL, reward_scale=1e6, baseline="linear")
    assert not warnings_of(caplog, agent)


def test_a_diverging_critic_is_blamed_on_its_own_rate(caplog):
    agent = make("ppo", normalize_value=True, critic_learning_rate=1e4)
    (warning,) = warnings_of(caplog, agent)
    assert warning.endswith("lower critic_learning_rate")


@pytest.mark.parametrize("algo", [fastrl.PPO, fastrl.PPG, fastrl.A2C])
@pytest.mark.parametrize("env", ENVS)
def test_a_huge_learning_rate_is_named_once_for_each_symptom(algo, env, caplog):
    warnings = warnings_of(caplog, algo(env, preset=False, n_steps=32, learning_rate=1), 4)
    assert warnings and all("lower learning_rate" in warning for warning in warnings)
    assert len({warning[:20] for warning in warnings}) == len(warnings)


def test_an_undamped_natural_gradient_is_named(caplog):
    agent = fastrl.NPG("CartPole-v1", preset=False, cg_damping=0, n_critic_updates=1)
    (warning,) = (text for text in warnings_of(caplog, agent, 4) if "KL divergence" in text)
    assert "raise cg_damping from 0" in warning


def test_an_entropy_bonus_that_inflates_the_noise_is_named(caplog):
    agent = make("a2c", "Pendulum-v1", ent_coef=1000, learning_rate=0.03)
    (warning,) = warnings_of(caplog, agent, 100)
    assert "standard deviation" in warning and "lower ent_coef" in warning


def test_noise_that_the_user_asked_for_is_no_trouble(caplog):
    assert not warnings_of(caplog, make("ppo", "Pendulum-v1", log_std_init=8))
    assert not warnings_of(caplog, make("a2c", lambda: Counter(action_space=spaces.Discrete(1))))
