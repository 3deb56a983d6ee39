"""Environments as the compiled core sees them, checked after every step."""

import torch

from fastrl._compiled import core
from fastrl._envs.base import VecEnv
from fastrl._errors import RunError
from fastrl._spaces import Array


class CheckedEnvs:
    """Stops NaN and infinities before they reach a rollout, a normaliser or a network."""

    def __init__(self, envs: VecEnv) -> None:
        self._envs, self.buffers = envs, envs.buffers
        tensors = [torch.from_numpy(array) for array in envs.buffers]
        self.observations = tensors[0]
        self.compiled = core.EnvBuffers(*tensors)
        self._steps = 0

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self._steps = 0
        self._envs.reset(seed, one_episode=one_episode)
        self._check()

    def step(self, actions: Array) -> None:
        self._steps += 1
        self._envs.step(actions)
        self._check()

    def _check(self) -> None:
        if (found := self.compiled.not_finite()) is not None:
            index, field, value = found
            when = f"step {self._steps}" if self._steps else "reset"
            raise RunError(
                f"{self._envs.name}, environment {index}, {when}: the {field} holds"
                f" {str(value).replace('nan', 'NaN')}, which is not a finite float32"
            )
