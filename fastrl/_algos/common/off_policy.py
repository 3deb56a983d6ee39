"""What the off-policy algorithms share: their loop of gradient steps, and a divergence check."""

import math
from abc import abstractmethod

import torch

from fastrl._algos.base import Metrics, OffPolicyAlgorithm
from fastrl._algos.common.q_updates import ActorUpdate, CriticUpdate
from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._algos.common.transitions import ContinuousTransitions, Transitions
from fastrl._buffers.rollout import RolloutBuffer, is_any_set
from fastrl._config.fields import NATURAL
from fastrl._config.off_policy import OffPolicyActorCriticSettings, QLearningSettings
from fastrl._config.schedules import value_at
from fastrl._distributed.base import Communicator
from fastrl._models.backend import Backend
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.policy import ContinuousQPolicy
from fastrl._utils.errors import RunError, log
from fastrl._utils.state_dict import StateDict, Stateful

_MARGIN = 100
_SHORTEST_HORIZON, _LONGEST_HORIZON = 100, 1e6
_LONG_WAIT_STEPS = 10_000


class DivergenceCheck(Stateful):
    """No true value exceeds the largest reward divided by 1 - gamma. A critic whose values are a
    hundred times beyond that has diverged.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._largest_reward = comm, 0.0

    def check(
        self, metrics: Metrics, replay: ReplaySampler, gamma: float, bonus: float = 0
    ) -> None:
        """`bonus` is what each step earns besides its reward, such as SAC's entropy term."""
        value, loss = (metrics.get(name) or 0.0 for name in ("q_mean", "value_loss"))
        size = abs(value) + math.sqrt(loss)
        horizon = max(1 / max(1 - gamma, 1 / _LONGEST_HORIZON), _SHORTEST_HORIZON)

        def limit() -> float:
            return _MARGIN * horizon * (1 + self._largest_reward + abs(bonus))

        if size <= limit():
            return
        # Searching the buffer takes time, so that is done only when the known reward is too small.
        on_this_rank = max(self._largest_reward, replay.largest_reward())
        self._largest_reward = self._comm.reduce(on_this_rank, max)
        if not size <= limit():
            raise RunError(
                f"training diverged: the critic's values have reached {size:.3g}, which rewards of"
                f" at most {self._largest_reward:.3g} cannot add up to. Lower learning_rate or tau,"
                " or scale large inputs with normalize_obs"
            )

    def state_dict(self) -> StateDict:
        reward = torch.tensor(self._largest_reward, dtype=torch.float64, device="cpu")
        return StateDict(per_rank={"largest_reward": reward})

    def load_state_dict(self, state: StateDict) -> None:
        self._largest_reward = float(state.per_rank.get("largest_reward", 0))


class StepCounter(Stateful):
    def __init__(self, name: str) -> None:
        self._name, self.count = name, 0

    def state_dict(self) -> StateDict:
        return StateDict(per_rank={self._name: torch.tensor(self.count, device="cpu")})

    def load_state_dict(self, state: StateDict) -> None:
        self.count = NATURAL.parse(self._name, state.per_rank.get(self._name, 0))


class EpisodeWait(Stateful):
    """With a `train_freq` in episodes, this counts what was collected since the agent trained."""

    def __init__(self, episodes: int) -> None:
        self._wanted = episodes
        self._episodes = self._transitions = 0

    def add(self, latest: RolloutBuffer) -> int:
        """Counts one step of one environment instance.

        If that step ends the wait, it returns the number of transitions in the wait, and else 0.
        """
        if not is_any_set(latest["valid"]):  # A step that only resets the environment.
            return 0
        self._transitions += 1
        if is_any_set(latest["terminated"] | latest["truncated"]):
            self._episodes += 1
        if self._episodes == 0 and self._transitions == _LONG_WAIT_STEPS:
            log.warning(
                f"no episode has ended in {_LONG_WAIT_STEPS:,} steps, and with a train_freq in"
                " episodes the agent does not train until one does: set max_episode_steps, or give"
                " train_freq in steps"
            )
        if self._episodes < self._wanted:
            return 0
        transitions = self._transitions
        self._episodes = self._transitions = 0
        return transitions

    def state_dict(self) -> StateDict:
        counts = {"waited_episodes": self._episodes, "waited_transitions": self._transitions}
        return StateDict(per_rank={n: torch.tensor(c, device="cpu") for n, c in counts.items()})

    def load_state_dict(self, state: StateDict) -> None:
        self._episodes, self._transitions = (
            NATURAL.parse(name, state.per_rank.get(name, 0))
            for name in ("waited_episodes", "waited_transitions")
        )


