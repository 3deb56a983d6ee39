"""A population on a GPU as its members see it: each one's reports and its checkpoint's state."""

import copy
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._algos.common.on_policy import std_of
from fastrl._collect.base import RolloutCounters
from fastrl._config.base import AgentSettings
from fastrl._config.ppo import PPOSettings
from fastrl._config.schedules import Budget
from fastrl._experiments.lockstep.ppo import CRITIC_STATS, Iteration, StackedPpo
from fastrl._models.optim import control_metrics
from fastrl._training.budget import Progress
from fastrl._training.callbacks import Report
from fastrl._training.internals import AgentInternals
from fastrl._utils.errors import log

State = tuple[dict[str, Any], dict[str, Tensor]]
"""The counters and the tensors of `AgentInternals.state_copy`."""

_SHUFFLES, _RATE = "algorithm.shuffles", "carried.adaptive_rate"
_DISCOUNTED_RETURNS = "carried.discounted_returns"


def _copy_of(settings: AgentSettings) -> PPOSettings:
    """An agent changes its own settings in place."""
    assert isinstance(settings, PPOSettings)
    return copy.copy(settings)


def position_of(agent: AgentInternals) -> tuple[int, ...]:
    """Agents can go on in lockstep only from the same position."""
    state = agent.trainer.state
    shuffles = int(agent.trainer.algorithm.state_dict().shared["shuffles"])
    return state.counters.timesteps, state.counters.vector_steps, state.updates, shuffles


