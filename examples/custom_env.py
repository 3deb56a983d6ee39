"""Trains PPO on a custom environment, in which a heater must keep a room at 21 degrees.

The observation is the inside and the outside temperature, and the action is the heater's power.
To train on this environment from the command line, run this in the examples folder:

    fastrl train --env custom_env:Thermostat-v0
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

import fastrl


class Thermostat(gymnasium.Env):
    observation_space = Box(-50, 100, (2,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform([15, -5], [25, 15])
        return np.float32([self.inside, self.outside]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.inside += 0.1 * (self.outside - self.inside) + 2 * (1 + action[0])
        return np.float32([self.inside, self.outside]), -abs(self.inside - 21), False, False, {}


gymnasium.register("Thermostat-v0", Thermostat, max_episode_steps=50)


def train() -> fastrl.PPO:
    # This environment has no preset. Its observations and returns are large, so normalise both.
    scaled = {"normalize_obs": True, "normalize_value": True}
    return fastrl.PPO("Thermostat-v0", gamma=0.8, learning_rate="lin_0.003", **scaled).learn(40_960)


if __name__ == "__main__":
    print(fastrl.evaluate(train()))
