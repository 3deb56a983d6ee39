"""Records environment steps into a rollout on a GPU, summarises it, and gathers its samples."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl.ops._device import Kernel

RECORDED = (
    *("final_observations", "rewards", "terminated", "truncated", "valid"),
    *("episode_returns", "episode_lengths", "faults"),
)
"""The fields that `RECORD` writes, in its order. The running returns and lengths follow them."""
SUMMARIZED = (
    *("log_probs", "faults", "terminated", "truncated", "valid"),
    *("episode_returns", "episode_lengths"),
)
"""The fields that `SUMMARIZE` reads, in its order."""


def recording_fields(observation_size: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Returns the shape and the dtype of each field in `RECORDED`.

    The CPU keeps lists of final observations and episodes. A GPU cannot, since the host would have
    to wait for their lengths.
    """
    return {
        "final_observations": ((observation_size,), torch.float32),
        "rewards": ((), torch.float32),
        **dict.fromkeys(("terminated", "truncated", "valid"), ((), torch.bool)),
        "episode_returns": ((), torch.float64),
        "episode_lengths": ((), torch.int64),
        "faults": ((2,), torch.float32),
    }


def _record_launch(module: Any, stream: int, *arguments: Any) -> None:
    module.record(*arguments, stream)


def _record_reference(
    step: Sequence[Tensor],
    next_observations: Tensor,
    fields: Sequence[Tensor],
    packed: int,
    keeps_every_successor: bool,
) -> None:
    observations, finals, rewards, terminated, truncated, valid = step
    kept_finals, (faults, returns, lengths) = fields[0], fields[-3:]
    terminated, truncated, rewards = terminated & valid, truncated & valid, rewards.where(valid, 0)
    ended = terminated | truncated
    is_kept = (truncated & ~terminated)[:, None] | keeps_every_successor
    produced = finals.where(ended[:, None], observations)
    total, length = returns + rewards, lengths + valid
    seen = produced.where(is_kept & ~produced.isfinite(), observations)
    seen[:, :packed] = 0
    worst = seen.gather(1, (~seen.isfinite()).byte().argmax(1, keepdim=True))[:, 0]
    suspects = torch.stack([rewards.float(), worst], 1)
    values = (
        produced.where(is_kept, kept_finals),
        *(rewards, terminated | ~valid, truncated, valid),
        *(total.where(ended, 0), length * ended),
        faults.where(suspects.isfinite(), suspects),
        *(total.where(~ended, 0), length * ~ended),
    )
    for field, value in zip((next_observations, *fields), (observations, *values), strict=True):
        field.copy_(value)


def _record_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    envs = 100
    observations, finals, *outputs = rng.standard_normal((4, envs, 3), np.float32)
    rewards, returns = rng.standard_normal((2, envs))
    flags, lengths = rng.random((3, envs)) < [[0.3], [0.3], [0.8]], rng.integers(9, size=envs)
    observations[3, 1], rewards[5], flags[2, 5] = np.nan, np.inf, True
    observations[7, 0] = np.nan  # This word holds packed pixels, so NaN is no fault.
    outcome = (returns.astype(np.float32), *flags, returns, lengths)
    fields = (outputs[1], *outcome, np.zeros((envs, 2), np.float32), returns, lengths)
    for keeps_every_successor in (False, True):
        yield (observations, finals, rewards, *flags), outputs[0], fields, 1, keeps_every_successor


RECORD = Kernel("recording", _record_launch, _record_reference, _record_examples)
"""Takes `(step, next_observations, fields, packed, keeps_every_successor)`.

`step` has the tensors of `EnvBuffers`, and `fields` those of `Recording` in csrc/rollout.
"""

SUMMARY_COUNTS, ENTRIES_PER_EPISODE = 4, 4


