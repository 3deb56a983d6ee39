"""What an agent asks of an algorithm."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from fastrl._rollout import Rollout
from fastrl._storage import Fields

Metrics = dict[str, float | None]


class Algorithm(Protocol):
    @property
    def fields(self) -> Fields:
        """What it adds to the collected rollout."""

    @property
    def kept_bytes_per_row(self) -> int:
        """The memory that it takes beyond those, for each row of one rollout."""

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        """Learns from one rollout. `progress`, from 0 to 1, is where the schedules stand."""

    def tensors(self) -> dict[str, Tensor]:
        """Its live state by name, beyond the policy's."""

    def carried(self) -> dict[str, Tensor]:
        """What else one update hands to the next. Unlike `tensors`, it varies with the settings."""

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        """Takes what applies to the present settings from a stored `carried`."""

    def forget_weights(self) -> None:
        """Drops what it has derived from the policy's weights, which have been replaced."""
