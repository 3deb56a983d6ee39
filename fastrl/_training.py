"""The loop of an on-policy agent: collect a rollout, learn from it, report."""

import time
from collections.abc import Generator, Mapping
from typing import Any

from torch import Tensor

from fastrl._algos.base import Algorithm
from fastrl._backends import Backends
from fastrl._callbacks import Episode, Hooks, Report
from fastrl._collect import Collector, Experience, collected_fields
from fastrl._envs.base import VecEnv
from fastrl._envs.remembering import with_history
from fastrl._envs.source import EnvSource
from fastrl._errors import FastRLError, log
from fastrl._machine import require_memory
from fastrl._policy import Policy
from fastrl._settings.agent import AgentSettings
from fastrl._settings.kinds import NATURAL
from fastrl._settings.schedule import Schedule
from fastrl._storage import RolloutBuffer, row_bytes

# Row orders and the temporaries of computing targets.
_WORKING_BYTES_PER_ROW = 64


class Trainer:
    def __init__(
        self, policy: Policy, algorithm: Algorithm, settings: AgentSettings, backends: Backends
    ) -> None:
        self._policy, self.algorithm = policy, algorithm
        self._settings, self._backends = settings, backends
        self.experience = Experience()
        self.updates = 0
        self.seconds = self.collect_seconds = 0.0
        self.stored_episodes: dict[str, Tensor] = {}
        """From a checkpoint, until the environments are made."""
        self._envs: VecEnv | None = None
        self._collector: Collector | None = None

    def open(self, source: EnvSource) -> Collector:
        """Makes the environments and the rollout's memory, unless they are there."""
        if self._collector is not None:
            return self._collector
        s, steps = self._settings, self.algorithm.rollout_steps
        fields = {**collected_fields(self._policy), **self.algorithm.fields}
        require_memory(
            steps * s.n_envs * (row_bytes(fields) + _WORKING_BYTES_PER_ROW)
            + source.bytes_needed(s.n_envs, s.env_workers),
            f"a rollout of {steps:,} steps (n_steps) by {s.n_envs:,} environments (n_envs)",
        )
        buffer = RolloutBuffer(steps, s.n_envs, fields)
        envs = source.open(s.n_envs, s.env_workers, self._backends.threads)
        self._envs = with_history(envs, self._policy.history)
        log.info("%s runs on %s: %s", source.name, source.backend, source.reason)
        self._collector = Collector(
            self._policy, self._envs, buffer, self.experience, s.seed, self._backends.threads
        )
        if stored := self.stored_episodes:
            self.stored_episodes = {}
            try:
                self._collector.restore(stored)
            except FastRLError as error:
                log.warning("the stored state does not fit, so episodes restart: %s", error)
        elif self.experience.timesteps:
            log.warning("the environments' state was not kept, so their episodes restart")
        return self._collector

    def episodes_in_progress(self) -> dict[str, Tensor]:
        return self.stored_episodes if self._collector is None else self._collector.state()

    def restart_episodes(self) -> None:
        if self._collector is not None:
            self._collector.restart_episodes()

    def close(self) -> None:
        self.stored_episodes = self.episodes_in_progress()
        envs, self._envs, self._collector = self._envs, None, None
        if envs is not None:
            envs.close()

    def run(self, source: EnvSource, timesteps: int, hooks: Hooks) -> Generator[Report, None, None]:
        first = self.experience.timesteps
        total = self._settings.total_timesteps
        origin, span = (first, timesteps) if total is None else (0, total)
        self._announce_budget(timesteps, overruns=first + timesteps > origin + span)
        try:
            while self.experience.timesteps < first + timesteps and not hooks.stopping:
                # Measured before the rollout, so that the last update still has a rate above zero.
                progress = min((self.experience.timesteps - origin) / span, 1.0)
                ended: list[Episode] = []
                report = self._step(source, progress, ended if hooks.want_episodes else None)
                yield hooks.after_update(report, ended)
        finally:
            hooks.after_run()

    @property
    def scheduled(self) -> list[str]:
        return [name for name, v in vars(self._settings).items() if isinstance(v, Schedule)]

    def _announce_budget(self, timesteps: int, *, overruns: bool) -> None:
        rows = self.algorithm.rollout_steps * self._settings.n_envs
        if timesteps % rows:
            log.warning(
                f"{timesteps:,} timesteps are rounded up to {timesteps + -timesteps % rows:,},"
                f" a whole number of {rows:,}-step rollouts"
            )
        if overruns and self.scheduled:
            log.warning(
                f"past total_timesteps ({self._settings.total_timesteps:,}), these stay at the end"
                f" of their schedules: {', '.join(self.scheduled)}"
            )

    def _step(self, source: EnvSource, progress: float, ended: list[Episode] | None) -> Report:
        collector = self.open(source)
        started = time.perf_counter()
        with self._backends.torch_threads():
            try:
                rollout = collector.collect(ended)
            except BaseException:
                if self._settings.env_workers:  # A failure has ended them.
                    self.close()
                raise
            collected = time.perf_counter()
            metrics = self.algorithm.update(rollout, progress) if len(rollout.rows) else {}
            # Only now: the update must see the observations as the policy saw them.
            if (scaler := self._policy.observation_scaler) is not None:
                scaler.update(rollout.buffer["observations"].flatten(0, 1), rollout.rows)
        self.updates += 1
        self.seconds += time.perf_counter() - started
        self.collect_seconds += collected - started
        return {
            "timesteps": self.experience.timesteps,
            "seconds": self.seconds,
            "collect_seconds": self.collect_seconds,
            "update_seconds": self.seconds - self.collect_seconds,
            "steps_per_second": self.experience.timesteps / self.seconds,
            "updates": self.updates,
            **self.experience.report(),
            **metrics,
        }

    def counters(self) -> dict[str, Any]:
        experience = self.experience
        return {
            "timesteps": experience.timesteps,
            "vector_steps": experience.vector_steps,
            "episodes": experience.episodes,
            "recent_episodes": list(experience.recent),
            "updates": self.updates,
            "seconds": self.seconds,
            "collect_seconds": self.collect_seconds,
        }

    def restore_counters(self, counters: Mapping[str, Any]) -> None:
        experience = self.experience
        experience.timesteps, experience.vector_steps, experience.episodes, self.updates = (
            NATURAL.parse(name, counters[name])
            for name in ("timesteps", "vector_steps", "episodes", "updates")
        )
        experience.recent.extend((float(r), int(n)) for r, n in counters["recent_episodes"])
        self.seconds = float(counters["seconds"])
        self.collect_seconds = float(counters.get("collect_seconds", 0))
