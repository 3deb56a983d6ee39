"""A learning rate that steers the KL divergence towards a target."""

_FACTOR = 1.5
_LOWEST, _HIGHEST = 1e-6, 1e-2


class AdaptiveRate:
    def __init__(self, start: float, *, per_epoch: bool) -> None:
        self.start = self.rate = start
        self._per_epoch = per_epoch
        self._divergences: list[float] = []

    def begin_update(self) -> None:
        self._divergences.clear()

    def before_step(self, divergence: float, target: float) -> None:
        if self._per_epoch:
            self._divergences.append(divergence)
        else:
            self._adapt(divergence, target)

    def after_epoch(self, target: float) -> None:
        if self._divergences:
            self._adapt(sum(self._divergences) / len(self._divergences), target)
            self._divergences.clear()

    def _adapt(self, divergence: float, target: float) -> None:
        if divergence > 2 * target:
            self.rate = max(self.rate / _FACTOR, _LOWEST)
        elif divergence < target / 2:
            self.rate = min(self.rate * _FACTOR, _HIGHEST)
