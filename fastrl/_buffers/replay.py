"""The public `fastrl.ReplayBuffer`, which checks the user's input and stores it in a `Ring`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastrl._buffers.replay_io import export, restore
from fastrl._buffers.ring import Copy, Drawn, Ring, Steps
from fastrl._buffers.rollout import (
    Fields,
    as_tensor,
    checked_device,
    checked_fields,
    require_tensors,
    row_bytes,
)
from fastrl._config.fields import COUNT, NATURAL, integer, number, optional
from fastrl._utils.errors import FastRLError, suggest
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._device import require_memory_on
from fastrl.ops._library import dense

_RESERVED = {*Steps._fields[1:], *Drawn._fields, "lengths", "breaks", "final_observations", "draws"}
_BYTES_PER_DRAW = 28


class ReplayBuffer:
    """A replay buffer that keeps the latest transitions of several environment instances.

    Its tensors are allocated once, and each observation is stored once. `len(buffer)` is the number
    of transitions that it holds.

    Args:
        capacity: the number of transitions to keep. Each environment instance gets an equal share,
            rounded up.
        n_envs: the number of environment instances that each call of `add` has a step of.
        fields: maps `"observations"`, and any other names such as `"actions"`, to the
            `(shape, dtype)` of one transition's value.
        seed: the seed of the random generator that `sample` uses.
        device: where the transitions are stored, and where samples are returned.
    """

    def __init__(
        self,
        capacity: int,
        n_envs: int,
        fields: Fields,
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        capacity, fields = COUNT.parse("capacity", capacity), checked_fields(fields)
        self.n_envs: int = COUNT.parse("n_envs", n_envs)
        """The number of environment instances."""
        if "observations" not in fields:
            raise FastRLError('fields must have "observations"')
        for name in fields:
            if name in _RESERVED or not isinstance(name, str):
                raise FastRLError(f"a field cannot be named {name!r}")
        key = stream_key(NATURAL.parse("seed", seed), RngStream.REPLAY)
        fields = {"observations": fields["observations"], **fields}
        self._use(Ring(capacity, self.n_envs, fields, checked_device(device)), key)

    def _use(self, ring: Ring, key: int) -> None:
        self._ring, self._key, self._draws = ring, key, 0
        self._fields: Fields = {**ring.fields, "next_observations": ring.fields["observations"]}
        self._is_empty = True

    def __len__(self) -> int:
        return len(self._ring)

    @property
    def nbytes(self) -> int:
        """The memory that the buffer's tensors take, in bytes."""
        return self._ring.nbytes

    def add(
        self, *, rewards: Any, terminated: Any, truncated: Any, valid: Any = None, **values: Any
    ) -> None:
        """Copies one step of each environment instance into the buffer.

        Every argument is a tensor or an array whose first axis has the length `n_envs`. On a GPU,
        the call waits for the device.

        Args:
            rewards: the reward of the step.
            terminated: true where the task ended the episode.
            truncated: true where a time limit ended the episode.
            valid: false for an instance that has no transition to add, such as one whose step only
                reset it. By default, every instance has one.
            values: a value for each field, and `next_observations`, which are the observations that
                the step produced, before any reset.
        """
        for name in sorted(values.keys() ^ self._fields.keys()):
            if name in values:
                raise FastRLError(f"the buffer has no field {name!r}{suggest(name, self._fields)}")
            raise FastRLError(f"add needs {name}")
        tensors = {
            name: self._checked(name, values[name], *spec).view(1, self.n_envs, -1)
            for name, spec in self._fields.items()
        }
        flags = {
            "terminated": terminated,
            "truncated": truncated,
            "valid": [True] * self.n_envs if valid is None else valid,
        }
        outcome = [self._checked("rewards", rewards, (), torch.float32)[None]]
        outcome += [
            self._checked(n, as_tensor(n, x) != 0, (), torch.bool)[None] for n, x in flags.items()
        ]
        self._ring.bind_add(Steps(tensors, tensors["next_observations"], *outcome))()

    def _checked(self, name: str, value: Any, shape: Any, dtype: torch.dtype) -> Tensor:
        tensor, expected = as_tensor(name, value), [self.n_envs, *shape]
        if list(tensor.shape) != expected:
            raise FastRLError(f"{name} must have shape {expected}, not {list(tensor.shape)}")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise FastRLError(f"{name} must be a dense tensor with values")
        cast = tensor.to(dtype) if torch.can_cast(tensor.dtype, dtype) else None
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        if cast is None or (
            is_integer and cast is not tensor and not cast.long().equal(tensor.long())
        ):
            raise FastRLError(
                f"{name} holds {dtype}, which cannot take these {tensor.dtype} values"
            )
        return dense(cast.to(self._ring.device))

    def sample(
        self, batch_size: int, *, n_steps: int = 1, gamma: float = 0.99, length: int | None = None
    ) -> dict[str, Tensor]:
        """Samples transitions uniformly, with replacement.

        Args:
            batch_size: the number of transitions, or of sequences.
            n_steps: each transition spans up to this many steps of its episode. Its reward is their
                discounted sum, and its next observation and flags are those of the last step.
            gamma: the discount factor.
            length: sample sequences of this many transitions. A sequence may cross episodes.

        Returns:
            New tensors of shape `[batch_size, ...]`, or `[length, batch_size, ...]` for sequences.
            The keys are the fields, `next_observations`, `rewards`, `terminated`, `truncated` and
            `discounts`. A discount is 0 if the episode terminated, so the TD target is:

                rewards + discounts * value(next_observations)

            Sequences have two more keys. `continues` is true where the next transition begins where
            this one ended, and `valid` is false past an instance's newest transition.
        """
        batch = integer(1, 2**32).parse("batch_size", batch_size)
        n_steps, gamma = COUNT.parse("n_steps", n_steps), number(0, 1).parse("gamma", gamma)
        length, ring = optional(COUNT).parse("length", length), self._ring
        self._is_empty = self._is_empty and len(ring) == 0
        if self._is_empty:
            raise FastRLError("the replay buffer is empty")
        rows = batch * (length or 1)
        size = rows * (row_bytes(self._fields) + _BYTES_PER_DRAW)
        require_memory_on(ring.device, size, f"a sample of {rows:,} transitions")
        drawn = Drawn.empty(length or 1, batch, ring.device)
        tensors = {
            name: torch.empty((rows, math.prod(shape)), dtype=dtype, device=ring.device)
            for name, (shape, dtype) in self._fields.items()
        }
        draw = ring.bind_draw(drawn, [Copy(*pair) for pair in tensors.items()], n_steps, self._key)
        draw(self._draws, (gamma, 0, 1, math.inf))
        self._draws += 1
        leading = (batch,) if length is None else (length, batch)
        names = Drawn._fields[2:] if length else Drawn._fields[2:-2]
        samples = {
            name: tensor.view(*leading, *self._fields[name][0]) for name, tensor in tensors.items()
        }
        return samples | {name: getattr(drawn, name).view(leading) for name in names}

    def state_dict(self) -> dict[str, Tensor]:
        """Returns copies of the transitions and of the random generator's position, on the CPU."""
        chunked = export(self._ring, self._ring.counts)
        stored = {name: tensor.whole() for name, tensor in chunked.items()}
        return stored | {"draws": torch.tensor(self._draws, device="cpu")}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replaces the buffer's content with the `state_dict` of a buffer with the same fields.

        The two buffers may differ in `capacity` and `n_envs`. If the transitions do not all fit,
        the oldest are dropped, with a warning.
        """
        require_tensors(state_dict)
        stored = {name: tensor.cpu() for name, tensor in state_dict.items()}
        draws = NATURAL.parse("draws", stored.pop("draws", 0))
        restore(self._ring, stored)
        self._draws, self._is_empty = draws, True
