"""The observations and value targets of earlier rollouts."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fastrl._algos.targets import critic_fields
from fastrl._errors import FastRLError
from fastrl._policy import Policy
from fastrl._rollout import Batch
from fastrl._storage import Fields, RolloutBuffer, row_bytes


class Archive:
    """Targets are kept in reward units, since the value normaliser moves on."""

    def __init__(self, policy: Policy, name: str) -> None:
        self._policy, self._name = policy, name
        self._fields: Fields = {
            "observations": ((policy.input_size,), torch.float32),
            **critic_fields(policy),
        }
        self.row_bytes = row_bytes(self._fields)
        self.rollouts: list[dict[str, Tensor]] = []

    def add(self, batch: Batch) -> None:
        kept = batch.buffer.gather(batch.rows, self._fields)
        self.rollouts.append(kept | {"returns": self._policy.to_returns(kept["returns"])})

    def joined(self, more_fields: Fields) -> Batch:
        policy, count = self._policy, sum(len(kept["returns"]) for kept in self.rollouts)
        # A rank may have no rows, and a buffer has at least one.
        buffer = RolloutBuffer(
            max(count, 1), 1, {**self._fields, **more_fields}, device=policy.device
        )
        for name in self._fields:
            torch.cat([kept[name] for kept in self.rollouts], out=buffer[name][:count, 0])
        if policy.value_scaler is not None:
            buffer["returns"].copy_(policy.value_scaler.standardize(buffer["returns"]))
        return Batch(buffer, torch.arange(count, device=policy.device))

    def carried(self) -> dict[str, Tensor]:
        return {
            f"{self._name}.{index}.{name}": table
            for index, kept in enumerate(self.rollouts)
            for name, table in kept.items()
        }

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self.rollouts = []
        while (rows := carried.get(f"{self._name}.{len(self.rollouts)}.returns")) is not None:
            kept = {}
            for name, (shape, dtype) in self._fields.items():
                key = f"{self._name}.{len(self.rollouts)}.{name}"
                table = carried.get(key)
                if table is None or (table.shape, table.dtype) != ((rows.numel(), *shape), dtype):
                    raise FastRLError(f"its stored rollouts do not fit the agent, at {key}")
                kept[name] = table.to(self._policy.device)
            self.rollouts.append(kept)
