"""Numbers that steer the KL divergence towards a target: a learning rate, or a penalty's weight."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastrl._algos.common.descent import Descent, Number, where

_FACTOR = 1.5
_LOWEST_RATE, _HIGHEST_RATE = 1e-6, 1e-2


class Steered:
    """A larger value `loosens` a step, or else tightens it. `name` is its key in a checkpoint."""

    def __init__(self, name: str, start: float, low: float, high: float, *, loosens: bool) -> None:
        self.value: Number = start
        self._name, self._start, self._loosens = name, start, loosens
        self._low, self._high = low, high

    def begin_update(self, descent: Descent) -> None:
        self.value = descent.number(self.value)

    def steer(self, divergence: Number, target: float, is_running: Number = True) -> None:
        too_small, too_large = divergence < target / 2, divergence > 2 * target
        rises, falls = (too_small, too_large) if self._loosens else (too_large, too_small)
        value = self.value
        moved = where(rises, value * _FACTOR, where(falls, value / _FACTOR, value))
        self.value = where(is_running, self._bounded(moved), value)

    def _bounded(self, value: Number) -> Number:
        return where(value < self._low, self._low, where(value > self._high, self._high, value))

    def carried(self) -> dict[str, Tensor]:
        pair = [self._start, float(self.value)]
        return {self._name: torch.tensor(pair, dtype=torch.float64, device="cpu")}

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        if self._name in carried:
            start, value = carried[self._name].tolist()
            if start == self._start:  # Another setting asks for a new start.
                self.value = self._bounded(float(value))


class AdaptiveRate(Steered):
    def __init__(self, start: float, *, per_epoch: bool) -> None:
        super().__init__("adaptive_rate", start, _LOWEST_RATE, _HIGHEST_RATE, loosens=True)
        self._per_epoch = per_epoch
        self._divergences: list[Number] = []

    def begin_update(self, descent: Descent) -> None:
        super().begin_update(descent)
        self._divergences.clear()

    def before_step(self, divergence: Number, target: float, is_running: Number = True) -> None:
        if self._per_epoch:
            self._divergences.append(divergence)
        else:
            self.steer(divergence, target, is_running)

    def after_epoch(self, target: float, is_running: Number = True) -> None:
        if self._divergences:
            self.steer(sum(self._divergences) / len(self._divergences), target, is_running)
            self._divergences.clear()
