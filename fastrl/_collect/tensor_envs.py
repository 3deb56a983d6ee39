"""Steps a vector environment whose tensors are on the training GPU, without leaving that GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from fastrl._collect.device_envs import HostToDeviceEnvs, Step, action_bounds
from fastrl._envs.gym.infos import as_batch, final_observations_in, with_leaves
from fastrl._envs.gym.vector import GymVectorAdapter
from fastrl._envs.spaces import ActionCodec, ObservationCodec, Space
from fastrl._envs.spaces.observations import Leaf
from fastrl._envs.spaces.trees import Path, assemble, label, pick
from fastrl._envs.step_writer import end_flag
from fastrl._utils.errors import FastRLError, RunError
from fastrl.ops._device import Gpu
from fastrl.ops._library import dense

_FLAGS = ("terminated", "truncated")


def _dtype_of(space: Space) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, space.dtype)).dtype


def action_decoder(codec: ActionCodec, device: torch.device) -> Callable[[Tensor], Any]:
    """Returns a function that does on the device what `ActionCodec.decode` does on the host."""
    space, classes = codec.space, len(codec.segments)
    dtypes = {path: _dtype_of(leaf.space) for path, leaf in codec.leaves.items()}
    if isinstance(space, spaces.Discrete):
        first = int(space.start)
        return lambda samples: (samples + first).to(dtypes[()])
    first_classes = torch.tensor(codec.first_classes, device=device)
    if codec.dims:
        low, high = action_bounds(codec, device)
        has_integers = codec.is_integer.any()
        is_integer = torch.tensor(codec.is_integer, device=device)

    def decode(samples: Tensor) -> Any:
        if codec.dims:
            values = samples[:, classes:].to(low.dtype).clamp(low, high)
            if has_integers:
                values = values.round().where(is_integer, values)

        def of_leaf(path: Path) -> Tensor:
            leaf = codec.leaves[path]
            if leaf.is_discrete:
                entries = samples[:, leaf.entries].long() + first_classes[leaf.entries]
            else:
                entries = values[:, leaf.entries]
            return entries.to(dtypes[path]).reshape(-1, *(leaf.space.shape or ()))

        return assemble(space, of_leaf)

    return decode


class _Encoder:
    """Does on the device what an `ObservationCodec` does on the host.

    A class outside its space is encoded as NaN, so that the recorder reports it.
    """

    def __init__(self, codec: ObservationCodec, root: str, device: torch.device) -> None:
        self._leaves, self._root, self._device = codec.leaves, root, device
        self._classes = {
            leaf.path: [
                torch.arange(int(first), int(first + count), device=device)
                for first, count in zip(*leaf.classes, strict=True)
            ]
            for leaf in codec.leaves
            if leaf.classes
        }

    def parts(self, batch: Any, count: int) -> list[Tensor]:
        """Returns the columns of each leaf. They may share the environment's memory."""
        return [
            self._encode(leaf, pick(batch, leaf.path, self._root), count) for leaf in self._leaves
        ]

    def _encode(self, leaf: Leaf, given: Any, count: int) -> Tensor:
        values, shape = _as_tensor(given, self._device), (count, *leaf.shape)
        if values.shape != shape or values.is_complex():
            name = label(self._root, leaf.path) if leaf.path else "it"
            raise FastRLError(
                f"{name} is {values.dtype} of shape {tuple(values.shape)}, but the space asks for"
                f" numbers of shape {shape}"
            )
        values = values.reshape(count, -1)
        if not leaf.classes:
            return values.float()
        parts = []
        for entry, classes in enumerate(self._classes[leaf.path]):
            one_hot = values[:, entry, None] == classes
            parts.append(one_hot.float().where(one_hot.any(1, keepdim=True), torch.nan))
        return _joined(parts)


def _joined(parts: list[Tensor]) -> Tensor:
    return dense(parts[0]) if len(parts) == 1 else torch.cat(parts, 1)


def _as_tensor(values: Any, device: torch.device) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to(device)
    return torch.tensor(np.asarray(values), device=device)


