"""Goal environments whose relabelled transitions can be checked exactly."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Trail(gymnasium.Env):
    """Every step achieves a goal of its own: the episode's number, and the step's.

    The observation also has the episode's length, and whether it ends in a crash. Without a crash,
    an episode of even length ends at its desired goal, and one of odd length is truncated.
    """

    def __init__(self, action_space=None):
        goal = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = spaces.Dict(
            observation=spaces.Box(-np.inf, np.inf, (2,)), achieved_goal=goal, desired_goal=goal
        )
        self.action_space = action_space or spaces.Box(-1, 1, (1,))
        self.closed = False

    def observe(self):
        reachable = self.length % 2 == 0 and not self.crashes
        return {
            "observation": np.array([self.length, self.crashes], np.float32),
            "achieved_goal": np.array([self.episode, self.count], np.float64),
            "desired_goal": np.array([self.episode, self.length if reachable else -1], np.float64),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.count = self.np_random.integers(1 << 20) / (1 << 20), 0
        self.length, self.crashes = self.np_random.integers(1, 7), self.np_random.random() < 0.3
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        seen, is_over = self.observe(), self.count == self.length
        reward = float(Trail.compute_reward(self, seen["achieved_goal"], seen["desired_goal"], {}))
        terminated = bool(is_over and (self.crashes or reward == 0))
        return seen, reward, terminated, bool(is_over and not terminated), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        assert achieved_goal.dtype == desired_goal.dtype == np.float64
        return -np.abs(achieved_goal - desired_goal).sum(-1)

    def close(self):
        self.closed = True


class TrailThatEnds(Trail):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1)


class TrailThatEndsOneByOne(Trail):
    """Given a batch, it returns a single flag, as Gymnasium-Robotics' mazes do."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)


class TrailWithAbstractEnd(Trail):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


class RandomGoals(gymnasium.Env):
    """Its goals are random values of any space. It remembers what `compute_reward` was given."""

    def __init__(self, goal):
        self.observation_space = spaces.Dict(
            observation=spaces.Box(-1, 1, (3,)), achieved_goal=goal, desired_goal=goal
        )
        self.action_space = spaces.Box(-1, 1, (1,))
        self.achieved, self.asked = [], []

    def observe(self):
        seen = self.observation_space.sample()
        self.achieved.append(np.asarray(seen["achieved_goal"]))
        return seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 0.0, False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        self.asked.append((achieved_goal, desired_goal))
        return np.zeros(len(info))


gymnasium.register("Trail-v0", entry_point=TrailThatEnds)
