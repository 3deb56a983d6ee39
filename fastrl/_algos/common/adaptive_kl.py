"""A coefficient that adapts to keep the KL divergence of an update near a target."""

import torch

from fastrl._utils.state_dict import StateDict, Stateful


class AdaptiveCoefficient(Stateful):
    """A learning rate, or the weight of a KL penalty. `name` is its key in a checkpoint."""

    def __init__(self, name: str, start: float, low: float, high: float) -> None:
        self.value = self._start = start
        self._name, self._low, self._high = name, low, high

    def set(self, value: float) -> None:
        self.value = min(max(value, self._low), self._high)

    def state_dict(self) -> StateDict:
        pair = torch.tensor([self._start, self.value], dtype=torch.float64, device="cpu")
        return StateDict(per_rank={self._name: pair})

    def load_state_dict(self, state: StateDict) -> None:
        if self._name in state.per_rank:
            start, value = state.per_rank[self._name].tolist()
            # A user who has changed the starting value wants to start from the new one.
            if start == self._start:
                self.set(float(value))