class TensorEnvs(HostToDeviceEnvs):
    """A user's vector environment or batched simulator, which may take and return tensors.

    Its reset shows where those tensors are. Unless that is this GPU, it is stepped through the
    host.
    """

    _host: GymVectorAdapter

    def __init__(
        self, envs: GymVectorAdapter, actions: ActionCodec, gpu: Gpu, *, explores: bool
    ) -> None:
        """With `explores`, the actions arrive scaled to their bounds, and the exploration's kernel
        reads the flags in `latest`.
        """
        super().__init__(envs, ActionCodec(actions.space) if explores else actions, gpu)
        codec, device = envs.codec, gpu.device
        self._decode, self._explores = action_decoder(actions, device), explores
        self._observations = _Encoder(codec.observations, "the observation", device)
        self._states = codec.states and _Encoder(codec.states, "the privileged state", device)
        self._is_here = self._has_had_finals = False
        self._running = self._all = torch.ones(envs.count, dtype=torch.bool, device=device)
        self._rows = self.latest.observations
        self._rows_before = torch.zeros_like(self._rows)
        self._wrong_flags = torch.zeros((len(_FLAGS), envs.count), device=device)
        """Holds any value but 0 and 1 that an instance has given as a flag."""

    def reset(self, seed: int, *, one_episode: bool = False) -> None:
        super().reset(seed, one_episode=one_episode)
        host = self._host
        # The host must see each step's flags to reset instances, or to leave episodes out.
        needs_host = host.mode is AutoresetMode.DISABLED or host.partial_episodes is not None
        self._is_here = not needs_host and host.tensor_device == self.gpu.device
        self._running, self._rows = self._all, self.latest.observations
        self._wrong_flags.zero_()

    def step(self, actions: Tensor) -> Step:
        if not self._is_here:
            return super().step(actions)
        host, valid = self._host, self._running
        if host.mode is AutoresetMode.SAME_STEP:
            self._rows_before.copy_(self._rows)  # The step may overwrite its earlier tensors.
        observations, rewards, *flags, info = host.env.step(self._decode(actions))
        info = as_batch(info)
        host.notice_mode(info)
        self._rows = rows = self._encode("observations", observations, self.count)
        rewards = self._column("rewards", rewards).double()
        (terminated, truncated), rewards = self._read_flags(flags, rewards)
        if host.mode is AutoresetMode.NEXT_STEP:
            finals, self._running = rows, ~((terminated | truncated) & valid)
        else:
            finals = self._finals(info)
        if host.keeps_infos:
            host.note_final_infos(self.gpu.read((terminated | truncated) & valid), info)
        if self._explores:
            self.latest.terminated.copy_(terminated)
            self.latest.truncated.copy_(truncated)
        return Step(rows, finals, rewards, terminated, truncated, valid)

    def note_truncations(self) -> None:
        resets_in_step = self._host.mode is AutoresetMode.SAME_STEP
        if self._is_here and resets_in_step and not self._has_had_finals:
            self._host.warn_of_missing_finals()

    def explain(self, step: int, found: tuple[int, str, float]) -> Exception:
        index = found[0]
        for name, value in zip(_FLAGS, self.gpu.read(self._wrong_flags)[:, index], strict=True):
            try:
                end_flag(name, float(value))
            except FastRLError as error:
                return RunError(f"{self._host.name}, environment {index}, step {step}: {error}")
        return super().explain(step, found)

    def _read_flags(self, given: list[Any], rewards: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns the flags as booleans, and the rewards with NaN wherever a flag is wrong.

        The recorder finds that NaN, so the host need not wait here to check the flags.
        """
        flags = []
        for name, values, wrong in zip(_FLAGS, given, self._wrong_flags, strict=True):
            is_tensor = isinstance(values, Tensor)
            column = self._column(name, values if is_tensor else self._host.flags(name, values))
            if column.is_floating_point():
                is_flag = (column == 0) | (column == 1)
                wrong.copy_(wrong.where(is_flag, column))
                rewards = rewards.where(is_flag, torch.nan)
            flags.append(column.bool())
        return flags, rewards

    def _finals(self, info: Any) -> Tensor:
        given = final_observations_in(info)
        if given is None:
            return self._rows_before
        self._has_had_finals = True
        is_one_each = isinstance(given, list | tuple) or getattr(given, "dtype", None) == "O"
        if not is_one_each:
            return self._encode("final_obs", given, self.count)
        # Gymnasium gives an entry for each environment that ended.
        finals = self._rows_before.clone()
        for index, observation in enumerate(given):
            if observation is not None:
                batch = with_leaves(observation, lambda x: _as_tensor(x, self.gpu.device)[None])
                finals[index] = self._encode("final_obs", batch, 1)[0]
        return finals

    def _encode(self, field: str, observations: Any, count: int) -> Tensor:
        try:
            parts = self._observations.parts(observations, count)
            if self._states:
                states = pick(
                    observations, (self._host.codec.task_spec.state_key,), "the observation"
                )
                parts += self._states.parts(states, count)
        except (FastRLError, TypeError) as error:
            raise RunError(f"{self._host.name}, {field}: {error}") from None
        return _joined(parts)

    def _column(self, field: str, values: Any) -> Tensor:
        try:
            return _as_tensor(values, self.gpu.device).reshape(self.count).contiguous()
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f"{field} must be {self.count} numbers: {error}"
            raise RunError(f"{self._host.name}: {problem}") from None
