"""A number that adapts to keep the KL divergence near a target, and that a checkpoint keeps."""

from collections.abc import Mapping

import torch
from torch import Tensor


class AdaptiveCoefficient:
    """A learning rate, or the weight of a KL penalty. `name` is its key in a checkpoint."""

    def __init__(self, name: str, start: float, low: float, high: float) -> None:
        self.value = self._start = start
        self._name, self._low, self._high = name, low, high

    def set(self, value: float) -> None:
        self.value = min(max(value, self._low), self._high)

    def carried(self) -> dict[str, Tensor]:
        pair = [self._start, self.value]
        return {self._name: torch.tensor(pair, dtype=torch.float64, device="cpu")}

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        if self._name in carried:
            start, value = carried[self._name].tolist()
            if start == self._start:  # Another setting asks for a new start.
                self.set(float(value))