class Lockstep:
    """New members with these settings, whose counters stand where those of `like` do.

    The settings have the `launch_key` of `like`, which has no `lockstep_obstacle`.
    """

    def __init__(self, like: AgentInternals, settings: Sequence[AgentSettings]) -> None:
        assert like.backend.gpu is not None
        self._backend, self._gpu, self.policy = like.backend, like.backend.gpu, like.policy
        self.settings = [_copy_of(own) for own in settings]
        with self._backend.for_torch():
            self._ppo = StackedPpo(like, self.settings, self._gpu)
        self.counters = RolloutCounters()
        self.counters.timesteps, _, self.updates, self._ppo.shuffles = position_of(like)
        self.is_active = self._ppo.is_active
        self._seconds, self._collect_seconds = np.zeros((2, len(settings)))
        self._predictions = [0] * len(settings)
        self._latest: Iteration | None = None
        self._recent: np.ndarray | None = None

    @property
    def position(self) -> tuple[int, ...]:
        return self.counters.timesteps, self._ppo.vector_steps, self.updates, self._ppo.shuffles

    def begin(self, budget: Budget) -> Progress:
        """Returns the progress to pass to `update`, until it is over."""
        s, timesteps = self.settings[0], budget.timesteps or 0
        if excess := -timesteps % (samples := s.rollout_steps * s.n_envs):
            log.warning(
                f"{timesteps:,} timesteps are rounded up to {timesteps + excess:,}, a whole number"
                f" of {samples:,}-step rollouts"
            )
        return Progress(budget, s.budget, self.counters)

    def update(self, progress: Progress) -> Mapping[int, Exception]:
        """Trains all members for one iteration. Those that fail in it are no longer active."""
        s, started = self.settings[0], time.perf_counter()
        with self._backend.for_torch():
            self._latest = latest = self._ppo.iterate(progress.fraction())
        self.counters.timesteps += s.rollout_steps * s.n_envs
        self.updates, self._recent = self.updates + 1, None
        self._seconds += time.perf_counter() - started
        self._collect_seconds += latest.collect_seconds
        return latest.errors

    def release(self) -> None:
        self._ppo.release()

    def _counters_of(self, member: int) -> RolloutCounters:
        if self._recent is None:
            self._recent = self._gpu.read(self._ppo.episodes.recent)
        counters, episodes = RolloutCounters(), self._ppo.episodes
        counters.timesteps, counters.vector_steps = self.position[:2]
        counters.episodes = int(episodes.counts[member])
        counters.recent.extend(episodes.totals(member, self._recent[member]))
        return counters

    def report(self, member: int) -> Report:
        """The report of an active member's latest update. Its seconds are those of all members."""
        seconds, collecting = float(self._seconds[member]), float(self._collect_seconds[member])
        return {
            "timesteps": self.counters.timesteps,
            "seconds": seconds,
            "collect_seconds": collecting,
            "update_seconds": seconds - collecting,
            "steps_per_second": self.counters.timesteps / seconds,
            "updates": self.updates,
            **self._counters_of(member).metrics(),
            **self._metrics(member),
        }

    def _metrics(self, member: int) -> dict[str, float]:
        """`PPOAlgorithm._read_metrics`."""
        assert self._latest is not None
        s, (_, coefficients, controls, variances, log_std, _) = self.settings[member], self._latest
        clip_range, vf_coef, ent_coef = (
            float(coefficients[name][member]) for name in ("clip_range", "vf_coef", "ent_coef")
        )
        metrics = control_metrics(controls[0][member].tolist(), self._ppo.stat_names)
        if s.actor_value_head:
            metrics["actor_value_loss"] = metrics["value_loss"]
        total, unexplained = variances[member].tolist()
        metrics["explained_variance"] = 1 - unexplained / total if total > 0 else math.nan
        if s.separate_critic:
            critic = control_metrics(controls[1][member].tolist(), CRITIC_STATS)
            metrics["value_loss"] = critic["value_loss"]
            metrics["loss"] += vf_coef * critic["value_loss"]
            for name in ("learning_rate", "grad_norm", "gradient_steps"):
                metrics[f"critic_{name}"] = critic[name]
        if clip_range < math.inf:
            metrics["clip_range"] = clip_range
        else:
            del metrics["clip_fraction"]
        own_log_std = None if log_std is None else log_std[member]
        std = std_of(self.policy, own_log_std, metrics["entropy"])
        return {**metrics, **std, "ent_coef": ent_coef}

    def state_of(self, member: int) -> State:
        """What `state_copy` would give if the member had trained alone."""
        ppo, s, read = self._ppo, self.settings[member], self._gpu.read_later
        parts: list[Any] = [*ppo.stateful_parts, *([ppo.episodes] if self.updates else [])]
        pending = [{name: read(t[member]) for name, t in part.tensors.items()} for part in parts]
        discounted_returns = read(ppo.discounted_returns[member])
        tensors = {_SHUFFLES: torch.tensor(ppo.shuffles, device="cpu")}
        for part, own in zip(parts, pending, strict=True):
            tensors |= part.stored({name: torch.from_numpy(get()) for name, get in own.items()})
        if s.normalize_reward and self.updates:
            tensors[_DISCOUNTED_RETURNS] = torch.from_numpy(discounted_returns())
        if ppo.adaptive_rates is not None:
            tensors[_RATE] = torch.from_numpy(
                np.array([s.learning_rate, ppo.adaptive_rates[member]])
            )
        counters = self._counters_of(member).state_dict().counters | {
            "updates": self.updates,
            "seconds": float(self._seconds[member]),
            "collect_seconds": float(self._collect_seconds[member]),
            "communication_seconds": 0.0,
            "ranks": 1,
            "predictions": self._predictions[member],
        }
        # A checkpoint's tensors must not share memory.
        return counters, {name: tensor.clone() for name, tensor in tensors.items()}

    def load(self, member: int, agent: AgentInternals) -> None:
        """Gives a member the state and the coefficients of an agent at the same `position`."""
        ppo, (counters, tensors) = self._ppo, agent.state_copy()
        ppo.episodes.load(member, tensors, counters["recent_episodes"])
        ppo.episodes.counts[member], self._recent = counters["episodes"], None
        self.settings[member] = _copy_of(agent.settings)
        ppo.coefficients.set(member, self.settings[member])
        for part in ppo.stateful_parts:
            rows = {name: tensor[member] for name, tensor in part.tensors.items()}
            for name, target in part.stored(rows).items():
                target.copy_(tensors[name])
        if ppo.obs_scaler is not None:
            with self._backend.on_device():
                ppo.obs_scaler.refresh(slice(member, member + 1))
        if _DISCOUNTED_RETURNS in tensors and "episodes.state" in tensors:
            ppo.discounted_returns[member].copy_(tensors[_DISCOUNTED_RETURNS])
        if ppo.adaptive_rates is not None:
            ppo.adaptive_rates[member] = float(tensors[_RATE][1])
        self._seconds[member] = counters["seconds"]
        self._collect_seconds[member] = counters["collect_seconds"]
        self._predictions[member] = counters["predictions"]
