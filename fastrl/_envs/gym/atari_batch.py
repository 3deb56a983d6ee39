"""Preprocessed Atari games on a batch of compiled emulators, which is ale-py's or EnvPool's.

The libraries skip and shrink the frames. Lives are handled here, because ale-py's `episodic_life`
starts a new game at each lost life, so that an agent would never see the later ones.
"""

import importlib
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from fastrl._envs.gym.atari import FRAME_SKIP, MOST_NOOPS, SIDE, Game
from fastrl._envs.gym.envpool import EnvPoolVectorEnv
from fastrl._envs.scores import LIFE_LOST, Score, Scorekeeper, Totals
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._utils.c_runtime import rest_openmp_threads

Emulators = VectorEnv[Any, Any, Any]
BATCH_KWARGS = ("repeat_action_probability", "full_action_space")
"""The keyword arguments of ale-py's single environment that both kinds of batch also take."""
_SEEDS = 2**30


def _shared_options(game: Game) -> dict[str, Any]:
    options = {name: game.option(name) for name in BATCH_KWARGS if game.option(name) is not None}
    frames = {"img_height": SIDE, "img_width": SIDE, "stack_num": 1}
    return options | frames | {"noop_max": MOST_NOOPS, "use_fire_reset": False}


def ale_emulators(game: Game, count: int, threads: int) -> Emulators:
    emulators: Emulators = importlib.import_module("ale_py.vector_env").AtariVectorEnv(
        game.option("game"),
        count,
        num_threads=min(threads, count),
        frameskip=FRAME_SKIP,
        max_num_frames_per_episode=game.most_steps * FRAME_SKIP,
        reward_clipping=False,
        **_shared_options(game),
    )
    return emulators


def envpool_emulators(game: Game, count: int, threads: int) -> Emulators:
    pool_id = game.option("game").replace("_", " ").title().replace(" ", "") + "-v5"
    options = _shared_options(game) | {"frame_skip": FRAME_SKIP}
    return EnvPoolVectorEnv(pool_id, options, game.most_steps, count, threads)


class _GameTotals(Scorekeeper):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.returns, self.lengths = np.zeros(count), np.zeros(count, np.int64)

    def so_far(self, index: int) -> Totals:
        return float(self.returns[index]), int(self.lengths[index])


class AtariBatch(VecEnv):
    """The emulators step together, so each instance spends invalid steps between its episodes.

    One such step presses FIRE at the start of each life. After a game, another comes before that
    one, in which the emulator resets.
    """

    scorekeeper: _GameTotals

    def __init__(self, name: str, emulators: Emulators, start_action: int, threads: int) -> None:
        super().__init__(name, StepBuffers.allocate(emulators.num_envs, SIDE * SIDE))
        self._emulators, self._start_action = emulators, start_action
        self._needs_every_core = 1 < threads <= self.count
        self.scorekeeper = _GameTotals(self.count)
        self._lives = np.zeros(self.count, np.int64)
        self._resets_next, self._starts_next = np.zeros((2, self.count), bool)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._emulators.reset(seed=seed % _SEEDS)
        frames, rewards, terminated, truncated, info = self._emulators.step(
            np.full(self.count, self._start_action)
        )
        self.scorekeeper.returns[:], self.scorekeeper.lengths[:] = rewards, 1
        self._lives[:] = info["lives"]
        self._resets_next, self._starts_next = terminated | truncated, np.zeros(self.count, bool)
        self.buffers.clear_outcomes()
        self.buffers.observations[:] = frames.reshape(self.count, -1)

    def step(self, actions: Array) -> None:
        b, totals = self.buffers, self.scorekeeper
        resets, starts = self._resets_next, self._starts_next
        if self._needs_every_core:
            rest_openmp_threads()
        frames, rewards, terminated, truncated, info = self._emulators.step(
            np.where(starts, self._start_action, actions).astype(np.int64)
        )
        totals.returns[:] = np.where(resets, 0, totals.returns + rewards)
        totals.lengths[:] = np.where(resets, 0, totals.lengths + 1)
        is_game_over = (terminated | truncated) & ~resets
        # A game can end while FIRE is pressed, and only a valid step can report that.
        b.valid[:] = ~(resets | starts) | is_game_over
        # Some games show no lives for a few frames before they end.
        lives = info["lives"]
        is_life_lost = (lives > 0) & (lives < self._lives) & b.valid & ~is_game_over
        self._lives[:] = lives
        self._resets_next, self._starts_next = is_game_over, resets | is_life_lost

        b.observations[:] = frames.reshape(self.count, -1)
        b.rewards[:] = rewards * b.valid
        b.terminated[:] = (terminated & is_game_over) | is_life_lost
        b.truncated[:] = truncated & is_game_over
        for index in np.flatnonzero(is_game_over | is_life_lost).tolist():
            self._end_episode(index, is_game_over=is_game_over[index])

    def _end_episode(self, index: int, *, is_game_over: bool) -> None:
        self.buffers.final_observations[index] = self.buffers.observations[index]
        total, length = totals = self.scorekeeper.so_far(index)
        self.scorekeeper.scores.append(Score(True, totals) if is_game_over else LIFE_LOST)
        if self._final_infos is not None:
            record = {"episode": {"r": total, "l": length}} if is_game_over else {}
            self._final_infos.append({"lives": int(self._lives[index]), **record})

    def close(self) -> None:
        self._emulators.close()
