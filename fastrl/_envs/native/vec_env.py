"""Instances of a native environment, in arrays that the core steps in place."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastrl._envs.finite_check import compiled_buffers
from fastrl._envs.native.registry import NativeTask
from fastrl._envs.native.state import describe_native, restore_state, save_state
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core
from fastrl._utils.resources import require_memory
from fastrl._utils.seeding import Words, seed_sequence_words

_SEED_WORDS = 4
# An allowance for the actions, and for the temporary lists and seeds of a reset.
WORKING_BYTES_PER_ENV = 256


def native_bytes(task: NativeTask, count: int) -> int:
    (size,) = task.spaces()[0].shape or ()
    per_env = 8 * task.descriptor.record_words + WORKING_BYTES_PER_ENV
    return StepBuffers.nbytes(count, size) + count * per_env


def _seed(envs: core.Envs, indices: Sequence[int], words: Array) -> None:
    envs.seed(indices, torch.tensor(words.view(np.int64).reshape(-1, _SEED_WORDS)))


def seed_from_entropy(envs: core.Envs, count: int) -> None:
    """Instances that never get a seed differ from run to run, as Gymnasium's do."""
    _seed(envs, range(count), np.frombuffer(os.urandom(8 * _SEED_WORDS * count), np.uint64))


def seed_instances(envs: core.Envs, indices: Sequence[int], seeds: Sequence[int | None]) -> None:
    """Seeds generators as Gymnasium does. An instance whose entry of `seeds` is None is left."""
    seeded = [index for index in indices if seeds[index] is not None]
    words = np.empty((len(seeded), _SEED_WORDS), np.uint64)
    for row, index in enumerate(seeded):
        words[row] = np.random.SeedSequence(seeds[index]).generate_state(_SEED_WORDS, np.uint64)
    _seed(envs, seeded, words)


class NativeEnvs(VecEnv):
    def __init__(self, task: NativeTask, count: int, threads: int) -> None:
        require_memory(native_bytes(task, count), f"{count:,} instances of {task.name}")
        observation_space, action_space = task.spaces()
        super().__init__(task.name, StepBuffers.allocate(count, *observation_space.shape or ()))
        self.task = task
        self.records = np.zeros((count, task.descriptor.record_words), np.int64)
        """The whole state of each instance."""
        self.has_begun = False
        self._actions = np.zeros((count, *(action_space.shape or ())))
        self.compiled = core.Envs(
            task.descriptor.id,
            list(task.values.values()),
            task.max_episode_steps or 0,
            torch.from_numpy(self.records),
            torch.from_numpy(self._actions.reshape(count, -1)),
            compiled_buffers(self),
            threads,
        )
        seed_from_entropy(self.compiled, count)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.restart(range(self.count), range(seed, seed + self.count), {})
        self.buffers.clear_outcomes()

    def reset_each(self, seeds: Words) -> None:
        """Resets every instance with a seed of its own."""
        _seed(self.compiled, range(self.count), seed_sequence_words(seeds))
        self.compiled.reset(range(self.count), self.task.reset_values({}))
        self.has_begun = True
        self.buffers.clear_outcomes()

    def restart(
        self, indices: Sequence[int], seeds: Sequence[int | None], options: Mapping[str, Any]
    ) -> None:
        """Resets some instances. `seeds` has an entry for each, or None to keep its generator."""
        values = self.task.reset_values(options)
        seed_instances(self.compiled, indices, seeds)
        self.compiled.reset(indices, values)
        self.has_begun = True

    def step(self, actions: Any, autoreset: str = "SameStep") -> None:
        """Raises, and changes nothing, unless every action is in the space."""
        self._actions[:] = self._as_batch(actions)
        self.compiled.step(autoreset)

    def state_dict(self) -> dict[str, Array]:
        saved = save_state(describe_native(self.task), self.records, self.buffers.observations)
        return {"state": np.frombuffer(bytearray(saved), np.uint8)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self.restore_bytes(state["state"].tobytes())
        self.buffers.clear_outcomes()

    def restore_bytes(self, state: bytes) -> None:
        restore_state(describe_native(self.task), self.records, self.buffers.observations, state)
        self.has_begun = True

    def _as_batch(self, actions: Any) -> Array:
        batch = _numbers(actions)
        if batch is not None and batch.shape == self._actions.shape:
            return batch
        wanted = f"{self.name} takes actions of shape {self._actions.shape}"
        try:
            given = len(actions)
        except TypeError:
            raise FastRLError(f"environment 0 has no action of its own: {wanted}") from None
        for index, action in zip(range(self.count), actions, strict=False):
            if (one := _numbers(action)) is None:
                raise FastRLError(f"environment {index}: the action {action!r} is not numeric")
            if one.shape != self._actions.shape[1:]:
                raise FastRLError(
                    f"environment {index}: the action has shape {one.shape}, but {wanted}"
                )
        if given < self.count:
            raise FastRLError(f"environment {given} has no action: got {given}, but {wanted}")
        if given > self.count:
            raise FastRLError(f"there is no environment {self.count}: got {given}, but {wanted}")
        raise FastRLError(f"{wanted}, not a {type(actions).__name__} of objects")


def _numbers(value: Any) -> Array | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None
