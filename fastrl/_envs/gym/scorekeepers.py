"""Reads the scores of games from Gymnasium's environments, vector environments and EnvPool.

An episode that terminates without `info["episode"]` above a recorder is either a lost life, or a
game that an outer wrapper has cut short. The next reset shows which: only a new game sets the
recorder's count of steps back.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from fastrl._envs.scores import GAME_OVER, LIFE_LOST, Score, Scorekeeper, Totals
from fastrl._envs.spaces import Array, as_array

# Only `RecordEpisodeStatistics` has the first attribute, and only `Monitor` has the second.
_OF_GYMNASIUM, _OF_MONITOR = "return_queue", "episode_times"
# Stable-Baselines3's `EpisodicLifeEnv` starts a new game at a reset only if this is set.
_WAS_GAME_OVER = "was_real_done"
_OF_ATARI_POOL = ("lives", "reward", "terminated", "elapsed_step")
_NAMES_LIVES = re.compile("life|lives|atari", re.IGNORECASE)
_ADDED_BY_MAKE = (TimeLimit, OrderEnforcing, PassiveEnvChecker)
STOPPED = object()


def wrappers_of(env: Any) -> list[Any]:
    """The wrappers around an environment or a vector environment, outermost first.

    It leaves out those that `gymnasium.make` adds. They keep no scores or statistics, and once an
    object's `vars` have been read, CPython reads its attributes more slowly in every step.
    """
    wrappers = []
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if type(env) not in _ADDED_BY_MAKE:
            wrappers.append(env)
        env = env.env
    return wrappers


def _totals(total: Any, length: Any) -> Totals | None:
    """Returns None for what is not a score. The parts of a vector reward are summed."""
    try:
        totals = float(as_array(total).sum()), int(as_array(length).item())
    except (TypeError, ValueError, OverflowError):
        return None
    return totals if math.isfinite(totals[0]) else None


def _recorded(info: Any) -> Totals | None:
    """Other libraries keep other things under "episode", such as its number."""
    record = info.get("episode") if type(info) is dict or isinstance(info, Mapping) else None
    if record is None or not isinstance(record, Mapping) or not ("r" in record and "l" in record):
        return None
    return _totals(record["r"], record["l"])


def _has_batched_record(batch: Mapping[str, Any]) -> bool:
    record = batch.get("episode")
    return isinstance(record, Mapping) and all(np.ndim(record.get(key, 0)) for key in ("r", "l"))


def _recorded_in_batch(batch: Any, index: int) -> Totals | None:
    if not isinstance(batch, Mapping):  # `DictInfoToList` gives an info for each instance.
        info = batch[index] or {}
        return _recorded(info) or _recorded(info.get("final_info"))
    if _has_batched_record(batch) and ("_episode" not in batch or batch["_episode"][index]):
        return _totals(batch["episode"]["r"][index], batch["episode"]["l"][index])
    finals = batch.get("final_info")
    return None if finals is None else _recorded_in_batch(finals, index)


def _may_have_records(batch: Any) -> bool:
    """Spares a loop over the instances, of which a simulator may have thousands."""
    if not isinstance(batch, Mapping):
        return batch is not None
    return _has_batched_record(batch) or _may_have_records(batch.get("final_info"))


def _running_totals(is_monitor: bool, get: Callable[[str], Any]) -> Totals | None:
    if is_monitor:
        rewards = get("rewards")
        return _totals(sum(rewards), len(rewards))
    return _totals(get("episode_returns"), get("episode_lengths"))


class _Game:
    """The wrappers of one environment that know about its game."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        wrappers = wrappers_of(env)

        def outermost(*names: str) -> Any:
            return next((w for w in wrappers if any(n in vars(w) for n in names)), None)

        self.env = env
        self.recorder = outermost(_OF_GYMNASIUM, _OF_MONITOR)
        self.lives = outermost(_WAS_GAME_OVER)
        self.may_have_lives = any(_NAMES_LIVES.search(type(w).__name__) for w in wrappers)
        self.seed: int | None = None
        """The seed of the latest seeded reset, if it reached the environment's generator."""
        self.stopped_at: Totals | None = None
        """The totals at an unrecorded termination whose reset is yet to come."""
        self.goes_on: bool | None = None
        """Whether the game has ever gone on through such a reset."""

    def so_far(self) -> Totals | None:
        if self.recorder is None:
            return None
        is_monitor = _OF_MONITOR in vars(self.recorder)
        return _running_totals(is_monitor, partial(getattr, self.recorder))

    def has_gone_on(self, before_reset: Totals | None) -> bool:
        now = self.so_far()
        return before_reset is not None and now is not None and now[1] >= before_reset[1] > 0

    def reset_with_seed(self, seed: int) -> tuple[Any, bool]:
        """Returns the result, and whether the seed reached the environment's generator."""
        generator = getattr(self.env.unwrapped, "_np_random", None)
        result = self.env.reset(seed=seed)
        return result, getattr(self.env.unwrapped, "_np_random", None) is not generator


