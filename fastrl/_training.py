"""The loop of an on-policy agent: collect a rollout, learn from it, report."""

import math
import time
from collections.abc import Iterator
from typing import Any

from fastrl._algos.base import Algorithm
from fastrl._backends import Backends
from fastrl._collect import Collector, Experience, collected_fields
from fastrl._envs.base import VecEnv
from fastrl._envs.source import EnvSource
from fastrl._errors import log
from fastrl._machine import require_memory
from fastrl._policy import Policy
from fastrl._settings.agent import AgentSettings
from fastrl._settings.kinds import NATURAL
from fastrl._settings.schedule import Linear
from fastrl._storage import RolloutBuffer, row_bytes

Report = dict[str, Any]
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
        self.seconds = 0.0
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
        self._envs = source.open(s.n_envs, s.env_workers, self._backends.threads)
        log.info("%s runs on %s: %s", source.name, source.backend, source.reason)
        self._collector = Collector(
            self._policy, self._envs, buffer, self.experience, s.seed, self._backends.threads
        )
        if self.experience.timesteps:
            log.warning("the environments' state is not kept, so their episodes restart")
        return self._collector

    def restart_episodes(self) -> None:
        if self._collector is not None:
            self._collector.restart_episodes()

    def close(self) -> None:
        envs, self._envs, self._collector = self._envs, None, None
        if envs is not None:
            envs.close()

    def run(self, source: EnvSource, timesteps: int) -> Iterator[Report]:
        first = self.experience.timesteps
        total = self._settings.total_timesteps
        origin, span = (first, timesteps) if total is None else (0, total)
        self._announce_budget(timesteps, overruns=first + timesteps > origin + span)
        while self.experience.timesteps < first + timesteps:
            # Measured before the rollout, so that the last update still has a rate above zero.
            yield self._step(source, min((self.experience.timesteps - origin) / span, 1.0))

    def _announce_budget(self, timesteps: int, *, overruns: bool) -> None:
        rows = self.algorithm.rollout_steps * self._settings.n_envs
        if timesteps % rows:
            log.warning(
                f"{timesteps:,} timesteps are rounded up to {timesteps + -timesteps % rows:,},"
                f" a whole number of {rows:,}-step rollouts"
            )
        scheduled = [name for name, v in vars(self._settings).items() if isinstance(v, Linear)]
        if overruns and scheduled:
            log.warning(
                f"past total_timesteps ({self._settings.total_timesteps:,}), these stay at the end"
                f" of their schedules: {', '.join(scheduled)}"
            )

    def _step(self, source: EnvSource, progress: float) -> Report:
        collector = self.open(source)
        started = time.perf_counter()
        with self._backends.torch_threads():
            try:
                rollout = collector.collect()
            except BaseException:
                if self._settings.env_workers:  # A failure has ended them.
                    self.close()
                raise
            metrics = self.algorithm.update(rollout, progress) if len(rollout.rows) else {}
            # Only now: the update must see the observations as the policy saw them.
            if (scaler := self._policy.observation_scaler) is not None:
                scaler.update(rollout.buffer["observations"].flatten(0, 1), rollout.rows)
        self.updates += 1
        self.seconds += time.perf_counter() - started
        report = {
            "timesteps": self.experience.timesteps,
            "seconds": self.seconds,
            "steps_per_second": self.experience.timesteps / self.seconds,
            "updates": self.updates,
            **self.experience.report(),
            **metrics,
        }
        return {k: v if v is not None and math.isfinite(v) else None for k, v in report.items()}

    def counters(self) -> dict[str, Any]:
        experience = self.experience
        return {
            "timesteps": experience.timesteps,
            "vector_steps": experience.vector_steps,
            "episodes": experience.episodes,
            "recent_episodes": list(experience.recent),
            "updates": self.updates,
            "seconds": self.seconds,
        }

    def restore_counters(self, counters: dict[str, Any]) -> None:
        experience = self.experience
        experience.timesteps, experience.vector_steps, experience.episodes, self.updates = (
            NATURAL.parse(name, counters[name])
            for name in ("timesteps", "vector_steps", "episodes", "updates")
        )
        experience.recent.extend((float(r), int(n)) for r, n in counters["recent_episodes"])
        self.seconds = float(counters["seconds"])
