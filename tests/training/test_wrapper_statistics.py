"""Evaluation gets the statistics that a user's wrappers gathered in training, or says why not."""

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv

import fastrl
from fastrl._envs.wrapper_statistics import statistics_of

from support.toy_envs import Counter

SMALL = {"preset": False, "n_steps": 40, "batch_size": 40, "n_epochs": 1, "net_arch": [4]}
LACKING = "evaluated without the statistics"


class PaysWhatItShows(gymnasium.Wrapper):
    """Its return is the square of an episode's last observation, as the agent sees it."""

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(observation[0] ** 2) * terminated, terminated, truncated, info


def normalised():
    return PaysWhatItShows(wrappers.NormalizeObservation(Counter(4, offset=10)))


# The observations are 10 to 14, with a mean of 12 and a variance of 2.
TRAINED = pytest.approx([(14 - 12) ** 2 / 2] * 3, rel=0.05)


def returns(agent, *env):
    return fastrl.evaluate(agent, *env, episodes=3).returns.tolist()


@pytest.mark.parametrize(
    "settings", [{}, {"frame_stack": 2}, pytest.param({"env_workers": 2}, marks=pytest.mark.slow)]
)
def test_new_instances_get_the_trained_statistics(settings, caplog):
    agent = fastrl.PPO(normalised, n_envs=2, **SMALL, **settings).learn(400)
    assert "a saved or exported agent does not have them" in caplog.text
    found = returns(agent)
    assert found == TRAINED and len(set(found)) == 1 and LACKING not in caplog.text
    assert returns(agent, normalised) == returns(agent, normalised()) == found
    agent.close()


@pytest.mark.parametrize("is_vector", [False, True])
def test_evaluation_leaves_the_statistics_of_the_users_object_alone(is_vector):
    inner = normalised()
    agent = fastrl.PPO(SyncVectorEnv([lambda: inner]) if is_vector else inner, **SMALL).learn(200)
    before = dict(vars(inner.env.obs_rms))
    assert returns(agent) == TRAINED
    assert vars(inner.env.obs_rms) == before and inner.env.update_running_mean


def test_pooled_statistics_are_those_of_all_the_observations():
    envs, seen = [normalised(), normalised()], [np.arange(50.0), np.arange(200.0, 220.0)]
    for env, observations in zip(envs, seen, strict=True):
        env.env.obs_rms.update(observations[:, None])
    (moments,) = statistics_of(envs).values()
    both = np.concatenate(seen)
    assert [*moments.mean, *moments.var] == pytest.approx([both.mean(), both.var()], rel=1e-4)


def test_a_loaded_agent_is_warned_unless_the_user_restores_the_statistics(tmp_path, caplog):
    env = normalised()
    fastrl.PPO(env, **SMALL).learn(200).save(tmp_path / "agent.safetensors")
    loaded = fastrl.load(tmp_path / "agent.safetensors")
    assert returns(loaded, env) == TRAINED and LACKING not in caplog.text
    returns(loaded, normalised)
    assert f"{LACKING} that NormalizeObservation gathered" in caplog.text


def test_statistics_that_the_user_froze_are_kept(caplog):
    def frozen():
        env = normalised()
        env.env.update_running_mean = False
        return env

    assert returns(fastrl.PPO(frozen, n_envs=1, **SMALL).learn(40)) == pytest.approx([196] * 3)
    assert "statistics" not in caplog.text


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_unknown_scheme_is_announced_if_its_numbers_move(rate, is_loaded, tmp_path, caplog):
    class Centred(gymnasium.ObservationWrapper):
        running_mean = 0.0

        def observation(self, observation):
            self.running_mean += rate * (float(observation[0]) - self.running_mean)
            return observation - np.float32(self.running_mean)

    def make():
        env = Centred(Counter(4))
        env.running_mean = 0.0
        return env

    agent = fastrl.PPO(make, n_envs=2, **SMALL).learn(80)
    if is_loaded:
        agent.save(tmp_path / "agent.safetensors")
        agent = fastrl.load(tmp_path / "agent.safetensors")
    returns(agent, make)
    assert (f"{LACKING} that Centred" in caplog.text) == (rate > 0)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_normalised_rewards_are_undone_by_a_recorder_or_announced(is_recorded, caplog):
    def make():
        env = Counter(4, reward=50.0)
        return wrappers.NormalizeReward(
            wrappers.RecordEpisodeStatistics(env) if is_recorded else env
        )

    found = returns(fastrl.PPO(make, n_envs=1, **SMALL).learn(40))
    assert (found == [200] * 3) == is_recorded
    assert ("that NormalizeReward passed on" in caplog.text) != is_recorded
