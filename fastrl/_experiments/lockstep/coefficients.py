"""Which agents can share launches, and the coefficients in which they may still differ."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import Function, Linear
from fastrl._models.fast_paths import Obstacle
from fastrl._training.internals import AgentInternals
from fastrl.ops._advantages import ADVANTAGE_KERNELS
from fastrl.ops._device import Gpu
from fastrl.ops._moments import REFRESH_SCALING, UPDATE_MOMENTS
from fastrl.ops._rollout import SUMMARIZE

Column = NDArray[np.float64]
"""One number for each member."""

# The kernels read each of these from the member's own row. The value stands for `None`.
_WITHOUT_A_VALUE = {
    **dict.fromkeys(("learning_rate", "gamma", "gae_lambda", "clip_range", "vf_coef"), math.nan),
    **dict.fromkeys(("ent_coef", "bounds_loss_coef", "weight_decay", "reward_shift"), math.nan),
    **dict.fromkeys(("reward_scale", "critic_learning_rate", "critic_max_grad_norm"), math.nan),
    **dict.fromkeys(("max_grad_norm", "target_kl", "reward_clip"), math.inf),
    "clip_range_vf": 0.0,
    "desired_kl": -1.0,
}
# Whether one of these is set decides which tensors there are.
_ALL_OR_NONE = (
    *("clip_range_vf", "desired_kl", "bounds_loss_coef"),
    *("critic_learning_rate", "critic_max_grad_norm"),
)
_MAY_DIFFER = (*_WITHOUT_A_VALUE, "seed", "log_std_init")


def launch_key(settings: Mapping[str, Any]) -> Hashable:
    """Agents whose parsed settings have equal keys can share their launches."""
    same = tuple((n, repr(value)) for n, value in settings.items() if n not in _MAY_DIFFER)
    return same, tuple(settings.get(name) in (None, 0) for name in _ALL_OR_NONE)


def lockstep_obstacle(agent: AgentInternals, gpu: Gpu) -> Obstacle | None:
    """What keeps agents like this one from sharing the launches of their GPU."""
    s, backend = agent.settings, agent.backend
    collectors = agent.trainer.collectors(agent.require_env_factory())
    for obstacle in (backend.network_obstacle, backend.update_obstacle, *collectors.obstacles):
        if obstacle is not None:
            return obstacle
    assert isinstance(s, PPOSettings)
    if backend.comm.size > 1:
        return Obstacle("MPI", "the ranks train each member together")
    for name in ("batch_episodes", "total_episodes", "warmup_episodes"):
        if getattr(s, name):
            return Obstacle(name, "each member would take its own number of steps")
    if s.baseline == "linear":
        return Obstacle("baseline=linear", "the host solves for it")
    if s.baseline_fit == "both":
        return Obstacle("baseline_fit=both", "it keeps an earlier rollout")
    if s.recompute_advantage:
        return Obstacle("recompute_advantage", "the shared update runs all its epochs at once")
    kernels = (*ADVANTAGE_KERNELS, UPDATE_MOMENTS, REFRESH_SCALING, SUMMARIZE)
    if not all(kernel.is_available(gpu) for kernel in kernels):
        return Obstacle(f"device={gpu.device}", "a kernel failed its check there")
    return None


class Coefficients:
    """Evaluates the members' schedules all at once. Only a function costs a call for each."""

    def __init__(self, settings: Sequence[PPOSettings]) -> None:
        self._lines = {name: np.zeros((3, len(settings))) for name in _WITHOUT_A_VALUE}
        """The start, the rise and the end of each linear schedule, or of each constant."""
        self._functions: dict[tuple[str, int], Function] = {}
        for member, own in enumerate(settings):
            self.set(member, own)

    def set(self, member: int, settings: PPOSettings) -> None:
        for name, instead in _WITHOUT_A_VALUE.items():
            value = getattr(settings, name)
            self._functions.pop((name, member), None)
            if isinstance(value, Function):
                self._functions[name, member] = value
            elif isinstance(value, Linear):
                self._lines[name][:, member] = value.start, value.end - value.start, value.end
            else:
                value = instead if value is None else value
                self._lines[name][:, member] = value, 0, value

    def at(self, progress: float) -> dict[str, Column]:
        values = {
            name: end.copy() if progress >= 1 else start + rise * progress
            for name, (start, rise, end) in self._lines.items()
        }
        for (name, member), function in self._functions.items():
            values[name][member] = function(progress)
        return values


class Table:
    """A float64 tensor of [members, columns] on the device, which the host rewrites."""

    def __init__(self, gpu: Gpu, members: int, columns: int) -> None:
        self._pinned = gpu.host_memory(8 * members * columns).view(torch.float64).view(members, -1)
        self.tensor = torch.zeros((members, columns), dtype=torch.float64, device=gpu.device)

    def write(self, columns: Sequence[Any]) -> None:
        """Any further columns become zero. The host must wait for the device between two calls."""
        for index, column in enumerate(columns):
            self._pinned.numpy()[:, index] = column
        self.tensor.copy_(self._pinned, non_blocking=True)
