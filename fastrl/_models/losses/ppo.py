"""PPO's loss, with the penalties that its variants, PPG and TRPO add to it.

`ops/_ppo_reference.py` has the clipped surrogate in torch, and `csrc/ops/ppo_loss` in C++.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, allocate
from fastrl._envs.spaces import ActionCodec
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.losses.base import Loss, join_stats
from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core
from fastrl.ops._adam import Stats
from fastrl.ops._checks import STAT_NAMES, PpoArguments
from fastrl.ops._device import gpu_holding
from fastrl.ops._ppo_loss import PPO_LOSS, bind_batch, dense_arguments, ppo_loss, run_kernel
from fastrl.ops._ppo_reference import standardized, torch_ppo_loss

_SOFT_BOUND = 1.1
_LOG_OF_LARGEST_RATIO = math.log(100)
# The proximal policy cancels out of the gradient, so this limit only keeps the factors finite.
_FARTHEST_LOG_RATIO = 8.0
_APPROX_KL = STAT_NAMES.index("approx_kl")


class ReferencePolicy:
    """An earlier policy, whose outputs for each sample are stored in `fields` of the buffer.

    The loss gains `kl_coef` * KL(reference || policy). If the reference `is_proximal`, the ratio
    that PPO clips is to the reference, and not to the policy that acted.
    """

    def __init__(
        self, distribution: Distribution, device: torch.device, *, is_proximal: bool = False
    ) -> None:
        self.is_proximal = is_proximal
        # A user's `loss=` finds these names in its batch.
        self.field_names = {head: f"reference_{head}" for head in distribution.heads}
        self.fields: Fields = {
            self.field_names[head]: ((size,), torch.float32)
            for head, size in distribution.head_sizes.items()
        }
        self.kl_coef = allocate((), torch.float64, device)
        """It is a tensor, so that a change reaches the losses that are already bound."""

    def outputs(self, batch: Tensors) -> dict[str, Tensor]:
        return {head: batch[name] for head, name in self.field_names.items()}


@dataclass(frozen=True, eq=False)
class ActionBounds:
    """(mean - centre) * scale puts the bounds at -1 and 1. An unbounded dimension has scale 0."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, actions: ActionCodec, device: torch.device) -> ActionBounds:
        low, high = (bound.astype(np.float64) / 2 for bound in (actions.low, actions.high))
        is_closed = actions.is_bounded & (low < high)
        centre, scale = (low + high) * is_closed, is_closed / np.where(is_closed, high - low, 1)
        return cls(*(torch.tensor(x, dtype=torch.float32, device=device) for x in (centre, scale)))

    def penalty(self, policy: Tensor) -> Tensor:
        """The mean squared distance by which the action means lie beyond 1.1 times the bounds."""
        means = policy[:, -len(self.centre) :]
        excess = (((means - self.centre) * self.scale).abs() - _SOFT_BOUND).relu()
        return excess.square().sum(1).mean()


