"""A copy of a network whose weights trail the original's."""

from itertools import chain

from torch import Tensor

from fastrl._models.networks.base import Network
from fastrl._utils.extension import core
from fastrl.ops._device import gpu_holding


def _untrained(network: Network) -> list[Tensor]:
    frozen = (p.detach() for p in network.module.parameters() if not p.requires_grad)
    return list(chain(frozen, network.module.buffers()))


class TargetNetwork:
    def __init__(self, source: Network) -> None:
        self._source, self.network = source, source.copy()
        self._has_untrained = bool(_untrained(source))
        self._compiled = None
        if gpu_holding(source.parameters) is None:
            self._compiled = core.Lerp(self.network.parameters, source.parameters)

    def move(self, share: float, unless: Tensor | None = None) -> None:
        """Moves that share of the way to the original.

        `unless` is an optimiser's `stopped`, which on a GPU the caller cannot have looked at.
        """
        if self._compiled is not None:
            self._compiled.run(share)
        elif unless is None:
            self.network.parameters.lerp_(self._source.parameters, share)
        else:
            self.network.parameters.lerp_(self._source.parameters, (share * (1 - unless)).float())
        if self._has_untrained:
            self.copy_untrained()

    def copy_untrained(self) -> None:
        """Frozen weights and buffers are not averaged."""
        for own, original in zip(_untrained(self.network), _untrained(self._source), strict=True):
            own.copy_(original)

    def restart(self) -> None:
        self.network.parameters.copy_(self._source.parameters)
        self.copy_untrained()

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return self.network.module.state_dict(prefix=f"{prefix}.")
