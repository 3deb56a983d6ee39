import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import fastrl

from support.internals import advantage_buffer_of, policy_of
from support.on_policy import ROWS, make, updates
from support.references import assert_close
from support.toy_envs import Counter, Endless

MONTE_CARLO = {"gamma": 1, "gae_lambda": 1, "normalize_advantage": False}


def latest(agent, *names):
    buffer = advantage_buffer_of(agent)
    return [buffer[name].flatten(0, 1).double().numpy() for name in names]


def features(observations, steps):
    x, t = observations.clip(-10, 10), steps[:, None] / 100
    return np.hstack([x, x**2, t**0, t, t**2, t**3])


@pytest.mark.parametrize("fit", ["previous", "current", "both"])
def test_the_linear_baseline_is_ridge_regression_on_the_rollouts_named(fit):
    agent = make("npg", "Pendulum-v1", baseline="linear", baseline_fit=fit)
    tables = []
    for _ in range(3):
        (report,) = updates(agent)
        observations, steps, returns = latest(agent, "observations", "episode_steps", "returns")
        tables.append((features(observations, steps), returns))

    def solved(*rollouts):
        x, y = (np.concatenate(parts) for parts in zip(*rollouts, strict=True))
        ridge = np.sqrt(1e-5) * np.eye(x.shape[1])
        weights = np.linalg.lstsq(np.vstack([x, ridge]), np.append(y, 0 * ridge[0]), rcond=None)[0]
        return weights, np.mean((x @ weights - y) ** 2)

    used = {"previous": tables[1:2], "current": tables[2:], "both": tables[1:]}[fit]
    assert_close(latest(agent, "values")[0], tables[2][0] @ solved(*used)[0], 1e-5)
    weights, error = solved(*(used if fit == "both" else tables[2:]))
    assert report["value_loss"] == pytest.approx(error, rel=1e-5)
    assert_close(agent.value(observations), features(observations, 0 * steps) @ weights, 1e-5)


@pytest.mark.parametrize("next_step_reset", [False, True])
def test_time_counts_from_each_episodes_start_across_rollouts(next_step_reset):
    env = SyncVectorEnv([lambda: Counter(7)] * 2) if next_step_reset else lambda: Counter(7)
    agent = make("npg", env, baseline="linear", n_envs=2, n_steps=5, max_episode_steps=None)
    for _ in range(6):
        updates(agent)
        counts, steps, valid = latest(agent, "observations", "episode_steps", "valid")
        assert (counts[:, 0] == steps)[valid > 0].all()


def test_time_features_explain_what_the_observation_cannot():
    def explained(baseline):
        agent = make("npg", lambda: Endless("terminated"), baseline=baseline, **MONTE_CARLO)
        return updates(agent, 2)[-1]["explained_variance"]

    assert explained("linear") > 0.99 and abs(explained("mlp")) < 1e-3


def test_a_linear_baseline_bootstraps_at_a_time_limit():
    agent = make("a2c", lambda: Endless(reward=2.0), baseline="linear", gamma=0.8)
    assert agent.learn(40 * ROWS).value([1.0]) == pytest.approx(10, rel=1e-3)


def test_times_beyond_the_fit_count_as_its_last():
    policy = policy_of(make("npg", baseline="linear").learn(ROWS))
    steps = torch.tensor([0, policy.linear_baseline.last_step, 1e6])
    first, last, far = policy.critic_outputs(torch.zeros(3, 4), steps).tolist()
    assert first != last == far


@pytest.mark.parametrize(
    ("fit", "steps"), [("previous", [6, 6]), ("current", [6, 6]), ("both", [6, 12])]
)
def test_a_network_is_fitted_before_or_after_it_judges(fit, steps):
    agent = make("npg", baseline_fit=fit)
    assert [report["critic_gradient_steps"] for report in updates(agent, 2)] == steps
    observations, values = latest(agent, "observations", "values")
    assert np.allclose(agent.value(observations), values) == (fit != "previous")


@pytest.mark.parametrize("member", ["ppo", "trpo"])
def test_overflowing_returns_are_an_error(member):
    with pytest.raises(fastrl.FastRLError, match="diverged"):
        make(member, "Pendulum-v1", baseline="linear", reward_scale=1e38).learn(ROWS)
