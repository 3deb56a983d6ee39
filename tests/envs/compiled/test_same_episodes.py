"""Compiled code must play the interpreter's episodes, whichever way the class is written."""

import dataclasses
import enum
import math

import grid_world
import inventory
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from numpy.typing import NDArray

import fastrl
from fastrl.envs import CompiledEnv

from support.compiled_envs import Slider, assert_same_episodes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled_cache")]


class Move(enum.IntEnum):
    BACK = 1
    FORTH = 2


@dataclasses.dataclass
class Physics:
    gravity: float = 9.8

    def weight(self, mass):
        return mass * self.gravity


PHYSICS, SIGNS, COSTS = Physics(), {Move.BACK: -1, Move.FORTH: 1}, [1, 2.5]


def nudge(env, size=0.1):
    env.heat += size * env.np_random.random()


class Cart(CompiledEnv):
    observation_space = Dict(
        place=Box(-np.inf, np.inf, (3,), np.float64),
        count=Box(0, 255, (), np.uint8),
        lit=MultiBinary(1),
    )
    action_space = Tuple((Discrete(2, start=1), Box(-1, 1, (1,))))
    max_episode_steps = 15
    SCALE = 2

    mass: float = 1
    mode: str = "calm"
    bonus: float | None = None
    prices: np.ndarray = np.linspace(0, 1, 2000)

    place: NDArray[np.float32]
    heat: np.float32
    count: np.uint8

    def reset_state(self, rng):
        self.place, self.heat = (rng.random(), 0), 0.1

    @classmethod
    def scaled(cls, x):
        return cls.SCALE * x**3

    @property
    def is_far(self):
        return abs(self.place[0]) > 2

    def step_state(self, action, rng):
        move, force = action
        before = self.place
        self.place = before[0] + 0.1 * before[1], before[1] + SIGNS[move] * force[0] * 0.3
        self.place[1] = np.clip(self.place[1], -0.7, 0.7)
        self.count += 100
        reward = self.scaled(self.place[0] - before[0]) - COSTS[move - 1] * self.prices[self.count]
        if self.mode == "windy":
            nudge(self, size=PHYSICS.weight(self.mass))
        if self.bonus is not None:
            reward += self.bonus
        return reward + np.float32(force[0]) * 0.1, self.is_far

    def observe(self):
        return {"place": (self.place, self.heat), "lit": self.heat > 1, "count": self.count}


def test_fields_helpers_constants_and_narrow_types(caplog):
    friction = 0.9

    class HeavyCart(Cart):
        mass, SCALE = 3.0, 5

        def step_state(self, action, rng):
            reward, terminated = super().step_state(action, rng)
            self.heat = friction * self.heat + math.sin(reward)
            return reward, terminated

    assert_same_episodes(HeavyCart, mode="windy")
    assert_same_episodes(HeavyCart, mode="windy", mass=0.5, max_episode_steps=40)
    assert not caplog.messages


class Draws(Slider):
    observation_space = Box(-np.inf, np.inf, (21,), np.float64)

    def observe(self):
        rng = self.np_random
        return (
            (rng.integers(5), rng.integers(0, 2**40), rng.normal(1, 2), rng.binomial(500, 0.6)),
            rng.uniform((0, 1), 3),
            rng.choice(9, 3, replace=False),
            rng.choice(4, 3, replace=False, p=(0.7, 0.1, 0.1, 0.1)),
            rng.permutation(4),
            rng.multinomial(9, (0.2, 0.3, 0.5)),
            (rng.choice(3), rng.random(21).sum()),
        )


def test_draws_are_numpys():
    assert_same_episodes(Draws)


def test_the_inventory_example_beats_a_poor_rule():
    assert_same_episodes(inventory.Inventory, penalty=3)
    mean = fastrl.evaluate(inventory.train(80_000), episodes=8).mean
    assert mean > inventory.order_up_to(15, episodes=8)


def test_the_grid_world_example_is_solved_and_renders():
    agent = grid_world.train(40_000)
    assert agent.backend["collector"] == "fused"
    assert fastrl.evaluate(agent, episodes=8).mean > 1
    env = grid_world.KeyAndDoor(render_mode="rgb_array")
    env.reset(seed=0)
    assert env.render().shape == (7 * 32, 9 * 32, 3)
