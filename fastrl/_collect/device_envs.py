"""Environments that step on the host, as the GPU's collector sees them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._envs.finite_check import FiniteCheckedEnvs
from fastrl._envs.spaces import ActionCodec, Array
from fastrl._envs.vec_env import Info, StepBuffers, VecEnv
from fastrl.ops._device import Gpu, read


def action_bounds(codec: ActionCodec, device: torch.device) -> Tensor:
    """The lower and upper bounds of continuous actions, as [2, A] in the space's dtype."""
    return torch.tensor(np.stack([codec.low, codec.high]), device=device)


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
        self.next_hidden_states = {
            name: torch.zeros(array.shape, dtype=torch.float32, device=gpu.device)
            for name, array in envs.next_hidden_states.items()
        }
        """The device's copies of the host's. The collector writes them before each step."""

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
        for name, state in self.next_hidden_states.items():
            self._host.next_hidden_states[name][:] = read(state)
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

    def note_truncations(self) -> None:
        """The collector calls this when it has read that a time limit truncated some episode."""

    def explain(self, step: int, found: tuple[int, str, float]) -> Exception:
        """Returns the error for a value that was not finite, `step` steps after the reset."""
        self.checked.steps = step
        return self.checked.fault(found)

    def _upload(self, *, wait: bool) -> None:
        for staged, array in zip(self._staged, self._host.buffers, strict=True):
            np.copyto(staged, array)
        self._block.copy_(self._pinned, non_blocking=not wait)
