"""The loop of an on-policy agent: collect a rollout, learn from it, report."""

import time
from collections.abc import Generator

import numpy as np
from torch import Tensor

from fastrl._algos.base import Algorithm
from fastrl._backends import Backends
from fastrl._callbacks import Episode, Hooks, Report
from fastrl._collect.base import Collector, collected_fields
from fastrl._collect.device import DeviceCollector, device_fields, envs_for
from fastrl._collect.episodes import whole_episodes
from fastrl._collect.host import HostCollector
from fastrl._comm.agreement import require_agreement
from fastrl._comm.base import ALONE
from fastrl._envs.base import VecEnv
from fastrl._envs.remembering import with_history
from fastrl._envs.source import EnvSource
from fastrl._errors import log
from fastrl._machine import require_memory
from fastrl._policy import Policy
from fastrl._rollout import Rollout
from fastrl._settings.agent import SETTINGS_OF_A_RANK
from fastrl._settings.budget import Budget
from fastrl._settings.on_policy import OnPolicySettings
from fastrl._settings.schedule import Schedule
from fastrl._settings.schema import plain_settings
from fastrl._storage import RolloutBuffer, row_bytes
from fastrl._team import Team, copy_from_root, meet
from fastrl._training_state import ALGORITHM_PREFIX, TrainingState, prefixed

# Row orders and the temporaries of computing targets.
_WORKING_BYTES_PER_ROW = 64


