"""Collecting for replay: a few steps at a time, with episodes counted only now and then."""

import math

import numpy as np
import torch

from fastrl._buffers.rollout import RolloutBuffer, allocate
from fastrl._collect.base import Endings, Episode, Experience
from fastrl._collect.cpu import HostCollector
from fastrl._config.off_policy import OffPolicySettings, QLearningSettings
from fastrl._config.schedules import value_at
from fastrl._envs.spaces import ScaledActionCodec
from fastrl._envs.vec_env import VecEnv
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.policy import Policy
from fastrl._utils.extension import core


class SteppingCollector(HostCollector):
    """Its buffer also gets `next_observations`. It runs on the host, wherever the networks are."""

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv,
        buffer: RolloutBuffer,
        experience: Experience,
        settings: OffPolicySettings,
        threads: int,
    ) -> None:
        self._settings, self._codec = settings, policy.actions
        super().__init__(policy, envs, buffer, experience, settings.seed, threads)
        self.discounted_returns = allocate((envs.count,), torch.float64)
        """For normalising rewards."""
        self._running["discounted_returns"] = self.discounted_returns

    def _make_sampler(
        self, distribution: Distribution, outputs: Tensors, threads: int
    ) -> core.Sampler:
        if not isinstance(codec := self._codec, ScaledActionCodec):
            return super()._make_sampler(distribution, outputs, threads)
        mean, outcome = outputs["policy"], self._envs.buffers
        noise = self._running["noise"] = allocate(mean.shape)
        arrays = (outcome.terminated, outcome.truncated, codec.centre, codec.half_range)
        exploring = (noise, *map(torch.from_numpy, arrays), allocate(mean.shape))
        sampled = self._buffer["actions"], self._buffer["log_probs"]
        return core.Sampler(
            mean, outputs.get("log_std"), *sampled, self._noise_key, threads, exploring, ()
        )

    def explore(self, random_steps: int, progress: float) -> None:
        """Sets the noise of Box actions, of which each environment's first few are random."""
        if not isinstance(s := self._settings, QLearningSettings):
            return
        decay, spread = 0.0, value_at(s.noise_std, progress) if s.noise_type else 0.0
        if s.noise_type == "ornstein-uhlenbeck":
            decay, spread = 1 - s.noise_theta * s.noise_dt, spread * math.sqrt(s.noise_dt)
        self._sampler.explore_with(random_steps, decay, spread)

    def _begin(self, seed: int | None, *, one_episode: bool = False) -> None:
        super()._begin(seed)
        self._recorder.keep_next_observations(self._buffer["next_observations"])

    def begin_report(self, ended: list[Episode] | None) -> None:
        self._start(self.experience.vector_steps, ended)

    def step(self) -> None:
        """Fills the buffer."""
        self._drive(self, self.experience.vector_steps)
        self.experience.vector_steps += self._buffer.n_steps

    @property
    def episodes_in_report(self) -> int:
        return self._recorder.count_endings()

    def end_report(self, rows: int, ended: list[Episode] | None) -> None:
        envs, terminated = np.array(self._recorder.places(), np.int64).reshape(-1, 2).T
        totals = self._recorder.take_endings()[0]
        # Rows only put the episodes in order, and name their environments.
        places = np.arange(len(envs)) * self.n_envs + envs
        endings = Endings(len(totals), totals, lambda: (places, terminated))
        if "noise" in self._running:  # The sampler would, but a checkpoint does not keep the flags.
            outcome = self._envs.buffers
            self._running["noise"].numpy()[outcome.terminated | outcome.truncated] = 0
        self._finish(endings, ended)
        self.count(rows, endings)
