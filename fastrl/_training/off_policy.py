"""The loop of an off-policy agent.

An iteration takes a few steps, stores them and learns from the replay buffer. It is too short to
report on, so metrics come once in a logging interval of about `report_steps` timesteps.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fastrl._algos.base import Metrics, OffPolicyAlgorithm
from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._buffers.rollout import CPU, RolloutBuffer
from fastrl._collect.base import Collector, Episode, ReplayOptions, collected_fields
from fastrl._collect.exploration import ActionNoise, EpsilonGreedy, Exploration
from fastrl._config.dqn import DQNSettings
from fastrl._config.off_policy import (
    OffPolicyActorCriticSettings,
    OffPolicySettings,
    QLearningSettings,
)
from fastrl._config.schedules import value_at
from fastrl._envs.factory import EnvFactory
from fastrl._envs.spaces import ScaledActionCodec
from fastrl._models.greedy_policy import GreedyPolicy
from fastrl._training.budget import Progress
from fastrl._training.hindsight import Hindsight
from fastrl._training.ranks import RankInfo
from fastrl._training.trainer import Trainer
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import require_memory
from fastrl.ops._device import read


class OffPolicyTrainer(Trainer):
    algorithm: OffPolicyAlgorithm
    _settings: OffPolicySettings
    _hindsight: Hindsight | None = None

    def _make_collector(self, env_factory: EnvFactory) -> Collector:
        s = self._settings
        if isinstance(s, QLearningSettings) and s.train_episodes:
            self._require_one_episode_at_a_time()
        require_memory(
            self._comm.local_size * env_factory.bytes_needed(s.n_envs, s.env_workers),
            f"{s.n_envs:,} environments (n_envs)",
        )
        replay = self._replay_sampler(env_factory)
        options = ReplayOptions(replay.interval_steps, self._exploration(replay.latest))
        collectors, envs = self.collectors(env_factory), self._make_envs(env_factory)
        if self._hindsight is not None:
            self._hindsight.connect(envs, env_factory)
        return collectors.make(envs, replay.latest, self.counters, options)

    def _exploration(self, latest: RolloutBuffer) -> Exploration | None:
        s, policy = self._settings, self._policy
        if isinstance(s, OffPolicyActorCriticSettings):
            assert isinstance(policy.actions, ScaledActionCodec)
            return ActionNoise(s, policy.actions, self._samples_per_step, latest["actions"].device)
        if isinstance(s, DQNSettings):
            assert isinstance(policy, GreedyPolicy)
            return EpsilonGreedy(s, policy.epsilon)
        return None

    def close(self) -> None:
        super().close()
        if self._hindsight is not None:
            self._hindsight.disconnect()

    def _require_one_episode_at_a_time(self) -> None:
        """Ranks and agents train in step, but their episodes end at different times."""
        ranks, agents = self._comm.size, self._policy.task_spec.agents
        if ranks > 1 or agents > 1:
            several = f"{ranks} MPI ranks" if ranks > 1 else f"{agents} agents in the environment"
            raise FastRLError(
                f"a train_freq in episodes cannot be used with {several}: give train_freq in steps"
            )

    def open_replay(self, env_factory: EnvFactory | None) -> ReplaySampler:
        """Returns the replay buffer for a user. Only a GPU's depends on the environment."""
        with self._backend.on_device():
            sampler = self._replay_sampler(env_factory)
            self.state.replay.fill_now()
        return sampler

    @contextmanager
    def editing_replay(self) -> Iterator[None]:
        if self.is_updating:  # The transitions would be counted as the environments' steps.
            raise FastRLError("the replay buffer can be changed only between logging intervals")
        self.state.replay.before_change()
        with self._backend.on_device():
            yield

    def _new_algorithm(self) -> OffPolicyAlgorithm:
        algorithm = type(self.algorithm)(self._policy, self._settings, self._backend)
        if self.state.replay.sampler is not None:
            algorithm.attach(self.state.replay.sampler)
        return algorithm

    def _replay_sampler(self, env_factory: EnvFactory | None) -> ReplaySampler:
        """It is not made until it is needed, so that a loaded agent acts on any machine."""
        stored, s, policy = self.state.replay, self._settings, self._policy
        if stored.sampler is None:
            device = self.collectors(env_factory).replay_steps_device if env_factory else CPU
            fields = {**collected_fields(policy), **self.algorithm.fields}
            fields["next_observations"] = fields["observations"]
            latest = RolloutBuffer(s.rollout_steps, self._samples_per_step, fields, device=device)
            kept = {"actions": fields["actions"], **self.algorithm.fields}
            if isinstance(s, QLearningSettings) and s.her is not None:
                self._hindsight = Hindsight(policy.layout, s)
            sampler = ReplaySampler(policy, s, self._comm, latest, kept, self._hindsight)
            self.algorithm.attach(sampler)
            stored.sampler = sampler
        return stored.sampler

    def _collect_and_learn(
        self,
        env_factory: EnvFactory,
        ranks: RankInfo,
        progress: Progress,
        ended: list[Episode] | None,
    ) -> tuple[Metrics, float]:
        s, comm, algorithm, left = self._settings, self._comm, self.algorithm, progress.left
        collector, replay = self.open(env_factory), self._replay_sampler(env_factory)
        samples = s.rollout_steps * ranks.envs  # In one iteration, on all ranks.
        per_interval = math.ceil(s.report_steps / samples)
        # Intervals end on the same steps however the user divides training into calls.
        iterations = per_interval - self.counters.vector_steps // s.rollout_steps % per_interval
        if left.timesteps:
            iterations = min(iterations, math.ceil(left.timesteps / samples))
        warmup_steps = math.ceil(s.learning_starts / ranks.envs)
        warmup_iterations = comm.largest((warmup_steps - replay.steps_added) // s.rollout_steps)

        collector.begin(self.counters.vector_steps, ended)
        algorithm.begin_interval(progress.fraction(), math.ceil(samples / comm.size))
        replay.rescale_rewards()
        stored_before, collect_seconds = int(read(replay.ring.counts.sum())), 0.0
        has_schedules = bool(self.scheduled)
        normalizes = self._policy.preprocessor.obs_groups.scalers or s.normalize_reward
        for index in range(iterations):
            if has_schedules or index == 0:
                fraction = progress.fraction(index * samples)
                algorithm.apply_schedules(fraction)
                replay.apply_schedules(fraction)
                gamma = value_at(s.gamma, fraction)
                if collector.exploration:
                    collector.exploration.apply_schedules(warmup_steps, fraction)
            elif isinstance(collector.exploration, EpsilonGreedy):  # It always has a schedule.
                fraction = progress.fraction(index * samples)
                collector.exploration.apply_schedules(warmup_steps, fraction)
            started = time.perf_counter()
            collector.step()
            collect_seconds += time.perf_counter() - started
            algorithm.update(index >= warmup_iterations)
            if normalizes:
                self._update_normalizers(collector, replay, gamma)
            if left.episodes and self._episodes_in_interval(collector) >= left.episodes:
                break
        finished = collector.take_episodes()
        metrics = algorithm.end_interval()
        collector.finish(finished, ended)
        collector.count(int(read(replay.ring.counts.sum())) - stored_before, finished)
        return metrics, collect_seconds

    def _episodes_in_interval(self, collector: Collector) -> int:
        count = np.array([collector.count_episodes()])
        self._comm.sum(count)
        return int(count[0])

    def _update_normalizers(
        self, collector: Collector, replay: ReplaySampler, gamma: float
    ) -> None:
        preprocessor, latest, device = self._policy.preprocessor, replay.latest, self._policy.device
        indices = collector.valid_indices().to(device)
        preprocessor.obs_groups.observe(latest["observations"].flatten(0, 1).to(device), indices)
        if preprocessor.reward_scaler is not None:
            rewards = preprocessor.reward_shaping.before_normalizing(latest["rewards"]).to(device)
            ends = (latest["terminated"] | latest["truncated"]).to(device)
            sums = collector.running["discounted_returns"]
            sums.copy_(preprocessor.reward_scaler.observe(rewards, ends, indices, gamma, sums))
            replay.rescale_rewards()
