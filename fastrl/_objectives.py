"""Objectives turn a network's outputs on some rows of a rollout into a loss and statistics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fastrl._compiled import core
from fastrl._distributions import Distribution
from fastrl._gpu.device import gpu_holding
from fastrl.ops._arguments import STAT_NAMES, PpoArguments
from fastrl.ops._gpu_loss import PPO_LOSS
from fastrl.ops._loss import bind_batch, dense_arguments, ppo_loss

Tensors = Mapping[str, Tensor]


class Objective(ABC):
    """Any torch expression of the outputs will do, whichever kind of network made them."""

    stat_names: tuple[str, ...]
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

    def compiled(self, tables: Tensors) -> core.PpoBatch | None:
        """The same loss over all rows of `fields`, in a form that the native network can fuse."""
        return None

    def without_standardizing(self) -> tuple["Objective", tuple[str, ...]]:
        """Itself, for a caller who standardises each minibatch of the fields that it names."""
        return self, ()

    def gradients(self, outputs: Tensors, batch: Tensors) -> tuple[Tensors, Any]:
        """The loss's gradient for each output, and the values of `stat_names` for `Accumulate`."""
        leaves = {head: output.detach().requires_grad_() for head, output in outputs.items()}
        with torch.enable_grad():
            loss, stats = self.loss(leaves, batch)
        gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
        values = torch.cat([loss.detach()[None], stats])
        on_host = gpu_holding(values) is None
        return dict(zip(leaves, gradients, strict=True)), values.tolist() if on_host else values


@dataclass(frozen=True, kw_only=True)
class PpoObjective(Objective):
    """The clipped surrogate with its entropy bonus, the value loss, or their sum."""

    distribution: Distribution
    trains_actor: bool = True
    trains_critic: bool = True
    clip_range: float
    clip_range_vf: float | None
    vf_coef: float
    ent_coef: float
    normalize_advantage: bool

    stat_names = ("loss", *STAT_NAMES)

    @property
    def heads(self) -> tuple[str, ...]:
        return self.distribution.heads * self.trains_actor + ("value",) * self.trains_critic

    @property
    def fields(self) -> tuple[str, ...]:
        actor = ("actions", "log_probs", "advantages")
        critic = ("returns",) if self.clip_range_vf is None else ("returns", "values")
        return actor * self.trains_actor + critic * self.trains_critic

    def loss(self, outputs: Tensors, batch: Tensors) -> tuple[Tensor, Tensor]:
        return ppo_loss(self._arguments(outputs, batch))

    def gradients(self, outputs: Tensors, batch: Tensors) -> tuple[Tensors, Any]:
        """A GPU's kernel gives them with the loss, so autograd need not be asked."""
        gpu = gpu_holding(next(iter(outputs.values())))
        if gpu is None or not PPO_LOSS.serves(gpu):
            return super().gradients(outputs, batch)
        detached = {head: output.detach() for head, output in outputs.items()}
        loss, stats, found = PPO_LOSS(gpu, *dense_arguments(self._arguments(detached, batch)))
        by_head = dict(zip(("policy", "log_std", "value"), found, strict=True))
        gradients = {head: by_head[head].view_as(output) for head, output in detached.items()}
        return gradients, torch.cat([loss[None], stats])

    def compiled(self, tables: Tensors) -> core.PpoBatch:
        actions = self.distribution
        return bind_batch(self._arguments({}, tables), actions.size, gaussian=actions.gaussian)

    def without_standardizing(self) -> tuple[Objective, tuple[str, ...]]:
        standardizes = self.normalize_advantage and self.trains_actor
        return replace(self, normalize_advantage=False), ("advantages",) * standardizes

    def _arguments(self, outputs: Tensors, batch: Tensors) -> PpoArguments:
        return PpoArguments(
            policy=outputs.get("policy"),
            log_std=outputs.get("log_std"),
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
