"""Environments as a device sees them. These run on the host, behind pinned buffers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._envs.base import Info, StepBuffers, VecEnv
from fastrl._envs.checked import CheckedEnvs
from fastrl._gpu.device import Gpu
from fastrl._spaces import ActionCodec, Array


class Step(NamedTuple):
    """StepBuffers, on the device."""

    observations: Tensor
    final_observations: Tensor
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor


def _view(block: Tensor, host_block: Tensor, array: Array) -> Tensor:
    """What is to `block` as `array` is to `host_block`."""
    start = array.ctypes.data - host_block.data_ptr()
    dtype = torch.from_numpy(array).dtype
    return block[start : start + array.nbytes].view(dtype).view(array.shape)


class StagedEnvs:
    """A step is one copy in each direction. Subclasses step on the device, but reset as here."""

    def __init__(self, envs: VecEnv, actions: ActionCodec, gpu: Gpu) -> None:
        self._host, self._codec, self._gpu = envs, actions, gpu
        self.checked, self.count, self.packed = CheckedEnvs(envs), envs.count, envs.packed
        shape = envs.buffers.observations.shape
        self._pinned = gpu.host_memory(StepBuffers.nbytes(*shape))
        self._staged = StepBuffers.carve(shape[0], shape[1], self._pinned.numpy())
        self._block = torch.zeros_like(self._pinned, device=gpu.device, pin_memory=False)
        self.latest = Step(*(_view(self._block, self._pinned, array) for array in self._staged))
        self._actions: Tensor | None = None

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        self.checked.reset(seed, one_episode=one_episode)
        self._upload(wait=True)

    def step(self, actions: Tensor) -> Step:
        """`actions` are a policy's samples. The step's tensors last until the next one."""
        if self._actions is None:
            self._actions = (
                self._gpu.host_memory(actions.nbytes).view(actions.dtype).view_as(actions)
            )
        # This waits for the stream, and so for the last upload, whose memory is then free.
        self._gpu.download(actions, self._actions)
        self.checked.step(self._codec.decode(self._actions.numpy()))
        self._upload(wait=False)
        return self.latest

    def keep_final_infos(self, infos: list[Info] | None) -> None:
        self._host.keep_final_infos(infos)

    def state(self) -> dict[str, Array] | None:
        return self._host.state()

    def restore(self, state: Mapping[str, Array]) -> None:
        self._host.restore(state)
        self._upload(wait=True)

    def explain(self, step: int, found: tuple[int, str, float]) -> Exception:
        """The error for a value that is not finite, `step` steps after the reset."""
        self.checked.steps = step
        return self.checked.fault(found)

    def _upload(self, *, wait: bool) -> None:
        for staged, array in zip(self._staged, self._host.buffers, strict=True):
            np.copyto(staged, array)
        self._block.copy_(self._pinned, non_blocking=not wait)
