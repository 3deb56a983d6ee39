"""Target networks: copies whose weights trail those of an online network."""

from itertools import chain

from torch import Tensor

from fastrl._models.networks.base import Network
from fastrl._utils.extension import core
from fastrl._utils.state_dict import StateDict, Stateful, with_prefix
from fastrl.ops._device import gpu_holding


def _untrained(network: Network) -> list[Tensor]:
    frozen = (p.detach() for p in network.module.parameters() if not p.requires_grad)
    return list(chain(frozen, network.module.buffers()))


class TargetNetwork(Stateful):
    def __init__(self, online: Network, name: str) -> None:
        """`name` is the prefix of its tensors in a checkpoint."""
        self._online, self._name, self.network = online, name, online.copy()
        self._has_untrained = bool(_untrained(online))
        self._compiled = None
        if gpu_holding(online.parameters) is None:
            self._compiled = core.PolyakUpdate(self.network.parameters, online.parameters)

    def polyak_update(self, tau: float, unless: Tensor | None = None) -> None:
        """target = (1 - tau) * target + tau * online

        `unless` is an optimiser's `stopped` flag. On a GPU the caller has not read that flag,
        since reading would wait, so the update is skipped on the device instead.
        """
        if self._compiled is not None:
            self._compiled.run(tau)
        elif unless is None:
            self.network.parameters.lerp_(self._online.parameters, tau)
        else:
            self.network.parameters.lerp_(self._online.parameters, (tau * (1 - unless)).float())
        if self._has_untrained:
            self.copy_untrained()

    def copy_untrained(self) -> None:
        """Frozen weights and buffers are copied, not averaged."""
        for target, online in zip(_untrained(self.network), _untrained(self._online), strict=True):
            target.copy_(online)

    def hard_update(self) -> None:
        self.network.parameters.copy_(self._online.parameters)
        self.copy_untrained()

    def state_dict(self) -> StateDict:
        return StateDict(shared=with_prefix(f"{self._name}.", self.network.named_tensors()))
