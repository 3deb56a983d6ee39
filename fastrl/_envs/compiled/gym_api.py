"""A batch of a `CompiledEnv` behind Gymnasium's `VectorEnv` interface."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from fastrl._envs.compiled.check import open_checked
from fastrl._envs.compiled.conversion import checked_actions
from fastrl._envs.compiled.task import CompiledTask
from fastrl._envs.native.gym_api import NativeVectorEnv
from fastrl._envs.probe import Probe
from fastrl._envs.spaces import Array
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._envs.spaces.trees import Path, assemble, label, pick
from fastrl._envs.vec_env import Info


class CompiledVectorEnv(NativeVectorEnv):
    """What `fastrl.envs.make` returns for a `CompiledEnv`. It has the methods of its base class.

    If the environment has action masks, `action_masks()` returns one for each instance.
    """

    def __init__(
        self, spec: Any, task: CompiledTask, count: int, mode: AutoresetMode, threads: int
    ) -> None:
        super().__init__(spec, task, count, mode, threads)
        self.task = task

    def _open(self, task: CompiledTask, count: int, threads: int) -> Any:
        masks = Probe(task.name, task.trial, task.spaces(), 0).has_masks()
        codec = StepCodec(task.spaces(), TaskSpec(masks=masks))
        return open_checked(task, count, threads, codec, raw=True)

    def _decoded(self, rows: Array) -> Any:
        return self._envs.entry.decode(rows)

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        leaves = self._envs.action_codec.leaves

        def of_leaf(path: Path) -> Array:
            space, batch = leaves[path].space, pick(actions, path, "the actions")
            shape = (self.num_envs, *space.shape)
            return checked_actions(batch, space, shape, label("the batch of actions", path))

        return super().step(assemble(self.single_action_space, of_leaf))

    @property
    def action_masks(self) -> Any:
        # It is a property, so that `hasattr` says whether there are masks.
        if not self._envs.codec.task_spec.masks:
            raise AttributeError(f"{self.task.name} has no action masks")
        return lambda: self._envs.buffers.observations[:, self._envs.entry.mask] != np.float32(0)
