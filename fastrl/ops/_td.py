"""Tanh-Gaussian actions, TD targets, and the actor's loss for the off-policy algorithms.

On the CPU these are compiled, in csrc/ops/td/td.h. On a GPU they are torch ops, replayed as CUDA
graphs.
"""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from fastrl._utils.extension import core
from fastrl.ops._adam import Stats
from fastrl.ops._device import gpu_holding
from fastrl.ops._graph import GraphRecorder
from fastrl.ops._ppo_reference import HALF_LOG_TWO_PI
from fastrl.ops._sample import HIGHEST_LOG_STD, LOWEST_LOG_STD

ACTOR_STATS = ("actor_loss", "q_mean", "entropy")


class TanhGaussianActions(Protocol):
    def draw(self, step: int, noise_std: float, noise_clip: float, /) -> bool:
        """Samples actions into the last columns of `critic_inputs`.

        `noise_std` and `noise_clip` apply only to a deterministic actor, which has no `log_std`.
        """

    def bind_loss(
        self,
        values: Tensor,
        d_actions: Tensor,
        log_alpha: Tensor | None,
        d_mean: Tensor,
        d_log_std: Tensor | None,
        /,
    ) -> None:
        """Binds the tensors of the loss, mean(alpha * log_prob - min over critics of `values`).

        `d_actions` holds each critic's dQ/da. `d_mean` and `d_log_std` receive the gradients.
        """

    def differentiate(self) -> Stats:
        """Writes the loss's gradients for the latest `draw`, and returns `ACTOR_STATS`."""


class _GpuTanhGaussianActions:
    """Every intermediate result has a tensor of its own, which the graphs read and write."""

    def __init__(
        self,
        outputs: Mapping[str, Tensor],
        critic_inputs: Tensor,
        log_probs: Tensor,
        key: int,
        graphs: GraphRecorder,
    ) -> None:
        mean = self._mean = outputs["policy"]
        self._log_std, self._log_probs, self._key = outputs.get("log_std"), log_probs, key
        self._actions = critic_inputs[:, -mean.shape[1] :]
        self._noise, self._deviation, self._log_derivative = mean.new_zeros((3, *mean.shape))
        self._stats = mean.new_zeros(len(ACTOR_STATS))
        (self._tanh,) = graphs.graphed(self._run_tanh)
        (self._differentiate,) = graphs.graphed(self._run_differentiate)

    def draw(self, step: int, noise_std: float, noise_clip: float, /) -> bool:
        # A new tensor each time, since the upload may still be reading the previous one.
        noise = torch.empty_like(self._mean, device="cpu", pin_memory=self._mean.is_cuda)
        core.draw_normals(noise, self._key, step)
        if self._log_std is None:
            noise.mul_(noise_std).clamp_(-noise_clip, noise_clip)
        self._noise.copy_(noise, non_blocking=True)
        self._tanh()
        return True

    def _run_tanh(self) -> None:
        x, noise = self._mean, self._noise
        if self._log_std is None:
            self._actions.copy_((x.tanh() + noise).clamp(-1, 1))
        else:
            log_std = self._log_std.clamp(LOWEST_LOG_STD, HIGHEST_LOG_STD)
            x = x + torch.mul(log_std.exp(), noise, out=self._deviation)
            self._actions.copy_(x.tanh())
        torch.mul(math.log(2) - x.abs() - (-2 * x.abs()).exp().log1p(), 2, out=self._log_derivative)
        if self._log_std is not None:
            densities = -0.5 * noise * noise - log_std - HALF_LOG_TWO_PI - self._log_derivative
            torch.sum(densities, 1, out=self._log_probs)

    def bind_loss(
        self,
        values: Tensor,
        d_actions: Tensor,
        log_alpha: Tensor | None,
        d_mean: Tensor,
        d_log_std: Tensor | None,
        /,
    ) -> None:
        self._loss = (values, d_actions, log_alpha, d_mean, d_log_std)

    def differentiate(self) -> Tensor:
        self._differentiate()
        return self._stats

    def _run_differentiate(self) -> None:
        values, d_actions, log_alpha, d_mean, d_log_std = self._loss
        minimum, critic = values.min(0)
        dq_da = d_actions.gather(0, critic[None, :, None].expand_as(d_actions[:1]))[0]
        alpha = values.new_zeros(()) if log_alpha is None else log_alpha[0].exp()
        d_x = 2 * alpha * self._actions - dq_da * self._log_derivative.exp()
        torch.div(d_x, len(d_x), out=d_mean)
        if d_log_std is not None and self._log_std is not None:
            is_unclamped = self._log_std.clamp(LOWEST_LOG_STD, HIGHEST_LOG_STD) == self._log_std
            torch.div((d_x * self._deviation - alpha) * is_unclamped, len(d_x), out=d_log_std)
        value, entropy = minimum.mean(), -self._log_probs.mean()
        torch.stack([-(alpha * entropy + value), value, entropy], out=self._stats)


