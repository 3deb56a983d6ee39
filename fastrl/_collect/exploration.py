"""How the off-policy algorithms explore: by random actions at first, and then by their own rule."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fastrl._buffers.rollout import allocate
from fastrl._config.dqn import DQNSettings
from fastrl._config.off_policy import OffPolicyActorCriticSettings
from fastrl._config.schedules import value_at
from fastrl._envs.spaces import ScaledActionCodec
from fastrl._models.distributions import Tensors
from fastrl._utils.extension import core
from fastrl.ops._device import Gpu
from fastrl.ops._sample import EPSILON_GREEDY, EXPLORE, Noise


class Exploration(ABC):
    """A collector that is given one lets it choose the actions, in place of sampling the policy."""

    running: dict[str, Tensor]
    """What it keeps for each episode in progress."""

    @abstractmethod
    def apply_schedules(self, random_steps: int, progress: float) -> None:
        """`random_steps` is how many of each environment's first steps are uniformly random."""

    def bind(self, terminated: Tensor, truncated: Tensor) -> tuple[Tensor, ...] | None:
        """Takes the flags that each step overwrites, and returns any tensors for the sampler."""
        return None

    @abstractmethod
    def configure(self, sampler: core.Sampler) -> None:
        """Hands the current rule to the CPU's sampler."""

    @abstractmethod
    def act_on(
        self, gpu: Gpu, outputs: Tensors, noise: Noise, actions: Tensor, log_probs: Tensor
    ) -> Tensor:
        """Writes `actions` and `log_probs`, and returns the actions for the environments."""

    def clear_ended(self) -> None:  # noqa: B027
        """Comes after a logging interval's last step."""


class EpsilonGreedy(Exploration):
    """A random legal action with probability epsilon, and otherwise the one with the largest Q."""

    def __init__(self, settings: DQNSettings, policys_epsilon: Tensor) -> None:
        self._settings, self.running, self._rule = settings, {}, (0, 0.0)
        self._policys_epsilon = policys_epsilon.numpy()  # An array is quicker to write to.

    def apply_schedules(self, random_steps: int, progress: float) -> None:
        self._policys_epsilon[()] = epsilon = self._settings.epsilon_at(progress)
        self._rule = (random_steps, epsilon)

    def configure(self, sampler: core.Sampler) -> None:
        sampler.act_epsilon_greedily(*self._rule)

    def act_on(
        self, gpu: Gpu, outputs: Tensors, noise: Noise, actions: Tensor, log_probs: Tensor
    ) -> Tensor:
        EPSILON_GREEDY(gpu, outputs["policy"], noise, self._rule, actions, log_probs)
        return actions


class ActionNoise(Exploration):
    """For continuous actions:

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
        self._noise = allocate((n_envs, codec.size), device=device)
        self.running = {"noise": self._noise}
        self._env_actions = allocate((n_envs, codec.size), device=device)
        """The kernel writes the actions here too, scaled to the environment's bounds."""
        self._rule = (0, 0.0, 0.0)

    def apply_schedules(self, random_steps: int, progress: float) -> None:
        s = self._settings
        decay, std = 0.0, value_at(s.noise_std, progress) if s.noise_type else 0.0
        if s.noise_type == "ornstein-uhlenbeck":
            decay, std = 1 - s.noise_theta * s.noise_dt, std * math.sqrt(s.noise_dt)
        self._rule = (random_steps if s.warms_up_randomly else 0, decay, std)

    def bind(self, terminated: Tensor, truncated: Tensor) -> tuple[Tensor, ...]:
        """The tensors are those of `Exploration` in csrc/ops/distributions/exploration_math.h."""
        self._terminated, self._truncated = terminated, truncated
        self._tensors = (self._noise, terminated, truncated, *self._bounds, self._env_actions)
        return self._tensors

    def configure(self, sampler: core.Sampler) -> None:
        sampler.explore_with(*self._rule)

    def act_on(
        self, gpu: Gpu, outputs: Tensors, noise: Noise, actions: Tensor, log_probs: Tensor
    ) -> Tensor:
        heads = outputs["policy"], outputs.get("log_std")
        EXPLORE(gpu, *heads, noise, self._rule, self._tensors, actions, log_probs)
        return self._env_actions

    def clear_ended(self) -> None:
        """The kernel would do this in its next step, but a checkpoint does not keep the flags."""
        self._noise.masked_fill_((self._terminated | self._truncated)[:, None], 0)
