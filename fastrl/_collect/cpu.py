"""Collecting on the CPU, in one compiled call or with Python driving the same routines."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Rollout, RolloutBuffer, allocate
from fastrl._collect.base import Collector, FinishedEpisodes, RolloutCounters
from fastrl._envs.finite_check import FiniteCheckedEnvs
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import VecEnv
from fastrl._models.distributions import POLICY_NOT_FINITE, Distribution, Tensors
from fastrl._models.networks.native import NativeNetwork
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl._utils.extension import core

_RECORDED = ("observations", "rewards", "terminated", "truncated", "valid")


class CpuCollector(Collector):
    """Every buffer is bound once, so that a step costs a few calls and no allocation."""

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        seed: int,
    ) -> None:
        super().__init__(policy, envs, buffer, counters, seed)
        self._envs, self._decode = FiniteCheckedEnvs(envs), policy.actions.decode
        distribution = policy.distribution
        outputs = {h: allocate((envs.count, n)) for h, n in distribution.head_sizes.items()}
        self._sampler = self._make_sampler(distribution, outputs, policy.backend.threads)
        actor, observations = policy.actor, self._envs.observations
        self._actions = list(buffer["actions"].numpy())
        self._valid = buffer["valid"].numpy().reshape(-1)
        self._no_cuts = (observations.new_empty(0, dtype=torch.int64), observations[:0])
        if isinstance(actor, NativeNetwork) and isinstance(envs, NativeEnvs):
            forward = actor.compiled_forward(observations, outputs)
            self._drive = partial(CpuCollector._drive_natively, forward=forward, envs=envs.compiled)
        else:
            bound = actor.bind_forward(observations, outputs)
            self._drive = partial(CpuCollector._drive_from_python, forward=bound)

    def _make_sampler(
        self, distribution: Distribution, outputs: Tensors, threads: int
    ) -> core.Sampler:
        sampled = self._buffer["actions"], self._buffer["log_probs"]
        return distribution.sampler(outputs, *sampled, self._noise_key, threads)

    def follow(self, envs_before: int) -> None:
        super().follow(envs_before)
        self._sampler.start_streams_at(envs_before)

    def _begin(self, seed: int | None, *, one_episode: bool = False) -> None:
        if seed is None:
            self._envs.steps = self.counters.vector_steps
        else:
            self._envs.reset(seed, one_episode=one_episode)
        fields = (self._buffer[name] for name in _RECORDED)
        totals = (self._running[name] for name in ("returns", "lengths"))
        self._recorder = core.Recorder(self._envs.compiled, *fields, *totals)

    def _fill(
        self, first_step: int, earlier_lengths: Tensor | None, *, every_ending: bool
    ) -> tuple[Rollout, FinishedEpisodes]:
        self._drive(self, first_step)
        totals, truncated_indices, final_bytes = self._recorder.take_endings()
        observations, (cut, finals) = self._envs.observations, self._no_cuts
        if truncated_indices:
            cut = torch.from_numpy(np.array(truncated_indices, np.int64))
            finals = torch.frombuffer(final_bytes, dtype=torch.float32).view(len(cut), -1)
        rows = torch.from_numpy(self._valid.nonzero()[0])
        rollout = Rollout(self._buffer, rows, observations, cut, finals, earlier_lengths)
        return rollout, FinishedEpisodes(len(totals), totals, self._places_of_endings)

    def _places_of_endings(self) -> tuple[Array, Array]:
        terminated, truncated, valid = (self._buffer[name].numpy() for name in _RECORDED[2:])
        rows = np.flatnonzero((terminated | truncated) & valid)
        return rows, terminated.reshape(-1)[rows]

    def _drive_from_python(self, first_step: int, forward: Callable[[], None]) -> None:
        envs, recorder = self._envs, self._recorder
        sample, decode, record = self._sampler.sample, self._decode, recorder.record
        recorder.begin()
        for step, actions in enumerate(self._actions):
            forward()
            if not sample(step, first_step + step):
                raise RunError(POLICY_NOT_FINITE)
            envs.step(decode(actions))
            record(step)

    def _drive_natively(self, first_step: int, forward: core.MlpForward, envs: core.Envs) -> None:
        fault = core.collect(forward, self._sampler, envs, self._recorder, first_step)
        if fault is None:
            self._envs.steps += self._buffer.n_steps
            return
        step, in_envs = fault
        self._envs.steps += step + 1
        raise RunError(POLICY_NOT_FINITE) if in_envs is None else self._envs.fault(in_envs)
