"""One iteration of PPO or A2C for every member of a population, in the launches of one agent.

It calls the kernels that `PPOAlgorithm.update` reaches on a GPU, in the same order and with the
same numbers, so each member gets the bits that it would get alone. The host's work is on arrays
over the members, and never a loop over them.
"""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._algos.common.advantages import TARGET_FIELDS
from fastrl._algos.common.on_policy import penalized_bounds
from fastrl._algos.ppo import KL_MARGIN
from fastrl._buffers.rollout import Fields, row_bytes
from fastrl._collect.base import collected_fields
from fastrl._config.ppo import PPOSettings
from fastrl._experiments.lockstep.coefficients import Coefficients, Column, Table
from fastrl._experiments.lockstep.episodes import StackedEpisodes, stacked_keys
from fastrl._experiments.lockstep.networks import StackedMoments, StackedNetwork, StackedScaler
from fastrl._models.networks.fused import LOSS_FIELDS, WORKSPACE_DTYPES
from fastrl._models.optim import adam_numbers, diverged
from fastrl._training.internals import AgentInternals
from fastrl._utils.seeding import RngStream
from fastrl.ops._adam import HIGHEST_RATE, LOWEST_RATE, Control
from fastrl.ops._advantages import ReturnCoefficients
from fastrl.ops._checks import STAT_NAMES
from fastrl.ops._device import Gpu
from fastrl.ops._rollout import recording_fields

_NORM_SUM, _RATE = map(Control._fields.index, ("norm_sum", "learning_rate"))
_LOSS_COEFFICIENTS = 5
# The shuffled order and the lists of rows, and the most parts that a gradient is summed in.
_INDEX_BYTES_PER_SAMPLE, _MOST_GRADIENT_PARTS, _TILE_SAMPLES = 24, 128, 64
CRITIC_STATS = ("loss", "value_loss")


def _fields(like: AgentInternals) -> Fields:
    return {
        **collected_fields(like.policy),
        **recording_fields(like.policy.layout.size),
        **TARGET_FIELDS,
        "final_values": ((), torch.float32),
        "returns_and_errors": ((2,), torch.float32),
        "discounted_sums": ((), torch.float64),
    }


