"""Trust region policy optimisation (Schulman et al. 2015), and without its line search, the
natural policy gradient (Kakade 2001). For the surrogate's gradient g and the Fisher matrix F,

    x = (F + damping)^-1 g,    step = x * sqrt(2 target_kl / x . (F + damping) x)
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._algos.base import Metrics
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
from fastrl._models.losses.ppo import PpoLoss, ReferencePolicy
from fastrl._models.normalizers import MinibatchStandardizer
from fastrl._models.optim import diverged, mean_over_ranks
from fastrl._models.policy import Policy
from fastrl._utils.errors import log

# Of the residual's norm to the target's. The products are float32, so less would be noise.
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
    """Approaches A x = target. It stops before a direction along which A is not positive."""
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


class TRPOAlgorithm:
    def __init__(self, policy: Policy, settings: TRPOSettings) -> None:
        self._policy, self._settings = policy, settings
        self._minibatches = Minibatches(settings.seed, policy.comm)
        self._baseline = ValueFunctionUpdate(policy, settings, self._minibatches)
        self._reference = ReferencePolicy(policy.distribution, policy.device)
        self._bounds = penalized_bounds(policy, settings)
        self.fields = {**self._baseline.fields, **self._reference.fields}
        self.kept_bytes_per_row = self._baseline.kept_bytes_per_row
        self._announced_skips: set[str] = set()
        # The solver and the search need one function of the weights.
        policy.actor.has_training_mode = False

    def update(self, rollout: Rollout, progress: float) -> Metrics:
        s, policy = self._settings, self._policy
        rate = value_at(s.learning_rate, progress)
        critic_before = self._baseline.before_actor(rollout, rate, progress)
        if s.normalize_advantage:
            advantages, rows = rollout.buffer["advantages"].view(-1), rollout.indices
            MinibatchStandardizer(advantages, rows, [0, len(rows)], policy.comm).apply()
        record_reference(policy, self._reference, rollout)
        objective = PpoLoss(
            distribution=policy.distribution,
            trains_critic=False,
            ent_coef=value_at(s.ent_coef, progress),
            reference=self._reference,
            bounds=self._bounds,
            bounds_coef=value_at(s.bounds_loss_coef, progress),
        )
        metrics = self._step(objective, rollout, value_at(s.target_kl, progress))
        critic_after, std = self._baseline.after_actor(rollout, rate, progress), std_metric(policy)
        return {**metrics, **critic_before(), **critic_after(), **std(metrics["entropy"])}

    def _step(self, objective: PpoLoss, rollout: Rollout, target_kl: float) -> dict[str, float]:
        actor, comm = self._policy.actor, self._policy.comm
        before = measure(actor, objective, rollout, comm, differentiate=True)()
        gradient = -actor.gradients.double()
        if not math.isfinite(norm := math.sqrt(dot(gradient, gradient))):
            raise diverged(norm)

        after, backtracks, iterations = None, 0, 0
        if norm == 0:
            reason = "the surrogate's gradient is zero, as with constant advantages"
        else:
            # Only its direction matters, and at unit length no product leaves float32's range.
            x, curvature, iterations = conjugate_gradient(
                self._damped_fisher(rollout), gradient / norm, self._settings.cg_max_steps, comm
            )
            reason = "the curvature along the gradient is not positive; cg_damping adds to it"
            if iterations:
                step = x * math.sqrt(2 * target_kl / curvature)
                after, backtracks = self._search(
                    objective, rollout, step, before["loss"], target_kl
                )
                reason = "no length of it that was tried is acceptable"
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
        s, policy, rows = self._settings, self._policy, rollout.indices
        if s.sub_sampling_factor > 1:
            # At random: every k-th row would often be the same few environments.
            self._minibatches.shuffle(rows := rows.clone(), policy.actor, rollout)
            rows = rows[: -(-len(rows) // s.sub_sampling_factor)]
        actor, observations = policy.actor, rollout.buffer["observations"].flatten(0, 1)
        vector = torch.empty_like(actor.parameters)
        own = actor.bind_fisher(policy.distribution, observations, rows) if len(rows) else None

        def compute_gradients(start: int, stop: int) -> tuple[()]:
            assert own is not None
            own(vector)
            return ()

        mean = mean_over_ranks(compute_gradients, actor.gradients, 0, policy.comm)

        def multiply(direction: Tensor) -> Tensor:
            vector.copy_(direction)
            mean(0, len(rows))
            return torch.add(actor.gradients, direction, alpha=s.cg_damping)

        return multiply

    def _search(
        self, objective: PpoLoss, rollout: Rollout, step: Tensor, loss: float, target_kl: float
    ) -> tuple[dict[str, float] | None, int]:
        """Takes the longest step that lowers the loss within the limit. Returns the statistics
        there, or None with the policy as it was, and how many lengths it refused.
        """
        s, policy = self._settings, self._policy
        parameters = policy.actor.parameters
        start, kept = parameters.clone(), False
        try:
            for refused in range(tries := max(s.line_search_max_iter, 1)):
                parameters.copy_(
                    torch.add(start, step, alpha=s.line_search_shrinking_factor**refused)
                )
                found = measure(policy.actor, objective, rollout, policy.comm)()
                kept = math.isfinite(found["loss"]) and math.isfinite(found["kl"])
                if s.line_search_max_iter:
                    kept = kept and found["kl"] <= target_kl and found["loss"] < loss
                if kept:
                    return found, refused
            return None, tries
        finally:
            if not kept:
                parameters.copy_(start)

    def tensors(self) -> dict[str, Tensor]:
        return self._baseline.tensors()

    def carried(self) -> dict[str, Tensor]:
        return self._baseline.carried()

    def resume(self, carried: Mapping[str, Tensor]) -> None:
        self._baseline.resume(carried)

    def forget_weights(self) -> None:
        pass
