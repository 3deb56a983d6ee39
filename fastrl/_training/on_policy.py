"""The loop of an on-policy agent: collect a rollout, and learn from it."""

import math
import time

from fastrl._algos.base import Metrics, OnPolicyAlgorithm
from fastrl._buffers.rollout import Rollout, RolloutBuffer, row_bytes
from fastrl._collect.base import Collector, Episode, collected_fields
from fastrl._collect.postprocess import fill_other_actions, in_sequences
from fastrl._collect.whole_episodes import whole_episodes
from fastrl._config.on_policy import OnPolicySettings
from fastrl._envs.factory import EnvFactory
from fastrl._models.backend import Backend
from fastrl._models.policy import Policy
from fastrl._training.budget import Progress
from fastrl._training.ranks import RankInfo
from fastrl._training.trainer import Trainer
from fastrl._utils.errors import log
from fastrl._utils.resources import require_memory
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._rollout import recording_fields

# This covers the shuffled indices, and the temporary tensors of computing the advantages.
_WORKING_BYTES_PER_SAMPLE = 64


class OnPolicyTrainer(Trainer):
    algorithm: OnPolicyAlgorithm
    _settings: OnPolicySettings

    def __init__(
        self,
        policy: Policy,
        algorithm: OnPolicyAlgorithm,
        settings: OnPolicySettings,
        backend: Backend,
    ) -> None:
        super().__init__(
            policy, algorithm, settings, backend, continues_episodes=not settings.batch_episodes
        )
        self._fields = {**collected_fields(policy), **algorithm.fields}
        size, samples = settings.batch_size or 0, settings.rollout_steps * self._samples_per_step
        uses_batch_size = "batch_size" not in settings.unused(continuous=True)
        if size > samples and uses_batch_size and not settings.batch_episodes:
            log.warning(
                "batch_size %d is more than a rollout's %d samples, so a minibatch is all of them",
                size,
                samples,
            )

    def _collect_and_learn(
        self,
        env_factory: EnvFactory,
        ranks: RankInfo,
        progress: Progress,
        ended: list[Episode] | None,
    ) -> tuple[Metrics, float]:
        s, fraction, started = self._settings, progress.fraction(), time.perf_counter()
        if self._needs_warmup:
            warmup = self._collect(env_factory, s.warmup_episodes, ended, progress.left.timesteps)
            self._update_normalizers(warmup)
        timesteps_before = self.counters.timesteps
        collected = self._collect(env_factory, s.batch_episodes, ended, progress.left.timesteps)
        rollout = self._postprocess(collected)
        collect_seconds = time.perf_counter() - started
        has_samples = self.counters.timesteps > timesteps_before
        metrics = self.algorithm.update(rollout, fraction) if has_samples else {}
        # This comes last, since the update must see the observations as the policy saw them.
        self._update_normalizers(rollout)
        return metrics, collect_seconds

    def _collect(
        self,
        env_factory: EnvFactory,
        episodes: int | None,
        ended: list[Episode] | None,
        timesteps_left: int | None = None,
    ) -> Rollout:
        """Collects that many whole episodes, or without a number, `n_steps` of each environment."""
        collector = self.open(env_factory)
        if episodes is None:
            return collector.collect(ended)
        share = None if timesteps_left is None else math.ceil(timesteps_left / self._comm.size)
        return whole_episodes(
            collector, self._policy, self._fields, episodes, env_factory, ended, share
        )

    def _postprocess(self, rollout: Rollout) -> Rollout:
        """Fills the parts of the input vectors that are known only after collecting."""
        s, layout = self._settings, self._policy.layout
        if s.critic_sees_actions:
            key = stream_key(s.seed, RngStream.OTHERS_ACTIONS, self._comm.rank)
            fill_other_actions(self._policy, rollout, key, self.counters.vector_steps)
        if layout.hidden_states:
            return in_sequences(rollout, layout.continues_sequence.start, s.sequence_length)
        return rollout

    def _update_normalizers(self, rollout: Rollout) -> None:
        if (groups := self._policy.preprocessor.obs_groups).scalers:
            groups.observe(rollout.buffer["observations"].flatten(0, 1), rollout.indices)

    @property
    def _needs_warmup(self) -> bool:
        normalizes = bool(self._policy.preprocessor.obs_groups.scalers)
        return normalizes and self._settings.warmup_episodes > 0 and not self.counters.timesteps

    @property
    def _has_fixed_rollouts(self) -> bool:
        return not (self._settings.batch_episodes or self._needs_warmup)

    def _make_collector(self, env_factory: EnvFactory) -> Collector:
        fields, steps = dict(self._fields), self._settings.rollout_steps
        if self._backend.gpu:
            fields |= recording_fields(self._policy.layout.size)
        self._require_memory(env_factory, row_bytes(fields))
        buffer = RolloutBuffer(steps, self._samples_per_step, fields, device=self._policy.device)
        return self.collectors(env_factory).make(
            self._make_envs(env_factory), buffer, self.counters
        )

    def _require_memory(self, env_factory: EnvFactory, bytes_per_sample: int) -> None:
        s, steps, ranks = self._settings, self._settings.rollout_steps, self._comm.local_size
        bytes_per_sample += _WORKING_BYTES_PER_SAMPLE + self.algorithm.extra_bytes_per_sample
        rollout = steps * self._samples_per_step * bytes_per_sample
        what = f"a rollout of {steps:,} steps (n_steps) by {s.n_envs:,} environments (n_envs)"
        if self.algorithm.extra_bytes_per_sample:
            what += ", with what the algorithm keeps of it,"
        if (gpu := self._backend.gpu) is not None:
            gpu.require_memory(rollout, what)
        if ranks > 1:
            what += f" on each of {ranks} ranks"
        on_host = env_factory.bytes_needed(s.n_envs, s.env_workers) + (0 if gpu else rollout)
        require_memory(ranks * on_host, what)
