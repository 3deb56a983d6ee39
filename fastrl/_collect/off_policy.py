"""Collecting for replay: a few steps at a time, with episodes counted once for each report."""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import RolloutBuffer, allocate
from fastrl._collect.base import Collector, Episode, FinishedEpisodes, RolloutCounters
from fastrl._collect.cpu import CpuCollector
from fastrl._collect.cuda import GpuCollector
from fastrl._collect.native_on_gpu import NativeOnGpu
from fastrl._config.off_policy import OffPolicyActorCriticSettings, OffPolicySettings
from fastrl._config.schedules import value_at
from fastrl._envs.spaces import ScaledActionCodec
from fastrl._envs.vec_env import VecEnv
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.policy import Policy
from fastrl._utils.extension import core
from fastrl.ops._rollout import RECORD, SUMMARIZED, recording_fields
from fastrl.ops._sample import EXPLORE


class ReplayCollector(Collector):
    """Its buffer holds the latest few steps, with their `next_observations`."""

    _settings: OffPolicySettings
    _last_flags: tuple[Tensor, Tensor]
    """Whether the last step terminated or truncated each episode."""

    @property
    def discounted_returns(self) -> Tensor:
        """Of the episodes in progress, for normalising rewards."""
        return self._running["discounted_returns"]

    def _exploration_state(self, codec: ScaledActionCodec) -> tuple[Tensor, ...]:
        """The tensors of `Exploration` in csrc/ops/distributions/exploration_math.h."""
        shape, device = (self.n_envs, codec.size), self._buffer["actions"].device
        noise = self._running["noise"] = allocate(shape, device=device)
        bounds = (torch.from_numpy(x).to(device) for x in (codec.centre, codec.half_range))
        return (noise, *self._last_flags, *bounds, allocate(shape, device=device))

    def explore(self, random_steps: int, progress: float) -> None:
        """Sets the noise of Box actions, of which each environment's first few are random."""
        if not isinstance(s := self._settings, OffPolicyActorCriticSettings):
            return
        decay, std = 0.0, value_at(s.noise_std, progress) if s.noise_type else 0.0
        if s.noise_type == "ornstein-uhlenbeck":
            decay, std = 1 - s.noise_theta * s.noise_dt, std * math.sqrt(s.noise_dt)
        self._explore_with(random_steps, decay, std)

    @abstractmethod
    def _explore_with(self, random_steps: int, decay: float, std: float) -> None: ...

    def begin_report(self, ended: list[Episode] | None) -> None:
        self._start(self.counters.vector_steps, ended)

    @abstractmethod
    def step(self) -> None:
        """Fills the buffer."""

    @abstractmethod
    def valid_rows(self) -> Tensor:
        """The rows of the buffer that are transitions."""

    @abstractmethod
    def count_endings(self) -> int:
        """How many episodes have ended since the report began."""

    @abstractmethod
    def take_endings(self) -> FinishedEpisodes:
        """Those episodes. A GPU finds only here that a step was not finite, and raises."""

    def end_report(self, rows: int, endings: FinishedEpisodes, ended: list[Episode] | None) -> None:
        if "noise" in self._running:  # The sampler would, but a checkpoint does not keep the flags.
            terminated, truncated = self._last_flags
            self._running["noise"].masked_fill_((terminated | truncated)[:, None], 0)
        self._finish(endings, ended)
        self.count(rows, endings)