class Trainer:
    def __init__(
        self, policy: Policy, algorithm: Algorithm, settings: OnPolicySettings, backends: Backends
    ) -> None:
        self._policy, self.algorithm = policy, algorithm
        self._settings, self._backends, self._comm = settings, backends, backends.comm
        self.state = TrainingState(algorithm, self._comm, continues=settings.batch_episodes is None)
        self.experience = self.state.experience
        self._envs: VecEnv | None = None

    def open(self, source: EnvSource) -> Collector:
        """Makes the environments and the rollout's memory, unless they are there."""
        if self.state.collector is not None:
            return self.state.collector
        s, policy, gpu = self._settings, self._policy, self._backends.gpu
        fields = {**collected_fields(policy), **self.algorithm.fields}
        fields |= device_fields(policy) if gpu else {}
        self._require_memory(source, row_bytes(fields))
        buffer = RolloutBuffer(s.rollout_steps, s.n_envs, fields, device=policy.device)
        envs = source.open(s.n_envs, s.env_workers, self._backends.threads)
        envs = self._envs = with_history(envs, policy.history)
        log.info("%s runs on %s: %s", source.name, source.backend, source.reason)
        collector: Collector
        if gpu is None:
            threads = self._backends.threads
            collector = HostCollector(policy, envs, buffer, self.experience, s.seed, threads)
        else:
            with self._backends.for_torch():
                on_device = envs_for(gpu, envs, policy, strict=s.strict)
            collector = DeviceCollector(gpu, policy, on_device, buffer, self.experience, s.seed)
        self.state.attach(collector)
        return collector

    def _require_memory(self, source: EnvSource, bytes_per_row: int) -> None:
        s, steps, ranks = self._settings, self._settings.rollout_steps, self._comm.local_size
        bytes_per_row += _WORKING_BYTES_PER_ROW + self.algorithm.kept_bytes_per_row
        rollout = steps * s.n_envs * bytes_per_row
        what = f"a rollout of {steps:,} steps (n_steps) by {s.n_envs:,} environments (n_envs)"
        what += ", with what the algorithm keeps of it," * (self.algorithm.kept_bytes_per_row > 0)
        if (gpu := self._backends.gpu) is not None:
            gpu.require_memory(rollout, what)
        on_host = source.bytes_needed(s.n_envs, s.env_workers) + (0 if gpu else rollout)
        require_memory(ranks * on_host, what + f" on each of {ranks} ranks" * (ranks > 1))

    def restart_episodes(self) -> None:
        if self.state.collector is not None:
            self.state.collector.restart_episodes()

    def close(self) -> None:
        self.state.detach()
        envs, self._envs = self._envs, None
        if envs is not None:
            envs.close()

    def tensors(self) -> dict[str, Tensor]:
        """Those that are the same on every rank."""
        return self._policy.tensors() | prefixed(ALGORITHM_PREFIX, self.algorithm.tensors())

    def follow_root(self) -> None:
        """Gives every rank the state of rank 0, which may be the only one with a checkpoint."""
        if self._comm.size > 1:
            tensors = self.tensors()
            facts = plain_settings(self._settings) | dict.fromkeys(SETTINGS_OF_A_RANK)
            facts["n_steps"] = self._settings.rollout_steps
            facts |= {name: f"{t.dtype} of shape {list(t.shape)}" for name, t in tensors.items()}
            require_agreement(self._comm, facts | {"the order of the weights": list(tensors)})
            copy_from_root(self._comm, tensors)
            self._policy.refresh()
        self.state.follow_root()

    def run(
        self, source: EnvSource, budget: Budget, hooks: Hooks, *, iterated: bool
    ) -> Generator[Report, None, None]:
        """`iterated` says that the reports go to a caller's loop."""
        comm, failures = self._comm, self._comm.failures
        try:
            with comm.together():
                limits = budget._asdict().items()
                require_agreement(comm, {f"the number of {unit} to train": n for unit, n in limits})
                self.follow_root()
                s = self._settings
                team = meet(
                    self._backends, s.n_envs, s.seed, callbacks=bool(hooks), iterated=iterated
                )
                for report in self._updates(source, budget, hooks, team):
                    try:
                        yield report
                    except GeneratorExit:
                        # No waiting here: an exception may be on its way up the caller's stack.
                        if comm.failures == failures:
                            comm.withdraw()
                        return
        finally:
            hooks.after_run()

    def _updates(
        self, source: EnvSource, budget: Budget, hooks: Hooks, team: Team
    ) -> Generator[Report, None, None]:
        comm, experience, total = self._comm, self.experience, self._settings.budget
        first, used = experience.counts, (0, 0)
        self._announce_budget(budget, team.envs)
        self.open(source)
        comm.pass_on_warnings()
        go_on = True
        while go_on:
            # Measured before the rollout, so that the last update still has a rate above zero.
            share = total.share(*experience.counts) if total.is_set else budget.share(*used)
            ended: list[Episode] = []
            report = self._step(
                source, team, min(share, 1.0), ended if hooks.want_episodes else None
            )
            used = (experience.timesteps - first[0], experience.episodes - first[1])
            is_last = budget.spent_by(*used) is not None
            if is_last or team.is_watched:  # From here on, any one rank may be asked to save.
                self.state.gather(for_all=True)
            yield hooks.after_update(report, ended, comm if team.has_callbacks else ALONE)
            go_on = comm.vote(not (is_last or hooks.stopping))

    @property
    def scheduled(self) -> list[str]:
        return [name for name, v in vars(self._settings).items() if isinstance(v, Schedule)]

    @property
    def _warms_up(self) -> bool:
        s = self._settings
        return bool(s.warmup_episodes and s.normalize_obs and not self.experience.timesteps)

    def _announce_budget(self, budget: Budget, envs: int) -> None:
        s, timesteps = self._settings, budget.timesteps
        rows = s.rollout_steps * envs
        if timesteps and timesteps % rows and not (s.batch_episodes or self._warms_up):
            log.warning(
                f"{timesteps:,} timesteps are rounded up to {timesteps + -timesteps % rows:,},"
                f" a whole number of {rows:,}-step rollouts"
            )
        left = s.budget.less(*self.experience.counts)
        for unit, asked, room, total in zip(budget._fields, budget, left, s.budget, strict=True):
            if asked and room is not None and asked > room and self.scheduled:
                log.warning(
                    f"past total_{unit} ({total:,}), these stay at the end of their schedules:"
                    f" {', '.join(self.scheduled)}"
                )

    def _collect(
        self, source: EnvSource, episodes: int | None, ended: list[Episode] | None
    ) -> Rollout:
        collector = self.open(source)
        try:
            if episodes is None:
                return collector.collect(ended)
            fields = {**collected_fields(self._policy), **self.algorithm.fields}
            return whole_episodes(collector, self._policy, fields, episodes, source, ended)
        except BaseException:
            if self._settings.env_workers:  # A failure has ended them.
                self.close()
            raise

    def _observe(self, rollout: Rollout) -> None:
        if (scaler := self._policy.observation_scaler) is not None:
            scaler.update(rollout.buffer["observations"].flatten(0, 1), rollout.rows)

    def _step(
        self, source: EnvSource, team: Team, progress: float, ended: list[Episode] | None
    ) -> Report:
        collector, state, comm = self.open(source), self.state, self._comm
        collector.follow(team.envs_before)
        state.move_on()
        communicated, started = comm.seconds, time.perf_counter()
        with self._backends.for_torch():
            if self._warms_up:
                self._observe(self._collect(source, self._settings.warmup_episodes, ended))
            earlier = self.experience.timesteps
            rollout = self._collect(source, self._settings.batch_episodes, ended)
            collected = time.perf_counter()
            has_rows = self.experience.timesteps > earlier
            metrics = self.algorithm.update(rollout, progress) if has_rows else {}
            # Only now: the update must see the observations as the policy saw them.
            self._observe(rollout)
        if comm.size > 1 and (drifting := self._drifting_tensors(team)):
            copy_from_root(comm, drifting)
        state.updates += 1
        times = [time.perf_counter() - started, collected - started, comm.seconds - communicated]
        return {**self._report(times), **metrics}

    def _drifting_tensors(self, team: Team) -> dict[str, Tensor]:
        """What one gradient for all does not keep equal, such as batch normalisation's means."""
        return self._policy.module_buffers() if team.rounds_alike else self._policy.tensors()

    def _report(self, times: list[float]) -> Report:
        """The times become means over the ranks, so that all have the same report."""
        state = self.state
        if self._comm.size > 1:
            self._comm.sum(sums := np.array(times))
            times = (sums / self._comm.size).tolist()
        whole, collecting, communicating = times
        state.seconds += whole
        state.collect_seconds += collecting
        state.communication_seconds += communicating
        of_ranks = {"communication_seconds": state.communication_seconds}
        return {
            "timesteps": self.experience.timesteps,
            "seconds": state.seconds,
            "collect_seconds": state.collect_seconds,
            "update_seconds": state.seconds - state.collect_seconds,
            **(of_ranks if self._comm.size > 1 else {}),
            "steps_per_second": self.experience.timesteps / state.seconds,
            "updates": state.updates,
            **self.experience.report(),
        }
