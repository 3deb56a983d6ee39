"""Binds a `VecEnv`'s buffers to the compiled core, and checks that every step is finite."""

from typing import Any

import torch

from fastrl._envs.vec_env import VecEnv
from fastrl._utils.errors import RunError
from fastrl._utils.extension import core


def compiled_buffers(envs: VecEnv) -> core.EnvBuffers:
    arguments: list[Any] = [*map(torch.from_numpy, envs.buffers), envs.packed]
    return core.EnvBuffers(*arguments)


class FiniteCheckedEnvs:
    """Stops NaN and infinities before they reach a rollout, a normaliser or a network."""

    def __init__(self, envs: VecEnv) -> None:
        self.envs, self.buffers = envs, envs.buffers
        self.observations, self.compiled = torch.from_numpy(envs.buffers[0]), compiled_buffers(envs)
        self.steps = 0

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.steps = 0
        self.envs.reset(seed, one_episode=one_episode)
        self._check()

    def step(self, actions: Any) -> None:
        self.steps += 1
        self.envs.step(actions)
        self._check()

    def fault(self, found: tuple[int, str, float]) -> RunError:
        row, field, value = found
        index, agent_index = divmod(row, self.envs.agents)
        agent = f", agent {agent_index}" if self.envs.agents > 1 else ""
        when = f"step {self.steps}" if self.steps else "reset"
        return RunError(
            f"{self.envs.name}, environment {index}{agent}, {when}: the {field} holds"
            f" {str(value).replace('nan', 'NaN')}, which is not a finite float32"
        )

    def _check(self) -> None:
        if (found := self.compiled.not_finite()) is not None:
            raise self.fault(found)
