"""A learning rate that steers the KL divergence towards a target."""

from fastrl._algos.descent import Descent, Number, steered, where

_LOWEST, _HIGHEST = 1e-6, 1e-2


class AdaptiveRate:
    def __init__(self, start: float, *, per_epoch: bool) -> None:
        self.start = start
        self.rate: Number = start
        self._per_epoch = per_epoch
        self._divergences: list[Number] = []

    def begin_update(self, descent: Descent) -> None:
        self.rate = descent.number(self.rate)
        self._divergences.clear()

    def before_step(self, divergence: Number, target: float, is_running: Number = True) -> None:
        if self._per_epoch:
            self._divergences.append(divergence)
        else:
            self._adapt(divergence, target, is_running)

    def after_epoch(self, target: float, is_running: Number = True) -> None:
        if self._divergences:
            self._adapt(sum(self._divergences) / len(self._divergences), target, is_running)
            self._divergences.clear()

    def _adapt(self, divergence: Number, target: float, is_running: Number) -> None:
        rate = steered(self.rate, divergence, target, _LOWEST, _HIGHEST, loosens=True)
        self.rate = where(is_running, rate, self.rate)