def most_members(like: AgentInternals, gpu: Gpu) -> int:
    """How many members like this agent can share launches in half of the GPU's free memory."""
    s = like.settings
    rows = s.rollout_steps * s.n_envs
    parts = min(math.ceil(rows / _TILE_SAMPLES), _MOST_GRADIENT_PARTS)
    weights = sum(network.parameters.nbytes for network in like.policy.networks)
    size = rows * (row_bytes(_fields(like)) + _INDEX_BYTES_PER_SAMPLE) + (parts + 4) * weights
    return max(1, gpu.free_memory() // 2 // size)


class Iteration(NamedTuple):
    """What the host knows of one iteration. Each array has a row for each member."""

    errors: dict[int, Exception]
    coefficients: dict[str, Column]
    controls: list[np.ndarray]
    """The control tensors of the actor's optimiser, and of a separate critic's."""
    variances: np.ndarray
    """Those of the returns and of the critic's errors."""
    log_std: np.ndarray | None
    collect_seconds: float


class StackedPpo:
    """`like` is an agent that differs from the members only in its seed and its coefficients."""

    def __init__(self, like: AgentInternals, settings: Sequence[PPOSettings], gpu: Gpu) -> None:
        policy, members, s = like.policy, len(settings), settings[0]
        self._settings, self._gpu, self._fields = s, gpu, _fields(like)
        self._optimizer_numbers = adam_numbers(s.rms_prop_epsilon, s.adam_epsilon)
        self._bounds = penalized_bounds(policy, s)
        self.stat_names = ("loss", *STAT_NAMES, *(("bounds_loss",) if self._bounds else ()))
        self.coefficients = Coefficients(settings)
        self.adaptive_rates = self.coefficients.at(0)["learning_rate"] if s.desired_kl else None
        self.is_active = np.ones(members, bool)
        """A member that is not active still has its rows, but takes no more gradient steps."""
        self.vector_steps, self.shuffles = like.trainer.counters.vector_steps, 0

        seeds = [own.seed for own in settings]
        self._keys = stacked_keys(seeds, RngStream.SHUFFLING, gpu)
        self.episodes = StackedEpisodes(like, seeds, gpu)
        scaling = policy.actor.input_spec.scaler
        self.obs_scaler = None if scaling is None else StackedScaler(scaling, members, gpu)
        self._reward_scaler, self._value_scaler = (
            StackedMoments(name, members, 1, gpu) if is_on else None
            for name, is_on in (
                ("reward_normalizer", s.normalize_reward),
                ("value_normalizer", s.normalize_value),
            )
        )
        self.discounted_returns = self._keys.new_zeros((members, s.n_envs), dtype=torch.float64)
        scaling = self.obs_scaler.scaling if self.obs_scaler else None
        self._networks = [
            StackedNetwork(network, name, settings, scaling, gpu)
            for network, name in zip(
                policy.networks, ("optimizer", "critic_optimizer"), strict=False
            )
        ]
        normalizers = (self.obs_scaler, self._reward_scaler, self._value_scaler)
        self.stateful_parts: list[StackedNetwork | StackedMoments] = [*self._networks]
        self.stateful_parts += [part for part in normalizers if part is not None]

        self._variances = StackedMoments("", members, 2, gpu)
        self._return_coefficients = Table(gpu, members, len(ReturnCoefficients._fields))
        self._loss_coefficients = [Table(gpu, members, _LOSS_COEFFICIENTS) for _ in self._networks]
        self._rows = torch.arange(s.rollout_steps * s.n_envs, device=gpu.device)
        self._buffer: dict[str, Tensor] = {}

    def release(self) -> None:
        """Frees the rollout, which is most of the memory. The next iteration makes it again."""
        self._buffer = {}

    def iterate(self, progress: float) -> Iteration:
        """Collects and learns. As for one agent, the host waits for the device after each."""
        s, started, c = self._settings, time.perf_counter(), self.coefficients.at(progress)
        if not self._buffer:
            leading = (len(self.is_active), s.rollout_steps, s.n_envs)
            for name, (shape, dtype) in self._fields.items():
                self._buffer[name] = self._keys.new_zeros((*leading, *shape), dtype=dtype)
        buffer, actor = self._buffer, self._networks[0]
        is_faulty, has_truncations = self.episodes.collect(actor, buffer, self.vector_steps)
        faulty = np.flatnonzero(is_faulty & self.is_active).tolist()
        errors = {m: self.episodes.fault(m, buffer, self.vector_steps) for m in faulty}
        self.is_active[faulty] = False
        self.vector_steps += s.rollout_steps
        collect_seconds = time.perf_counter() - started

        if self.adaptive_rates is not None:
            c["learning_rate"] = self.adaptive_rates
        self._compute_advantages(c, has_truncations)
        if s.baseline_fit == "current":
            self._fit_critic(c)
            self._run_gae(has_truncations, None, None)
        self._fit_actor(c)
        if s.separate_critic and s.baseline_fit == "previous":
            self._fit_critic(c)
        if self.obs_scaler is not None:
            self.obs_scaler.update(buffer["observations"])

        read = self._gpu.read_later
        pending = [read(network.controls.tensor) for network in self._networks]
        variances = read(self._variances.variance)
        log_std = None if actor.log_std is None else read(actor.log_std.contiguous())
        controls = [values() for values in pending]
        for norms in (control[:, _NORM_SUM] for control in controls):
            for member in np.flatnonzero(~np.isfinite(norms) & self.is_active).tolist():
                errors[member], self.is_active[member] = diverged(norms[member]), False
        if self.adaptive_rates is not None:
            self.adaptive_rates = controls[0][:, _RATE].clip(LOWEST_RATE, HIGHEST_RATE)
        return Iteration(errors, c, controls, variances(), log_std and log_std(), collect_seconds)

    @property
    def _rewards(self) -> list[Tensor]:
        fields = (self._buffer[name] for name in ("rewards", "terminated", "truncated"))
        return [*fields, self._return_coefficients.tensor]

    def _compute_advantages(self, c: Mapping[str, Column], has_truncations: bool) -> None:
        """`FusedAdvantageEstimator.compute`."""
        module, stream, buffer = self._gpu.module, self._gpu.stream(), self._buffer
        target_lambda = 1.0 if self._settings.value_target == "reward_to_go" else c["gae_lambda"]
        shaping = (c["reward_shift"], c["reward_scale"], c["reward_clip"])
        self._return_coefficients.write([c["gamma"], c["gae_lambda"], target_lambda, *shaping])
        if self._reward_scaler is not None:
            sums = buffer["discounted_sums"]
            module.discount_rewards(self._rewards, self.discounted_returns, sums, stream)
            self._reward_scaler.update(sums)
        self._run_gae(has_truncations, buffer["returns"], buffer["returns_and_errors"])
        self._variances.clear()
        self._variances.update(buffer["returns_and_errors"])
        if self._value_scaler is not None:
            self._value_scaler.update(buffer["returns"])
            statistics = self._value_scaler.statistics
            module.standardize_returns(buffer["returns"].flatten(1), statistics, stream)

    def _run_gae(self, has_truncations: bool, *targets: Tensor | None) -> None:
        buffer, stream = self._buffer, self._gpu.stream()
        last_values = buffer["values"].new_empty(self.episodes.observations.shape[:2])
        passes = [(buffer["observations"], buffer["values"])]
        passes.append((self.episodes.observations, last_values))
        if has_truncations:  # The members have different numbers of those, so all rows are run.
            passes.append((buffer["final_observations"], buffer["final_values"]))
        for inputs, values in passes:
            outputs = {"value": values.view(len(values), -1, 1)}
            self._networks[-1].compiled.forward(inputs.flatten(1, -2), outputs, stream)
        normalizers = (self._reward_scaler, self._value_scaler)
        self._gpu.module.estimate_advantages(
            self._rewards,
            *(None if scaler is None else scaler.statistics for scaler in normalizers),
            (buffer["values"], last_values, buffer["final_values"]),
            buffer["advantages"],
            *targets,
            stream,
        )

    def _fit_actor(self, c: Mapping[str, Column]) -> None:
        s, names = self._settings, ["actions", "log_probs", "advantages"]
        if s.actor_value_head or not s.separate_critic:
            names.append("returns")
        if s.clip_range_vf is not None and not s.separate_critic:
            names.append("values")
        rule = (c["learning_rate"], c["max_grad_norm"], c["weight_decay"])
        kl_rule = (KL_MARGIN * c["target_kl"], c["desired_kl"], s.adapt_every == "epoch")
        terms = ("clip_range", "clip_range_vf", "vf_coef", "ent_coef", "bounds_loss_coef")
        control = Control(*rule, *kl_rule)
        self._fit(0, names, [c[name] for name in terms], control, s.batch_size, s.n_epochs)

    def _fit_critic(self, c: Mapping[str, Column]) -> None:
        s = self._settings
        names = ["returns"] if s.clip_range_vf is None else ["returns", "values"]
        control = Control(
            c["learning_rate" if s.critic_learning_rate is None else "critic_learning_rate"],
            c["max_grad_norm" if s.critic_max_grad_norm is None else "critic_max_grad_norm"],
            c["weight_decay"],
        )
        size, epochs = s.critic_batch_size or s.batch_size, s.n_critic_updates or s.n_epochs
        self._fit(1, names, [0, c["clip_range_vf"], c["vf_coef"]], control, size, epochs)

    def _fit(
        self,
        index: int,
        names: Sequence[str],
        terms: Sequence[Any],
        control: Control,
        batch_size: int | None,
        epochs: int,
    ) -> None:
        """`FusedNetwork.run_fused_update`, for a network's loss on the fields with these names."""
        module, rows, is_actor = self._gpu.module, len(self._rows), index == 0
        network, coefficients = self._networks[index], self._loss_coefficients[index]
        network.controls.write(control._replace(stopped=~self.is_active))
        coefficients.write(terms)
        tables: list[Tensor | None] = [
            self._buffer[name].flatten(1, 2) if name in ("observations", *names) else None
            for name in LOSS_FIELDS
        ]
        bounds = self._bounds if is_actor else None
        tables += [bounds.centre, bounds.scale] if bounds else [None, None]
        sizes = (rows, rows, min(batch_size or rows, rows))
        stats = len(self.stat_names if is_actor else CRITIC_STATS)
        shapes = module.workspace_shapes(network.compiled, sizes, stats)
        module.run_update(
            network.compiled,
            [*tables, coefficients.tensor],
            is_actor and self._settings.normalize_advantage,
            self._rows,
            sizes,
            self._keys,
            network.adam,
            self._optimizer_numbers,
            [
                self._keys.new_empty(s, dtype=t)
                for s, t in zip(shapes, WORKSPACE_DTYPES, strict=True)
            ],
            epochs,
            self.shuffles + 1,
            (None, None, None),
            self._gpu.stream(),
        )
        if sizes[2] < rows:
            self.shuffles += epochs
