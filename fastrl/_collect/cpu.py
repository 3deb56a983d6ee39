"""The collector for environments that step on the CPU.

A native network on native environments takes all of its steps in one compiled call. Otherwise
Python drives the loop, over the same compiled sampler and recorder.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Rollout, RolloutBuffer, allocate
from fastrl._collect.base import Collector, FinishedEpisodes, ReplayOptions, RolloutCounters
from fastrl._envs.compiled.vec_env import CompiledEnvs
from fastrl._envs.finite_check import FiniteCheckedEnvs
from fastrl._envs.frame_stack import PolicyInputEnvs
from fastrl._envs.native.vec_env import NativeEnvs
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import VecEnv
from fastrl._models.backend import Backend
from fastrl._models.distributions import POLICY_NOT_FINITE, Tensors
from fastrl._models.modules.cnn import has_large_cnn
from fastrl._models.networks.base import Network
from fastrl._models.networks.native import NativeNetwork
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl._utils.extension import core

_RECORDED = ("observations", "rewards", "terminated", "truncated", "valid")


class _NativeLoop(NamedTuple):
    forwards: list[core.NetworkForward]
    envs: NativeEnvs | CompiledEnvs
    inputs: core.PolicyInputs | None


def _native_loop(
    passes: list[tuple[Network, Tensors]], observations: Tensor, envs: VecEnv
) -> _NativeLoop | None:
    """Returns the parts of the compiled loop, or None unless they are all native."""
    inputs = None
    if isinstance(envs, PolicyInputEnvs):
        inputs = envs.compiled
        envs = envs.wrapped
    if not isinstance(envs, NativeEnvs | CompiledEnvs):
        return None
    forwards = []
    for network, outputs in passes:
        if not isinstance(network, NativeNetwork):
            return None
        forwards.append(network.compiled_forward(observations, outputs))
    return _NativeLoop(forwards, envs, inputs)


def _shares_large_cnn(policy: Policy) -> bool:
    """Then acting gives the values nearly for free, where a second pass would be costly."""
    is_shared = policy.critic is policy.actor and not policy.layout.hidden_states
    return is_shared and has_large_cnn(policy.actor.module)


class CpuCollector(Collector):
    """Every tensor is bound once, so that a step costs a few calls and no allocation."""

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        backend: Backend,
        seed: int,
        replay: ReplayOptions | None = None,
    ) -> None:
        super().__init__(policy, envs, buffer, counters, backend, seed, replay)
        self._checked, self._decode = FiniteCheckedEnvs(envs), policy.actions.decode
        self._actions = list(buffer["actions"].numpy())
        self._valid = buffer["valid"].numpy().reshape(-1)
        actor, distribution = policy.actor, policy.distribution
        observations = self._checked.observations
        self._no_truncations = (observations.new_empty(0, dtype=torch.int64), observations[:0])

        outputs = {h: allocate((envs.count, n)) for h, n in distribution.head_sizes.items()}
        exploring = None
        if self.exploration:
            flags = envs.buffers.terminated, envs.buffers.truncated
            exploring = self.exploration.bind(*map(torch.from_numpy, flags))
        sampled = buffer["actions"], buffer["log_probs"]
        self._sampler = distribution.sampler(
            outputs, *sampled, self._noise_key, backend.threads, exploring
        )
        if self._sde:
            self._sde.attach_to(self._sampler)
            outputs = outputs | self._sde.outputs
        states = {n: torch.from_numpy(array) for n, array in envs.next_hidden_states.items()}
        self._values: Tensor | None = None
        if replay is None and _shares_large_cnn(policy):
            self._step_values = allocate((envs.count, actor.head_sizes["value"]))
            self._values = allocate((buffer.n_steps, *self._step_values.shape))
            outputs = {**outputs, "value": self._step_values}
        passes = policy.step_outputs(outputs, states)
        self._forwards = [network.bind_forward(observations, own) for network, own in passes]
        self._actor, self._native_loop = actor, _native_loop(passes, observations, envs)

    def set_first_env(self, index: int) -> None:
        super().set_first_env(index)
        self._sampler.start_streams_at(index)

    def _start_episodes(self, seed: int | None, *, one_episode: bool = False) -> None:
        if seed is None:
            self._checked.steps = self.counters.vector_steps
        else:
            self._checked.reset(seed, one_episode=one_episode)
        fields = (self.buffer[name] for name in _RECORDED)
        totals = (self.running[name] for name in ("returns", "lengths"))
        self._recorder = core.Recorder(self._checked.compiled, *fields, *totals)
        if self._fills_replay:
            self._recorder.keep_next_observations(self.buffer["next_observations"])

    def _take_steps(self, first_step: int) -> None:
        if self.exploration:
            self.exploration.configure(self._sampler)
        if self._sde:
            self._sde.read_weights()
        if self._native_loop and self._actor.is_compiled:
            self._step_natively(first_step, self._native_loop)
        else:
            self._step_from_python(first_step)

    def _step_from_python(self, first_step: int) -> None:
        envs, forwards, decode = self._checked, self._forwards, self._decode
        sample, record = self._sampler.sample, self._recorder.record
        self._recorder.begin()
        for step, actions in enumerate(self._actions):
            for forward in forwards:
                forward()
            if self._values is not None:
                self._values[step] = self._step_values
            if not sample(step, first_step + step):
                raise RunError(POLICY_NOT_FINITE)
            envs.step(decode(actions))
            record(step)

    def _step_natively(self, first_step: int, loop: _NativeLoop) -> None:
        fault = core.collect(
            loop.forwards,
            self._sampler,
            loop.envs.compiled,
            loop.inputs,
            self._recorder,
            first_step,
        )
        if fault is None:
            self._checked.steps += self.buffer.n_steps
            return
        if isinstance(loop.envs, CompiledEnvs):
            loop.envs.raise_any_failure()
        step, in_envs = fault
        self._checked.steps += step + 1
        raise RunError(POLICY_NOT_FINITE) if in_envs is None else self._checked.fault(in_envs)

    def _take_rollout(self, earlier_lengths: Tensor | None) -> tuple[Rollout, FinishedEpisodes]:
        totals, truncated_list, final_bytes = self._recorder.take_episodes()
        truncated, finals = self._no_truncations
        if truncated_list:
            truncated = torch.from_numpy(np.array(truncated_list, np.int64))
            finals = torch.frombuffer(final_bytes, dtype=torch.float32).view(len(truncated), -1)
        indices, last = self.valid_indices(), self._checked.observations
        rollout = Rollout(
            self.buffer, indices, last, truncated, finals, earlier_lengths, self._values
        )
        details, scores = self._episode_ends_in_buffer, self._take_scores()
        return rollout, FinishedEpisodes(len(totals), totals, details, scores)

    def _episode_ends_in_buffer(self) -> tuple[Array, Array]:
        terminated, truncated, valid = (self.buffer[name].numpy() for name in _RECORDED[2:])
        indices = np.flatnonzero((terminated | truncated) & valid)
        return indices, terminated.reshape(-1)[indices]

    def valid_indices(self) -> Tensor:
        return torch.from_numpy(self._valid.nonzero()[0])

    def count_episodes(self) -> int:
        return self._recorder.count_episodes()

    def take_episodes(self) -> FinishedEpisodes:
        envs, terminated = np.array(self._recorder.places(), np.int64).reshape(-1, 2).T
        totals = self._recorder.take_episodes()[0]
        # The buffer has since been overwritten, so each episode's number stands for its step.
        indices = np.arange(len(envs)) * self.n_envs + envs
        return FinishedEpisodes(
            len(totals), totals, lambda: (indices, terminated), self._take_scores()
        )