def bind_tanh_gaussian(
    outputs: Mapping[str, Tensor],
    critic_inputs: Tensor,
    log_probs: Tensor,
    key: int,
    graphs: GraphRecorder,
) -> TanhGaussianActions:
    if gpu_holding(critic_inputs) is None:
        return core.TanhGaussianActions(
            outputs["policy"], outputs.get("log_std"), critic_inputs, log_probs, key
        )
    return _GpuTanhGaussianActions(outputs, critic_inputs, log_probs, key, graphs)


def bind_td_targets(
    rewards: Tensor,
    discounts: Tensor,
    next_values: Tensor,
    log_probs: Tensor | None = None,
    log_alpha: Tensor | None = None,
    *,
    out: Tensor,
    graphs: GraphRecorder,
) -> Callable[[], None]:
    """Returns a function that computes the TD targets. `next_values` is `[critics, batch]`.

    out = rewards + discounts * (min over critics of next_values - alpha * log_probs)
    """
    if gpu_holding(out) is None:
        return core.TdTargets(rewards, discounts, next_values, log_probs, log_alpha, out).run

    def run() -> None:
        bonus = 0 if log_alpha is None or log_probs is None else -log_alpha.exp() * log_probs
        torch.addcmul(rewards, discounts, next_values.amin(0) + bonus, out=out)

    return graphs.graphed(run)[0]


def bind_greedy_targets(
    rewards: Tensor,
    discounts: Tensor,
    next_q: Tensor,
    next_quantiles: Tensor,
    *,
    out: Tensor,
    graphs: GraphRecorder,
) -> Callable[[], None]:
    """Returns a function that computes the TD targets of DQN and QR-DQN, as `[batch, quantiles]`.

    out = rewards + discounts * the next_quantiles of the action with the largest next_q

    `next_quantiles` is `[batch, quantiles * actions]`. An illegal action's `next_q` is minus
    infinity, and where no action is legal, the target is the reward.
    """
    if gpu_holding(out) is None:
        return core.GreedyTargets(rewards, discounts, next_q, next_quantiles, out).run

    def run() -> None:
        largest, best = next_q.max(1)
        chosen = best[:, None, None].expand(*out.shape, 1)
        future = next_quantiles.view(*out.shape, -1).gather(2, chosen)[:, :, 0] * discounts[:, None]
        ends = (discounts == 0) | largest.isneginf()
        torch.add(rewards[:, None], future.masked_fill(ends[:, None], 0), out=out)

    return graphs.graphed(run)[0]


def bind_truncated_targets(
    rewards: Tensor,
    discounts: Tensor,
    next_quantiles: Tensor,
    log_probs: Tensor,
    log_alpha: Tensor,
    *,
    out: Tensor,
    graphs: GraphRecorder,
) -> Callable[[], None]:
    """Returns a function that computes TQC's TD targets, as `[batch, kept]` in any order.

    out = rewards + discounts * (the smallest of all critics' quantiles - alpha * log_probs)

    `next_quantiles` is `[critics, batch, quantiles]`.
    """
    if gpu_holding(out) is None:
        return core.TruncatedTargets(
            rewards, discounts, next_quantiles, log_probs, log_alpha, out
        ).run

    def run() -> None:
        pooled = next_quantiles.transpose(0, 1).flatten(1)
        kept = pooled.sort(1).values[:, : out.shape[1]] - (log_alpha.exp() * log_probs)[:, None]
        torch.addcmul(rewards[:, None], discounts[:, None], kept, out=out)

    return graphs.graphed(run)[0]


def bind_temperature_gradient(gradient: Tensor, target_entropy: float) -> Callable[[Stats], None]:
    """Returns a function that takes `ACTOR_STATS`, and writes the temperature's gradient.

    The loss is log(alpha) * (entropy - target_entropy), and the parameter is log(alpha).
    """
    # On the CPU, writing a number to an array is several times faster than to a tensor.
    entry = gradient if gpu_holding(gradient) else gradient.numpy()
    entropy = ACTOR_STATS.index("entropy")

    def set_gradient(stats: Stats) -> None:
        entry[0] = stats[entropy] - target_entropy

    return set_gradient
