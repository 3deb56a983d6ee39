"""Box2D is the reference. bench/lander_fidelity.py runs the same checks on a larger sample."""

from functools import partial

import numpy as np
import pytest

import fastrl

pytest.importorskip("Box2D")
import landers

LANDERS = ["LunarLander-v3", "LunarLanderContinuous-v3"]
WINDY = {"enable_wind": True, "gravity": -7.5, "wind_power": 19, "turbulence_power": 1.9}


@pytest.mark.parametrize("kwargs", [{}, WINDY], ids=["calm", "windy"])
@pytest.mark.parametrize("env_id", LANDERS)
def test_flight_follows_box2d(env_id, kwargs):
    assert landers.flight_errors(env_id, 20, **kwargs).max() < 1e-4


@pytest.mark.parametrize(
    ("env_id", "policy", "kwargs"),
    [
        (LANDERS[0], landers.random_policy, {}),
        (LANDERS[0], landers.heuristic_policy, {}),
        (LANDERS[1], landers.random_policy, WINDY),
        (LANDERS[1], landers.heuristic_policy, {"enable_wind": True, "wind_power": 5}),
        (LANDERS[1], landers.scraping_policy, {"max_episode_steps": 300}),
    ],
)
@pytest.mark.slow
def test_whole_episodes_follow_box2d(env_id, policy, kwargs):
    found = landers.Agreement.measure(env_id, partial(policy, env_id), 60, **kwargs)
    assert found.holds and found.within_1 > 0.4, found


@pytest.mark.slow
def test_the_preset_lands_on_box2d_as_it_does_natively():
    policy = landers.trained_policy(LANDERS[0])
    found = landers.Agreement.measure(LANDERS[0], lambda: policy, 80)
    assert found.holds and found.box2d_return > 200, found


def test_rewards_and_later_episodes_follow_box2d():
    """Wind draws half-words from the generator, which must stay in step across resets."""
    options = {**WINDY, "max_episode_steps": 20, "continuous": True}
    both = [fastrl.envs.make(LANDERS[0], 3, b, **options) for b in ("native", "gymnasium")]
    assert both[0].observation_space == both[1].observation_space
    assert both[0].action_space == both[1].action_space
    for envs in both:
        envs.reset(seed=11)
    both[0].action_space.seed(0)
    for _ in range(100):
        actions = both[0].action_space.sample()
        ours, theirs = (envs.step(actions)[:4] for envs in both)
        for found, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found * 1.0, expected * 1.0, atol=2e-3)
