"""A game with lives, and the wrapper that makes an episode of each life."""

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

SCORE, LENGTH = 84.0, 12


class Arcade(gymnasium.Env):
    """Three lives of four steps each, and seven points for each step."""

    observation_space, action_space = spaces.Box(0, 12, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), 7.0, self.steps == LENGTH, False, {}


class Lives(gymnasium.Wrapper):
    """Each life is an episode with clipped rewards. A reset during a game does nothing."""

    flag = "is_over"

    def __init__(self, env):
        super().__init__(env)
        setattr(self, self.flag, True)

    def reset(self, **options):
        if getattr(self, self.flag):
            return self.env.reset(**options)
        return np.float32([self.unwrapped.steps]), {}

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        setattr(self, self.flag, terminated or truncated)
        return observation, np.sign(reward), self.unwrapped.steps % 4 == 0, truncated, info


def game(outer=Lives, recorder=wrappers.RecordEpisodeStatistics):
    return outer(recorder(Arcade()))
