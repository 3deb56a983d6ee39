"""Small environments and models for scripts that run on Stable-Baselines3 and on fastrl.sb3."""

import gymnasium
import numpy as np
import sb3_contrib
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger

import fastrl.sb3

ON_POLICY = {"n_steps": 16}
EPOCHS = {**ON_POLICY, "batch_size": 16, "n_epochs": 2}
OFF_POLICY = {"learning_starts": 16, "batch_size": 8, "buffer_size": 500, "train_freq": 8}
SMALL = {
    "PPO": EPOCHS,
    "A2C": ON_POLICY,
    "TRPO": {**ON_POLICY, "batch_size": 16, "n_critic_updates": 1, "cg_max_steps": 2},
    "RecurrentPPO": EPOCHS,
    "MaskablePPO": EPOCHS,
    **dict.fromkeys(("DQN", "QRDQN", "DDPG", "TD3", "SAC", "TQC"), OFF_POLICY),
}
DISCRETE = ("MaskablePPO", "DQN", "QRDQN")


class Theirs:
    """The two packages' classes in one place, as `fastrl.sb3` has them."""

    def __getattr__(self, name):
        return getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)


THEIRS, OURS = Theirs(), fastrl.sb3


class Walk(gymnasium.Env):
    """Episodes are cut off after 10 steps. The reward is the action, and the first is masked."""

    def __init__(self, actions=None, observations=None):
        self.action_space = actions or spaces.Box(-2, 2, (2,))
        self.observation_space = observations or spaces.Box(-50, 50, (3,))
        self.actions, self.resets, self.steps = [], 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps, self.resets = 0, self.resets + 1
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        self.actions.append(np.copy(action))
        is_over, info = self.steps == 10, {"is_success": True}
        return self.observation_space.sample(), float(np.sum(action)), False, is_over, info

    def action_masks(self):
        return np.arange(self.action_space.n) > 0


def walk_for(name):
    return Walk(spaces.Discrete(3) if name in DISCRETE else None)


def small(library, name, env=None, policy="Mlp", policy_kwargs=(), **arguments):
    options = {"net_arch": [8], **dict(policy_kwargs)}
    if name == "RecurrentPPO":
        policy, options["lstm_hidden_size"] = f"{policy}Lstm", 4
    if name == "QRDQN":
        options["n_quantiles"] = 5
    env, arguments = env or walk_for(name), {"seed": 0, **SMALL[name], **arguments}
    return getattr(library, name)(f"{policy}Policy", env, policy_kwargs=options, **arguments)


class Tables(KVWriter):
    """Keeps each table that a model's logger writes."""

    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append({**key_values, "step": step})


class EachStep(BaseCallback):
    """Calls `function(callback)` at each step. Training stops if that returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False