class SyncScorekeeper(Scorekeeper):
    """Keeps the scores of single environments. It makes their resets, to see what those do."""

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        super().__init__(envs)
        self._games = [_Game(env) for env in envs]

    def so_far(self, index: int) -> Totals | None:
        return self._games[index].so_far()

    def start(self, index: int, seed: int) -> Any:
        """Resets an environment with a seed, and returns the result."""
        game = self._games[index]
        if not self.plays_whole_games:
            result = game.env.reset(seed=seed)
            if game.stopped_at is not None:
                game.goes_on = game.goes_on or game.has_gone_on(game.stopped_at)
                game.stopped_at = None
            return result
        if game.lives is not None:
            setattr(game.lives, _WAS_GAME_OVER, True)
        before = game.so_far()
        result, was_seeded = game.reset_with_seed(seed)
        if not was_seeded and game.has_gone_on(before):
            game.recorder.reset(seed=seed)
            result = game.env.reset(seed=seed)
        game.seed = seed if was_seeded else None
        return result

    def end_episode(self, index: int, info: Any, terminated: bool, *, stops: bool) -> Any:
        """Notes the score, resets the environment, and returns the result of that reset.

        If the instance `stops` after one episode, it returns `STOPPED`, unless a game goes on.
        """
        game, result = self._games[index], None
        score: Score | None = None
        if (totals := _recorded(info)) is not None:
            score = Score(True, totals)
        elif game.recorder is not None:
            score = Score(True, totals := game.so_far())
            if terminated and (self.plays_whole_games or not stops):
                result = game.env.reset()
                if game.has_gone_on(totals):
                    score = LIFE_LOST
            elif terminated:
                # The reset is yet to come, so the earlier ones must tell.
                game.stopped_at = totals
                score = score if game.goes_on is False else LIFE_LOST
        elif game.lives is not None:
            is_lost_life = terminated and not getattr(game.lives, _WAS_GAME_OVER)
            score = LIFE_LOST if is_lost_life else GAME_OVER
        elif terminated and self.expects_scores:
            score = LIFE_LOST
        elif terminated and game.may_have_lives and game.seed is not None:
            # In evaluation, a wrapper that keeps a seed from the environment keeps its game too.
            result, was_seeded = game.reset_with_seed(game.seed)
            score = None if was_seeded else LIFE_LOST
        self.scores.append(score)
        if stops and not (self.plays_whole_games and score is LIFE_LOST):
            return STOPPED
        return game.env.reset() if result is None else result