class QLearning(OffPolicyAlgorithm):
    """The loop of gradient steps on replayed transitions, which all but ACER share."""

    _target_networks: list[TargetNetwork]

    def __init__(self, settings: QLearningSettings, backend: Backend, batch: Transitions) -> None:
        self._settings, self._batch, self.fields = settings, batch, {}
        # The count of gradient steps also seeds each step's minibatch and noise.
        self._steps, self._divergence = StepCounter("gradient_steps"), DivergenceCheck(backend.comm)
        self.stateful_parts = [self._steps, self._divergence]
        self._wait: EpisodeWait | None = None
        if settings.train_episodes:
            self._wait = EpisodeWait(settings.train_episodes)
            self.stateful_parts = [*self.stateful_parts, self._wait]

    @abstractmethod
    def _gradient_step(self, step: int) -> None:
        """Learns from the transitions that have just been drawn. Steps count from 1."""

    @abstractmethod
    def _metrics(self) -> Metrics: ...

    def attach(self, replay: ReplaySampler) -> None:
        self._replay, self._draw = replay, self._batch.bind_draw(replay)

    def begin_interval(self, progress: float, samples: int) -> None:
        self._samples_per_iteration = samples

    def apply_schedules(self, progress: float) -> None:
        self._gamma = value_at(self._settings.gamma, progress)
        self._tau = value_at(self._settings.tau, progress)

    def update(self, may_replay: bool) -> None:
        self._replay.store()
        collected = self._samples_per_iteration
        if self._wait is not None:
            collected = self._wait.add(self._replay.latest)
        if not may_replay or collected == 0:
            return
        steps, asked, td_errors = self._steps, self._settings.gradient_steps, self._batch.td_errors
        for _ in range(collected if asked == -1 else asked):
            steps.count += 1
            self._draw(steps.count, self._gamma)
            self._gradient_step(steps.count)
            if td_errors is not None:
                self._replay.update_priorities(td_errors)

    def _polyak_update(self) -> None:
        for target in self._target_networks:
            target.polyak_update(self._tau)

    def end_interval(self) -> Metrics:
        metrics = self._metrics()
        bonus = (metrics.get("ent_coef") or 0) * (1 + abs(metrics.get("entropy") or 0))
        self._divergence.check(metrics, self._replay, self._gamma, bonus)
        return metrics

    def on_weights_replaced(self) -> None:
        for target in self._target_networks:
            target.hard_update()


class OffPolicyActorCritic(QLearning):
    """The base of DDPG, TD3, SAC and TQC. A subclass makes `_actor`, and writes the step."""

    policy_class = ContinuousQPolicy
    _actor: ActorUpdate
    _batch: ContinuousTransitions

    def __init__(
        self, policy: ContinuousQPolicy, settings: OffPolicyActorCriticSettings, backend: Backend
    ) -> None:
        super().__init__(settings, backend, ContinuousTransitions(policy, settings))
        self._critics = CriticUpdate(policy, settings, backend, self._batch)
        self._target_networks = list(self._critics.target_networks)
        self.stateful_parts = [*self.stateful_parts, self._critics]

    @abstractmethod
    def _actor_metrics(self) -> dict[str, float]: ...

    def begin_interval(self, progress: float, samples: int) -> None:
        super().begin_interval(progress, samples)
        self._critics.begin_interval(progress)
        self._actor.begin_interval(progress)

    def apply_schedules(self, progress: float) -> None:
        super().apply_schedules(progress)
        self._critics.apply_schedules(progress)
        self._actor.apply_schedules(progress)

    def _metrics(self) -> Metrics:
        return {**self._critics.metrics(), **self._actor_metrics()}
