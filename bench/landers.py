"""Policies for the lunar lander, and same-seed episodes on two backends. The tests use them too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic

import fastrl
from fastrl._config.presets import find_preset

# From a batch of observations to a batch of actions.
Policy = Callable[[np.ndarray], np.ndarray]


def random_policy(env_id: str) -> Policy:
    rng = np.random.default_rng(0)
    if "Continuous" in env_id:
        return lambda observations: rng.uniform(-1, 1, (len(observations), 2)).astype(np.float32)
    return lambda observations: rng.integers(4, size=len(observations))


def heuristic_policy(env_id: str) -> Policy:
    """Gymnasium's heuristic controller, which lands."""
    env = gymnasium.make(env_id)
    dtype = env.action_space.dtype
    return lambda observations: np.array([heuristic(env, row) for row in observations], dtype)


def scraping_policy(env_id: str) -> Policy:
    """Lands, and then fires its side engines to and fro, so that it never comes to rest."""
    land, rng = heuristic_policy(env_id), np.random.default_rng(0)

    def act(observations: np.ndarray) -> np.ndarray:
        actions, down = land(observations), observations[:, 1] < 0.01
        direction = rng.choice([-1, 1], down.sum())
        actions[down] = np.outer(direction, [0, 1]) if actions.ndim == 2 else 2 + direction
        return actions

    return act


def trained_policy(env_id: str) -> Policy:
    agent = fastrl.PPO(env_id, seed=0).learn(find_preset("ppo", env_id, {}).timesteps)
    return lambda observations: agent.predict(observations)[0]


class Episodes(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray


def play_natively(env_id: str, policy: Policy, count: int, **kwargs: Any) -> Episodes:
    """Plays `count` episodes on the native lander. Episode i has seed i."""
    envs = fastrl.envs.make(env_id, count, "native", **kwargs)
    observations, _ = envs.reset(seed=0)
    returns, lengths, running = np.zeros(count), np.zeros(count), np.ones(count, bool)
    while running.any():
        observations, rewards, terminated, truncated, _ = envs.step(policy(observations))
        returns += rewards * running
        lengths += running
        running &= ~(terminated | truncated)
    return Episodes(returns, lengths)


def play_on_box2d(env_id: str, policy: Policy, count: int, **kwargs: Any) -> Episodes:
    """Calls the policy as `play_natively` does, so that a random one takes the same actions."""
    envs = {seed: gymnasium.make(env_id, **kwargs) for seed in range(count)}
    observations = np.array([env.reset(seed=seed)[0] for seed, env in envs.items()])
    returns, lengths = np.zeros(count), np.zeros(count)
    while envs:
        actions = policy(observations)
        for seed, env in list(envs.items()):
            observations[seed], reward, terminated, truncated, _ = env.step(actions[seed])
            returns[seed] += reward
            lengths[seed] += 1
            if terminated or truncated:
                del envs[seed]
    return Episodes(returns, lengths)


class Agreement(NamedTuple):
    box2d_return: float
    return_gap: float
    length_gap: float
    """The difference in mean episode length, as a fraction of Box2D's."""
    within_50: float
    within_1: float

    @classmethod
    def measure(
        cls, env_id: str, make_policy: Callable[[], Policy], count: int, **kwargs: Any
    ) -> "Agreement":
        ours = play_natively(env_id, make_policy(), count, **kwargs)
        theirs = play_on_box2d(env_id, make_policy(), count, **kwargs)
        gaps = ours.returns - theirs.returns
        length_gap = ours.lengths.mean() / theirs.lengths.mean() - 1
        shares = (np.mean(abs(gaps) <= points) for points in (50, 1))
        return cls(theirs.returns.mean(), gaps.mean(), length_gap, *shares)

    @property
    def holds(self) -> bool:
        return abs(self.return_gap) <= 8 and abs(self.length_gap) <= 0.05 and self.within_50 >= 0.9


def flight_errors(env_id: str, count: int, **kwargs: Any) -> np.ndarray:
    """Each episode's largest difference in any observation over the first 40 random steps."""
    both = [fastrl.envs.make(env_id, count, b, **kwargs) for b in ("native", "gymnasium")]
    ours, theirs = (envs.reset(seed=0)[0] for envs in both)
    policy, errors = random_policy(env_id), [abs(ours - theirs).max(1)]
    for _ in range(40):
        actions = policy(ours)
        ours, theirs = (envs.step(actions)[0] for envs in both)
        errors.append(abs(ours - theirs).max(1))
    return np.max(errors, axis=0)
