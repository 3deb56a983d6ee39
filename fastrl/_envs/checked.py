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
        self.steps = 0

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.steps = 0
        self._envs.reset(seed, one_episode=one_episode)
        self._check()

    def step(self, actions: Array) -> None:
        self.steps += 1
        self._envs.step(actions)
        self._check()

    def fault(self, found: tuple[int, str, float]) -> RunError:
        index, field, value = found
        when = f"step {self.steps}" if self.steps else "reset"
        return RunError(
            f"{self._envs.name}, environment {index}, {when}: the {field} holds"
            f" {str(value).replace('nan', 'NaN')}, which is not a finite float32"
        )

    def _check(self) -> None:
        if (found := self.compiled.not_finite()) is not None:
            raise self.fault(found)