class VectorScorekeeper(Scorekeeper):
    """Keeps the scores of a vector environment that resets in the given `mode`."""

    def __init__(self, env: Any, mode: AutoresetMode) -> None:
        super().__init__([env])
        self._inner, self._mode = getattr(env, "unwrapped", env), mode
        self._is_monitor = self._has_everywhere(_OF_MONITOR)
        self._has_recorders = self._is_monitor or self._has_everywhere(_OF_GYMNASIUM)
        self._has_lives = self._has_everywhere(_WAS_GAME_OVER)
        self._pool_returns: Array | None = None
        """The score of each game in progress, if this is one of EnvPool's Atari games."""
        self._pool_lengths: Array = np.zeros(env.num_envs, np.int64)
        self._step = 0
        self._game_starts = np.zeros(env.num_envs, np.int64)
        """The step before each game's first."""
        self._unchecked: dict[int, int] = {}
        """The recorder's steps at each unrecorded termination whose reset is yet to be seen."""
        self._games_go_on: bool | None = None

    def _has_everywhere(self, name: str) -> bool:
        is_plain = isinstance(self._inner, SyncVectorEnv | AsyncVectorEnv)
        return is_plain and all(self._inner.call("has_wrapper_attr", name))

    def so_far(self, index: int) -> Totals | None:
        if self._pool_returns is not None:
            return float(self._pool_returns[index]), int(self._pool_lengths[index])
        if not self._has_recorders:
            return None
        return _running_totals(self._is_monitor, lambda name: self._inner.get_attr(name)[index])

    def _recorded_steps(self, index: int) -> int:
        return (self.so_far(index) or (0.0, 0))[1]

    def reset(self, reset: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        """Calls `reset`, which resets all the instances, and returns its result."""
        count, before = len(self._game_starts), []
        if self.plays_whole_games and self._has_lives:
            self._inner.set_attr(_WAS_GAME_OVER, True)
        elif self.plays_whole_games and self._has_recorders:
            before = [self._recorded_steps(index) for index in range(count)]
        observations, info = reset()
        self.resumed_games += sum(self._recorded_steps(i) >= n > 0 for i, n in enumerate(before))
        self._game_starts[:], self._unchecked = self._step, {}
        if isinstance(info, Mapping) and all(key in info for key in _OF_ATARI_POOL):
            self._pool_returns = np.zeros(count)
        return observations, info

    def after_step(self, ended: Array, terminated: Array, info: Any) -> None:
        """Takes every step's flags and info, before any reset that fastrl makes itself."""
        self._step += 1
        if self._unchecked:
            self._check_resets()
        if self._pool_returns is not None:
            self._add_pool_rewards(self._pool_returns, info)
        indices = ended.nonzero()[0].tolist()
        if not indices:
            return
        if self._pool_returns is not None:
            for index in indices:
                is_lost_life = terminated[index] and not info["terminated"][index]
                self.scores.append(LIFE_LOST if is_lost_life else Score(True, self.so_far(index)))
        elif self._has_recorders or self.expects_scores or _may_have_records(info):
            for index in indices:
                self.scores.append(score := self._score(index, terminated[index], info))
                if score is not LIFE_LOST:
                    self._game_starts[index] = self._step
        else:
            self.scores += [None] * len(indices)

    def _add_pool_rewards(self, returns: Array, info: Any) -> None:
        """EnvPool's Atari games give the unclipped reward and the game's own end in the info."""
        self._pool_lengths = as_array(info["elapsed_step"])
        returns += as_array(info["reward"])
        returns[self._pool_lengths == 0] = 0

    def _score(self, index: int, terminated: bool, info: Any) -> Score | None:
        if (totals := _recorded_in_batch(info, index)) is not None:
            return Score(True, totals)
        if not self._has_recorders:
            return LIFE_LOST if terminated and self.expects_scores else None
        if self._mode is AutoresetMode.SAME_STEP:  # The reset has happened already.
            goes_on = self._recorded_steps(index) >= self._step - self._game_starts[index]
            return LIFE_LOST if terminated and goes_on else GAME_OVER
        totals = self.so_far(index)
        if not terminated or totals is None:
            return Score(True, totals)
        # This reset is yet to come, so the earlier ones must tell.
        if not self._games_go_on:
            self._unchecked[index] = totals[1]
        return Score(True, totals) if self._games_go_on is False else LIFE_LOST

    def _check_resets(self) -> None:
        steps_since_reset = int(self._mode is AutoresetMode.DISABLED)
        self._games_go_on = any(
            self._recorded_steps(index) - steps_since_reset >= steps
            for index, steps in self._unchecked.items()
        )
        self._unchecked = {}
