"""Environments whose rows are a policy's: with the recent past, its memory, and packed images."""

from collections.abc import Callable, Mapping

import numpy as np

from fastrl._envs.spaces import Array
from fastrl._envs.spaces.input_layout import RowLayout
from fastrl._envs.vec_env import Info, StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError, RunError

BindMemory = Callable[[Array], Callable[[], Array]]
"""From rows to a function that gives the memories after what they then hold."""


def with_layout(envs: VecEnv, layout: RowLayout, bind_memory: BindMemory) -> VecEnv:
    return envs if layout.is_raw else _RememberingEnvs(envs, layout, bind_memory)


class _RememberingEnvs(VecEnv):
    def __init__(self, envs: VecEnv, layout: RowLayout, bind_memory: BindMemory) -> None:
        own = StepBuffers.carve(envs.count, layout.size)
        super().__init__(envs.name, StepBuffers(*own[:2], *envs.buffers[2:]))
        self._envs, self._layout, self._history = envs, layout, layout.history
        self.packed, self.agents = layout.packed, envs.agents
        self._frames = layout.frames(envs.buffers.observations)
        self._window = self._history.start(self._frames)
        self._next_memory = bind_memory(own.observations)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._envs.reset(seed, one_episode=one_episode)
        self._show(self._history.start(self._frames), 0)

    def step(self, actions: Array) -> None:
        memory = self._next_memory()
        self._envs.step(actions)
        b, history = self._envs.buffers, self._history
        window, ended = history.push(self._window, self._frames), b.terminated | b.truncated
        if (restarted := ended | ~b.valid).any():
            signals = b.final_observations[ended]
            final = history.push(self._window[ended], self._layout.frames(signals))
            self.buffers.final_observations[ended] = self._rows(signals, final, memory[ended])
            window[restarted], memory[restarted] = history.start(self._frames[restarted]), 0
        self._show(window, memory)

    def finished(self) -> Array:
        return self._envs.finished()

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        self._envs.keep_final_infos(infos)

    def _own_state(self) -> dict[str, Array]:
        memory = self.buffers.observations[:, self._layout.memory]
        return {"window": self._window} | ({"memory": memory} if memory.size else {})

    def state(self) -> dict[str, Array] | None:
        inner = self._envs.state()
        return None if inner is None else inner | self._own_state()

    def restore(self, state: Mapping[str, Array]) -> None:
        if any(n not in state or state[n].shape != a.shape for n, a in self._own_state().items()):
            raise FastRLError("the stored history has another shape")
        self._envs.restore(state)
        self._show(state["window"].astype(np.float32), state.get("memory", 0))

    def close(self) -> None:
        self._envs.close()

    def _rows(self, signals: Array, window: Array, memory: Array | int) -> Array:
        try:
            return self._layout.rows(signals, window, memory)
        except FastRLError as error:
            raise RunError(f"{self.name}: {error}") from None

    def _show(self, window: Array, memory: Array | int) -> None:
        self._window = window
        self.buffers.observations[:] = self._rows(self._envs.buffers.observations, window, memory)
