"""Stable-Baselines3's and sb3-contrib's classes, with their arguments and defaults, on fastrl.

`from fastrl.sb3 import PPO` is the only change that a script needs. These classes translate, and
the agent under them, `model.agent`, does the learning. Stable-Baselines3 need not be installed.
"""

from fastrl.sb3._off_policy import DDPG, DQN, QRDQN, SAC, TD3, TQC
from fastrl.sb3._on_policy import A2C, PPO, TRPO, MaskablePPO, RecurrentPPO
from fastrl.sb3._replay import HerReplayBuffer

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "TRPO",
    "HerReplayBuffer",
    "MaskablePPO",
    "RecurrentPPO",
]