def _decoupled(log_probs: Tensor, proximal: Tensor, behaviour: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the old log-probabilities and the advantage weights that turn PPO's surrogate into
    the decoupled one of Hilton et al. 2021. As there, the importance ratio is at most 100.
    """
    near = (log_probs - proximal).clamp(-_FARTHEST_LOG_RATIO, _FARTHEST_LOG_RATIO)
    weights = ((log_probs - behaviour).clamp(max=_LOG_OF_LARGEST_RATIO) - near).exp()
    return log_probs - near, weights


@dataclass(frozen=True, kw_only=True)
class PpoLoss(Loss):
    """The sum of whichever of these terms are present, with r = pi(a | s) / pi_old(a | s):

    policy term:  -mean(min(r A, clip(r, 1 - clip_range, 1 + clip_range) A)) - ent_coef * entropy
    value term:   vf_coef * mean((V - returns)^2)
    reference:    kl_coef * KL(reference || policy)
    bounds:       bounds_coef * the penalty on action means beyond the bounds
    """

    distribution: Distribution
    value_size: int = 1
    has_policy_term: bool = True
    has_value_term: bool = True
    clip_range: float = math.inf
    clip_range_vf: float | None = None
    vf_coef: float = 0.0
    ent_coef: float = 0.0
    normalize_advantage: bool = False
    reference: ReferencePolicy | None = None
    bounds: ActionBounds | None = None
    bounds_coef: float = 0.0
    custom_loss: Callable[[Tensors, Tensors, Tensor], Any] | None = None
    """The user's `loss=`. It is given the sum above, and what it returns replaces that sum."""

    @property
    def stat_names(self) -> tuple[str, ...]:
        names = ["loss", *STAT_NAMES]
        if self.reference:
            names.append("kl")
        if self.bounds:
            names.append("bounds_loss")
        return tuple(names)

    @property
    def _has_penalty(self) -> bool:
        return bool(self.reference or self.bounds)

    @property
    def heads(self) -> tuple[str, ...]:
        heads = self.distribution.heads if self.has_policy_term or self._has_penalty else ()
        return (*heads, "value") if self.has_value_term else heads

    @property
    def fields(self) -> tuple[str, ...]:
        names = ["actions", "log_probs", "advantages"] if self.has_policy_term else []
        if self.has_value_term:
            names += ["returns"] if self.clip_range_vf is None else ["returns", "values"]
        if self.reference:
            names += self.reference.fields
        return tuple(names)

    def evaluate(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        loss, stats = self._builtin_loss(outputs, batch)
        if self.custom_loss is None:
            return loss, stats
        given = {**batch, "advantages": self._advantages(batch)}
        own = self.custom_loss(dict(outputs), given, loss)
        if not isinstance(own, Tensor) or own.ndim or own.requires_grad != loss.requires_grad:
            found = f"a tensor of shape {list(own.shape)}" if isinstance(own, Tensor) else repr(own)
            raise FastRLError(
                f"loss must return one number, as a tensor that depends on the outputs, not {found}"
            )
        return own.to(loss), stats

    def _advantages(self, batch: Tensors) -> Tensor:
        raw = batch["advantages"]
        weights = torch.full_like(raw, 1 / len(raw))
        return standardized(raw, weights) if self.normalize_advantage else raw

    def _builtin_loss(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        if self.reference and self.reference.is_proximal:
            loss, stats = self._decoupled_loss(outputs, batch, self.reference.outputs(batch))
        else:
            loss, stats = self._clipped_loss(self._arguments(outputs, batch))
        penalties: list[tuple[Tensor | float, Tensor]] = []
        if self.reference:
            kl = self.distribution.kl_divergence(self.reference.outputs(batch), outputs).mean()
            penalties.append((self.reference.kl_coef.to(kl), kl))
        if self.bounds:
            penalties.append((self.bounds_coef, self.bounds.penalty(outputs["policy"])))
        for coefficient, penalty in penalties:
            loss, stats = loss + coefficient * penalty, torch.cat([stats, penalty.detach()[None]])
        return loss, stats

    def _clipped_loss(self, arguments: PpoArguments) -> tuple[Tensor, Tensor]:
        # The compiled op takes neither actions of several parts nor vector values.
        if self.distribution.segments or self.value_size > 1:
            return torch_ppo_loss(arguments, self.distribution.segments)
        return ppo_loss(arguments)

    def _decoupled_loss(
        self, outputs: Tensors, batch: Tensors, proximal: Tensors
    ) -> tuple[Tensor, Tensor]:
        advantages, behaviour = self._advantages(batch), batch["log_probs"]
        with torch.no_grad():
            log_probs = self.distribution.log_prob(outputs, batch["actions"])
            proximal_log_probs = self.distribution.log_prob(proximal, batch["actions"])
            old_log_probs, weights = _decoupled(log_probs, proximal_log_probs, behaviour)
        arguments = self._arguments(outputs, batch)._replace(
            old_log_probs=old_log_probs, advantages=weights * advantages, normalize_advantage=False
        )
        loss, stats = self._clipped_loss(arguments)
        stats = stats.clone()
        log_ratio = log_probs - behaviour
        stats[_APPROX_KL] = (log_ratio.expm1() - log_ratio).mean()
        return loss, stats

    def gradients(self, outputs: Tensors, batch: Tensors) -> tuple[Tensors, Stats]:
        """The kernels give the gradients along with the loss, which is faster than autograd."""
        gpu, segments = gpu_holding(next(iter(outputs.values()))), self.distribution.segments
        has_kernel = gpu is None or (
            PPO_LOSS.is_available(gpu) and len(segments) <= gpu.module.MOST_SEGMENTS
        )
        if self._has_penalty or self.custom_loss or not has_kernel:
            return super().gradients(outputs, batch)
        detached = {head: output.detach() for head, output in outputs.items()}
        arguments = dense_arguments(self._arguments(detached, batch))
        if gpu is None:
            loss, stats, found = run_kernel(self._bind_batch(arguments), arguments)
        else:
            segments = segments if self.has_policy_term else ()
            loss, stats, found = PPO_LOSS(gpu, arguments, segments, self.value_size)
        by_head = dict(zip(("policy", "log_std", "value"), found, strict=True))
        gradients = {head: by_head[head].view_as(output) for head, output in detached.items()}
        return gradients, join_stats(loss, stats)

    def compile(
        self, network: core.Network, inputs: Tensor, order: Tensor, fields: Tensors
    ) -> core.NetworkLoss | None:
        if self.custom_loss:
            return None
        compiled = core.NetworkPpoLoss(
            network, inputs, order, self._bind_batch(self._arguments({}, fields))
        )
        if reference := self.reference:
            outputs = reference.outputs(fields)
            compiled.add_reference(
                outputs["policy"], outputs.get("log_std"), reference.kl_coef, reference.is_proximal
            )
        if self.bounds:
            compiled.add_bounds(self.bounds.centre, self.bounds.scale, self.bounds_coef)
        return compiled

    def without_standardizing(self) -> tuple[Loss, tuple[str, ...]]:
        fields = ("advantages",) if self.normalize_advantage and self.has_policy_term else ()
        return replace(self, normalize_advantage=False), fields

    def _bind_batch(self, arguments: PpoArguments) -> core.PpoBatch:
        d = self.distribution
        return bind_batch(
            arguments, d.size, gaussian=d.gaussian, segments=d.segments, value_size=self.value_size
        )

    def _arguments(self, outputs: Tensors, batch: Tensors) -> PpoArguments:
        return PpoArguments(
            policy=outputs.get("policy") if self.has_policy_term else None,
            log_std=outputs.get("log_std") if self.has_policy_term else None,
            values=outputs["value"].squeeze(1) if "value" in outputs else None,
            actions=batch.get("actions"),
            old_log_probs=batch.get("log_probs"),
            advantages=batch.get("advantages"),
            returns=batch.get("returns"),
            old_values=batch.get("values"),
            action_masks=None,
            weights=None,
            clip_range=self.clip_range,
            clip_range_vf=self.clip_range_vf if self.has_value_term else None,
            vf_coef=self.vf_coef,
            ent_coef=self.ent_coef,
            normalize_advantage=self.normalize_advantage,
        )
