"""What every off-policy algorithm keeps: a count of gradient steps, and a watch on its critic."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastrl._algos.value_limit import ValueLimit
from fastrl._comm.base import Communicator
from fastrl._settings.kinds import NATURAL


class Replaying:
    def __init__(self, comm: Communicator) -> None:
        self._limit = ValueLimit(comm)
        self._steps = 0
        """It is also the position of the generators that draw minibatches and noise."""

    def carried(self) -> dict[str, Tensor]:
        return {"gradient_steps": torch.tensor(self._steps, device="cpu"), **self._limit.carried()}

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._steps = NATURAL.parse("gradient_steps", carried.get("gradient_steps", 0))
        self._limit.resume(carried)
