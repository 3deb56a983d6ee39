"""Small `CompiledEnv`s that several test files share, since each one takes a while to compile."""

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.utils.env_checker import data_equivalence

import fastrl
from fastrl.envs import CompiledEnv


class Queue(CompiledEnv):
    """Serves none, one or two customers, but no more than are waiting."""

    observation_space = Box(0, np.inf, (2,))
    action_space = Discrete(3)
    max_episode_steps = 12

    arrivals: float = 1.2
    waiting: int
    days: int  # It outlasts episodes.

    def reset_state(self, rng):
        self.waiting = rng.integers(3)

    def step_state(self, action, rng):
        if action > self.waiting:
            raise ValueError("the mask was ignored")
        self.waiting += rng.poisson(self.arrivals) - action
        self.days += 1
        return -0.3 * self.waiting - 0.1 * action, self.waiting > 5

    def observe(self):
        return self.waiting, self.days % 7

    def action_masks(self):
        return True, self.waiting > 0, self.waiting > 1

    def state(self):
        return self.waiting, self.days


class Slider(CompiledEnv):
    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-0.5, 2, (1,))
    max_episode_steps = 9

    x: float

    def reset_state(self, rng):
        self.x = rng.random()

    def step_state(self, action, rng):
        self.x += 0.1 * action[0]
        return -abs(self.x), False

    def observe(self):
        return self.x


class Switches(CompiledEnv):
    observation_space = MultiDiscrete([2, 3], start=[0, -1])
    action_space = MultiDiscrete([2, 3], start=[0, -1])
    max_episode_steps = 9

    last: tuple[int, int]

    def reset_state(self, rng):
        self.last = (0, 0)

    def step_state(self, action, rng):
        self.last = (action[0], action[1])
        return action[0] * action[1], False

    def observe(self):
        return self.last


def assert_same_episodes(env, steps=60, **kwargs):
    """Plays compiled and interpreted instances side by side. Every bit must agree."""
    compiled, interpreted = (
        fastrl.envs.make(env, 3, backend, autoreset_mode="SameStep", **kwargs)
        for backend in ("numba", "gymnasium")
    )
    assert data_equivalence(compiled.reset(seed=5), interpreted.reset(seed=5), exact=True)
    compiled.action_space.seed(0)
    for _ in range(steps):
        actions = compiled.action_space.sample()
        if hasattr(compiled, "action_masks"):
            masks = compiled.action_masks()
            np.testing.assert_array_equal(masks, interpreted.call("action_masks"))
            actions = np.where(masks[range(3), actions], actions, masks.argmax(1))
        found, expected = compiled.step(actions), interpreted.step(actions)
        np.testing.assert_equal(found[:4], expected[:4])
        assert data_equivalence(found[0], expected[0], exact=True)
        for index in np.flatnonzero(found[2] | found[3]):
            finals = (step[4]["final_obs"][index] for step in (found, expected))
            np.testing.assert_equal(*finals)
