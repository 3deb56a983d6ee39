"""Rollouts of whole episodes, pieced together from the fixed-length rollouts of any collector.

Episodes are played in waves. In a wave each environment plays one episode to its end, so that short
episodes are not favoured. Whatever an environment does after its episode is left out.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, Rollout, RolloutBuffer, row_bytes
from fastrl._collect.base import Collector, Episode, FinishedEpisodes, collected_fields
from fastrl._envs.factory import EnvFactory
from fastrl._envs.spaces import Array
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl._utils.resources import require_memory
from fastrl.ops._device import read

_LONGEST, _LONGEST_WITHOUT_A_LIMIT = 10_000_000, 100_000
# Each wave has a range of step numbers to itself, and so has its own seeds and noise.
_STEPS_PER_WAVE = 2**25


class _Piece(NamedTuple):
    """The samples of one fixed-length rollout that belong to the wave's episodes."""

    fields: dict[str, Tensor]
    envs: Array
    """The environment of each sample."""
    episodes: list[Episode]
    """The episodes that ended in this piece."""
    final_observations: Tensor
    """The last observation of each of those episodes that was truncated."""


def _wave(collector: Collector, names: Collection[str], count: int, step: int) -> Iterator[_Piece]:
    """Plays one episode in each of the first `count` environments."""
    running = np.arange(collector.n_envs) < count
    collector.restart_episodes()
    while running.any():
        ended: list[Episode] = []
        rollout, _ = collector.fill_rollout(step, ended, one_episode=True)
        buffer, device = rollout.buffer, rollout.indices.device
        valid = read(buffer["valid"])
        ends = read(buffer["terminated"] | buffer["truncated"]) & valid
        kept = (valid & running & (ends.cumsum(0) == ends)).reshape(-1)
        indices = np.flatnonzero(kept)
        first_episodes = []
        for episode in ended:
            if running[episode.env_index]:
                first_episodes.append(episode)
            running[episode.env_index] = False
        truncated = torch.from_numpy(np.flatnonzero(kept[read(rollout.truncated_indices)])).to(
            device
        )
        fields = buffer.gather(torch.from_numpy(indices), names)
        yield _Piece(
            fields,
            indices % collector.n_envs,
            first_episodes,
            rollout.final_observations[truncated],
        )
        step += buffer.n_steps


def whole_episodes(
    collector: Collector,
    policy: Policy,
    fields: Fields,
    count: int,
    env_factory: EnvFactory,
    ended: list[Episode] | None,
) -> Rollout:
    """Returns a rollout of [samples, 1] that holds `count` episodes, one after another."""
    names, width = collected_fields(policy), collector.n_envs
    longest = _LONGEST if env_factory.has_time_limit else _LONGEST_WITHOUT_A_LIMIT
    pieces: list[tuple[int, _Piece]] = []
    size, checked_size = 0, 1
    try:
        for index, first in enumerate(range(0, count, width)):
            step = (collector.counters.episodes + index + 1) * _STEPS_PER_WAVE
            lengths = np.zeros(width, np.int64)
            for piece in _wave(collector, names, min(width, count - first), step):
                pieces.append((first, piece))
                lengths += np.bincount(piece.envs, minlength=width)
                if lengths.max() > longest:
                    raise RunError(
                        f"{env_factory.name}: an episode has not ended after {longest:,} steps, and"
                        " whole episodes are asked for: set max_episode_steps"
                    )
                if (size := size + len(piece.envs)) > 2 * checked_size:
                    checked_size = size
                    what = f"{count:,} whole episodes, of {size:,} steps so far,"
                    require_memory(4 * size * row_bytes(fields), what)
    finally:
        collector.restart_episodes()

    numbered = [(first + e.env_index, e) for first, piece in pieces for e in piece.episodes]
    episodes = [episode for _, episode in sorted(numbered, key=lambda pair: pair[0])]
    terminated = np.array([episode.terminated for episode in episodes])
    totals = [(episode.total_reward, episode.length) for episode in episodes]
    collector.count(size, FinishedEpisodes(count, totals, lambda: (np.arange(count), terminated)))
    if ended is not None:
        ended += episodes

    def on_device(indices: Array) -> Tensor:
        return torch.from_numpy(indices).to(policy.device)

    buffer = RolloutBuffer(size, 1, fields, device=policy.device)
    owners = np.concatenate([first + piece.envs for first, piece in pieces])
    order = on_device(owners.argsort(kind="stable"))
    for name in names:
        buffer[name][:, 0] = torch.cat([piece.fields[name] for _, piece in pieces])[order]
    last_indices = np.cumsum([episode.length for episode in episodes]) - 1
    truncated = on_device(last_indices[[number for number, e in numbered if not e.terminated]])
    finals = torch.cat([piece.final_observations for _, piece in pieces])
    indices = torch.arange(size, device=policy.device)
    # The last sample ends an episode, so nothing bootstraps from what follows it.
    return Rollout(buffer, indices, buffer["observations"][-1], truncated, finals, None)
