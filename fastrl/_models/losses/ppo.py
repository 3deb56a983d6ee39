"""PPO's loss with its penalties, as an objective that any network can be trained on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, allocate
from fastrl._distributed.base import Communicator
from fastrl._envs.spaces import ActionCodec
from fastrl._models.distributions import Distribution, Tensors
from fastrl._models.optim import ComputeGradients, as_stats
from fastrl._utils.errors import FastRLError
from fastrl._utils.extension import core
from fastrl.ops._adam import Stats
from fastrl.ops._checks import STAT_NAMES, PpoArguments
from fastrl.ops._device import gpu_holding, read
from fastrl.ops._ppo_loss import PPO_LOSS, bind_batch, dense_arguments, ppo_loss, run_kernel
from fastrl.ops._ppo_reference import standardized, torch_ppo_loss

_SOFT_BOUND = 1.1
_LOG_OF_LARGEST_RATIO = math.log(100)
# The proximal policy cancels out of the gradient, so this only keeps the factors finite.
_FARTHEST_LOG_RATIO = 8.0


class ReferencePolicy:
    """Another policy, whose outputs are fields of the rollout. The loss gains
    kl_coef * KL(anchor || policy). If it is proximal, the ratio to it is what is clipped.
    """

    def __init__(
        self, distribution: Distribution, device: torch.device, *, is_proximal: bool = False
    ) -> None:
        self.is_proximal = is_proximal
        self.field_names = {head: f"anchor_{head}" for head in distribution.heads}
        self.fields: Fields = {
            self.field_names[head]: ((size,), torch.float32)
            for head, size in distribution.head_sizes.items()
        }
        self.kl_coef = allocate((), torch.float64, device)

    def outputs(self, tables: Tensors) -> dict[str, Tensor]:
        return {head: tables[name] for head, name in self.field_names.items()}

    def set_coefficient(self, value: float) -> None:
        """It reaches objectives that are already bound."""
        self.kl_coef.fill_(value)

    def with_hinge(
        self,
        compute_gradients: ComputeGradients,
        kl_index: int,
        hinge: float,
        knee: float,
        comm: Communicator,
    ) -> ComputeGradients:
        """Adds hinge * max(KL - knee, 0)^2 to the loss, where KL is the mean over all ranks.

        That term's slope adds to the coefficient, so the gradient takes a second pass.
        """
        coefficient = self.kl_coef.clone()

        def hinged(start: int, stop: int) -> Stats:
            stats: Any = compute_gradients(start, stop)
            excess = stats[kl_index] - knee
            if isinstance(excess, Tensor):
                # A single GPU takes the second pass rather than wait to learn whether it is needed.
                excess = excess.relu()
                is_needed = comm.size == 1 or bool(read(excess > 0))
            else:
                is_needed = excess > 0
            if is_needed:
                self.kl_coef += 2 * hinge * excess
                compute_gradients(start, stop)
                self.kl_coef.copy_(coefficient)
                stats[0] += hinge * excess * excess
            return stats  # type: ignore[no-any-return]

        return hinged


def decoupled(log_probs: Tensor, proximal: Tensor, behaviour: Tensor) -> tuple[Tensor, Tensor]:
    """The old log-probabilities and the advantages' weights that turn PPO's surrogate into the
    decoupled one (Hilton et al. 2021), with their limit of 100 on the importance ratio.
    """
    near = (log_probs - proximal).clamp(-_FARTHEST_LOG_RATIO, _FARTHEST_LOG_RATIO)
    weights = ((log_probs - behaviour).clamp(max=_LOG_OF_LARGEST_RATIO) - near).exp()
    return log_probs - near, weights


@dataclass(frozen=True, eq=False)
class Bounds:
    """(mean - centre) * scale puts the bounds at -1 and 1. An open dimension has scale 0."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def of(cls, actions: ActionCodec, device: torch.device) -> "Bounds":
        low, high = (bound.astype(np.float64) / 2 for bound in (actions.low, actions.high))
        is_closed = actions.is_bounded & (low < high)
        centre, scale = (low + high) * is_closed, is_closed / np.where(is_closed, high - low, 1)
        return cls(*(torch.tensor(x, dtype=torch.float32, device=device) for x in (centre, scale)))

    def loss(self, policy: Tensor) -> Tensor:
        means = policy[:, -len(self.centre) :]
        excess = (((means - self.centre) * self.scale).abs() - _SOFT_BOUND).relu()
        return excess.square().sum(1).mean()


