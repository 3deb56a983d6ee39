"""Small environments whose right answers are known."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step count, plus `offset`. Pays `reward`, and ends after `length` steps."""

    def __init__(self, length=3, ending="terminated", reward=1.0, offset=0.0, action_space=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = action_space or spaces.Discrete(2)
        self.length, self.ending, self.reward, self.offset = length, ending, reward, offset
        self.seeds, self.actions, self.closed = [], [], False

    def observe(self):
        return np.array([self.offset + self.count], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.count += 1
        ended = self.count == self.length
        flags = (ended and self.ending in (kind, "both") for kind in ("terminated", "truncated"))
        return self.observe(), self.reward, *flags, {}

    def close(self):
        self.closed = True


class Endless(Counter):
    """One state that pays until a time limit truncates it: its value is reward / (1 - gamma)."""

    def __init__(self, ending="truncated", **options):
        super().__init__(length=4, ending=ending, **options)

    def observe(self):
        return np.ones(1, np.float32)


class Squares(Counter):
    """Observes 1, 4, 9 and 16, where a time limit truncates it."""

    def __init__(self):
        super().__init__(ending="truncated")

    def observe(self):
        return np.array([(self.count + 1) ** 2], np.float32)


class Telling(Counter):
    """Gives its first seed and its steps so far, in one info that it keeps changing."""

    def step(self, action):
        info = vars(self).setdefault("info", {"seed": self.seeds[0], "steps": {}})
        *result, _ = super().step(action)
        info["steps"]["taken"] = len(self.actions)
        return *result, info


class Faulty(Counter):
    """At its `at`-th step, passes what step() returns through `fault`."""

    def __init__(self, fault, at=7, length=100):
        super().__init__(length=length)
        self.fault, self.at = fault, at

    def step(self, action):
        result = super().step(action)
        return self.fault(result) if len(self.actions) == self.at else result


def replacing(index, value):
    return lambda result: (*result[:index], value, *result[index + 1 :])


def explode(result):
    raise ZeroDivisionError("the simulator broke")


class Spaces(gymnasium.Env):
    """Random observations from any space. It insists on actions that lie in the other."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        self.count += 1
        return self.observation_space.sample(), 1.0, False, self.count == 5, {}


def in_turn(*envs):
    """A function that hands out these environments, one a call."""
    return iter(envs).__next__


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


gymnasium.register("Counter-v0", entry_point=Counter)
gymnasium.register("NotFinite-v0", entry_point=lambda: Faulty(replacing(1, np.nan)))
gymnasium.register("Exploding-v0", entry_point=lambda: Faulty(explode))
