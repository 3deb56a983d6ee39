"""What every training loop does: budgets, reports, callbacks, and keeping the ranks in step."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from fastrl._algos.base import Algorithm, Metrics
from fastrl._collect.base import Collector, Episode
from fastrl._collect.factory import CollectorFactory
from fastrl._config.base import SETTINGS_OF_A_RANK, AgentSettings
from fastrl._config.changes import apply_changes, needs_new_algorithm, restarts_temperature
from fastrl._config.fields import plain_settings
from fastrl._config.off_policy import OffPolicySettings
from fastrl._config.on_policy import OnPolicySettings
from fastrl._config.schedules import Budget, Schedule
from fastrl._distributed.base import SINGLE_PROCESS, require_agreement
from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.frame_stack import with_input_layout
from fastrl._envs.global_generators import GlobalGenerators
from fastrl._envs.vec_env import VecEnv
from fastrl._models.backend import Backend
from fastrl._models.fast_paths import Obstacle
from fastrl._models.policy import Policy
from fastrl._training.budget import (
    Progress,
    warn_of_ended_schedules,
    warn_of_overshoot,
    warn_of_rounding,
)
from fastrl._training.callbacks import Hooks, Report
from fastrl._training.checkpoint.replay import StoredReplay
from fastrl._training.checkpoint.state import TrainerState
from fastrl._training.health import HealthCheck
from fastrl._training.infer_task import require_trainable
from fastrl._training.opponent_pool import OpponentPool
from fastrl._training.ranks import RankInfo, all_gather_rank_info, copy_from_root
from fastrl._utils.errors import log


class Trainer(ABC):
    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        settings: AgentSettings,
        backend: Backend,
        *,
        continues_episodes: bool = True,
    ) -> None:
        self._policy, self.algorithm = policy, algorithm
        self._settings, self._backend, self._comm = settings, backend, backend.comm
        self._samples_per_step = settings.n_envs * policy.task_spec.agents
        self._pool = None
        if policy.task_spec.self_play:
            self._pool = OpponentPool(policy, settings, backend.comm)
        is_used = isinstance(settings, OffPolicySettings)
        is_saved = isinstance(settings, OffPolicySettings) and settings.save_replay
        replay = StoredReplay(backend.comm, is_used=is_used, is_saved=is_saved)
        self.state = TrainerState(
            policy,
            algorithm,
            self._pool,
            replay,
            backend.comm,
            continues_episodes=continues_episodes,
        )
        self.counters = self.state.counters
        self._health = None
        if isinstance(settings, OnPolicySettings):
            self._health = HealthCheck(policy, settings)
        self._envs: VecEnv | None = None
        self.opened_envs: VecEnv | None = None
        """The training environments as their factory made them. A copy is given its own."""
        self.generators: GlobalGenerators | None = None
        """What the environments draw from when they use `random` or `np.random`."""
        self._collectors: CollectorFactory | None = None
        self.is_running = False
        """Whether a call of `run` has begun, and has not yet ended."""
        self.is_updating = False
        """Whether a rollout or an update is under way, as it is for an environment's own code."""
        self.changed_settings: set[str] = set()
        """The names of the settings that have changed since the agent was made or loaded."""
        self._postponed: dict[str, Any] = {}

    @abstractmethod
    def _make_collector(self, env_factory: EnvFactory) -> Collector:
        """Makes the environments, and the buffer for their steps."""

    @abstractmethod
    def _collect_and_learn(
        self,
        env_factory: EnvFactory,
        ranks: RankInfo,
        progress: Progress,
        ended: list[Episode] | None,
    ) -> tuple[Metrics, float]:
        """Trains up to the next report. Returns its metrics, and the seconds spent collecting."""

    def change_settings(self, changes: dict[str, Any]) -> None:
        """Takes what `checked_changes` returned.

        Most settings are read in each update. For the others, the algorithm is made anew and given
        the old one's state, which has to wait until any update under way has ended.
        """
        s = self._settings
        if not needs_new_algorithm(s, changes):
            apply_changes(s, changes)
            self._postponed = {n: v for n, v in self._postponed.items() if n not in changes}
        elif self.is_updating:
            self._postponed |= changes
        else:
            earlier, state = (
                {name: getattr(s, name) for name in changes},
                self.algorithm.state_dict(),
            )
            if restarts_temperature(changes):
                state.shared = {n: t for n, t in state.shared.items() if "temperature." not in n}
            apply_changes(s, changes)
            try:
                with self._backend.on_device():
                    algorithm = self._new_algorithm()
            except BaseException:
                apply_changes(s, earlier)
                raise
            algorithm.load_state_dict(state)
            self.algorithm = algorithm
            self.state.replace_algorithm(algorithm)
        self.changed_settings |= changes.keys()

    def _new_algorithm(self) -> Algorithm:
        return type(self.algorithm)(self._policy, self._settings, self._backend)

    def run(
        self, env_factory: EnvFactory, budget: Budget, hooks: Hooks, *, iterated: bool
    ) -> Generator[Report, None, None]:
        """Yields a report after each update. `iterated` says that a user's loop receives them."""
        comm, failures = self._comm, self._comm.failures
        try:
            self.is_running = True
            with comm.together():
                limits = budget._asdict().items()
                require_agreement(comm, {f"the number of {unit} to train": n for unit, n in limits})
                self.broadcast_from_root()
                ranks = all_gather_rank_info(
                    self._backend,
                    self._samples_per_step,
                    self._settings.seed,
                    callbacks=bool(hooks),
                    iterated=iterated,
                )
                for report in self._updates(env_factory, budget, hooks, ranks):
                    try:
                        yield report
                    except GeneratorExit:
                        # This must not wait: an exception may be on its way up the user's stack.
                        if comm.failures == failures:
                            comm.withdraw()
                        return
        finally:
            self.is_running = False
            hooks.after_run()

    def _updates(
        self, env_factory: EnvFactory, budget: Budget, hooks: Hooks, ranks: RankInfo
    ) -> Generator[Report, None, None]:
        comm, progress = self._comm, Progress(budget, self._settings.budget, self.counters)
        s, counters, rounded_timesteps = self._settings, self.counters, None
        if self._has_fixed_rollouts:
            rounded_timesteps = warn_of_rounding(budget, s.rollout_steps * ranks.envs, counters)
        warn_of_ended_schedules(s, budget, self.scheduled, counters)
        with self._backend.on_device():
            self.open(env_factory)
        comm.pass_on_warnings()
        go_on = True
        self._policy.follow_modules()
        while go_on:
            ended: list[Episode] = []
            report = self._update(
                env_factory, ranks, progress, ended if hooks.want_episodes else None
            )
            if self._health is not None:
                self._health.after_update(report)
            is_last = progress.is_over
            if is_last:
                warn_of_overshoot(s, budget, progress.used, rounded_timesteps, counters)
            if is_last or ranks.runs_user_code:  # That code may ask any one rank to save.
                self.state.gather(for_all=True)
            yield hooks.after_update(report, ended, comm if ranks.has_callbacks else SINGLE_PROCESS)
            go_on = comm.vote(not (is_last or hooks.stopping))
            if go_on and ranks.runs_user_code:
                self._policy.follow_modules()
                if comm.size > 1:  # That code may have called `update_settings` on some ranks only.
                    require_agreement(comm, self._shared_settings())
        self.state.replay.gather()

    def _update(
        self,
        env_factory: EnvFactory,
        ranks: RankInfo,
        progress: Progress,
        ended: list[Episode] | None,
    ) -> Report:
        collector, state, comm = self.open(env_factory), self.state, self._comm
        collector.set_first_env(ranks.envs_before)
        self._backend.graphs.discard_stale_graphs()
        state.before_update()
        communicated, started = comm.seconds, time.perf_counter()
        try:
            self.is_updating = True
            with self._backend.for_torch(), self._generators_for_update(env_factory):
                metrics, collecting = self._collect_and_learn(env_factory, ranks, progress, ended)
        except BaseException:
            if self._settings.env_workers and not collector.has_episodes:
                self.close()  # A failure during a step has ended the worker processes.
            raise
        finally:
            self.is_updating = False
        if self._postponed:
            postponed, self._postponed = self._postponed, {}
            self.change_settings(postponed)
        if comm.size > 1 and (drifting := self._drifting_tensors(ranks)):
            copy_from_root(comm, drifting)
        if self._pool is not None:
            metrics |= self._pool.after_update()
        state.updates += 1
        times = [time.perf_counter() - started, collecting, comm.seconds - communicated]
        return {**self._report(times), **metrics}

    def _generators_for_update(self, env_factory: EnvFactory) -> AbstractContextManager[None]:
        if self.generators is None or env_factory.backend in ("native", "numba"):
            return nullcontext()
        return self.generators.for_update(env_factory.name)

    def _drifting_tensors(self, ranks: RankInfo) -> dict[str, Tensor]:
        """The tensors that a shared gradient does not keep equal on all ranks.

        Those are the modules' buffers, and on ranks that round differently, the weights too.
        """
        if not ranks.round_alike:
            return self._policy.state_dict().shared
        return {} if self._backend.net == "native" else self._policy.module_buffers()

    def _report(self, times: list[float]) -> Report:
        """The times are averaged over the ranks, so that all of them have the same report."""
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
            "timesteps": self.counters.timesteps,
            "seconds": state.seconds,
            "collect_seconds": state.collect_seconds,
            "update_seconds": state.seconds - state.collect_seconds,
            **(of_ranks if self._comm.size > 1 else {}),
            "steps_per_second": self.counters.timesteps / state.seconds,
            "updates": state.updates,
            **self.counters.metrics(),
        }

    def _shared_settings(self) -> dict[str, Any]:
        s = self._settings
        return plain_settings(s) | dict.fromkeys(SETTINGS_OF_A_RANK) | s.resolved()

    def broadcast_from_root(self) -> None:
        """Gives every rank the state of rank 0, which may be the only one with a checkpoint."""
        if self._comm.size > 1:
            tensors = self.state.state_dict().shared
            facts = self._shared_settings()
            facts |= {name: f"{t.dtype} of shape {list(t.shape)}" for name, t in tensors.items()}
            facts |= self._policy.task_spec.to_json()
            require_agreement(self._comm, facts | {"the order of the weights": list(tensors)})
            copy_from_root(self._comm, tensors)
            self._policy.preprocessor.refresh()
        self.state.broadcast_from_root()

    @property
    def scheduled(self) -> list[str]:
        """The names of the settings that follow a schedule."""
        return [name for name, v in vars(self._settings).items() if isinstance(v, Schedule)]

    @property
    def _has_fixed_rollouts(self) -> bool:
        """Whether every iteration collects the same, known number of timesteps."""
        return True

    def open(self, env_factory: EnvFactory) -> Collector:
        """Returns the collector, after making it and its environments if they are not there."""
        collector = self.state.collector
        if collector is None:
            if self.generators is None:  # A loaded agent must not replay the draws of its start.
                key = (self._settings.seed, self._comm.rank, self.counters.timesteps)
                self.generators = GlobalGenerators(*key)
            with self.generators.swapped_in():
                collector = self._make_collector(env_factory)
            self.state.attach(collector)
        return collector

    def collectors(self, env_factory: EnvFactory) -> CollectorFactory:
        """It is made once, since an agent keeps one environment factory for its whole life."""
        if self._collectors is None:
            self._collectors = CollectorFactory(
                self._policy, self._settings, self._backend, env_factory
            )
        return self._collectors

    def describe_backend(self, env_factory: EnvFactory | None) -> dict[str, Any]:
        """Says which paths run, and which settings rule out faster ones."""
        backend, collector, sentences = self._backend, None, []
        if backend.network_obstacle:
            sentences.append(backend.network_obstacle.sentence("the fused collector and update"))
        if env_factory is not None:
            collectors = self.collectors(env_factory)
            collector = "fused" if collectors.is_fused else "python"
            for obstacle in collectors.obstacles:
                if obstacle != backend.network_obstacle:
                    sentences.append(obstacle.sentence("the fused collector"))
        if backend.update_obstacle:
            sentences.append(backend.update_obstacle.sentence("the fused update"))
        if backend.update != "fused" and backend.graphs.fallback:
            sentences.append(backend.graphs.fallback)
        if backend.gpu is not None and (rnn := self._settings.network_spec.rnn):
            obstacle = Obstacle(f"rnn={rnn}", "its sequences change in length")
            sentences.append(obstacle.sentence("CUDA graphs in the update"))
        return {
            "device": str(backend.device),
            "env_backend": None if env_factory is None else env_factory.backend,
            "net_backend": backend.net,
            "collector": collector,
            "update": backend.update,
            "fallbacks": sentences,
        }

    def _make_envs(self, env_factory: EnvFactory) -> VecEnv:
        s, policy = self._settings, self._policy
        require_trainable(policy.task_spec, env_factory)
        request = EnvRequest(policy.layout.codec, s.env_workers, self._backend.threads, self._pool)
        if self.opened_envs is None:
            self.opened_envs = env_factory.make(s.n_envs, request)
        self._envs = with_input_layout(self.opened_envs, policy.layout)
        log.info("%s runs on %s: %s", env_factory.name, env_factory.backend, env_factory.reason)
        for sentence in self.describe_backend(env_factory)["fallbacks"]:
            log.info("%s", sentence)
        return self._envs

    def restart_episodes(self) -> None:
        if self.state.collector is not None:
            self.state.collector.restart_episodes()

    def close(self) -> None:
        self.state.detach()
        envs, self._envs, self.opened_envs = self._envs, None, None
        if envs is not None:
            envs.close()
