"""What the off-policy algorithms share: their loop of gradient steps, and a divergence check."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._algos.common.q_updates import Actor, Critics, Minibatch
from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._buffers.rollout import Fields
from fastrl._config.fields import NATURAL
from fastrl._config.off_policy import OffPolicyActorCriticSettings
from fastrl._config.schedules import value_at
from fastrl._distributed.base import Communicator
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.policy import QPolicy
from fastrl._utils.errors import RunError

_MARGIN = 100
_SHORTEST_HORIZON, _LONGEST_HORIZON = 100, 1e6


class DivergenceCheck:
    """No true value is larger than the largest reward over 1 - gamma."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._largest_reward = comm, 0.0

    def check(
        self, metrics: Metrics, memory: ReplaySampler, gamma: float, bonus: float = 0
    ) -> None:
        """`bonus` is what each step earns besides its reward."""
        value, loss = (metrics.get(name) or 0.0 for name in ("q_mean", "value_loss"))
        size = abs(value) + math.sqrt(loss)
        horizon = max(1 / max(1 - gamma, 1 / _LONGEST_HORIZON), _SHORTEST_HORIZON)

        def limit() -> float:
            return _MARGIN * horizon * (1 + self._largest_reward + abs(bonus))

        if size <= limit():
            return
        own = max(self._largest_reward, memory.largest_reward())
        self._largest_reward = self._comm.reduce(own, max)
        if not size <= limit():
            raise RunError(
                f"training diverged: the critic's values have reached {size:.3g}, which rewards of"
                f" at most {self._largest_reward:.3g} cannot add up to. Lower learning_rate or tau,"
                " or scale large inputs with normalize_obs"
            )

    def carried(self) -> dict[str, Tensor]:
        return {
            "largest_reward": torch.tensor(self._largest_reward, dtype=torch.float64, device="cpu")
        }

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._largest_reward = float(carried.get("largest_reward", 0))


class OffPolicyBase:
    def __init__(self, comm: Communicator) -> None:
        self._limit = DivergenceCheck(comm)
        self._steps = 0
        """It is also the position of the generators that draw minibatches and noise."""

    def carried(self) -> dict[str, Tensor]:
        return {"gradient_steps": torch.tensor(self._steps, device="cpu"), **self._limit.carried()}

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._steps = NATURAL.parse("gradient_steps", carried.get("gradient_steps", 0))
        self._limit.resume(carried)


class OffPolicyActorCritic(OffPolicyBase, ABC):
    _critics: Critics
    _actor: Actor
    _targets: Sequence[TargetNetwork]

    def __init__(self, policy: QPolicy, settings: OffPolicyActorCriticSettings) -> None:
        super().__init__(policy.comm)
        self._shared = settings
        self._batch = Minibatch(policy, settings.batch_size)
        self.fields: Fields = {}

    @abstractmethod
    def _learn(self, step: int) -> None:
        """From the minibatch. Steps count from 1."""

    @abstractmethod
    def _metrics(self) -> dict[str, float]: ...

    def attach(self, memory: ReplaySampler) -> None:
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
        metrics: Metrics = {**self._critics.metrics(), **self._metrics()}
        bonus = (metrics.get("ent_coef") or 0) * (1 + abs(metrics.get("entropy") or 0))
        self._limit.check(metrics, self._memory, self._gamma, bonus)
        return metrics

    def tensors(self) -> dict[str, Tensor]:
        return self._actor.tensors() | self._critics.tensors()

    def forget_weights(self) -> None:
        for target in self._targets:
            target.restart()
