"""Instances of a `CompiledEnv`, in arrays that the core steps through the compiled function."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from gymnasium import spaces

from fastrl._envs.compiled.conversion import as_numbers, as_observation
from fastrl._envs.compiled.entry import STEP, Entry
from fastrl._envs.compiled.errors import run_error
from fastrl._envs.compiled.layout import HEADER_WORDS, LIMIT_WORD, STEPS_WORD, WORD, generator_of
from fastrl._envs.compiled.task import CompiledTask
from fastrl._envs.finite_check import compiled_buffers
from fastrl._envs.native.state import restore_state, save_state
from fastrl._envs.native.vec_env import WORKING_BYTES_PER_ENV, seed_from_entropy, seed_instances
from fastrl._envs.spaces import ActionCodec, Array
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.trees import pick, take
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError, RunError
from fastrl._utils.extension import core
from fastrl._utils.resources import require_memory


def compiled_bytes(task: CompiledTask, count: int, size: int) -> int:
    # The core keeps a second copy of each record, from before the latest step.
    per_env = 2 * WORD * (HEADER_WORDS + task.layout.state_words) + WORKING_BYTES_PER_ENV
    return StepBuffers.nbytes(count, size) + count * per_env


class CompiledEnvs(VecEnv):
    """With `raw`, the observations keep their own dtypes, and `entry.decode` reads them."""

    def __init__(
        self, task: CompiledTask, count: int, threads: int, codec: StepCodec, *, raw: bool = False
    ) -> None:
        from fastrl._envs.compiled.jit.program import Program

        self.task, self.codec, self.entry = task, codec, Entry(codec, raw=raw)
        size = self.entry.row_size
        require_memory(compiled_bytes(task, count, size), f"{count:,} instances of {task.name}")
        super().__init__(task.name, StepBuffers.allocate(count, size))
        self.program = Program(task.trial, task.layout, self.entry, codec.spaces[0])
        self.action_codec = actions = ActionCodec(codec.spaces[1])
        self.has_begun = False

        state, self._shared = task.memory
        self._shared[LIMIT_WORD] = task.max_episode_steps or 0
        self.records = np.zeros((count, HEADER_WORDS + len(state)), np.int64)
        """The whole state of each instance, with its generator."""
        self.records[:, HEADER_WORDS:] = state
        bounds = [(0.0, classes - 1.0) for classes in actions.segments]
        if actions.dims:
            bounds += zip(actions.low.tolist(), actions.high.tolist(), strict=True)
        self._actions = np.zeros((count, len(bounds)))
        self._failures = np.zeros(count, np.int64)
        self.compiled = core.Envs(
            self.program.address,
            torch.from_numpy(self._shared),
            actions.logits if isinstance(actions.space, spaces.Discrete) else 0,
            bounds,
            task.max_episode_steps or 0,
            torch.from_numpy(self.records),
            torch.from_numpy(self._actions),
            torch.from_numpy(self._failures),
            compiled_buffers(self),
            threads,
        )
        seed_from_entropy(self.compiled, count)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.restart(range(self.count), range(seed, seed + self.count), {})
        self.buffers.clear_outcomes()

    def restart(
        self, indices: Sequence[int], seeds: Sequence[int | None], options: Mapping[str, Any]
    ) -> None:
        """Resets some instances. `seeds` has an entry for each, or None to keep its generator."""
        if options:
            raise FastRLError(f"{self.name} has no reset option {', '.join(map(repr, options))}")
        self._failures[:] = 0
        seed_instances(self.compiled, indices, seeds)
        self.compiled.reset(indices, [])
        self.raise_any_failure()
        self.has_begun = True

    def step(self, actions: Any, autoreset: str = "SameStep") -> None:
        codec = self.action_codec
        for path, (_, is_discrete, entries) in codec.leaves.items():
            values = np.reshape(pick(actions, path, "the actions"), (self.count, -1))
            if is_discrete:
                self._actions[:, entries] = values - codec.first_classes[entries]
            else:
                self._actions[:, len(codec.segments) :][:, entries] = values
        self.compiled.step(autoreset)
        self.raise_any_failure()

    def raise_any_failure(self) -> None:
        """Raises if the user's code did, in any instance."""
        if np.count_nonzero(self._failures):
            self.has_begun = False
            self._explain(int(np.flatnonzero(self._failures)[0]))

    def _explain(self, index: int) -> NoReturn:
        """Compiled code has no traceback, so the interpreter repeats the call that failed."""
        is_step = self._failures[index] == STEP
        where = f"{self.name}, environment {index}, {'step' if is_step else 'reset'}"
        try:
            # The user's own Numba functions check no index when the interpreter calls them.
            if not self.program.fingerprint.calls_jitted_code:
                with np.errstate(all="ignore"):
                    self._repeat(index)
                # A NumPy scalar only warns of what is an error for a compiled one.
                with np.errstate(divide="raise", invalid="raise", over="raise"):
                    self._repeat(index)
            self._repeat_compiled(index)
        except Exception as error:
            raise run_error(where, error) from error
        raise RunError(f"{where}: the compiled code failed, but does not when it is repeated")

    def _repeat(self, index: int) -> None:
        env, codec = self.task.copy_of_sample(), self.codec
        self.task.layout.unpack(self.records[index], env)
        terminated = False
        if self._failures[index] == STEP:
            samples = self._actions[index : index + 1]
            is_discrete = isinstance(codec.spaces[1], spaces.Discrete)
            action = self.action_codec.decode(samples[:, 0] if is_discrete else samples)
            terminated = env.step(take(action, 0))[2]
        else:
            env.reset()
        if "state" in self.entry.methods and codec.states is not None and not terminated:
            as_observation(env.state(), codec.states.space)  # type: ignore[attr-defined]
        if "action_masks" in self.entry.methods and not terminated:
            mask = env.action_masks()  # type: ignore[attr-defined]
            as_numbers(mask, (codec.masks.size,), np.dtype(np.float64), "the action mask")

    def _repeat_compiled(self, index: int) -> None:
        record, outcome = self.records[index].copy(), np.zeros(2)
        bits = generator_of(record).bit_generator
        row, action = self.buffers.observations[index].copy(), self._actions[index]
        record[STEPS_WORD] -= self._failures[index] == STEP  # The core has counted the step.
        self.program.raise_from_compiled_code(
            int(self._failures[index]),
            record.ctypes.data + WORD * HEADER_WORDS,
            self._shared.ctypes.data,
            bits.ctypes.bit_generator.value,
            *(array.ctypes.data for array in (action, row, outcome)),
        )

    def _description(self) -> dict[str, Any]:
        return self.task.description | {"row_size": self.entry.row_size}

    def state_dict(self) -> dict[str, Array]:
        saved = save_state(self._description(), self.records, self.buffers.observations)
        return {"state": np.frombuffer(bytearray(saved), np.uint8)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self.restore_bytes(state["state"].tobytes())
        self.buffers.clear_outcomes()

    def restore_bytes(self, state: bytes) -> None:
        restore_state(self._description(), self.records, self.buffers.observations, state)
        self._failures[:] = 0
        self.has_begun = True
