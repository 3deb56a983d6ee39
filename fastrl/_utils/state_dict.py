"""The one protocol by which training state is saved, loaded and sent to other ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fastrl._utils.errors import FastRLError


@dataclass
class StateDict:
    """The tensors are the live ones, not copies. Their names are stored, so they never change."""

    shared: dict[str, Tensor] = field(default_factory=dict)
    """These are equal on all ranks, and a checkpoint has all of them: weights, for example."""
    per_rank: dict[str, Tensor] = field(default_factory=dict)
    """These may differ between ranks, and a checkpoint made with other settings may lack them."""
    counters: dict[str, Any] = field(default_factory=dict)
    """JSON values that are equal on all ranks."""

    def __or__(self, other: StateDict) -> StateDict:
        return StateDict(
            self.shared | other.shared,
            self.per_rank | other.per_rank,
            self.counters | other.counters,
        )


class Stateful(ABC):
    @abstractmethod
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None:
        """Takes this object's entries from `state`, and ignores the others.

        A shared tensor that `state` lacks keeps its value. A class with `per_rank` entries
        overrides this method, and starts afresh where those are missing.
        """
        for name, tensor in self.state_dict().shared.items():
            if name in state.shared:
                tensor.copy_(state.shared[name])


class StatefulGroup(Stateful):
    """An object whose state is that of its `stateful_parts`."""

    stateful_parts: Sequence[Stateful]

    def state_dict(self) -> StateDict:
        state = StateDict()
        for part in self.stateful_parts:
            state |= part.state_dict()
        return state

    def load_state_dict(self, state: StateDict) -> None:
        for part in self.stateful_parts:
            part.load_state_dict(state)


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `with_prefix`. It leaves out the tensors with other names."""
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def require_matching(
    live: Mapping[str, Tensor], stored: Mapping[str, Tensor], origin: str = "file"
) -> None:
    """Raises unless the agent's tensors and the stored ones match in name, shape and dtype."""
    for name in sorted(live.keys() ^ stored.keys()):
        holder, other = ("agent", origin) if name in live else (origin, "agent")
        raise FastRLError(f"the {holder} has the tensor {name}, and the {other} does not")
    for name, target in live.items():
        source = stored[name]
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise FastRLError(
                f"{name} is {source.dtype} of shape {list(source.shape)} in the {origin}, but"
                f" {target.dtype} of shape {list(target.shape)} in the agent"
            )
