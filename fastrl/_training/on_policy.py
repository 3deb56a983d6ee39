"""The loop of an on-policy agent: collect a rollout, and learn from it."""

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
from fastrl._training.ranks import RankInfo
from fastrl._training.trainer import Progress, Trainer
from fastrl._utils.errors import log
from fastrl._utils.resources import require_memory
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._rollout import recording_fields

# Row orders and the temporaries of computing targets.
_WORKING_BYTES_PER_ROW = 64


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
            policy, algorithm, settings, backend, continues=not settings.batch_episodes
        )
        self._fields = {**collected_fields(policy), **algorithm.fields}
        size, rows = settings.batch_size or 0, settings.rollout_steps * self._width
        if (
            size > rows
            and not settings.batch_episodes
            and "batch_size" not in settings.unused(continuous=True)
        ):
            log.warning(
                "batch_size %d is more than a rollout's %d rows, so a minibatch is all of them",
                size,
                rows,
            )

    def open(self, env_factory: EnvFactory) -> Collector:
        if self.state.collector is not None:
            return self.state.collector
        s, policy, gpu = self._settings, self._policy, self._backend.gpu
        fields = {**self._fields, **(recording_fields(policy.input_size) if gpu else {})}
        self._require_memory(env_factory, row_bytes(fields))
        buffer = RolloutBuffer(s.rollout_steps, self._width, fields, device=policy.device)
        collectors = self.collectors(env_factory)
        collector = collectors.for_rollouts(self._open_envs(env_factory), buffer, self.experience)
        self.state.attach(collector)
        return collector

    def _require_memory(self, env_factory: EnvFactory, bytes_per_row: int) -> None:
        s, steps, ranks = self._settings, self._settings.rollout_steps, self._comm.local_size
        bytes_per_row += _WORKING_BYTES_PER_ROW + self.algorithm.kept_bytes_per_row
        rollout = steps * self._width * bytes_per_row
        what = f"a rollout of {steps:,} steps (n_steps) by {s.n_envs:,} environments (n_envs)"
        what += ", with what the algorithm keeps of it," * (self.algorithm.kept_bytes_per_row > 0)
        if (gpu := self._backend.gpu) is not None:
            gpu.require_memory(rollout, what)
        on_host = env_factory.bytes_needed(s.n_envs, s.env_workers) + (0 if gpu else rollout)
        require_memory(ranks * on_host, what + f" on each of {ranks} ranks" * (ranks > 1))

    @property
    def _warms_up(self) -> bool:
        s = self._settings
        return bool(
            s.warmup_episodes and self._policy.obs_groups.scalers and not self.experience.timesteps
        )

    @property
    def _has_even_rounds(self) -> bool:
        return not (self._settings.batch_episodes or self._warms_up)

    def _advance(
        self, env_factory: EnvFactory, ranks: RankInfo, pace: Progress, ended: list[Episode] | None
    ) -> tuple[Metrics, float]:
        progress, started = pace.progress(), time.perf_counter()
        if self._warms_up:
            self._observe(self._collect(env_factory, self._settings.warmup_episodes, ended))
        earlier = self.experience.timesteps
        rollout = self._collect(env_factory, self._settings.batch_episodes, ended)
        rollout = self._completed(rollout)
        collecting = time.perf_counter() - started
        has_rows = self.experience.timesteps > earlier
        metrics = self.algorithm.update(rollout, progress) if has_rows else {}
        # Only now: the update must see the observations as the policy saw them.
        self._observe(rollout)
        return metrics, collecting

    def _collect(
        self, env_factory: EnvFactory, episodes: int | None, ended: list[Episode] | None
    ) -> Rollout:
        collector = self.open(env_factory)
        if episodes is None:
            return collector.collect(ended)
        return whole_episodes(collector, self._policy, self._fields, episodes, env_factory, ended)

    def _completed(self, rollout: Rollout) -> Rollout:
        """With the columns of its rows that are known only afterwards."""
        s, policy = self._settings, self._policy
        if s.critic_sees_actions:
            key = stream_key(s.seed, RngStream.OTHERS_ACTIONS, self._comm.rank)
            fill_other_actions(policy, rollout, key, self.experience.vector_steps)
        if policy.layout.hidden_states:
            return in_sequences(rollout, policy.layout.continues_sequence.start, s.sequence_length)
        return rollout

    def _observe(self, rollout: Rollout) -> None:
        self._policy.obs_groups.observe(
            rollout.buffer["observations"].flatten(0, 1), rollout.indices
        )
