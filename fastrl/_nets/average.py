"""A copy of a network whose weights trail the original's."""

from itertools import chain

from torch import Tensor

from fastrl._nets.base import Network


def _untrained(network: Network) -> list[Tensor]:
    frozen = (p.detach() for p in network.module.parameters() if not p.requires_grad)
    return list(chain(frozen, network.module.buffers()))


class MovingAverage:
    def __init__(self, source: Network) -> None:
        self._source, self.network = source, source.copy()

    def move(self, share: float | Tensor) -> None:
        """That share of the way to the original."""
        weight = share.float() if isinstance(share, Tensor) else share
        self.network.parameters.lerp_(self._source.parameters, weight)

    def copy_untrained(self) -> None:
        """Frozen weights and buffers are not averaged."""
        for own, original in zip(_untrained(self.network), _untrained(self._source), strict=True):
            own.copy_(original)
