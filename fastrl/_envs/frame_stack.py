"""A `VecEnv` wrapper that turns encoded steps into a policy's input vectors.

It stacks frames, carries the RNN hidden state, and packs images as bytes.
"""

from collections.abc import Callable, Mapping

import numpy as np

from fastrl._envs.spaces import Array
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.vec_env import Info, StepBuffers, VecEnv
from fastrl._envs.wrapper_statistics import Statistics
from fastrl._utils.errors import FastRLError, RunError

BindHiddenState = Callable[[Array], Callable[[], Array]]
"""Takes a buffer of input vectors, and returns a function that computes the next hidden states from
the buffer's current content.
"""


def with_input_layout(
    envs: VecEnv, layout: InputLayout, bind_hidden_state: BindHiddenState
) -> VecEnv:
    return envs if layout.is_raw else _PolicyInputEnvs(envs, layout, bind_hidden_state)


class _PolicyInputEnvs(VecEnv):
    def __init__(
        self, envs: VecEnv, layout: InputLayout, bind_hidden_state: BindHiddenState
    ) -> None:
        inputs = StepBuffers.allocate(envs.count, layout.size)
        super().__init__(envs.name, StepBuffers(*inputs[:2], *envs.buffers[2:]))
        self._envs, self._layout, self._frame_stack = envs, layout, layout.frame_stack
        self.packed, self.agents = layout.packed, envs.agents
        self.scorekeeper = envs.scorekeeper
        self._frames = layout.frames(envs.buffers.observations)
        self._stack = self._frame_stack.start(self._frames)
        self._next_hidden_state = bind_hidden_state(inputs.observations)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._envs.reset(seed, one_episode=one_episode)
        self._write_inputs(self._frame_stack.start(self._frames), 0)

    def step(self, actions: Array) -> None:
        hidden_state = self._next_hidden_state()
        self._envs.step(actions)
        b, frame_stack = self._envs.buffers, self._frame_stack
        stack, ended = frame_stack.push(self._stack, self._frames), b.terminated | b.truncated
        if (restarted := ended | ~b.valid).any():
            encoded = b.final_observations[ended]
            final = frame_stack.push(self._stack[ended], self._layout.frames(encoded))
            final_inputs = self._input_vectors(encoded, final, hidden_state[ended])
            if self._envs.repeats_last_observation:
                final_inputs = self.buffers.observations[ended]
            self.buffers.final_observations[ended] = final_inputs
            stack[restarted] = frame_stack.start(self._frames[restarted])
            hidden_state[restarted] = 0
        self._write_inputs(stack, hidden_state)

    def finished(self) -> Array:
        return self._envs.finished()

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        self._envs.keep_final_infos(infos)

    def wrapper_statistics(self) -> Statistics:
        return self._envs.wrapper_statistics()

    def _wrapper_state(self) -> dict[str, Array]:
        hidden_state = self.buffers.observations[:, self._layout.hidden_state]
        # Checkpoints store the frame stack as "window", and the hidden state as "memory".
        return {"window": self._stack} | ({"memory": hidden_state} if hidden_state.size else {})

    def state_dict(self) -> dict[str, Array] | None:
        inner = self._envs.state_dict()
        return None if inner is None else inner | self._wrapper_state()

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        if any(
            n not in state or state[n].shape != a.shape for n, a in self._wrapper_state().items()
        ):
            raise FastRLError("the stored frame stack or hidden state has another shape")
        self._envs.load_state_dict(state)
        self._write_inputs(state["window"].astype(np.float32), state.get("memory", 0))

    def close(self) -> None:
        self._envs.close()

    def _input_vectors(self, encoded: Array, stack: Array, hidden_state: Array | int) -> Array:
        try:
            return self._layout.input_vectors(encoded, stack, hidden_state)
        except FastRLError as error:
            raise RunError(f"{self.name}: {error}") from None

    def _write_inputs(self, stack: Array, hidden_state: Array | int) -> None:
        self._stack = stack
        self.buffers.observations[:] = self._input_vectors(
            self._envs.buffers.observations, stack, hidden_state
        )
