"""Replay memory on a device. csrc/replay has the layout, and the same for the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops._device import Kernel
from fastrl.ops._sample import random_words

TERMINATED, TRUNCATED, FLAG_BITS = 1, 2, 2
Copies = Sequence[tuple[Tensor, Tensor | None, Tensor, int]]


def add_step(
    ring: Sequence[Tensor],
    capacity: int,
    pool: Sequence[Tensor],
    fields: Sequence[tuple[Tensor, Tensor]],
    outcome: Sequence[Tensor],
) -> None:
    """One step of the core's ReplayAdder. It waits for the device, to learn which rows end."""
    (counts, starts, codes, rewards), (finals, free_places, free_count) = ring, pool
    next_observations, new_rewards, terminated, truncated, valid = outcome
    (observations, new_observations), slots = fields[0], len(codes) // len(counts)
    envs = valid.nonzero()[:, 0]
    before, rows, next_rows = (envs * slots + (counts[envs] + i) % slots for i in (-1, 0, 1))
    as_bytes = (table.view(torch.uint8) for table in (observations[rows], new_observations[envs]))
    breaks = ((codes[before] != 0) | torch.ne(*as_bytes).any(1)) & (counts[envs] > 0)
    broken, free = breaks.nonzero()[:, 0], int(free_count)
    free -= len(broken)
    places = free_places[free : free + len(broken)]
    finals[places] = observations[rows[broken]]
    codes[before[broken]] |= (places + 1) << FLAG_BITS
    dropped = codes[next_rows] >> FLAG_BITS
    dropped = dropped[dropped > 0] - 1
    free_places[free : free + len(dropped)] = dropped
    free_count.fill_(free + len(dropped))
    codes.index_fill_(0, next_rows, 0)
    codes[rows] = (TERMINATED * terminated[envs] + TRUNCATED * truncated[envs]).int()
    for table, values in (*fields, (rewards, new_rewards)):
        table[rows] = values[envs]
    observations[next_rows] = next_observations[envs]
    counts += valid
    torch.cumsum(counts.clamp(max=capacity), 0, out=starts[1:])


def _launch(module: Any, stream: int, *arguments: Any) -> None:
    module.ReplayDraw(*arguments[:-2]).run(*arguments[-2:], stream)


def _twin(
    ring: Sequence[Tensor],
    capacity: int,
    n_steps: int,
    key: int,
    out: Sequence[Tensor],
    copies: Copies,
    step: int,
    coefficients: Sequence[float],
) -> None:
    (counts, starts, codes, rewards), (gamma, shift, scale, clip) = ring, coefficients
    (length, batch), slots = out[0].shape, len(codes) // len(counts)
    words = random_words((key, 0, step), batch, 1, counts.device)[:, 0]
    choice = ((words[:, 0] >> 1) << 32 | words[:, 1]) % starts[-1]
    env = torch.searchsorted(starts, choice, right=True) - 1
    end = counts[env]
    count = end - (starts[env + 1] - choice) + torch.arange(length, device=end.device)[:, None]
    valid, count = count < end, count.minimum(end - 1)
    rows = env * slots + count % slots
    total, discount = torch.zeros_like(out[2]), torch.ones_like(out[3])
    goes_on = torch.ones_like(valid)
    for taken in range(min(n_steps, capacity)):
        count = count + goes_on * (taken > 0)
        row = env * slots + count % slots
        reward = ((rewards[row] + shift) * scale).clamp(-clip, clip)
        total = (total + discount * reward).where(goes_on, total)
        discount = (discount * gamma).where(goes_on, discount)
        goes_on = (codes[row] == 0) & (count + 1 < end)
    code = codes[row].long()
    place, terminated = code >> FLAG_BITS, code & TERMINATED != 0
    next_rows = (-place).where(place > 0, env * slots + (count + 1) % slots)
    found = (
        rows,
        next_rows,
        total,
        discount * ~terminated,
        terminated,
        code & TRUNCATED != 0,
        goes_on,
        valid,
    )
    for table, values in zip(out, found, strict=True):
        table.copy_(values)
    for table, finals, target, column in copies:
        wanted = (rows if finals is None else next_rows).view(-1)
        values = table[wanted.clamp(min=0)]
        if finals is not None:
            values = values.where(wanted[:, None] >= 0, finals[(-1 - wanted).clamp(min=0)])
        target[:, column : column + table.shape[1]] = values


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    codes = rng.choice(np.array([0, 0, 0, 5, 10, 12], np.int32), 24)
    ring = (np.array([20, 0, 3]), np.array([0, 7, 7, 10]), codes, rng.random(24, np.float32))
    dtypes = [np.int64] * 2 + [np.float32] * 2 + [np.bool_] * 4
    copies = [
        (table[:24], table[24:] if is_next else None, np.zeros((300, 5), table.dtype), 1)
        for table in (
            rng.random((27, 3), np.float32),
            rng.integers(99, size=(27, 3), dtype=np.uint8),
        )
        for is_next in (False, True)
    ]
    yield ring, 7, 3, 2**63 + 5, [np.zeros((2, 150), t) for t in dtypes], copies, 9, (0.9, 1, 2, 3)


DRAW = Kernel("replay", _launch, _twin, _examples)
"""The arguments of the core's ReplayDraw, and then those of its run."""
