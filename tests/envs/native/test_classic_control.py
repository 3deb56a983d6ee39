"""Gymnasium's environments, in float64 NumPy, are the reference."""

import gymnasium
import numpy as np
import pytest

import fastrl
from fastrl._envs.native.registry import GYMNASIUM_EQUIVALENTS

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")
CLASSIC = [env_id for env_id in GYMNASIUM_EQUIVALENTS if "Lander" not in env_id]


def swing(observations):
    return observations[:, -1] > 0


# These reach what random actions do not: time limits, goals, speed limits and unstable balance.
SKILLED = {
    "CartPole-v0": lambda o: (o @ [0.1, 0.3, 3, 1] > 0).astype(int),
    "CartPole-v1": lambda o: (o @ [0.1, 0.3, 3, 1] > 0).astype(int),
    "Pendulum-v1": lambda o: np.where(swing(o), 2, -2).astype(np.float32)[:, None],
    "Acrobot-v1": lambda o: 2 * swing(o),
    "MountainCar-v0": lambda o: 2 * swing(o),
    "MountainCarContinuous-v0": lambda o: np.where(swing(o), 0.9, -1).astype(np.float32)[:, None],
}


def run_both(env_id, steps, policy=None, count=5, seed=7, options=None, **kwargs):
    """Asserts that they agree, and returns how many episodes terminated and were truncated."""
    ours, theirs = (fastrl.envs.make(env_id, count, b, **kwargs) for b in ("native", "gymnasium"))
    assert ours.single_observation_space == theirs.single_observation_space
    assert ours.single_action_space == theirs.single_action_space
    ours.action_space.seed(0)
    found, expected = (envs.reset(seed=seed, options=options)[0] for envs in (ours, theirs))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-7)
    ends = np.zeros(2, int)
    for _ in range(steps):
        actions = policy(expected) if policy else ours.action_space.sample()
        (found, rewards, *flags, _), (expected, due, *raised, _) = (
            envs.step(actions) for envs in (ours, theirs)
        )
        assert abs(found - expected).max() <= 1e-6 and abs(rewards - due).max() <= 1e-8
        assert np.array_equal(flags, raised)
        ends += np.sum(flags, axis=1)
    return ends


@pytest.mark.parametrize("env_id", CLASSIC)
def test_random_episodes_agree_step_by_step(env_id, isa):
    assert run_both(env_id, gymnasium.spec(env_id).max_episode_steps + 10).sum() >= 5


@pytest.mark.parametrize("env_id", CLASSIC)
def test_skilled_episodes_agree_step_by_step(env_id):
    terminated, truncated = run_both(env_id, 510, SKILLED[env_id])
    assert (truncated if env_id.startswith(("CartPole", "Pendulum")) else terminated) >= 5


@pytest.mark.parametrize(
    ("env_id", "arguments"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("CartPole-v1", {"max_episode_steps": 9, "options": {"low": 0.1, "high": 0.2}}),
        ("Pendulum-v1", {"g": 3.7, "max_torque": 0.3, "max_speed": 1.7}),
        ("Pendulum-v1", {"options": {"x_init": 0.5, "y_init": 4}}),
        ("Acrobot-v1", {"options": {"low": -3, "high": 3}}),
        ("MountainCar-v0", {"goal_velocity": 0.02, "options": {"low": 0.3, "high": 0.6}}),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.002, "options": {"high": 0.6}}),
        ("Pendulum-v1", {"seed": [0, 2**32, 2**64 + 1, 5, 5]}),
    ],
)
def test_arguments_mean_what_they_mean_in_gymnasium(env_id, arguments):
    assert run_both(env_id, 210, **{"max_episode_steps": 100, **arguments}).sum() >= 5


def test_the_pendulums_limits_bind():
    envs = fastrl.envs.make("Pendulum-v1", 4, "native", max_torque=5, max_speed=3)
    envs.reset(seed=0)
    speeds = [envs.step(np.full((4, 1), 5))[0][:, 2] for _ in range(50)]
    assert np.max(speeds) == 3


def test_both_flags_are_set_when_both_hold():
    envs = fastrl.envs.make("CartPole-v1", 1, "native", max_episode_steps=8)
    envs.reset(seed=4)
    flags = [np.ravel(envs.step([0])[2:4]).tolist() for _ in range(8)]
    assert flags == [[False, False]] * 7 + [[True, True]]
