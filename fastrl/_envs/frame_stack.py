"""A `VecEnv` wrapper that turns encoded steps into a policy's input vectors.

It stacks frames, carries the RNN hidden states, and packs images as bytes. The work is compiled, so
the native collector does the same without leaving its loop.
"""

from collections.abc import Callable, Mapping

import torch

from fastrl._envs.finite_check import compiled_buffers
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.vec_env import Info, StepBuffers, VecEnv
from fastrl._envs.wrapper_statistics import Statistics
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.extension import core


def with_input_layout(envs: VecEnv, layout: InputLayout) -> VecEnv:
    return envs if layout.is_raw else PolicyInputEnvs(envs, layout)


class PolicyInputEnvs(VecEnv):
    """It runs no network. The forward pass that chooses the actions writes `next_hidden_states`,
    and the step puts those into the next input vectors, or zeros where an episode begins.
    """

    def __init__(self, envs: VecEnv, layout: InputLayout) -> None:
        inputs = StepBuffers.allocate(envs.count, layout.size)
        super().__init__(envs.name, StepBuffers(*inputs[:2], *envs.buffers[2:]))
        self.wrapped, self._layout = envs, layout
        self.packed, self.agents = layout.packed, envs.agents
        self.scorekeeper = envs.scorekeeper
        self._stack = layout.frame_stack.start(layout.frames(envs.buffers.observations))
        self.next_hidden_states = layout.new_hidden_states(envs.count)
        self.compiled = core.PolicyInputs(
            compiled_buffers(envs),
            compiled_buffers(self),
            torch.from_numpy(self._stack),
            layout.frame_stack.differences,
            layout.codec.observations.pixels,
            layout.copied_columns,
            [
                (layout.hidden_states[name].start, torch.from_numpy(array))
                for name, array in self.next_hidden_states.items()
            ],
        )

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.wrapped.reset(seed, one_episode=one_episode)
        self._write_inputs(self.compiled.start)

    def step(self, actions: Array) -> None:
        self.wrapped.step(actions)
        if not self.wrapped.repeats_last_observation:
            self._write_inputs(self.compiled.advance)
            return
        # With no final observation, an episode bootstraps from its input vector before the step.
        ended = self.buffers.terminated | self.buffers.truncated
        before = self.buffers.observations[ended]
        self._write_inputs(self.compiled.advance)
        self.buffers.final_observations[ended] = before

    def finished(self) -> Array:
        return self.wrapped.finished()

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        self.wrapped.keep_final_infos(infos)

    def wrapper_statistics(self) -> Statistics:
        return self.wrapped.wrapper_statistics()

    def _wrapper_state(self) -> dict[str, Array]:
        hidden_state = self.buffers.observations[:, self._layout.hidden_state]
        # Checkpoints store the frame stack as "window", and the hidden state as "memory".
        return {"window": self._stack} | ({"memory": hidden_state} if hidden_state.size else {})

    def state_dict(self) -> dict[str, Array] | None:
        inner = self.wrapped.state_dict()
        return None if inner is None else inner | self._wrapper_state()

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        if any(
            n not in state or state[n].shape != a.shape for n, a in self._wrapper_state().items()
        ):
            raise FastRLError("the stored frame stack or hidden state has another shape")
        self.wrapped.load_state_dict(state)
        self._stack[:] = state["window"]
        first = self._layout.hidden_state.start
        for name, columns in self._layout.hidden_states.items():
            stored = state["memory"][:, columns.start - first : columns.stop - first]
            self.next_hidden_states[name][:] = stored
        self._write_inputs(self.compiled.resume)

    def close(self) -> None:
        self.wrapped.close()

    def _write_inputs(self, write: Callable[[], None]) -> None:
        try:
            write()
        except FastRLError as error:
            raise RunError(f"{self.name}: {error}") from None