Fuse = Callable[[core.PpoBatch], core.MlpPpoLoss]
_APPROX_KL = STAT_NAMES.index("approx_kl")


class Loss(ABC):
    """Any torch expression of the outputs will do, whichever kind of network made them."""

    @property
    @abstractmethod
    def stat_names(self) -> tuple[str, ...]:
        """The loss's name, then those of the statistics."""

    @property
    @abstractmethod
    def heads(self) -> tuple[str, ...]:
        """The network outputs that it reads."""

    @property
    @abstractmethod
    def fields(self) -> tuple[str, ...]:
        """The rollout fields that it reads."""

    @abstractmethod
    def loss(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        """The loss, and a vector of statistics."""

    def compiled(self, tables: Tensors, fuse: Fuse) -> core.MlpPpoLoss | None:
        """The same loss over all rows of `fields`, fused with a native network's passes."""
        return None

    def without_standardizing(self) -> tuple["Loss", tuple[str, ...]]:
        """Itself, for a caller who standardises each minibatch of the fields that it names."""
        return self, ()

    def gradients(self, outputs: Tensors, batch: Tensors) -> tuple[Tensors, Stats]:
        """The loss's gradient for each output, and the values of `stat_names`."""
        # Copies, since a user's loss may keep them, and a CUDA graph overwrites its outputs.
        leaves = {head: out.detach().clone().requires_grad_() for head, out in outputs.items()}
        with torch.enable_grad():
            loss, stats = self.loss(leaves, batch)
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        return dict(zip(leaves, gradients, strict=True)), _as_stats(loss.detach(), stats)

    def measure(self, outputs: Tensors, batch: Tensors) -> Stats:
        """Those values alone."""
        return _as_stats(*self.loss(outputs, batch))


def _as_stats(loss: Tensor, stats: Tensor) -> Stats:
    return as_stats(torch.cat([loss[None], stats]))


@dataclass(frozen=True, kw_only=True)
class PpoLoss(Loss):
    """The clipped surrogate with its entropy bonus, the value loss, and penalties, in any sum."""

    distribution: Distribution
    value_size: int = 1
    trains_actor: bool = True
    trains_critic: bool = True
    clip_range: float = math.inf
    clip_range_vf: float | None = None
    vf_coef: float = 0.0
    ent_coef: float = 0.0
    normalize_advantage: bool = False
    reference: ReferencePolicy | None = None
    bounds: Bounds | None = None
    bounds_coef: float = 0.0
    custom_loss: Callable[[Tensors, Tensors, Tensor], Any] | None = None
    """A caller's, in place of the sum that it is given."""

    @property
    def stat_names(self) -> tuple[str, ...]:
        return (
            "loss",
            *STAT_NAMES,
            *["kl"] * bool(self.reference),
            *["bounds_loss"] * bool(self.bounds),
        )

    @property
    def _is_penalized(self) -> bool:
        return bool(self.reference or self.bounds)

    @property
    def heads(self) -> tuple[str, ...]:
        reads_actor = self.trains_actor or self._is_penalized
        return self.distribution.heads * reads_actor + ("value",) * self.trains_critic

    @property
    def fields(self) -> tuple[str, ...]:
        actor = ("actions", "log_probs", "advantages")
        critic = ("returns",) if self.clip_range_vf is None else ("returns", "values")
        reference = tuple(self.reference.fields) if self.reference else ()
        return actor * self.trains_actor + critic * self.trains_critic + reference

    def loss(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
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
        shares = torch.full_like(raw, 1 / len(raw))
        return standardized(raw, shares) if self.normalize_advantage else raw

    def _builtin_loss(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        if self.reference and self.reference.is_proximal:
            loss, stats = self._decoupled_loss(outputs, batch, self.reference.outputs(batch))
        else:
            loss, stats = self._plain_loss(self._arguments(outputs, batch))
        penalties: list[tuple[Tensor | float, Tensor]] = []
        if self.reference:
            kl = self.distribution.divergence(self.reference.outputs(batch), outputs).mean()
            penalties.append((self.reference.kl_coef.to(kl), kl))
        if self.bounds:
            penalties.append((self.bounds_coef, self.bounds.loss(outputs["policy"])))
        for coefficient, penalty in penalties:
            loss, stats = loss + coefficient * penalty, torch.cat([stats, penalty.detach()[None]])
        return loss, stats

    def _plain_loss(self, arguments: PpoArguments) -> tuple[Tensor, Tensor]:
        if self.distribution.segments or self.value_size > 1:  # The ops take neither.
            return torch_ppo_loss(arguments, self.distribution.segments)
        return ppo_loss(arguments)

    def _decoupled_loss(
        self, outputs: Tensors, batch: Tensors, proximal: Tensors
    ) -> tuple[Tensor, Tensor]:
        advantages, behaviour = self._advantages(batch), batch["log_probs"]
        with torch.no_grad():
            now, then = (
                self.distribution.log_prob(o, batch["actions"]) for o in (outputs, proximal)
            )
            old_log_probs, weights = decoupled(now, then, behaviour)
        arguments = self._arguments(outputs, batch)._replace(
            old_log_probs=old_log_probs, advantages=weights * advantages, normalize_advantage=False
        )
        loss, stats = self._plain_loss(arguments)
        stats = stats.clone()
        stats[_APPROX_KL] = ((now - behaviour).expm1() - (now - behaviour)).mean()
        return loss, stats

    def gradients(self, outputs: Tensors, batch: Tensors) -> tuple[Tensors, Stats]:
        """The kernels give them with the loss, so autograd need not be asked."""
        gpu, segments = gpu_holding(next(iter(outputs.values()))), self.distribution.segments
        has_kernel = gpu is None or (
            PPO_LOSS.is_available(gpu) and len(segments) <= gpu.module.MOST_SEGMENTS
        )
        if self._is_penalized or self.custom_loss or not has_kernel:
            return super().gradients(outputs, batch)
        detached = {head: output.detach() for head, output in outputs.items()}
        a = dense_arguments(self._arguments(detached, batch))
        if gpu is None:
            loss, stats, found = run_kernel(self._bound(a), a)
        else:
            loss, stats, found = PPO_LOSS(gpu, a, segments * self.trains_actor, self.value_size)
        by_head = dict(zip(("policy", "log_std", "value"), found, strict=True))
        gradients = {head: by_head[head].view_as(output) for head, output in detached.items()}
        return gradients, _as_stats(loss, stats)

    def _bound(self, arguments: PpoArguments) -> core.PpoBatch:
        d = self.distribution
        return bind_batch(
            arguments, d.size, gaussian=d.gaussian, segments=d.segments, value_size=self.value_size
        )

    def compiled(self, tables: Tensors, fuse: Fuse) -> core.MlpPpoLoss | None:
        if self.custom_loss:
            return None
        fused, reference = fuse(self._bound(self._arguments({}, tables))), self.reference
        if reference:
            held = reference.outputs(tables)
            fused.add_anchor(
                held["policy"], held.get("log_std"), reference.kl_coef, reference.is_proximal
            )
        if self.bounds:
            fused.add_bounds(self.bounds.centre, self.bounds.scale, self.bounds_coef)
        return fused

    def without_standardizing(self) -> tuple[Loss, tuple[str, ...]]:
        standardizes = self.normalize_advantage and self.trains_actor
        return replace(self, normalize_advantage=False), ("advantages",) * standardizes

    def _arguments(self, outputs: Tensors, batch: Tensors) -> PpoArguments:
        return PpoArguments(
            policy=outputs.get("policy") if self.trains_actor else None,
            log_std=outputs.get("log_std") if self.trains_actor else None,
            values=outputs["value"].squeeze(1) if "value" in outputs else None,
            actions=batch.get("actions"),
            old_log_probs=batch.get("log_probs"),
            advantages=batch.get("advantages"),
            returns=batch.get("returns"),
            old_values=batch.get("values"),
            action_masks=None,
            weights=None,
            clip_range=self.clip_range,
            clip_range_vf=self.clip_range_vf if self.trains_critic else None,
            vf_coef=self.vf_coef,
            ent_coef=self.ent_coef,
            normalize_advantage=self.normalize_advantage,
        )
