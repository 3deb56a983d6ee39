"""Collecting on a GPU. Steps only enqueue work, and the host reads one summary at the end."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Rollout, RolloutBuffer, allocate
from fastrl._collect.base import RECENT_EPISODES, Collector, FinishedEpisodes, RolloutCounters
from fastrl._collect.device_envs import HostToDeviceEnvs
from fastrl._collect.native_on_gpu import NativeOnGpu
from fastrl._models.distributions import POLICY_NOT_FINITE
from fastrl._models.networks.fused import FusedNetwork
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl.ops._rollout import (
    ENTRIES_PER_EPISODE,
    RECORD,
    RECORDED,
    SUMMARIZE,
    SUMMARIZED,
    SUMMARY_COUNTS,
)
from fastrl.ops._sample import SAMPLE, Noise


class Summary(NamedTuple):
    valid_rows: Tensor
    truncated_indices: Tensor
    endings: FinishedEpisodes


class GpuCollector(Collector):
    """Python drives the steps. A fused network takes one launch for each, and any other a graph."""

    _source: HostToDeviceEnvs

    def __init__(
        self,
        policy: Policy,
        envs: HostToDeviceEnvs,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        seed: int,
    ) -> None:
        super().__init__(policy, envs, buffer, counters, seed)
        self._gpu, self._actor, self._distribution = envs.gpu, policy.actor, policy.distribution
        self._last_observations = torch.zeros_like(envs.latest.observations)
        self._episode_totals = (self._running["returns"], self._running["lengths"])
        self._steps_since_reset = 0
        # A CUDA graph reads and writes fixed tensors.
        self._inputs = torch.zeros_like(self._last_observations)
        self._outputs = {
            head: allocate((envs.count, size), device=self._gpu.device)
            for head, size in self._distribution.head_sizes.items()
        }
        self._forward = self._actor.bind_forward(self._inputs, self._outputs)

    def _begin(self, seed: int | None, *, one_episode: bool = False) -> None:
        self._steps_since_reset = self.counters.vector_steps if seed is None else 0
        if seed is None:
            self._source.checked.steps = self._steps_since_reset
        else:
            self._source.reset(seed, one_episode=one_episode)
        self._last_observations.copy_(self._source.latest.observations)

    def _fill(
        self, first_step: int, earlier_lengths: Tensor | None, *, every_ending: bool
    ) -> tuple[Rollout, FinishedEpisodes]:
        buffer = self._buffer
        self._drive(first_step)
        fields = {name: buffer[name] for name in SUMMARIZED}
        rows, truncated_indices, endings = self._summarize(fields, every_ending=every_ending)
        finals = buffer["final_observations"].flatten(0, 1)[truncated_indices]
        last = self._last_observations
        return Rollout(buffer, rows, last, truncated_indices, finals, earlier_lengths), endings

    @cached_property
    def _steps(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, list[Tensor]]]:
        """Each step's part of the buffer. Indexing it anew would take longer than the launches."""
        buffer = self._buffer
        observations = [*buffer["observations"], self._last_observations]
        return [
            (
                observations[step],
                buffer["actions"][step],
                buffer["log_probs"][step],
                observations[step + 1],
                [*(buffer[name][step] for name in RECORDED), *self._episode_totals],
            )
            for step in range(buffer.n_steps)
        ]

    def _drive(self, first_step: int) -> None:
        envs = self._source
        self._buffer["observations"][0].copy_(self._last_observations)
        self._buffer["faults"].zero_()
        for step, views in enumerate(self._steps, first_step):
            observations, actions, log_probs, next_observations, fields = views
            self._act(observations, (self._noise_key, self._first_env, step), actions, log_probs)
            RECORD(self._gpu, envs.step(actions), next_observations, fields, envs.packed, False)

    def _act(self, observations: Tensor, noise: Noise, actions: Tensor, log_probs: Tensor) -> None:
        if isinstance(self._actor, FusedNetwork):
            self._actor.act(observations, noise, actions, log_probs)
            return
        outputs = self._evaluate(observations)
        if self._distribution.segments:
            self._sample_parts(outputs, noise, actions, log_probs)
        else:
            SAMPLE(self._gpu, outputs["policy"], outputs.get("log_std"), noise, actions, log_probs)

    def _evaluate(self, observations: Tensor) -> dict[str, Tensor]:
        self._inputs.copy_(observations)
        self._forward()
        return self._outputs

    def _sample_parts(
        self, outputs: dict[str, Tensor], noise: Noise, actions: Tensor, log_probs: Tensor
    ) -> None:
        """The kernel takes one part of an action at a time, each with the CPU's noise for it."""
        key, first_env, step = noise
        part_log_probs = torch.empty_like(log_probs)
        log_probs.zero_()
        for index, part in enumerate(self._distribution.parts(outputs)):
            policy, log_std = part["policy"].contiguous(), part.get("log_std")
            if log_std is None:
                drawn = torch.empty_like(log_probs, dtype=torch.int64)
            else:
                drawn = torch.empty_like(policy)
            part_noise = ((key + index) % 2**64, first_env, step)
            SAMPLE(self._gpu, policy, log_std, part_noise, drawn, part_log_probs)
            columns = drawn.view(len(drawn), -1)
            actions[:, index : index + columns.shape[1]] = columns
            log_probs += part_log_probs

    def _summarize(self, fields: Mapping[str, Tensor], *, every_ending: bool) -> Summary:
        """Waits for the steps in `fields`, and raises if any of them was not finite."""
        log_probs = fields["log_probs"]
        size = log_probs.numel()
        most_episodes = size if every_ending else min(size, RECENT_EPISODES)
        length = SUMMARY_COUNTS + ENTRIES_PER_EPISODE * most_episodes
        summary = log_probs.new_empty((1, length), dtype=torch.float64)
        valid_rows, truncated_indices = log_probs.new_empty((2, 1, size), dtype=torch.int64)
        flat = [fields[name].flatten(0, 1)[None] for name in SUMMARIZED]
        SUMMARIZE(self._gpu, flat, valid_rows, truncated_indices, summary)

        numbers = self._gpu.read(summary)[0]
        faulty, valid, truncated, ended = numbers[:SUMMARY_COUNTS].astype(np.int64).tolist()
        if faulty:
            raise self._first_fault(fields["faults"], log_probs)
        self._steps_since_reset += len(log_probs)
        episodes = numbers[SUMMARY_COUNTS:].reshape(-1, ENTRIES_PER_EPISODE)[:ended]
        rows, returns, lengths, terminated = episodes.T
        totals = list(zip(returns.tolist(), lengths.astype(np.int64).tolist(), strict=True))
        endings = FinishedEpisodes(ended, totals, lambda: (rows.astype(np.int64), terminated))
        return Summary(valid_rows[0, :valid], truncated_indices[0, :truncated], endings)

    def _first_fault(self, faults: Tensor, log_probs: Tensor) -> Exception:
        values = self._gpu.read(faults)
        of_envs = np.argwhere(~np.isfinite(values))
        of_policy = np.argwhere(~np.isfinite(self._gpu.read(log_probs)))
        if not len(of_envs) or (len(of_policy) and of_policy[0, 0] <= of_envs[0, 0]):
            return RunError(POLICY_NOT_FINITE)
        step, env, field = of_envs[0].tolist()
        found = (env, ("reward", "observation")[field], float(values[step, env, field]))
        return self._source.explain(self._steps_since_reset + step + 1, found)


class FusedCollector(GpuCollector):
    """A fused network on a native environment: the whole rollout is one launch."""

    _source: NativeOnGpu
    _actor: FusedNetwork

    def __init__(
        self,
        policy: Policy,
        envs: NativeOnGpu,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        seed: int,
    ) -> None:
        super().__init__(policy, envs, buffer, counters, seed)
        self._last_observations = envs.latest.observations

    def _drive(self, first_step: int) -> None:
        noise = (self._noise_key, self._first_env, first_step)
        self._source.collect(self._actor, noise, self._buffer, self._episode_totals)
