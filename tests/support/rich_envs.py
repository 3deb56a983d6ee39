"""Environments with masks, rich spaces, hidden state, vector rewards and several agents."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

VECTOR = Box(-1, 1, (3,))
IMAGE = Box(0, 255, (5, 7, 3), np.uint8)
NESTED = Dict(
    far=Box(1000, 1010, (2,)),
    inner=Tuple([Discrete(3, start=4), Dict(flags=MultiBinary(2), dice=MultiDiscrete([2, 3]))]),
)
MIXED = Dict(aim=Box(-0.5, 2, (2,)), move=MultiDiscrete([3, 2], start=[1, -1]), use=Discrete(2))
SMALL = {"n_envs": 2, "n_steps": 12, "batch_size": 10, "n_epochs": 2, "net_arch": [8]}


def counts_of(space):
    """The classes of each discrete entry, and the first of each."""
    if isinstance(space, Dict | Tuple):
        parts = space.values() if isinstance(space, Dict) else space
        return [pair for part in parts for pair in counts_of(part)]
    if isinstance(space, Discrete):
        return [(space.n, space.start)]
    if isinstance(space, MultiDiscrete):
        return list(zip(space.nvec.flat, space.start.flat, strict=True))
    return [(2, 0)] * np.prod(space.shape) if isinstance(space, MultiBinary) else []


def classes_of(space, action):
    if isinstance(space, Dict | Tuple):
        keys = space.keys() if isinstance(space, Dict) else range(len(space))
        return [one for key in keys for one in classes_of(space[key], action[key])]
    return [] if isinstance(space, Box) else np.ravel(action).tolist()


def is_legal(space, action, mask):
    at = 0
    for (count, first), chosen in zip(counts_of(space), classes_of(space, action), strict=True):
        if not mask[at + chosen - first]:
            return False
        at += count
    return True


class Rich(gymnasium.Env):
    """Random observations, and actions that must be legal. `masks` and `state` say how those come:
    by key, info or method. Episodes alternate between `lengths`; the second kind is truncated.
    """

    def __init__(
        self, seen=VECTOR, actions=None, masks=None, state=None, rewards=1, lengths=(3, 5)
    ):
        self.action_space = actions or Discrete(3)
        self.seen, self.masks, self.states, self.lengths = seen, masks, state, lengths
        self.counts = [int(count) for count, _ in counts_of(self.action_space)]
        keys = {"action_mask": MultiBinary(sum(self.counts))} if masks == "key" else {}
        keys |= {"state": Box(0, 99, (2,))} if state == "key" else {}
        self.observation_space = Dict(seen=seen, **keys) if keys else seen
        self.parts = np.arange(1.0, rewards + 1) if rewards > 1 else 1.0
        if rewards > 1:
            self.reward_space = Box(-9, 9, (rewards,))
        if masks == "method":
            self.action_masks = lambda: self.mask
        if state == "method":
            self.state = lambda: self.hidden

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.sampler, self.episodes = copy.deepcopy(self.seen), seed % 2
            self.sampler.seed(seed)
        self.count, self.episodes = 0, self.episodes + 1
        return self.observe(ended=False)

    def draw_mask(self):
        parts = [self.np_random.random(count) < 0.4 for count in self.counts]
        for part in parts:
            part[self.np_random.integers(len(part))] = True
        return np.concatenate([*parts, np.zeros(0, bool)]).astype(np.int8)

    def observe(self, ended):
        self.mask, self.hidden = self.draw_mask() * (not ended), np.float32([self.count, 50])
        extras = {"action_mask": (self.masks, self.mask), "state": (self.states, self.hidden)}
        keys, info = (
            {n: x for n, (by, x) in extras.items() if by == way} for way in ("key", "info")
        )
        seen = self.sampler.sample()
        return {"seen": seen, **keys} if keys else seen, info

    def step(self, action):
        assert self.action_space.contains(action), action
        assert not self.masks or is_legal(self.action_space, action, self.mask), action
        self.count += 1
        kind = self.episodes % 2
        ended = self.count == self.lengths[kind]
        observation, info = self.observe(ended)
        return observation, self.parts * self.count, ended and not kind, ended and bool(kind), info


class Race:
    """A parallel multi-agent environment. Agent i earns i + 1 a step, and leaves after lengths[i]
    steps; the last one is truncated. Each observes its index and the time.
    """

    metadata = {"name": "race"}
    state_space = Box(0, 99, (1,))

    def __init__(self, lengths=(2, 4, 5), actions=None):
        self.possible_agents = [f"runner_{i}" for i in range(len(lengths))]
        self.lengths = dict(zip(self.possible_agents, lengths, strict=True))
        self.actions, self.moves, self.unwrapped = actions or Discrete(3), [], self

    def observation_space(self, agent):
        return Box(0, 99, (2,))

    def action_space(self, agent):
        return self.actions

    def state(self):
        return np.float32([10 + self.time])

    def look(self, agents):
        return {a: np.float32([self.possible_agents.index(a), self.time]) for a in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time = self.possible_agents[:], 0
        return self.look(self.agents), {a: {} for a in self.agents}

    def step(self, actions):
        assert sorted(actions) == self.agents
        assert all(self.actions.contains(action) for action in actions.values())
        self.moves.append(actions)
        self.time, acted, last = self.time + 1, self.agents, self.possible_agents[-1]
        self.agents = [a for a in acted if self.lengths[a] > self.time]
        rewards = {a: self.possible_agents.index(a) + 1.0 for a in acted}
        flags = (
            {a: a not in self.agents and (a == last) == timed_out for a in acted}
            for timed_out in (0, 1)
        )
        return self.look(acted), rewards, *flags, {a: {"who": a} for a in acted}

    def close(self):
        pass


def everything(seen=NESTED):
    """NESTED's large numbers saturate a new network, where Adam magnifies rounding."""
    return Rich(seen, MIXED, masks="key", state="key", rewards=2)


gymnasium.register("Everything-v0", entry_point=everything, max_episode_steps=9)
