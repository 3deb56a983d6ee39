"""What an agent asks of an algorithm."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._buffers.rollout import Fields, Rollout

Metrics = dict[str, float | None]


class Algorithm(Protocol):
    @property
    def fields(self) -> Fields:
        """What it adds to the collected steps."""

    def tensors(self) -> dict[str, Tensor]:
        """Its live state by name, beyond the policy's."""

    def carried(self) -> dict[str, Tensor]:
        """What else one update hands to the next. Unlike `tensors`, it varies with the settings."""

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        """Takes what applies to the present settings from a stored `carried`."""

    def forget_weights(self) -> None:
        """Drops what it has derived from the policy's weights, which have been replaced."""


class OnPolicyAlgorithm(Algorithm, Protocol):
    @property
    def kept_bytes_per_row(self) -> int:
        """The memory that it takes beyond `fields`, for each row of one rollout."""

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        """Learns from one rollout. `progress`, from 0 to 1, is where the schedules stand."""


class OffPolicyAlgorithm(Algorithm, Protocol):
    """It learns in rounds, of which a report has many."""

    def attach(self, memory: ReplaySampler) -> None: ...

    def begin_report(self, progress: float, rows: int) -> None:
        """`rows` is how many transitions a rank collects in a round, on average."""

    def schedule(self, progress: float) -> None: ...

    def update(self, may_replay: bool) -> None:
        """Stores the memory's latest steps, and learns."""

    def end_report(self) -> Metrics:
        """Raises if the critic has diverged."""
