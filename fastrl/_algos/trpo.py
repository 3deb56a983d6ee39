"""Trust region policy optimisation (Schulman et al. 2015), and the natural policy gradient (Kakade
2001). An update computes advantages A by GAE, as PPO does, and then takes one step of the actor:

    surrogate    L = mean(pi(a | s) / pi_old(a | s) * A) + ent_coef * entropy,   g = grad L
    direction    x = (F + damping * I)^-1 g by conjugate gradients, where F is the Fisher matrix
    full step    x * sqrt(2 * target_kl / (x . (F + damping * I) x))
    line search  shrink the step until L improves and KL(pi_old || pi) <= target_kl

NPG takes the full step without a line search. The critic is fitted separately, by SGD.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._algos.base import Metrics, OnPolicyAlgorithm
from fastrl._algos.common.fused_advantages import advantage_estimator
from fastrl._algos.common.on_policy import (
    ValueFunctionUpdate,
    penalized_bounds,
    record_reference,
    std_metric,
)
from fastrl._algos.common.sgd import Minibatches, measure
from fastrl._buffers.rollout import Rollout
from fastrl._config.schedules import value_at
from fastrl._config.trpo import TRPOSettings
from fastrl._distributed.base import Communicator
from fastrl._models.backend import Backend
from fastrl._models.losses.ppo import PpoLoss, ReferencePolicy
from fastrl._models.normalizers import MinibatchStandardizer
from fastrl._models.optim import diverged, mean_over_ranks
from fastrl._models.policy import Policy
from fastrl._utils.errors import log

# The solver stops once the residual's norm is this share of the target's. The products are float32,
# so a smaller share would be noise.
_TOLERANCE = 1e-5


class Solution(NamedTuple):
    x: Tensor
    curvature: float
    """x . A x, or 0 if no iteration could be made."""
    iterations: int


def dot(first: Tensor, second: Tensor) -> float:
    return float(first @ second)


def conjugate_gradient(
    multiply: Callable[[Tensor], Tensor], target: Tensor, most: int, comm: Communicator
) -> Solution:
    """Solves A x = target approximately, in at most `most` calls of `multiply`, which is v -> A v.
    It stops early at a direction along which A is not positive.
    """
    x, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    error = dot(target, target)
    enough, curvature = _TOLERANCE**2 * error, 0.0
    for iterations in range(most):
        product = multiply(direction)
        along = dot(direction, product)
        # Ranks may round differently, and must still stop together.
        if not comm.vote(0 < along < math.inf):
            return Solution(x, curvature, iterations)
        length = error / along
        x.add_(direction, alpha=length)
        residual.sub_(product, alpha=length)
        curvature += length * error
        earlier, error = error, dot(residual, residual)
        if not comm.vote(error > enough):
            return Solution(x, curvature, iterations + 1)
        direction.mul_(error / earlier).add_(residual)
    return Solution(x, curvature, most)


class TRPOAlgorithm(OnPolicyAlgorithm):
    def __init__(self, policy: Policy, settings: TRPOSettings, backend: Backend) -> None:
        self._policy, self._settings, self._backend = policy, settings, backend
        self._comm = backend.comm
        self._minibatches = Minibatches(settings.seed, backend.comm)
        self._gae = advantage_estimator(policy, settings, backend)
        self._critic = ValueFunctionUpdate(policy, settings, backend, self._minibatches)
        self._old_policy = ReferencePolicy(policy.distribution, policy.device)
        self._bounds = penalized_bounds(policy, settings)
        self.fields = {**self._gae.fields, **self._old_policy.fields}
        self.extra_bytes_per_sample = self._critic.extra_bytes_per_sample
        self.stateful_parts = [self._minibatches, self._critic, self._gae]
        self._announced_skips: set[str] = set()
        # The solver and the line search need the same function each time, so dropout is off.
        policy.actor.has_training_mode = False

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        s, policy = self._settings, self._policy
        gamma, gae_lambda = value_at(s.gamma, progress), value_at(s.gae_lambda, progress)
        critic_rate = value_at(s.learning_rate, progress)

        pending = [self._gae.compute(rollout, gamma, gae_lambda)]
        if self._critic.comes_before_actor:
            pending.append(self._critic.fit_rollout(rollout, critic_rate, progress))
            self._gae.revise_advantages(rollout, gamma, gae_lambda)
        if s.normalize_advantage:
            advantages, indices = rollout.buffer["advantages"].view(-1), rollout.indices
            MinibatchStandardizer(advantages, indices, [0, len(indices)], self._comm).apply()

        # Without clipping, PPO's policy term is -L. The reference has weight 0, and gives the KL.
        record_reference(policy, self._old_policy, rollout)
        objective = PpoLoss(
            distribution=policy.distribution,
            has_value_term=False,
            ent_coef=value_at(s.ent_coef, progress),
            reference=self._old_policy,
            bounds=self._bounds,
            bounds_coef=value_at(s.bounds_loss_coef, progress),
        )
        metrics = self._step(objective, rollout, value_at(s.target_kl, progress))

        if self._critic.comes_after_actor:
            pending.append(self._critic.fit_rollout(rollout, critic_rate, progress))
        std = std_metric(policy, self._backend)
        for more_metrics in pending:
            metrics |= more_metrics()
        return {**metrics, **std(metrics["entropy"])}

    def _step(self, objective: PpoLoss, rollout: Rollout, target_kl: float) -> dict[str, float]:
        """Takes the natural gradient step, or skips it with a warning. Returns its metrics."""
        actor, comm = self._policy.actor, self._comm
        before = measure(actor, objective, rollout, comm, differentiate=True)()
        gradient = -actor.gradients.double()
        if not math.isfinite(norm := math.sqrt(dot(gradient, gradient))):
            raise diverged(norm)

        after, backtracks, iterations = None, 0, 0
        if norm == 0:
            reason = "the surrogate's gradient is zero, as with constant advantages"
        else:
            # Only the gradient's direction matters, and at unit length no product leaves the range
            # of float32.
            x, curvature, iterations = conjugate_gradient(
                self._damped_fisher(rollout), gradient / norm, self._settings.cg_max_steps, comm
            )
            reason = "the curvature along the gradient is not positive; cg_damping adds to it"
            if iterations:
                step = x * math.sqrt(2 * target_kl / curvature)
                after, backtracks = self._line_search(
                    objective, rollout, step, before["loss"], target_kl
                )
                reason = "the line search found no acceptable step length"
        if after is None and reason not in self._announced_skips:
            self._announced_skips.add(reason)
            log.warning(
                "a policy step was skipped (the metric step_skipped marks each): %s", reason
            )
        final = after or {**before, "kl": 0.0}
        return {
            "surrogate": -final["policy_loss"],
            **{name: final[name] for name in ("kl", "entropy", "bounds_loss") if name in final},
            "grad_norm": norm,
            "cg_steps": iterations,
            "backtracks": backtracks,
            "step_skipped": int(after is None),
        }

    def _damped_fisher(self, rollout: Rollout) -> Callable[[Tensor], Tensor]:
        """Returns the function v -> (F + damping * I) v, with F a mean over all ranks' samples."""
        s, actor, indices = self._settings, self._policy.actor, rollout.indices
        if s.sub_sampling_factor > 1:
            # The subset is random, since every k-th sample would often be of the same environments.
            indices = indices.clone()
            self._minibatches.shuffle(indices, actor, rollout)
            indices = indices[: math.ceil(len(indices) / s.sub_sampling_factor)]
        observations = rollout.buffer["observations"].flatten(0, 1)
        vector, fisher_product = torch.empty_like(actor.parameters), None
        if len(indices):  # One of several ranks may have no samples.
            fisher_product = actor.bind_fisher(self._policy.distribution, observations, indices)

        def on_this_rank(start: int, stop: int) -> tuple[()]:
            assert fisher_product is not None
            fisher_product(vector)
            return ()

        on_all_ranks = mean_over_ranks(on_this_rank, actor.gradients, 0, self._comm)

        def multiply(direction: Tensor) -> Tensor:
            vector.copy_(direction)
            on_all_ranks(0, len(indices))
            return torch.add(actor.gradients, direction, alpha=s.cg_damping)

        return multiply

    def _line_search(
        self, objective: PpoLoss, rollout: Rollout, step: Tensor, loss: float, target_kl: float
    ) -> tuple[dict[str, float] | None, int]:
        """Takes the longest step that lowers the loss and keeps the KL within `target_kl`.

        It returns the statistics after that step, and how many step lengths it refused. If it
        refuses all of them, the statistics are None and the policy is unchanged.
        """
        s, policy = self._settings, self._policy
        parameters = policy.actor.parameters
        start, kept = parameters.clone(), False
        try:
            for refused in range(tries := max(s.line_search_max_iter, 1)):
                parameters.copy_(
                    torch.add(start, step, alpha=s.line_search_shrinking_factor**refused)
                )
                found = measure(policy.actor, objective, rollout, self._comm)()
                kept = math.isfinite(found["loss"]) and math.isfinite(found["kl"])
                if s.line_search_max_iter:
                    kept = kept and found["kl"] <= target_kl and found["loss"] < loss
                if kept:
                    return found, refused
            return None, tries
        finally:
            if not kept:
                parameters.copy_(start)
