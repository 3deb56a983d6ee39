"""What a trainer needs of an algorithm."""

from abc import abstractmethod
from typing import Any, ClassVar

from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._buffers.rollout import Fields, Rollout
from fastrl._models.backend import Backend
from fastrl._models.policy import Policy, StateValuePolicy
from fastrl._utils.state_dict import StatefulGroup

Metrics = dict[str, float | None]


class Algorithm(StatefulGroup):
    """Its `stateful_parts` are what a checkpoint holds besides the policy: optimisers, target
    networks, and whatever else one update hands to the next.
    """

    policy_class: ClassVar[type[Policy]]
    """The kind of policy that the algorithm trains, which decides the networks that are built."""
    fields: Fields
    """The fields that the algorithm needs in the buffer, besides those that a collector fills."""

    @abstractmethod
    def __init__(self, policy: Any, settings: Any, backend: Backend) -> None:
        """`policy` is an instance of `policy_class`, and `settings` are the algorithm's own."""

    def on_weights_replaced(self) -> None:
        """The user has loaded other weights, so anything derived from the old ones is stale."""


class OnPolicyAlgorithm(Algorithm):
    policy_class = StateValuePolicy
    extra_bytes_per_sample: int
    """The memory that the algorithm takes beyond `fields`, for each sample of one rollout."""

    @abstractmethod
    def update(self, rollout: Rollout, progress: float) -> Metrics:
        """Learns from one rollout. `progress` runs from 0 to 1, and decides the schedules."""


class OffPolicyAlgorithm(Algorithm):
    """It runs many short iterations in each logging interval, and reports their means."""

    @abstractmethod
    def attach(self, replay: ReplaySampler) -> None:
        """Comes once, before the first update."""

    @abstractmethod
    def begin_interval(self, progress: float, samples: int) -> None:
        """`samples` is how many transitions a rank collects in an iteration, on average."""

    @abstractmethod
    def apply_schedules(self, progress: float) -> None:
        """Comes before an interval's first update, and with schedules, before every update."""

    @abstractmethod
    def update(self, may_replay: bool) -> None:
        """Stores the latest steps, and learns. `may_replay` is false before `learning_starts`."""

    @abstractmethod
    def end_interval(self) -> Metrics:
        """Returns the interval's metrics, or raises if the critic has diverged."""
