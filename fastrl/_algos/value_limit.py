"""Telling a critic that diverges, which may go on for long before anything overflows."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._comm.base import Communicator
from fastrl._errors import RunError
from fastrl._replay.memory import ReplayMemory

_MARGIN = 100
_SHORTEST_HORIZON, _LONGEST_HORIZON = 100, 1e6


class ValueLimit:
    """No true value is larger than the largest reward over 1 - gamma."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._largest_reward = comm, 0.0

    def check(self, metrics: Metrics, memory: ReplayMemory, gamma: float, bonus: float = 0) -> None:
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
