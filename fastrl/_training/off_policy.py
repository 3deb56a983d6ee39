"""The loop of an off-policy agent: many rounds of a few steps and some learning for each report."""

import math
import time

import numpy as np

from fastrl._algos.base import Metrics, OffPolicyAlgorithm
from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._buffers.rollout import RolloutBuffer
from fastrl._collect.base import Episode, collected_fields
from fastrl._collect.off_policy import ReplayCollector
from fastrl._config.off_policy import OffPolicySettings
from fastrl._config.schedules import value_at
from fastrl._envs.factory import EnvFactory
from fastrl._models.backend import Backend
from fastrl._models.policy import Policy
from fastrl._training.ranks import RankInfo
from fastrl._training.trainer import Progress, Trainer
from fastrl._utils.resources import require_memory
from fastrl.ops._device import read


class OffPolicyTrainer(Trainer):
    algorithm: OffPolicyAlgorithm
    _settings: OffPolicySettings

    def __init__(
        self,
        policy: Policy,
        algorithm: OffPolicyAlgorithm,
        settings: OffPolicySettings,
        backend: Backend,
    ) -> None:
        super().__init__(policy, algorithm, settings, backend)
        self.state.replay.is_used, self.state.replay.is_saved = True, settings.save_replay

    def open(self, env_factory: EnvFactory) -> ReplayCollector:
        if isinstance(collector := self.state.collector, ReplayCollector):
            return collector
        s, ranks = self._settings, self._comm.local_size
        require_memory(
            ranks * env_factory.bytes_needed(s.n_envs, s.env_workers),
            f"{s.n_envs:,} environments (n_envs)",
        )
        latest, collectors = self._memory(env_factory).latest, self.collectors(env_factory)
        collector = collectors.for_replay(self._open_envs(env_factory), latest, self.experience)
        self.state.attach(collector)
        return collector

    def _memory(self, env_factory: EnvFactory) -> ReplaySampler:
        """Not made before training needs it, so that a loaded agent acts on any machine."""
        replay, s, policy = self.state.replay, self._settings, self._policy
        if replay.memory is None:
            device = self.collectors(env_factory).replay_steps_device
            fields = {**collected_fields(policy), **self.algorithm.fields}
            fields["next_observations"] = fields["observations"]
            latest = RolloutBuffer(s.rollout_steps, self._width, fields, device=device)
            kept = {"actions": fields["actions"], **self.algorithm.fields}
            memory = ReplaySampler(policy, s, latest, kept)
            self.algorithm.attach(memory)
            replay.memory = memory
        return replay.memory

    def _advance(
        self, env_factory: EnvFactory, ranks: RankInfo, pace: Progress, ended: list[Episode] | None
    ) -> tuple[Metrics, float]:
        s, comm, algorithm = self._settings, self._comm, self.algorithm
        collector, memory, left = self.open(env_factory), self._memory(env_factory), pace.left
        rows = s.rollout_steps * ranks.envs
        per_report = math.ceil(s.report_steps / rows)
        # Reports fall on the same steps however training is cut up.
        rounds = per_report - self.experience.vector_steps // s.rollout_steps % per_report
        rounds = min(rounds, math.ceil((left.timesteps or rounds * rows) / rows))
        warm_steps = math.ceil(s.learning_starts / ranks.envs)
        filling = comm.largest((warm_steps - memory.steps_added) // s.rollout_steps)

        def schedule(progress: float) -> None:
            algorithm.schedule(progress)
            self._gamma = value_at(s.gamma, progress)
            collector.explore(warm_steps, progress)

        collector.begin_report(ended)
        algorithm.begin_report(pace.progress(), math.ceil(rows / comm.size))
        memory.rescale_rewards()
        stored, collecting = int(read(memory.ring.counts.sum())), 0.0
        is_scheduled = bool(self.scheduled)
        normalizes = self._policy.obs_groups.scalers or s.normalize_reward
        for index in range(rounds):
            if is_scheduled or index == 0:
                schedule(pace.progress(index * rows))
            started = time.perf_counter()
            collector.step()
            collecting += time.perf_counter() - started
            algorithm.update(index >= filling)
            if normalizes:
                self._observe(collector, memory)
            if left.episodes and self._episodes_in_report(collector) >= left.episodes:
                break
        endings = collector.take_endings()
        metrics = algorithm.end_report()
        collector.end_report(int(read(memory.ring.counts.sum())) - stored, endings, ended)
        return metrics, collecting

    def _episodes_in_report(self, collector: ReplayCollector) -> int:
        self._comm.sum(count := np.array([collector.count_endings()]))
        return int(count[0])

    def _observe(self, collector: ReplayCollector, memory: ReplaySampler) -> None:
        policy, latest, device = self._policy, memory.latest, self._policy.device
        rows = collector.valid_rows().to(device)
        policy.obs_groups.observe(latest["observations"].flatten(0, 1).to(device), rows)
        if policy.reward_scaler is not None:
            rewards = policy.reward_shaping.before_normalizing(latest["rewards"]).to(device)
            ends = (latest["terminated"] | latest["truncated"]).to(device)
            sums = collector.discounted_returns
            sums.copy_(policy.reward_scaler.observe(rewards, ends, rows, self._gamma, sums))
            memory.rescale_rewards()
