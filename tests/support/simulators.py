"""One small task in the shapes of the batched simulators, and as ordinary environments.

A walker moves by its action and gets its position as the reward. Walker 0 terminates at its third
step, and a time limit truncates the others at their fifth.
"""

from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space

COUNT, LIMIT, FALL = 3, 5, 3
GROUPS = Dict(critic=Box(-np.inf, np.inf, (3,)), policy=Box(-np.inf, np.inf, (2,)))
ACTIONS = Box(-1, 1, (1,))


class Walker(gymnasium.Env):
    """Without `shows_end`, its last observation repeats the one before."""

    observation_space, action_space = GROUPS, ACTIONS

    def __init__(self, index, shows_end):
        self._index, self._shows_end = index, shows_end

    def _observe(self):
        x, t = self._x, self._t
        return {"policy": np.float32([x, t]), "critic": np.float32([2 * x, t, self._index])}

    def reset(self, seed=None, options=None):
        self._x, self._t = np.float32(0), 0
        return self._observe(), {}

    def step(self, action):
        before = self._observe()
        self._x, self._t = self._x + action[0], self._t + 1
        fell, is_late = self._index == 0 and self._t == FALL, self._t == LIMIT
        is_hidden = (fell or is_late) and not self._shows_end
        return before if is_hidden else self._observe(), float(self._x), fell, is_late, {}


def walkers(*, shows_end):
    makers = [partial(Walker, index, shows_end) for index in range(COUNT)]
    return SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)


class _Physics:
    """Like the real simulators, it overwrites the tensors that it has returned."""

    def __init__(self, device="cpu", num_envs=COUNT):
        self.num_envs, self.device, self.max_episode_length = num_envs, device, LIMIT
        self._index = torch.arange(num_envs, device=device)
        self._x, self._t = (torch.zeros(num_envs, device=device) for _ in range(2))
        self._groups = {
            k: torch.zeros(num_envs, *s.shape, device=device) for k, s in GROUPS.items()
        }
        self.extras, self.seeds, self.closes = {"log": {"speed": 1.0}}, [], 0

    def _observe(self):
        self._groups["policy"].copy_(torch.stack([self._x, self._t], 1))
        self._groups["critic"].copy_(torch.stack([2 * self._x, self._t, self._index.float()], 1))
        return self._groups

    def _copies(self):
        return {key: group.clone() for key, group in self._observe().items()}

    def _restart(self, chosen=None):
        for tensor in (self._x, self._t):
            tensor.masked_fill_(self._index >= 0 if chosen is None else chosen, 0)
        return self._observe()

    def _advance(self, actions):
        assert actions.device == self._x.device and actions.shape == (self.num_envs, 1)
        self._x += actions[:, 0]
        self._t += 1
        return self._x.clone(), (self._index == 0) & (self._t == FALL), self._t >= LIMIT

    def close(self):
        self.closes += 1


class IsaacLike(_Physics, gymnasium.Env):
    """Its `observation_space` is that of one group, as in Isaac Lab's direct environments."""

    is_vector_env = True
    single_observation_space, single_action_space = GROUPS, ACTIONS

    def __init__(self, device="cpu", num_envs=COUNT, gives_finals=False):
        super().__init__(device, num_envs)
        self.observation_space = batch_space(GROUPS["policy"], num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._gives_finals = gives_finals

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        return self._restart(), self.extras

    def step(self, actions):
        rewards, terminated, truncated = self._advance(actions)
        if self._gives_finals:
            self.extras["final_obs"] = self._copies()
        return self._restart(terminated | truncated), rewards, terminated, truncated, self.extras


class MjlabLike(_Physics):
    """A plain class, whose spaces are not Gymnasium's."""

    single_action_space = SimpleNamespace(shape=(1,), low=-1.0, high=1.0, dtype="float32")
    single_observation_space = SimpleNamespace(spaces={})

    def __init__(self, device="cpu", auto_reset=True):
        super().__init__(device)
        self.cfg = SimpleNamespace(auto_reset=auto_reset)

    def get_observations(self):
        return self._observe()

    def reset(self, *, seed=None, env_ids=None):
        return self._restart(None if env_ids is None else torch.isin(self._index, env_ids)), {}

    def step(self, actions):
        rewards, terminated, truncated = self._advance(actions)
        if self.cfg.auto_reset:
            self._restart(terminated | truncated)
        return self._observe(), rewards, terminated, truncated, self.extras


class ManiSkillLike(IsaacLike):
    """It never resets itself."""

    __module__ = "mani_skill.envs"

    def reset(self, seed=None, options=None):
        chosen = torch.isin(self._index, options["env_idx"]) if options else None
        return self._restart(chosen), {}

    def step(self, actions):
        outcome = self._advance(actions)
        return self._observe(), *outcome, {}


class ManiSkillVectorLike(_Physics, VectorEnv):
    """It declares no autoreset mode."""

    single_observation_space, single_action_space = GROUPS, ACTIONS

    def reset(self, *, seed=None, options=None):
        return self._restart(), {}

    def step(self, actions):
        rewards, terminated, truncated = self._advance(torch.as_tensor(actions))
        ended, info = terminated | truncated, {}
        if ended.any():
            info = {"final_observation": self._copies(), "_final_observation": ended}
        return self._restart(ended), rewards, terminated, truncated, info


class TensorDictLike:
    """It is no dict, and cannot be iterated for its keys."""

    def __init__(self, groups):
        self._groups = groups

    def keys(self):
        return self._groups.keys()

    def __getitem__(self, key):
        return self._groups[key]


class RslRlLike(_Physics):
    """It has no reset. Its `time_outs` stay as they were at the last step that ended an episode."""

    num_actions, action_space = 1, ACTIONS

    def get_observations(self):
        return TensorDictLike(self._observe())

    def step(self, actions):
        rewards, terminated, truncated = self._advance(actions)
        dones = terminated | truncated
        earlier = self.extras.get("time_outs", truncated)
        self.extras["time_outs"] = truncated.where(dones.any(), earlier)
        return TensorDictLike(self._restart(dones)), rewards, dones.long(), self.extras


class RslRl2Like(RslRlLike):
    """rsl_rl 2 keeps the critic's group among the extras."""

    def get_observations(self):
        return self._observe()["policy"], {"observations": self._groups}

    def reset(self):
        self._restart()

    def step(self, actions):
        groups, rewards, dones, extras = super().step(actions)
        return groups["policy"], rewards, dones, extras | {"observations": self._groups}
