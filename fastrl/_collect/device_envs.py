"""Environments for the GPU's collector: those on the host, and those that work in tensors."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from fastrl._envs.finite_check import FiniteCheckedEnvs
from fastrl._envs.gym.vector import GymVectorAdapter
from fastrl._envs.spaces import ActionCodec, Array, Space
from fastrl._envs.vec_env import Info, StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError, RunError
from fastrl.ops._device import Gpu
from fastrl.ops._library import dense


def encode_observations(space: Space, observations: Tensor, count: int) -> Tensor:
    """A value outside a Discrete space is encoded as NaN, so that the recorder reports it."""
    shape = (count, *(space.shape or ()))
    if observations.shape != shape or observations.is_complex():
        raise FastRLError(
            f"it is {observations.dtype} of shape {tuple(observations.shape)}, but the space asks"
            f" for numbers of shape {shape}"
        )
    if not isinstance(space, spaces.Discrete):
        return dense(observations.reshape(count, -1).float())
    classes = torch.arange(int(space.start), int(space.start + space.n), device=observations.device)
    rows = observations[:, None] == classes
    return rows.float().where(rows.any(1, keepdim=True), torch.nan)


def action_bounds(codec: ActionCodec, device: torch.device) -> Tensor:
    """The lower and upper bounds of continuous actions, as [2, A] in the space's dtype."""
    return torch.tensor(np.stack([codec.low, codec.high]), device=device)


def action_decoder(codec: ActionCodec, device: torch.device) -> Callable[[Tensor], Tensor]:
    space = codec.space
    if isinstance(space, spaces.Discrete):
        first = int(space.start)
        dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        return lambda classes: (classes + first).to(dtype)
    low, high = action_bounds(codec, device)
    return lambda actions: actions.clamp(low, high).to(low.dtype).view(-1, *(space.shape or ()))


class Step(NamedTuple):
    """The arrays of `StepBuffers`, as tensors on the device."""

    observations: Tensor
    final_observations: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor


def _view(block: Tensor, host_block: Tensor, array: Array) -> Tensor:
    """Returns the part of the device's `block` that corresponds to `array` in `host_block`."""
    start = array.ctypes.data - host_block.data_ptr()
    dtype = torch.from_numpy(array).dtype
    return block[start : start + array.nbytes].view(dtype).view(array.shape)


class HostToDeviceEnvs:
    """Steps environments on the host, with one copy to the device and one from it for each step.

    Its subclasses step on the device, and use these copies only for a reset.
    """

    def __init__(self, envs: VecEnv, actions: ActionCodec, gpu: Gpu) -> None:
        self._host, self._codec, self.gpu = envs, actions, gpu
        self.checked, self.count, self.packed = FiniteCheckedEnvs(envs), envs.count, envs.packed
        shape = envs.buffers.observations.shape
        self._pinned = gpu.host_memory(StepBuffers.nbytes(*shape))
        self._staged = StepBuffers.allocate(shape[0], shape[1], self._pinned.numpy())
        self._block = torch.zeros_like(self._pinned, device=gpu.device, pin_memory=False)
        self.latest = Step(*(_view(self._block, self._pinned, array) for array in self._staged))
        self._actions: Tensor | None = None

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.checked.reset(seed, one_episode=one_episode)
        self._upload(wait=True)

    def step(self, actions: Tensor) -> Step:
        """Takes the policy's sampled actions. The result is valid until the next step."""
        if self._actions is None:
            self._actions = (
                self.gpu.host_memory(actions.nbytes).view(actions.dtype).view_as(actions)
            )
        # This waits for the stream, and so for the last upload, whose memory is then free.
        self.gpu.download(actions, self._actions)
        self.checked.step(self._codec.decode(self._actions.numpy()))
        self._upload(wait=False)
        return self.latest

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        self._host.keep_final_infos(infos)

    def state_dict(self) -> dict[str, Array] | None:
        return self._host.state_dict()

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self._host.load_state_dict(state)
        self._upload(wait=True)

    def explain(self, step: int, found: tuple[int, str, float]) -> Exception:
        """Returns the error for a value that was not finite, `step` steps after the reset."""
        self.checked.steps = step
        return self.checked.fault(found)

    def _upload(self, *, wait: bool) -> None:
        for staged, array in zip(self._staged, self._host.buffers, strict=True):
            np.copyto(staged, array)
        self._block.copy_(self._pinned, non_blocking=not wait)


class TensorEnvs(HostToDeviceEnvs):
    """A user's vector environment that may take and return tensors.

    Its reset shows where those tensors are. Unless that is this GPU, it is stepped through the
    host.
    """

    _host: GymVectorAdapter

    def __init__(self, envs: GymVectorAdapter, actions: ActionCodec, gpu: Gpu) -> None:
        super().__init__(envs, actions, gpu)
        self._decode = action_decoder(actions, gpu.device)
        self._is_here = self._lacked_finals = False
        self._running = self._all = torch.ones(envs.count, dtype=torch.bool, device=gpu.device)
        # If a truncation needs a final observation that was not given, the recorder finds these
        # NaNs and reports them.
        self._no_finals = torch.full_like(self.latest.observations, torch.nan)

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        super().reset(seed, one_episode=one_episode)
        # Without autoreset, the host must see each step's flags.
        resets_itself = self._host.mode is not AutoresetMode.DISABLED
        self._is_here = resets_itself and self._host.tensor_device == self.gpu.device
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
            host.note_final_infos(self.gpu.read((terminated | truncated) & valid), info)
        rewards = self._column("rewards", rewards, torch.float64)
        return Step(rows, finals, rewards, terminated, truncated, valid)

    def explain(self, step: int, found: tuple[int, str, float]) -> Exception:
        error = super().explain(step, found)
        if self._lacked_finals and found[1] == "observation":
            return RunError(
                f'{error}; or a time limit truncated it, and info["final_obs"] is missing'
            )
        return error

    def _finals(self, given: Any) -> Tensor:
        if given is None:
            self._lacked_finals = True
            return self._no_finals
        if isinstance(given, Tensor):
            return self._rows("final_obs", given)
        # Gymnasium gives an entry for each environment that ended.
        finals = self._no_finals.clone()
        for index, observation in enumerate(given):
            if observation is not None:
                finals[index] = self._rows("final_obs", self._tensor(observation)[None], 1)[0]
        return finals

    def _tensor(self, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            return values.detach().to(self.gpu.device)
        return torch.tensor(np.asarray(values), device=self.gpu.device)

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
