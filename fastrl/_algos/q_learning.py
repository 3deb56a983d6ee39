"""What TD3 and SAC share: rounds of gradient steps on replayed transitions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._algos.critics import Actor, Critics, Minibatch
from fastrl._algos.descent import Number, settled
from fastrl._algos.replaying import Replaying
from fastrl._nets.average import MovingAverage
from fastrl._q_policy import QPolicy
from fastrl._replay.memory import ReplayMemory
from fastrl._settings.off_policy import QLearningSettings
from fastrl._settings.schedule import value_at
from fastrl._storage import Fields


class QLearning(Replaying, ABC):
    _critics: Critics
    _actor: Actor
    _targets: Sequence[MovingAverage]

    def __init__(self, policy: QPolicy, settings: QLearningSettings) -> None:
        super().__init__(policy.comm)
        self._shared = settings
        self._batch = Minibatch(policy, settings.batch_size)
        self.fields: Fields = {}

    @abstractmethod
    def _learn(self, step: int) -> None:
        """From the minibatch. Steps count from 1."""

    @abstractmethod
    def _metrics(self) -> dict[str, Number]: ...

    def attach(self, memory: ReplayMemory) -> None:
        self._memory = memory
        self._batch.attach(memory, self._shared.n_steps)

    def begin_report(self, progress: float, rows: int) -> None:
        self._steps_a_round = (
            rows if self._shared.gradient_steps < 0 else self._shared.gradient_steps
        )
        self._critics.begin_report(progress)
        self._actor.begin_report(progress)

    def schedule(self, progress: float) -> None:
        self._gamma, self._tau = (
            value_at(x, progress) for x in (self._shared.gamma, self._shared.tau)
        )
        self._critics.schedule(progress)
        self._actor.schedule(progress)

    def update(self, may_replay: bool) -> None:
        self._memory.store()
        for _ in range(self._steps_a_round * may_replay):
            self._steps += 1
            self._batch.draw(self._steps, self._gamma)
            self._learn(self._steps)

    def _move_targets(self) -> None:
        for target in self._targets:
            target.move(self._tau)

    def end_report(self) -> Metrics:
        metrics = settled(self._critics.metrics() | self._metrics())
        bonus = (metrics.get("ent_coef") or 0) * (1 + abs(metrics.get("entropy") or 0))
        self._limit.check(metrics, self._memory, self._gamma, bonus)
        return metrics

    def tensors(self) -> dict[str, Tensor]:
        return self._actor.tensors() | self._critics.tensors()

    def forget_weights(self) -> None:
        for target in self._targets:
            target.restart()
