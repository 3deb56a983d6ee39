"""How DDPG, TD3 and SAC explore: by random actions at first, and then by action noise."""

import math

import torch
from torch import Tensor

from fastrl._buffers.rollout import allocate
from fastrl._config.off_policy import OffPolicyActorCriticSettings
from fastrl._config.schedules import value_at
from fastrl._envs.spaces import ScaledActionCodec


class Exploration:
    """A collector is given one, and hands its tensors and its rule to the sampling kernel:

        noise  = decay * noise + std * N(0, 1), restarting from 0 with each episode
        action = clip(the policy's action + noise, -1, 1)

    Gaussian noise has a decay of 0, and Ornstein-Uhlenbeck noise one of 1 - theta * dt.
    """

    def __init__(
        self,
        settings: OffPolicyActorCriticSettings,
        codec: ScaledActionCodec,
        n_envs: int,
        device: torch.device,
    ) -> None:
        self._settings = settings
        self._bounds = [torch.from_numpy(x).to(device) for x in (codec.centre, codec.half_range)]
        self.noise = allocate((n_envs, codec.size), device=device)
        self.env_actions = allocate((n_envs, codec.size), device=device)
        """The kernel writes the actions here too, scaled to the environment's bounds."""
        self.rule = (0, 0.0, 0.0)
        """(how many of each environment's first steps are uniformly random, decay, std)"""

    def apply_schedules(self, random_steps: int, progress: float) -> None:
        s = self._settings
        decay, std = 0.0, value_at(s.noise_std, progress) if s.noise_type else 0.0
        if s.noise_type == "ornstein-uhlenbeck":
            decay, std = 1 - s.noise_theta * s.noise_dt, std * math.sqrt(s.noise_dt)
        self.rule = (random_steps, decay, std)

    def bind(self, terminated: Tensor, truncated: Tensor) -> tuple[Tensor, ...]:
        """Takes the flags that each step overwrites, and returns the kernel's tensors.

        They are those of `Exploration` in csrc/ops/distributions/exploration_math.h.
        """
        self._terminated, self._truncated = terminated, truncated
        return (self.noise, terminated, truncated, *self._bounds, self.env_actions)

    def clear_ended(self) -> None:
        """The kernel would do this in its next step, but a checkpoint does not keep the flags."""
        self.noise.masked_fill_((self._terminated | self._truncated)[:, None], 0)
