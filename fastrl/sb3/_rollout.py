"""What a callback sees as `rollout_buffer`: the steps of the rollout so far, to read."""

from typing import Any, NamedTuple

import numpy as np

from fastrl._buffers.rollout import RolloutBuffer
from fastrl._envs.spaces import Array


class Step(NamedTuple):
    observations: Any
    """What the policy acted on."""
    episode_starts: Array
    rewards: Array


class RolloutView:
    """Its arrays are `[n_steps, n_envs, ...]`, with zeros for the steps that are still to come.

    They are read-only, since the agent would not learn from a change.
    """

    def __init__(self, buffer: RolloutBuffer) -> None:
        self._buffer, self.buffer_size, self.n_envs = buffer, buffer.n_steps, buffer.n_envs
        self.steps: list[Step] = []

    def size(self) -> int:
        return len(self.steps)

    pos = property(size)

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    def _padded(self, rows: Any) -> Array:
        known = np.asarray(rows)
        shape = known.shape[1:] if len(known) else (self.n_envs,)
        array = np.zeros((self.buffer_size, *shape), known.dtype)
        array[: len(known)] = known.reshape(-1, *shape)
        array.flags.writeable = False
        return array

    @property
    def observations(self) -> Any:
        rows = [step.observations for step in self.steps]
        if rows and isinstance(rows[0], dict):
            return {key: self._padded([row[key] for row in rows]) for key in rows[0]}
        return self._padded(rows)

    @property
    def episode_starts(self) -> Array:
        return self._padded(np.array([step.episode_starts for step in self.steps], np.float32))

    @property
    def rewards(self) -> Array:
        return self._padded([step.rewards for step in self.steps])

    @property
    def actions(self) -> Array:
        sampled = self._buffer["actions"].view(self.buffer_size, self.n_envs, -1)
        return self._padded(sampled[: self.size()].cpu())

    @property
    def log_probs(self) -> Array:
        return self._padded(self._buffer["log_probs"][: self.size()].cpu())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"fastrl.sb3's rollout buffer has no attribute {name!r}. The agent computes values,"
            " advantages and returns only in its update"
        )
