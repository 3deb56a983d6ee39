"""Collecting on a device. Steps only enqueue work; what the host must know, it reads at the end."""

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, Rollout, RolloutBuffer
from fastrl._collect.base import RECENT_EPISODES, Collector, Endings, Experience
from fastrl._collect.device_envs import NativeOnGpu, StagedEnvs, TensorEnvs, runs_on
from fastrl._envs.gym.vector import AdaptedEnvs
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import VecEnv
from fastrl._models.distributions import POLICY_NOT_FINITE, Tensors
from fastrl._models.networks.torch_network import TorchNetwork
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl.ops._device import Gpu
from fastrl.ops._registry import ON_POLICY_KERNELS
from fastrl.ops._rollout import RECORD
from fastrl.ops._sample import SAMPLE

# In the recording kernel's order.
_RECORDED = (
    *("final_observations", "rewards", "terminated", "truncated", "valid"),
    *("episode_returns", "episode_lengths", "faults"),
)


def device_fields(policy: Policy) -> Fields:
    """The host keeps lists of these, whose lengths a device could not know without waiting."""
    return {
        "final_observations": ((policy.input_size,), torch.float32),
        "episode_returns": ((), torch.float64),
        "episode_lengths": ((), torch.int64),
        "faults": ((2,), torch.float32),
    }


def envs_for(gpu: Gpu, envs: VecEnv, policy: Policy, *, strict: bool) -> StagedEnvs:
    """Checks every kernel first, so that `strict` refuses a stand-in before training starts."""
    for kernel in ON_POLICY_KERNELS:
        kernel.serves(gpu, strict=strict)
    if isinstance(envs, NativeEnvs) and runs_on(gpu, envs.task, strict=strict):
        return NativeOnGpu(envs, policy.actions, gpu)
    if isinstance(envs, AdaptedEnvs) and envs.is_plain:
        return TensorEnvs(envs, policy.actions, gpu)
    return StagedEnvs(envs, policy.actions, gpu)


def _first_rows(flags: Tensor, count: int) -> Tensor:
    """`nonzero` would wait for the device, to learn the count."""
    if count in (0, len(flags)):
        return torch.arange(count, device=flags.device)
    return (~flags).byte().argsort(stable=True)[:count]


class DeviceCollector(Collector):
    _source: StagedEnvs

    def __init__(
        self,
        gpu: Gpu,
        policy: Policy,
        envs: StagedEnvs,
        buffer: RolloutBuffer,
        experience: Experience,
        seed: int,
    ) -> None:
        super().__init__(policy, envs, buffer, experience, seed)
        assert isinstance(policy.actor, TorchNetwork)
        self._gpu, self._actor, self._distribution = gpu, policy.actor, policy.distribution
        self._last_observations = torch.zeros_like(envs.latest.observations)
        self._steps_since_reset = 0
        observations = [*buffer["observations"], self._last_observations]
        self._steps = [
            (
                observations[step],
                (buffer["actions"][step], buffer["log_probs"][step]),
                (
                    observations[step + 1],
                    *(buffer[n][step] for n in _RECORDED),
                    *self._running.values(),
                ),
            )
            for step in range(buffer.n_steps)
        ]

    def _begin(self, seed: int | None, *, one_episode: bool = False) -> None:
        self._steps_since_reset = self.experience.vector_steps if seed is None else 0
        if seed is None:
            self._source.checked.steps = self._steps_since_reset
        else:
            self._source.reset(seed, one_episode=one_episode)
        self._last_observations.copy_(self._source.latest.observations)

    def _fill(
        self, first_step: int, earlier_lengths: Tensor | None, *, every_ending: bool
    ) -> tuple[Rollout, Endings]:
        gpu, buffer = self._gpu, self._buffer
        buffer["observations"][0].copy_(self._last_observations)
        buffer["faults"].zero_()
        for step, (observations, sampled, fields) in enumerate(self._steps, first_step):
            self._sample(
                self._actor.evaluate(observations, self._distribution.heads), step, *sampled
            )
            RECORD(gpu, self._source.step(sampled[0]), fields, self._source.packed)

        valid, ended = buffer["valid"].view(-1), buffer["episode_lengths"].view(-1) > 0
        cut = (buffer["truncated"] & ~buffer["terminated"]).view(-1)
        is_sound = buffer["faults"].isfinite().all() & buffer["log_probs"].isfinite().all()
        counts = torch.stack([flags.sum() for flags in (is_sound, valid, cut, ended)])
        numbers = gpu.read(torch.cat([counts.double(), self._latest(ended, RECENT_EPISODES)]))
        sound, rows, cuts, episodes = numbers[:4].astype(np.int64).tolist()
        if not sound:
            raise self._first_fault()
        self._steps_since_reset += buffer.n_steps
        latest = numbers[4:]
        if every_ending and episodes > RECENT_EPISODES:
            latest = gpu.read(self._latest(ended, episodes))
        truncated_rows = _first_rows(cut, cuts)
        finals = buffer["final_observations"].flatten(0, 1)[truncated_rows]
        last = self._last_observations
        rollout = Rollout(
            buffer, _first_rows(valid, rows), last, truncated_rows, finals, earlier_lengths
        )
        return rollout, _endings(episodes, latest)

    def _sample(self, outputs: Tensors, step: int, actions: Tensor, log_probs: Tensor) -> None:
        """The kernel takes one part of an action at a time, each with the CPU's noise for it."""

        def draw(index: int, part: Tensors, *out: Tensor) -> None:
            noise = ((self._noise_key + index) % 2**64, self._first_env, step)
            SAMPLE(self._gpu, part["policy"].contiguous(), part.get("log_std"), noise, *out)

        if not self._distribution.segments:
            draw(0, outputs, actions, log_probs)
            return
        classes, own = torch.empty_like(log_probs, dtype=torch.int64), torch.empty_like(log_probs)
        log_probs.zero_()
        for index, part in enumerate(self._distribution.parts(outputs)):
            drawn = own.new_empty(part["policy"].shape) if "log_std" in part else classes[:, None]
            draw(index, part, drawn if "log_std" in part else classes, own)
            actions[:, index : index + drawn.shape[1]] = drawn
            log_probs += own

    def _latest(self, ended: Tensor, count: int) -> Tensor:
        """The rows of the last episodes to end, or -1, and then their fields."""
        rows = torch.arange(len(ended), device=ended.device).where(ended, -1)
        rows = rows.topk(min(count, len(rows))).values
        names = ("episode_returns", "episode_lengths", "terminated")
        return torch.cat([rows.double(), *(self._buffer[n].view(-1)[rows].double() for n in names)])

    def _first_fault(self) -> Exception:
        faults, log_probs = (self._gpu.read(self._buffer[n]) for n in ("faults", "log_probs"))
        of_envs, of_policy = (np.argwhere(~np.isfinite(x)) for x in (faults, log_probs))
        if not len(of_envs) or (len(of_policy) and of_policy[0, 0] <= of_envs[0, 0]):
            return RunError(POLICY_NOT_FINITE)
        step, env, field = of_envs[0].tolist()
        found = (env, ("reward", "observation")[field], float(faults[step, env, field]))
        return self._source.explain(self._steps_since_reset + step + 1, found)


def _endings(episodes: int, latest: Array) -> Endings:
    rows, returns, lengths, terminated = latest.reshape(4, -1)[:, :episodes][:, ::-1]
    totals = list(zip(returns.tolist(), lengths.astype(np.int64).tolist(), strict=True))
    return Endings(episodes, totals, lambda: (rows.astype(np.int64), terminated))
