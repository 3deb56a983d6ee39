"""What every agent's loop does: budgets, reports, callbacks, and keeping the ranks in step."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any

import numpy as np
from torch import Tensor

from fastrl._algos.base import Algorithm, Metrics
from fastrl._collect.base import Collector, Episode, RolloutCounters
from fastrl._collect.factory import CollectorFactory
from fastrl._config.base import SETTINGS_OF_A_RANK, AgentSettings
from fastrl._config.fields import plain_settings
from fastrl._config.schedules import Budget, Schedule
from fastrl._distributed.base import SINGLE_PROCESS, require_agreement
from fastrl._envs.factory import EnvFactory, EnvRequest
from fastrl._envs.frame_stack import with_input_layout
from fastrl._envs.vec_env import VecEnv
from fastrl._models.backend import Backend
from fastrl._models.fast_paths import Obstacle
from fastrl._models.policy import Policy
from fastrl._training.callbacks import Hooks, Report
from fastrl._training.checkpoint.state import ALGORITHM_PREFIX, TrainingState, prefixed
from fastrl._training.infer_task import require_trainable
from fastrl._training.opponent_pool import OpponentPool
from fastrl._training.ranks import RankInfo, all_gather_rank_info, copy_from_root
from fastrl._utils.errors import log


class Progress:
    """Where one call of `learn` stands in its budget, and in the schedules."""

    def __init__(self, budget: Budget, total: Budget, experience: RolloutCounters) -> None:
        self._budget, self._experience, self._first = budget, experience, experience.counts
        self._span, self._origin = (total, (0, 0)) if total.is_set else (budget, self._first)

    def _since(self, origin: tuple[int, int]) -> tuple[int, int]:
        return self._experience.timesteps - origin[0], self._experience.episodes - origin[1]

    @property
    def left(self) -> Budget:
        return self._budget.less(*self._since(self._first))

    @property
    def is_over(self) -> bool:
        return self._budget.spent_by(*self._since(self._first)) is not None

    def progress(self, uncounted_timesteps: int = 0) -> float:
        """Read before collecting, so that the last update still has a rate above zero."""
        timesteps, episodes = self._since(self._origin)
        return min(self._span.share(timesteps + uncounted_timesteps, episodes), 1.0)


class Trainer(ABC):
    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        settings: AgentSettings,
        backend: Backend,
        *,
        continues: bool = True,
    ) -> None:
        self._policy, self.algorithm = policy, algorithm
        self._settings, self._backend, self._comm = settings, backend, backend.comm
        self._width = settings.n_envs * policy.task_spec.agents
        """The rows of one step."""
        self._pool = OpponentPool(policy, settings) if policy.task_spec.self_play else None
        self.state = TrainingState(algorithm, self._comm, self._pool, continues=continues)
        self.experience = self.state.experience
        self._envs: VecEnv | None = None
        self._collectors: CollectorFactory | None = None

    @abstractmethod
    def open(self, env_factory: EnvFactory) -> Collector:
        """Makes the environments and the memory for their steps, unless they are there."""

    @abstractmethod
    def _advance(
        self, env_factory: EnvFactory, ranks: RankInfo, pace: Progress, ended: list[Episode] | None
    ) -> tuple[Metrics, float]:
        """Up to the next report. Returns its metrics, and the seconds spent collecting."""

    @property
    def _has_even_rounds(self) -> bool:
        """Whether the timesteps from one check of the budget to the next are known."""
        return True

    def collectors(self, env_factory: EnvFactory) -> CollectorFactory:
        """An agent has one source of environments for its whole life."""
        if self._collectors is None:
            self._collectors = CollectorFactory(self._policy, self._settings, env_factory)
        return self._collectors

    def describe_backend(self, env_factory: EnvFactory | None) -> dict[str, Any]:
        """Which paths run, and which settings rule out faster ones."""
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

    def _open_envs(self, env_factory: EnvFactory) -> VecEnv:
        s, policy = self._settings, self._policy
        require_trainable(policy.task_spec, env_factory)
        request = EnvRequest(policy.step_codec, s.env_workers, self._backend.threads, self._pool)
        self._envs = with_input_layout(
            env_factory.make(s.n_envs, request), policy.layout, policy.bind_hidden_state
        )
        log.info("%s runs on %s: %s", env_factory.name, env_factory.backend, env_factory.reason)
        for sentence in self.describe_backend(env_factory)["fallbacks"]:
            log.info("%s", sentence)
        return self._envs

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

    def broadcast_from_root(self) -> None:
        """Gives every rank the state of rank 0, which may be the only one with a checkpoint."""
        if self._comm.size > 1:
            tensors = self.tensors()
            facts = plain_settings(self._settings) | dict.fromkeys(SETTINGS_OF_A_RANK)
            facts |= self._settings.resolved()
            facts |= {name: f"{t.dtype} of shape {list(t.shape)}" for name, t in tensors.items()}
            facts |= self._policy.task_spec.to_json()
            require_agreement(self._comm, facts | {"the order of the weights": list(tensors)})
            copy_from_root(self._comm, tensors)
            self._policy.refresh()
        self.state.broadcast_from_root()

    def run(
        self, env_factory: EnvFactory, budget: Budget, hooks: Hooks, *, iterated: bool
    ) -> Generator[Report, None, None]:
        """`iterated` says that the reports go to a caller's loop."""
        comm, failures = self._comm, self._comm.failures
        try:
            with comm.together():
                limits = budget._asdict().items()
                require_agreement(comm, {f"the number of {unit} to train": n for unit, n in limits})
                self.broadcast_from_root()
                s = self._settings
                ranks = all_gather_rank_info(
                    self._backend, self._width, s.seed, callbacks=bool(hooks), iterated=iterated
                )
                for report in self._updates(env_factory, budget, hooks, ranks):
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
        self, env_factory: EnvFactory, budget: Budget, hooks: Hooks, ranks: RankInfo
    ) -> Generator[Report, None, None]:
        comm, pace = self._comm, Progress(budget, self._settings.budget, self.experience)
        self._announce_budget(budget, ranks.envs)
        with self._backend.on_device():
            self.open(env_factory)
        comm.pass_on_warnings()
        go_on = True
        while go_on:
            ended: list[Episode] = []
            report = self._step(env_factory, ranks, pace, ended if hooks.want_episodes else None)
            is_last = pace.is_over
            if is_last or ranks.is_watched:  # From here on, any one rank may be asked to save.
                self.state.gather(for_all=True)
            yield hooks.after_update(report, ended, comm if ranks.has_callbacks else SINGLE_PROCESS)
            go_on = comm.vote(not (is_last or hooks.stopping))
        self.state.replay.gather()

    @property
    def scheduled(self) -> list[str]:
        return [name for name, v in vars(self._settings).items() if isinstance(v, Schedule)]

    def _announce_budget(self, budget: Budget, envs: int) -> None:
        s, timesteps = self._settings, budget.timesteps
        rows = s.rollout_steps * envs
        if timesteps and timesteps % rows and self._has_even_rounds:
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

    def _step(
        self, env_factory: EnvFactory, ranks: RankInfo, pace: Progress, ended: list[Episode] | None
    ) -> Report:
        collector, state, comm = self.open(env_factory), self.state, self._comm
        collector.follow(ranks.envs_before)
        for network in self._policy.networks:
            network.require_connected()
        self._backend.graphs.discard_stale_graphs()
        state.move_on()
        communicated, started = comm.seconds, time.perf_counter()
        try:
            with self._backend.for_torch():
                metrics, collecting = self._advance(env_factory, ranks, pace, ended)
        except BaseException:
            if self._settings.env_workers and not collector.has_episodes:
                self.close()  # A failure while they stepped has ended them.
            raise
        if comm.size > 1 and (drifting := self._drifting_tensors(ranks)):
            copy_from_root(comm, drifting)
        if self._pool is not None:
            metrics |= self._pool.after_update()
        state.updates += 1
        times = [time.perf_counter() - started, collecting, comm.seconds - communicated]
        return {**self._report(times), **metrics}

    def _drifting_tensors(self, ranks: RankInfo) -> dict[str, Tensor]:
        """What one gradient for all does not keep equal, such as batch normalisation's means."""
        if not ranks.rounds_alike:
            return self._policy.tensors()
        return {} if self._backend.net == "native" else self._policy.module_buffers()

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