class HostReplayCollector(ReplayCollector, CpuCollector):
    """It steps the environments on the host, wherever the networks are."""

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        settings: OffPolicySettings,
    ) -> None:
        self._settings, self._codec = settings, policy.actions
        outcome = envs.buffers
        self._last_flags = torch.from_numpy(outcome.terminated), torch.from_numpy(outcome.truncated)
        super().__init__(policy, envs, buffer, counters, settings.seed)
        self._running["discounted_returns"] = allocate((envs.count,), torch.float64)

    def _make_sampler(
        self, distribution: Distribution, outputs: Tensors, threads: int
    ) -> core.Sampler:
        if not isinstance(self._codec, ScaledActionCodec):
            return super()._make_sampler(distribution, outputs, threads)
        heads = outputs["policy"], outputs.get("log_std")
        sampled = self._buffer["actions"], self._buffer["log_probs"]
        state = self._exploration_state(self._codec)
        return core.Sampler(*heads, *sampled, self._noise_key, threads, state, ())

    def _explore_with(self, random_steps: int, decay: float, std: float) -> None:
        self._sampler.explore_with(random_steps, decay, std)

    def _begin(self, seed: int | None, *, one_episode: bool = False) -> None:
        super()._begin(seed)
        self._recorder.keep_next_observations(self._buffer["next_observations"])

    def step(self) -> None:
        self._drive(self, self.counters.vector_steps)
        self.counters.vector_steps += self._buffer.n_steps

    def valid_rows(self) -> Tensor:
        return torch.from_numpy(np.flatnonzero(self._valid))

    def count_endings(self) -> int:
        return self._recorder.count_endings()

    def take_endings(self) -> FinishedEpisodes:
        envs, terminated = np.array(self._recorder.places(), np.int64).reshape(-1, 2).T
        totals = self._recorder.take_endings()[0]
        # Rows only put the episodes in order, and name their environments.
        places = np.arange(len(envs)) * self.n_envs + envs
        return FinishedEpisodes(len(totals), totals, lambda: (places, terminated))


class DeviceReplayCollector(ReplayCollector, GpuCollector):
    """It steps a native environment on the GPU, and so never waits within a report.

    What the host will need of each step goes to a log that is as long as a report.
    """

    def __init__(
        self,
        policy: Policy,
        envs: NativeOnGpu,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        settings: OffPolicySettings,
    ) -> None:
        super().__init__(policy, envs, buffer, counters, settings.seed)
        self._settings, device = settings, envs.gpu.device
        self._last_flags = envs.latest.terminated, envs.latest.truncated
        self._exploration: tuple[Tensor, ...] | None = None
        if isinstance(policy.actions, ScaledActionCodec):
            self._exploration = self._exploration_state(policy.actions)
        self._running["discounted_returns"] = allocate((envs.count,), torch.float64, device)
        self._all_rows = torch.arange(buffer.n_steps * envs.count, device=device)

        fields = {**recording_fields(policy.input_size), **policy.distribution.fields}
        length = buffer.n_steps * math.ceil(settings.report_steps / len(self._all_rows))
        self._log = RolloutBuffer(
            length, envs.count, {name: fields[name] for name in SUMMARIZED}, device=device
        )

    def _explore_with(self, random_steps: int, decay: float, std: float) -> None:
        self._noise_rule = (random_steps, decay, std)

    def begin_report(self, ended: list[Episode] | None) -> None:
        super().begin_report(ended)
        self._logged_steps, self._lists_episodes = 0, ended is not None
        self._log["faults"].zero_()

    def step(self) -> None:
        buffer, log, latest = self._buffer, self._log, self._last_observations
        for step in range(buffer.n_steps):
            at = self._logged_steps
            observations = buffer["observations"][step].copy_(latest)
            actions = self._choose(observations, buffer["actions"][step], log["log_probs"][at])
            names = ("next_observations", "rewards", "terminated", "truncated", "valid")
            fields = [buffer[name][step] for name in names]
            fields += [log[name][at] for name in ("episode_returns", "episode_lengths", "faults")]
            fields += self._episode_totals
            RECORD(self._gpu, self._source.step(actions), latest, fields, 0, True)
            if self._lists_episodes:
                log["terminated"][at] = buffer["terminated"][step]
            self._logged_steps += 1
            self.counters.vector_steps += 1

    def _choose(self, observations: Tensor, actions: Tensor, log_probs: Tensor) -> Tensor:
        """Samples into `actions`, and returns them in the environment's units."""
        noise = (self._noise_key, self._first_env, self.counters.vector_steps)
        if (state := self._exploration) is None:
            self._act(observations, noise, actions, log_probs)
            return actions
        outputs = self._evaluate(observations)
        heads = outputs["policy"], outputs.get("log_std")
        EXPLORE(self._gpu, *heads, noise, self._noise_rule, state, actions, log_probs)
        return state[-1]

    def valid_rows(self) -> Tensor:
        """A native environment resets within the step, so every row is one."""
        return self._all_rows

    def count_endings(self) -> int:
        lengths = self._log["episode_lengths"][: self._logged_steps]
        return int(self._gpu.read(lengths.count_nonzero()))

    def take_endings(self) -> FinishedEpisodes:
        fields = {name: self._log[name][: self._logged_steps] for name in SUMMARIZED}
        return self._summarize(fields, every_ending=self._lists_episodes).endings
