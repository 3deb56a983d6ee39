"""A caller's VectorEnv that may take and return tensors on the agent's own device."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from fastrl._envs.adapter import AdaptedEnvs
from fastrl._envs.staged import StagedEnvs, Step
from fastrl._envs.tensor_spaces import action_decoder, encode_observations
from fastrl._errors import FastRLError, RunError
from fastrl._gpu.device import Gpu
from fastrl._spaces import ActionCodec


class TensorEnvs(StagedEnvs):
    """Its reset shows where its tensors are. If that is not here, it is staged as any other."""

    _host: AdaptedEnvs

    def __init__(self, envs: AdaptedEnvs, actions: ActionCodec, gpu: Gpu) -> None:
        super().__init__(envs, actions, gpu)
        self._decode = action_decoder(actions, gpu.device)
        self._is_here = self._lacked_finals = False
        self._running = self._all = torch.ones(envs.count, dtype=torch.bool, device=gpu.device)
        # The recorder reports these, should a time limit need an observation that did not come.
        self._no_finals = torch.full_like(self.latest.observations, torch.nan)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        super().reset(seed, one_episode=one_episode)
        # Without autoreset, the host must see each step's flags.
        resets_itself = self._host.mode is not AutoresetMode.DISABLED
        self._is_here = resets_itself and self._host.tensor_device == self._gpu.device
        self._running, self._lacked_finals = self._all, False

    def step(self, actions: Tensor) -> Step:
        if not self._is_here:
            return super().step(actions)
        host = self._host
        observations, rewards, terminated, truncated, info = host.env.step(self._decode(actions))
        rows, valid = self._rows("observations", observations), self._running
        terminated = self._column("terminated", terminated, torch.bool)
        truncated = self._column("truncated", truncated, torch.bool)
        if host.mode is AutoresetMode.NEXT_STEP:
            finals, self._running = rows, ~((terminated | truncated) & valid)
        else:
            finals = self._finals(info.get("final_obs"))
        if host.keeps_infos:
            host.note_final_infos(self._gpu.read((terminated | truncated) & valid), info)
        rewards = self._column("rewards", rewards, torch.float64)
        return Step(rows, finals, rewards, terminated, truncated, valid)

    def explain(self, step: int, found: tuple[int, str, float]) -> Exception:
        error = super().explain(step, found)
        if self._lacked_finals and found[1] == "observation":
            return RunError(f'{error}; or a time limit cut it, and info["final_obs"] is missing')
        return error

    def _finals(self, given: Any) -> Tensor:
        if given is None:
            self._lacked_finals = True
            return self._no_finals
        if isinstance(given, Tensor):
            return self._rows("final_obs", given)
        finals = self._no_finals.clone()  # Gymnasium's own form: an entry for each that ended.
        for index, observation in enumerate(given):
            if observation is not None:
                finals[index] = self._rows("final_obs", self._tensor(observation)[None], 1)[0]
        return finals

    def _tensor(self, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            return values.detach().to(self._gpu.device)
        return torch.tensor(np.asarray(values), device=self._gpu.device)

    def _rows(self, field: str, values: Any, count: int | None = None) -> Tensor:
        try:
            space = self._host.env.single_observation_space
            return encode_observations(space, self._tensor(values), count or self.count)
        except (FastRLError, TypeError) as error:
            raise RunError(f"{self._host.name}, {field}: {error}") from None

    def _column(self, field: str, values: Any, dtype: torch.dtype) -> Tensor:
        try:
            return self._tensor(values).reshape(self.count).to(dtype).contiguous()
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f"{field} must be {self.count} numbers: {error}"
            raise RunError(f"{self._host.name}: {problem}") from None