def _summarize_launch(
    module: Any,
    stream: int,
    fields: Sequence[Tensor],
    valid_rows: Tensor,
    truncated_indices: Tensor,
    summary: Tensor,
) -> None:
    most_episodes = (summary.shape[-1] - SUMMARY_COUNTS) // ENTRIES_PER_EPISODE
    scratch = summary.new_empty((len(summary), module.SUMMARY_SCRATCH_SIZE), dtype=torch.int64)
    module.summarize(fields, valid_rows, truncated_indices, most_episodes, summary, scratch, stream)


def _list_rows(flags: Tensor, rows: Tensor) -> None:
    """Writes the set flags' indices to the start of `rows`. `nonzero` would wait for the device."""
    in_front = (~flags).byte().argsort(stable=True)
    rows.copy_(in_front.where(flags[in_front], rows))


def _summarize_reference(
    fields: Sequence[Tensor], valid_rows: Tensor, truncated_indices: Tensor, summary: Tensor
) -> None:
    log_probs, faults, terminated, truncated, valid, returns, lengths = (x[0] for x in fields)
    is_faulty = ~(log_probs.isfinite() & faults.isfinite().all(1))
    truncated, ended = truncated & ~terminated, lengths > 0
    _list_rows(valid, valid_rows[0])
    _list_rows(truncated, truncated_indices[0])
    counts = torch.stack([flags.sum() for flags in (is_faulty, valid, truncated, ended)])
    summary[0, :SUMMARY_COUNTS] = counts

    episodes = summary[0, SUMMARY_COUNTS:].view(-1, ENTRIES_PER_EPISODE)
    is_latest = ended & (ended.cumsum(0) > counts[-1] - len(episodes))
    rows = (~is_latest).byte().argsort(stable=True)[: len(episodes)]
    columns = (rows, returns[rows], lengths[rows], terminated[rows])
    found = torch.stack([column.double() for column in columns], 1)
    episodes.copy_(found.where(is_latest[rows, None], episodes))


def _summarize_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    shape = (1, 2500)
    log_probs, faults = np.zeros(shape, np.float32), np.zeros((*shape, 2), np.float32)
    log_probs[0, 5], faults[0, 2000, 1] = np.nan, np.inf
    lengths = rng.integers(9, size=shape) * (rng.random(shape) < 0.1)
    fields = (log_probs, faults, *(rng.random((3, *shape)) < 0.5), rng.random(shape), lengths)
    for most_episodes in (100, 900):
        summary = np.zeros((1, SUMMARY_COUNTS + ENTRIES_PER_EPISODE * most_episodes))
        yield fields, *np.zeros((2, *shape), np.int64), summary


SUMMARIZE = Kernel(
    "a rollout's summary", _summarize_launch, _summarize_reference, _summarize_examples
)
"""Takes `(fields, valid_rows, truncated_indices, summary)`. See `RolloutSummary` in csrc/rollout.
"""


def shuffle_on_device(rows: Tensor, key: int, step: int) -> None:
    """The permutation differs from the CPU's, whose algorithm cannot run in parallel."""
    generator = torch.Generator(rows.device if rows.is_cuda else "cpu")
    generator.manual_seed(int(np.random.SeedSequence([key, step]).generate_state(1, np.uint64)[0]))
    order = torch.randperm(len(rows), generator=generator, device=generator.device)
    rows.copy_(rows[order.to(rows.device)])


def _gather_launch(
    module: Any, stream: int, sources: Sequence[Tensor], rows: Tensor
) -> list[Tensor]:
    targets = [field.new_empty((len(rows), *field.shape[1:])) for field in sources]
    module.gather(sources, rows, targets, stream)
    return targets


def _gather_reference(sources: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    return [field.index_select(0, rows) for field in sources]


def _gather_examples(rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    sources = rng.random((50, 3), np.float32), rng.integers(99, size=50), rng.random((50, 3)) < 0.5
    yield sources, rng.integers(50, size=300)


GATHER = Kernel("gathering", _gather_launch, _gather_reference, _gather_examples)
"""Takes `(tensors, rows)`, and returns those rows of each tensor."""
