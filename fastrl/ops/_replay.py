"""Adding to a replay buffer, and sampling from it, on a GPU. csrc/replay has the layout."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._utils.extension import core
from fastrl.ops._device import Gpu, Kernel, gpu_holding
from fastrl.ops._sample import random_words

TERMINATED, TRUNCATED, FLAG_BITS = 1, 2, 2
Copies = Sequence[tuple[Tensor, Tensor | None, Tensor, int]]


def _add_reference(
    ring: Sequence[Tensor],
    capacity: int,
    pool: Sequence[Tensor],
    fields: Sequence[tuple[Tensor, Tensor]],
    outcome: Sequence[Tensor],
    step: int,
) -> None:
    """Unlike the kernel, it waits for the device, to learn which episodes have ended."""
    fields = [(tensor, values[step]) for tensor, values in fields]
    outcome = [values[step] for values in outcome]
    (counts, starts, codes, rewards), (finals, free_places, free_count) = ring, pool
    next_observations, new_rewards, terminated, truncated, valid = outcome
    (observations, new_observations), slots = fields[0], len(codes) // len(counts)
    envs = valid.nonzero()[:, 0]
    before, rows, next_rows = (envs * slots + (counts[envs] + i) % slots for i in (-1, 0, 1))
    as_bytes = (tensor.view(torch.uint8) for tensor in (observations[rows], new_observations[envs]))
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
    for tensor, values in (*fields, (rewards, new_rewards)):
        tensor[rows] = values[envs]
    observations[next_rows] = next_observations[envs]
    counts += valid
    torch.cumsum(counts.clamp(max=capacity), 0, out=starts[1:])


def _add_launch(module: Any, stream: int, *arguments: Any) -> None:
    counts = arguments[0][0]
    scratch = torch.empty_like(counts, dtype=torch.int32)
    module.ReplayAdder(*arguments[:-1]).run(arguments[-1], scratch, stream)


def _add_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    envs, slots = 3, 8
    codes = np.zeros(envs * slots, np.int32)
    codes[[3, 5]] = TERMINATED, 1 << FLAG_BITS  # The first environment has an episode to drop.
    counts, starts = np.array([20, 0, 3]), np.array([0, 7, 7, 10])
    ring = (counts, starts, codes, rng.random(envs * slots, np.float32))
    pool = (rng.random((5, 2), np.float32), np.array([1, 2, 3, 4, 0], np.int32), np.array(4))
    fields = [
        (rng.random((envs * slots, 2), np.float32), rng.random((2, envs, 2), np.float32)),
        tuple(rng.integers(9, size=s, dtype=np.uint8) for s in ((envs * slots, 3), (2, envs, 3))),
    ]
    flags = rng.random((3, 2, envs)) < [[[0.5]], [[0.5]], [[1]]]
    outcome = (rng.random((2, envs, 2), np.float32), rng.random((2, envs), np.float32), *flags)
    yield ring, 7, pool, fields, outcome, 1


ADD = Kernel("adding to replay", _add_launch, _add_reference, _add_examples)
"""Takes the arguments of `core.ReplayAdder`, and then the index of the step to add."""


def bind_add_on(gpu: Gpu, ring: Sequence[Tensor], *arguments: Any) -> Callable[[int], None]:
    """Returns a function that adds one step. The pool must have a free place for each instance."""
    if not ADD.is_available(gpu):
        return lambda step: ADD.reference(ring, *arguments, step)
    adder = gpu.module.ReplayAdder(ring, *arguments)
    scratch = torch.empty_like(ring[0], dtype=torch.int32)
    return lambda step: adder.run(step, scratch, gpu.stream())


def _launch(module: Any, stream: int, *arguments: Any) -> None:
    module.ReplayDraw(*arguments[:-2]).run(*arguments[-2:], stream)


def _reference(
    ring: Sequence[Tensor],
    capacity: int,
    n_steps: int,
    key: int,
    out: Sequence[Tensor],
    copies: Copies,
    choices: Tensor | None,
    step: int,
    coefficients: Sequence[float],
) -> None:
    (counts, starts, codes, rewards), (gamma, shift, scale, clip) = ring, coefficients
    (length, batch), slots = out[0].shape, len(codes) // len(counts)
    if choices is None:
        words = random_words((key, 0, step), batch, 1, counts.device)[:, 0]
        choices = (words[:, 0] >> 1) << 32 | words[:, 1]
    choice = choices % starts[-1]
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
    for tensor, values in zip(out, found, strict=True):
        tensor.copy_(values)
    for tensor, finals, target, column in copies:
        wanted = (rows if finals is None else next_rows).view(-1)
        values = tensor[wanted.clamp(min=0)]
        if finals is not None:
            values = values.where(wanted[:, None] >= 0, finals[(-1 - wanted).clamp(min=0)])
        target[:, column : column + tensor.shape[1]] = values


def _examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    codes = rng.choice(np.array([0, 0, 0, 5, 10, 12], np.int32), 24)
    ring = (np.array([20, 0, 3]), np.array([0, 7, 7, 10]), codes, rng.random(24, np.float32))
    dtypes = [np.int64] * 2 + [np.float32] * 2 + [np.bool_] * 4
    copies = [
        (tensor[:24], tensor[24:] if is_next else None, np.zeros((300, 5), tensor.dtype), 1)
        for tensor in (
            rng.random((27, 3), np.float32),
            rng.integers(99, size=(27, 3), dtype=np.uint8),
        )
        for is_next in (False, True)
    ]
    out = [np.zeros((2, 150), dtype) for dtype in dtypes]
    for choices in (None, rng.integers(10, size=150)):
        yield ring, 7, 3, 2**63 + 5, out, copies, choices, 9, (0.9, 1, 2, 3)


DRAW = Kernel("drawing from replay", _launch, _reference, _examples)
"""Takes the arguments of `core.ReplayDraw`, and then those of its `run` method."""


def bind_draw(ring: Sequence[Tensor], *arguments: Any) -> Callable[[int, Sequence[float]], None]:
    """Returns the equivalent of `core.ReplayDraw(ring, *arguments).run`, on any device."""
    gpu = gpu_holding(ring[0])
    if gpu is None:
        return core.ReplayDraw(ring, *arguments).run
    if not DRAW.is_available(gpu):
        return lambda step, coefficients: DRAW.reference(ring, *arguments, step, coefficients)
    draw = gpu.module.ReplayDraw(ring, *arguments)
    return lambda step, coefficients: draw.run(step, coefficients, gpu.stream())
