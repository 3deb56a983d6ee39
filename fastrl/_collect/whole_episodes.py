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
from fastrl._envs.scores import Score
from fastrl._envs.spaces import Array
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError, counted, log
from fastrl._utils.resources import require_memory
from fastrl.ops._device import read

_LONGEST, _LONGEST_WITHOUT_A_LIMIT = 10_000_000, 100_000
# Training may overrun its budget to finish an episode, but not one that is longer than this.
_LONGEST_PAST_THE_BUDGET, _LONGEST_PAST_THE_BUDGET_WITHOUT_A_LIMIT = 100_000, 1_000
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
    scores: list[Score | None]
    """The score of each of those episodes."""
    running: Array
    """The environments whose episodes go on."""
    last_observations: Tensor
    """What each environment acts on next. The next piece overwrites it."""


def _wave(collector: Collector, names: Collection[str], count: int, step: int) -> Iterator[_Piece]:
    """Plays one episode in each of the first `count` environments."""
    running = np.arange(collector.n_envs) < count
    collector.restart_episodes()
    while running.any():
        ended: list[Episode] = []
        rollout, finished = collector.fill_rollout(step, ended, one_episode=True)
        buffer, device = rollout.buffer, rollout.indices.device
        valid = read(buffer["valid"])
        ends = read(buffer["terminated"] | buffer["truncated"]) & valid
        kept = (valid & running & (ends.cumsum(0) == ends)).reshape(-1)
        indices = np.flatnonzero(kept)
        first_episodes, scores = [], []
        for episode, score in zip(ended, finished.scores or [None] * len(ended), strict=True):
            if running[episode.env_index]:
                first_episodes.append(episode)
                scores.append(score)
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
            scores,
            np.flatnonzero(running),
            rollout.last_observations,
        )
        step += buffer.n_steps


def _with_running_episodes_truncated(collector: Collector, piece: _Piece) -> _Piece:
    returns, lengths = (read(collector.running[name]) for name in ("returns", "lengths"))
    envs, scorekeeper = piece.running.tolist(), collector.host_envs.scorekeeper
    episodes = [Episode(env, float(returns[env]), int(lengths[env]), False, {}) for env in envs]
    recorded = [scorekeeper.so_far(env) if scorekeeper else None for env in envs]
    return piece._replace(
        episodes=piece.episodes + episodes,
        final_observations=torch.cat([piece.final_observations, piece.last_observations[envs]]),
        scores=piece.scores + [totals and Score(True, totals) for totals in recorded],
    )


def _pieces(
    collector: Collector,
    policy: Policy,
    fields: Fields,
    count: int,
    env_factory: EnvFactory,
    timesteps_left: int | None,
) -> Iterator[tuple[int, _Piece]]:
    """Yields the pieces of `count` episodes, each with the number of its wave's first episode."""
    names, width = collected_fields(policy), collector.n_envs
    longest, longest_past_the_budget = _LONGEST, _LONGEST_PAST_THE_BUDGET
    if not env_factory.has_time_limit:
        longest = _LONGEST_WITHOUT_A_LIMIT
        longest_past_the_budget = _LONGEST_PAST_THE_BUDGET_WITHOUT_A_LIMIT
    size, checked_size = 0, 1
    for index, first in enumerate(range(0, count, width)):
        step = (collector.counters.episodes + index + 1) * _STEPS_PER_WAVE
        lengths = np.zeros(width, np.int64)
        for piece in _wave(collector, names, min(width, count - first), step):
            lengths += np.bincount(piece.envs, minlength=width)
            size += len(piece.envs)
            is_spent = timesteps_left is not None and size >= timesteps_left
            if is_spent and (lengths[piece.running] > longest_past_the_budget).any():
                log.warning(
                    f"{env_factory.name}: the budget of timesteps is spent, so"
                    f" {counted(len(piece.running), 'episode')} had to be truncated after"
                    f" {lengths.max():,} steps; set max_episode_steps if episodes never end"
                )
                yield first, _with_running_episodes_truncated(collector, piece)
                return
            yield first, piece
            if lengths.max() > longest:
                raise RunError(
                    f"{env_factory.name}: an episode has not ended after {longest:,} steps, and"
                    " whole episodes are asked for: set max_episode_steps"
                )
            if size > 2 * checked_size:
                checked_size = size
                what = f"{count:,} whole episodes, of {size:,} steps so far,"
                require_memory(4 * size * row_bytes(fields), what)


def whole_episodes(
    collector: Collector,
    policy: Policy,
    fields: Fields,
    count: int,
    env_factory: EnvFactory,
    ended: list[Episode] | None,
    timesteps_left: int | None,
) -> Rollout:
    """Returns a rollout of [samples, 1] that holds `count` episodes, one after another.

    It holds fewer if very long episodes use up `timesteps_left`. Those are truncated.
    """
    try:
        pieces = list(_pieces(collector, policy, fields, count, env_factory, timesteps_left))
    finally:
        collector.restart_episodes()

    size = sum(len(piece.envs) for _, piece in pieces)
    numbered = [(first + e.env_index, e) for first, piece in pieces for e in piece.episodes]
    all_scores = [score for _, piece in pieces for score in piece.scores]
    by_number = np.argsort([number for number, _ in numbered]).tolist()
    episodes, scores = [numbered[i][1] for i in by_number], [all_scores[i] for i in by_number]
    terminated = np.array([episode.terminated for episode in episodes])
    totals = [(episode.total_reward, episode.length) for episode in episodes]
    numbers = np.arange(len(episodes))
    finished = FinishedEpisodes(len(episodes), totals, lambda: (numbers, terminated), scores)
    collector.count(size, finished)
    if ended is not None:
        ended += episodes

    def on_device(indices: Array) -> Tensor:
        return torch.from_numpy(indices).to(policy.device)

    buffer = RolloutBuffer(size, 1, fields, device=policy.device)
    owners = np.concatenate([first + piece.envs for first, piece in pieces])
    order = on_device(owners.argsort(kind="stable"))
    for name in collected_fields(policy):
        buffer[name][:, 0] = torch.cat([piece.fields[name] for _, piece in pieces])[order]
    last_indices = np.cumsum([episode.length for episode in episodes]) - 1
    truncated = on_device(last_indices[[number for number, e in numbered if not e.terminated]])
    buffer["truncated"][truncated] = True  # No environment flagged those that the budget ended.
    finals = torch.cat([piece.final_observations for _, piece in pieces])
    indices = torch.arange(size, device=policy.device)
    # The last sample ends an episode, so nothing bootstraps from what follows it.
    return Rollout(buffer, indices, buffer["observations"][-1], truncated, finals, None)
