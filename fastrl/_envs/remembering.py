"""Environments whose observations come with their recent past."""

import math
from collections.abc import Mapping

import numpy as np

from fastrl._envs.base import Info, StepBuffers, VecEnv
from fastrl._errors import FastRLError
from fastrl._history import History
from fastrl._spaces import Array


def with_history(envs: VecEnv, history: History) -> VecEnv:
    return envs if history.depth == 1 else _RememberingEnvs(envs, history)


class _RememberingEnvs(VecEnv):
    def __init__(self, envs: VecEnv, history: History) -> None:
        own = StepBuffers.carve(envs.count, math.prod(history.input_shape))
        super().__init__(envs.name, StepBuffers(*own[:2], *envs.buffers[2:]))
        self._envs, self._history = envs, history
        self._window = history.start(envs.buffers.observations)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._envs.reset(seed, one_episode=one_episode)
        self._show(self._history.start(self._envs.buffers.observations))

    def step(self, actions: Array) -> None:
        self._envs.step(actions)
        b, history = self._envs.buffers, self._history
        window, ended = history.push(self._window, b.observations), b.terminated | b.truncated
        if (restarted := ended | ~b.valid).any():
            final = history.push(self._window[ended], b.final_observations[ended])
            self.buffers.final_observations[ended] = history.inputs(final)
            window[restarted] = history.start(b.observations[restarted])
        self._show(window)

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        self._envs.keep_final_infos(infos)

    def state(self) -> dict[str, Array] | None:
        inner = self._envs.state()
        return None if inner is None else {**inner, "window": self._window}

    def restore(self, state: Mapping[str, Array]) -> None:
        if "window" not in state or state["window"].shape != self._window.shape:
            raise FastRLError("the stored history has another shape")
        self._envs.restore(state)
        self._show(state["window"].astype(np.float32))

    def close(self) -> None:
        self._envs.close()

    def _show(self, window: Array) -> None:
        self._window = window
        self.buffers.observations[:] = self._history.inputs(window)
