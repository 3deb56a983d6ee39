"""What a collector hands to an on-policy algorithm."""

from dataclasses import dataclass

from torch import Tensor

from fastrl._storage import RolloutBuffer


@dataclass(frozen=True)
class Batch:
    buffer: RolloutBuffer
    rows: Tensor
    """The rows that are transitions. The others only reset an environment."""


@dataclass(frozen=True)
class Rollout(Batch):
    """observations (raw), actions (unclipped), log_probs, rewards, terminated, truncated, valid."""

    last_observations: Tensor
    """What the last step produced."""
    truncated_rows: Tensor
    """Where a time limit cut an episode that had not terminated."""
    final_observations: Tensor
    """What each of `truncated_rows` produced, before the reset."""
    earlier_lengths: Tensor | None
    """If its episodes carry on from the rollout before, the steps that each had taken."""
