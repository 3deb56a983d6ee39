"""The collector for a GPU. Steps only enqueue work, and the host reads one summary at the end."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Rollout, RolloutBuffer, allocate
from fastrl._collect.base import (
    RECENT_EPISODES,
    Collector,
    Episode,
    FinishedEpisodes,
    ReplayOptions,
    RolloutCounters,
)
from fastrl._collect.device_envs import HostToDeviceEnvs
from fastrl._collect.native_on_gpu import NativeOnGpu
from fastrl._models.backend import Backend
from fastrl._models.distributions import POLICY_NOT_FINITE
from fastrl._models.networks.fused import FusedNetwork
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl.ops._rollout import (
    ENTRIES_PER_EPISODE,
    RECORD,
    SUMMARIZE,
    SUMMARIZED,
    SUMMARY_COUNTS,
    recording_fields,
)
from fastrl.ops._sample import HIGHEST_LOG_STD, LOWEST_LOG_STD, SAMPLE, Noise, gaussian_actions

_OUTCOME = ("rewards", "terminated", "truncated", "valid")
_LOGGED = ("log_probs", "episode_returns", "episode_lengths", "faults")
_MOST_CACHED_LOG_STEPS = 4096


class _Summary(NamedTuple):
    valid_indices: Tensor
    truncated_indices: Tensor
    finished: FinishedEpisodes


class GpuCollector(Collector):
    """Python drives the steps, except that a fused network takes a whole rollout of a native
    environment in one launch.

    What the host will need of each step goes to a log on the device. For a rollout the log is the
    buffer itself. For replay, whose buffer is overwritten, it spans a whole logging interval.
    """

    _envs: HostToDeviceEnvs

    def __init__(
        self,
        policy: Policy,
        envs: HostToDeviceEnvs,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        backend: Backend,
        seed: int,
        replay: ReplayOptions | None = None,
        *,
        is_fused: bool = False,
    ) -> None:
        super().__init__(policy, envs, buffer, counters, backend, seed, replay)
        self._gpu, self._actor, self._distribution = envs.gpu, policy.actor, policy.distribution
        self._is_fused, device, latest = is_fused, envs.gpu.device, envs.latest.observations
        self._last_observations = latest if is_fused else torch.zeros_like(latest)
        self._episode_totals = (self.running["returns"], self.running["lengths"])
        self._steps_since_reset = 0

        # A CUDA graph reads and writes fixed tensors.
        self._inputs = torch.zeros_like(latest)
        self._outputs = {
            head: allocate((envs.count, size), device=device)
            for head, size in self._distribution.head_sizes.items()
        }
        outputs = self._outputs | (self._sde.outputs if self._sde else {})
        passes = policy.step_outputs(outputs, envs.next_hidden_states)
        self._forwards = [network.bind_forward(self._inputs, own) for network, own in passes]
        if self.exploration:
            self.exploration.bind(envs.latest.terminated, envs.latest.truncated)

        log = buffer
        if replay:
            fields = {**recording_fields(policy.layout.size), **policy.distribution.fields}
            fields = {name: fields[name] for name in SUMMARIZED}
            log = RolloutBuffer(replay.interval_steps, envs.count, fields, device=device)
            self._all_indices = torch.arange(buffer.n_steps * envs.count, device=device)
        self._log = log
        # Indexing the tensors anew at each step would take longer than the launches.
        self._log_at = lru_cache(_MOST_CACHED_LOG_STEPS)(lambda at: [log[n][at] for n in _LOGGED])

    @cached_property
    def _buffer_steps(self) -> list[tuple[Tensor, Tensor, Tensor, list[Tensor]]]:
        """Each step's observations, actions, following observations and outcome in the buffer."""
        buffer = self.buffer
        observations = [*buffer["observations"], self._last_observations]
        outcome = ("next_observations" if self._fills_replay else "final_observations", *_OUTCOME)
        return [
            (
                observations[t],
                buffer["actions"][t],
                observations[t + 1],
                [buffer[n][t] for n in outcome],
            )
            for t in range(buffer.n_steps)
        ]

    def begin(
        self, first_step: int, ended: list[Episode] | None, *, one_episode: bool = False
    ) -> bool:
        self._logged_steps, self._lists_every_episode = 0, ended is not None
        if not self._is_fused:
            self._log["faults"].zero_()
        return super().begin(first_step, ended, one_episode=one_episode)

    def _start_episodes(self, seed: int | None, *, one_episode: bool = False) -> None:
        self._steps_since_reset = self.counters.vector_steps if seed is None else 0
        if seed is None:
            self._envs.checked.steps = self._steps_since_reset
        else:
            self._envs.reset(seed, one_episode=one_episode)
        self._last_observations.copy_(self._envs.latest.observations)

    def _take_steps(self, first_step: int) -> None:
        envs, first_logged = self._envs, self._logged_steps
        self._logged_steps += self.buffer.n_steps
        if self._is_fused:
            assert isinstance(envs, NativeOnGpu) and isinstance(self._actor, FusedNetwork)
            noise = (self._noise_key, self._first_env, first_step)
            envs.collect(self._actor, noise, self.buffer, self._episode_totals)
            return
        if self._sde:
            self._sde.read_weights()
        self._buffer_steps[0][0].copy_(self._last_observations)
        for t, (observations, actions, following, outcome) in enumerate(self._buffer_steps):
            log_probs, *logged = self._log_at(first_logged + t)
            noise = (self._noise_key, self._first_env, first_step + t)
            step = envs.step(self._act(observations, t, noise, actions, log_probs))
            fields = [*outcome, *logged, *self._episode_totals]
            RECORD(self._gpu, step, following, fields, envs.packed, self._fills_replay)
        if self._fills_replay and self._lists_every_episode:
            self._log["terminated"][first_logged : self._logged_steps] = self.buffer["terminated"]

    def _act(
        self, observations: Tensor, step: int, noise: Noise, actions: Tensor, log_probs: Tensor
    ) -> Tensor:
        """Samples into `actions` and `log_probs`. Returns the actions for the environments."""
        if isinstance(self._actor, FusedNetwork) and not self.exploration:
            self._actor.act(observations, noise, actions, log_probs)
            return actions
        self._inputs.copy_(observations)
        for forward in self._forwards:
            forward()
        if self._sde:
            normals = self._sde.normals(self._outputs, self._first_env, step, noise[2])
            return self._act_with(normals, noise, actions, log_probs)
        if self.exploration:
            return self.exploration.act_on(self._gpu, self._outputs, noise, actions, log_probs)
        if self._distribution.segments:
            self._sample_parts(noise, actions, log_probs)
        else:
            heads = self._outputs["policy"], self._outputs.get("log_std")
            SAMPLE(self._gpu, *heads, noise, actions, log_probs)
        return actions

    def _act_with(
        self, normals: Tensor, noise: Noise, actions: Tensor, log_probs: Tensor
    ) -> Tensor:
        """Like `_act`, where the Gaussian's standard normals are given."""
        mean, log_std = self._outputs["policy"], self._outputs["log_std"]
        if not self.exploration:
            gaussian_actions(mean, log_std, normals, actions, log_probs)
            return actions
        drawn = mean + normals * log_std.clamp(LOWEST_LOG_STD, HIGHEST_LOG_STD).exp()
        return self.exploration.act_on(self._gpu, {"policy": drawn}, noise, actions, log_probs)

    def _sample_parts(self, noise: Noise, actions: Tensor, log_probs: Tensor) -> None:
        """The kernel samples one part of an action at a time, with the noise that the CPU uses."""
        key, first_env, step = noise
        part_log_probs = torch.empty_like(log_probs)
        log_probs.zero_()
        for index, part in enumerate(self._distribution.parts(self._outputs)):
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

    def _take_rollout(self, earlier_lengths: Tensor | None) -> tuple[Rollout, FinishedEpisodes]:
        indices, truncated, finished = self._summarize()
        finals = self.buffer["final_observations"].flatten(0, 1)[truncated]
        last = self._last_observations
        return Rollout(self.buffer, indices, last, truncated, finals, earlier_lengths), finished

    def valid_indices(self) -> Tensor:
        """Only native environments fill replay from a GPU, and each of their steps is valid."""
        return self._all_indices

    def count_episodes(self) -> int:
        lengths = self._log["episode_lengths"][: self._logged_steps]
        return int(self._gpu.read(lengths.count_nonzero()))

    def take_episodes(self) -> FinishedEpisodes:
        return self._summarize().finished

    def _summarize(self) -> _Summary:
        """Waits for the logged steps, and raises if any of them was not finite."""
        fields = {name: self._log[name][: self._logged_steps] for name in SUMMARIZED}
        log_probs = fields["log_probs"]
        size = log_probs.numel()
        scores = self._take_scores()
        lists_all = self._lists_every_episode or self.counters.games.has_scores or any(scores)
        most_episodes = size if lists_all else min(size, RECENT_EPISODES)
        length = SUMMARY_COUNTS + ENTRIES_PER_EPISODE * most_episodes
        summary = log_probs.new_empty((1, length), dtype=torch.float64)
        valid_indices, truncated_indices = log_probs.new_empty((2, 1, size), dtype=torch.int64)
        flat = [fields[name].flatten(0, 1)[None] for name in SUMMARIZED]
        SUMMARIZE(self._gpu, flat, valid_indices, truncated_indices, summary)

        numbers = self._gpu.read(summary)[0]
        faulty, valid, truncated, ended = numbers[:SUMMARY_COUNTS].astype(np.int64).tolist()
        if faulty:
            raise first_fault(self._envs, fields["faults"], log_probs, self._steps_since_reset)
        self._steps_since_reset += len(log_probs)
        if truncated:
            self._envs.note_truncations()
        episodes = numbers[SUMMARY_COUNTS:].reshape(-1, ENTRIES_PER_EPISODE)[:ended]
        indices, returns, lengths, terminated = episodes.T
        totals = list(zip(returns.tolist(), lengths.astype(np.int64).tolist(), strict=True))
        finished = FinishedEpisodes(
            ended, totals, lambda: (indices.astype(np.int64), terminated), scores
        )
        return _Summary(valid_indices[0, :valid], truncated_indices[0, :truncated], finished)


def first_fault(
    envs: HostToDeviceEnvs, faults: Tensor, log_probs: Tensor, earlier_steps: int
) -> Exception:
    """The error for a rollout that is not finite, and that began `earlier_steps` after a reset."""
    values = envs.gpu.read(faults)
    of_envs = np.argwhere(~np.isfinite(values))
    of_policy = np.argwhere(~np.isfinite(envs.gpu.read(log_probs)))
    if not len(of_envs) or (len(of_policy) and of_policy[0, 0] <= of_envs[0, 0]):
        return RunError(POLICY_NOT_FINITE)
    step, env, field = of_envs[0].tolist()
    found = (env, ("reward", "observation")[field], float(values[step, env, field]))
    return envs.explain(earlier_steps + step + 1, found)
