"""Collecting for replay: a few steps at a time, with episodes counted only now and then."""

from typing import Any

import numpy as np
import torch

from fastrl._callbacks import Episode
from fastrl._collect.base import Endings, Experience
from fastrl._collect.exploration import Explorer
from fastrl._collect.host import HostCollector
from fastrl._distributions import Distribution, Tensors
from fastrl._envs.base import VecEnv
from fastrl._policy import Policy
from fastrl._settings.off_policy import OffPolicySettings, QLearningSettings
from fastrl._storage import RolloutBuffer, allocate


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
        self._settings = settings
        self.explorer: Explorer | None = None
        super().__init__(policy, envs, buffer, experience, settings.seed, threads)
        self.discounted_returns = allocate((envs.count,), torch.float64)
        """For normalising rewards."""
        self._running["discounted_returns"] = self.discounted_returns
        if self.explorer:
            self._running["noise"] = self.explorer.noise

    def _make_sampler(self, distribution: Distribution, outputs: Tensors, threads: int) -> Any:
        if not isinstance(self._settings, QLearningSettings):
            return super()._make_sampler(distribution, outputs, threads)
        self.explorer = Explorer(self._settings, outputs, self._buffer, self._comm.rank)
        return self.explorer

    def _begin(self, seed: int | None, *, one_episode: bool = False) -> None:
        super()._begin(seed)
        self._recorder.keep_next_observations(self._buffer["next_observations"])

    def begin_report(self, ended: list[Episode] | None) -> None:
        self._start(self.experience.vector_steps, ended)
        if not self.explorer:
            self._sampler.start_streams_at(self._first_env)

    def step(self) -> None:
        """Fills the buffer."""
        self._drive(self, self.experience.vector_steps)
        self.experience.vector_steps += self._buffer.n_steps
        if self.explorer:
            self.explorer.forget_ended(-1)

    @property
    def episodes_in_report(self) -> int:
        return self._recorder.count_endings()

    def end_report(self, rows: int, ended: list[Episode] | None) -> None:
        envs, terminated = np.array(self._recorder.places(), np.int64).reshape(-1, 2).T
        totals = self._recorder.take_endings()[0]
        # Rows only put the episodes in order, and name their environments.
        places = np.arange(len(envs)) * self.n_envs + envs
        endings = Endings(len(totals), totals, lambda: (places, terminated))
        self._finish(endings, ended)
        self.count(rows, endings)
