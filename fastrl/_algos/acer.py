"""Actor-critic with experience replay (Wang et al. 2016), for discrete actions.

The network outputs the policy pi(. | s) and Q(s, .) for all A actions. Each rollout of T steps
gets one gradient step, and then a Poisson number of replayed minibatches of B sequences get one
each. With mu the policy that acted, rho = pi(a | s) / mu(a | s) and V(s) = E_pi[Q(s, .)]:

    critic   loss = vf_coef * (Q(s, a) - Q_ret)^2, where Q_ret is the Retrace target
    actor    g = min(c, rho) * grad log pi(a | s) * (Q_ret - V(s))
                 + E_pi[max(0, 1 - c / rho) * grad log pi * (Q(s, .) - V(s))]
                 + ent_coef * grad entropy

The trust region then projects g, so that pi stays near a moving average of past policies.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fastrl._algos.base import Metrics, OffPolicyAlgorithm
from fastrl._algos.common.off_policy import DivergenceCheck, StepCounter
from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._algos.common.sgd import TrainState
from fastrl._buffers.ring import Copy, Drawn
from fastrl._buffers.rollout import RolloutBuffer
from fastrl._config.acer import ACERSettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.distributions import Tensors
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.optim import StepRule, as_stats, mean_over_ranks
from fastrl._models.policy import DiscreteQPolicy, Policy
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._adam import Stats
from fastrl.ops._scan import weighted_cumsum

_STATS = ("value_loss", "q_mean", "entropy", "importance_ratio", "projected_fraction")
# In float64, this floor keeps 1 / p^2 finite.
_LEAST_LOG_PROB = -100.0


def retrace(
    rewards: Tensor,
    discounts: Tensor,
    continues: Tensor,
    values: Tensor,
    next_values: Tensor,
    ratios: Tensor,
) -> Tensor:
    """The Retrace targets (Munos et al. 2016). Every tensor is [T, B].

    Q_ret[t] = r[t] + discount[t] * (V[t + 1] + min(1, ratio[t + 1]) * (Q_ret - Q)[t + 1])

    Args:
        discounts: gamma, or 0 after a termination.
        continues: whether step t + 1 begins where step t ended. If not, V stands for the rest.
        values: Q of the action that was taken.
        next_values: V of the observation that step t produced.
        ratios: that action's probability now, divided by its probability when it was taken.
    """
    errors = rewards + discounts * next_values - values
    factors = discounts * continues * ratios.clamp(max=1).roll(-1, 0)
    return values + weighted_cumsum(errors.float(), factors.float())


def policy_ascent(
    log_probs: Tensor,
    behaviour: Tensor,
    taken: Tensor,
    values: Tensor,
    targets: Tensor,
    importance_clip: float,
    ent_coef: float,
) -> Tensor:
    """Returns p * g, where g is the objective's gradient in the action probabilities p.

    The factor p keeps the result finite for unlikely actions. The action that was taken counts with
    its truncated importance ratio and the Retrace `targets`. A bias correction over all actions,
    with the critic's `values`, makes up for the truncation. `taken` is one-hot, and `behaviour` has
    the log-probabilities of the policy that acted.
    """
    probs = log_probs.exp()
    baseline = (probs * values).sum(-1, keepdim=True)
    ratios = (log_probs - behaviour).exp().clamp(max=importance_clip)
    sampled = taken * ratios * (targets[..., None] - baseline)
    correction = (probs - importance_clip * behaviour.exp()).relu() * (values - baseline)
    return sampled + correction - ent_coef * probs * (log_probs + 1)


def within_trust_region(
    ascent: Tensor, log_probs: Tensor, average: Tensor, limit: float
) -> tuple[Tensor, Tensor]:
    """Projects the gradient g to the nearest z with k . z <= limit.

    Here k = -average / p is the gradient of the KL from the average policy, and z = g - max(0, (k .
    g - limit) / |k|^2) * k. The function takes p * g, and returns p * z and which samples it
    changed.
    """
    inverse = (-log_probs).exp()
    k = -average.exp() * inverse
    excess = ((k * ascent * inverse).sum(-1, keepdim=True) - limit).relu()
    return ascent + excess / (k * k).sum(-1, keepdim=True) * average.exp(), excess[..., 0] > 0


def through_softmax(ascent: Tensor, log_probs: Tensor) -> Tensor:
    """Turns p * g, for a gradient g in the probabilities p, into the gradient in the logits."""
    return torch.addcmul(ascent, log_probs.exp(), ascent.sum(-1, keepdim=True), value=-1)


def _log_probs(logits: Tensor, shape: torch.Size) -> Tensor:
    return logits.detach().double().log_softmax(-1).clamp(min=_LEAST_LOG_PROB).view(*shape, -1)


class ACERAlgorithm(OffPolicyAlgorithm):
    policy_class = DiscreteQPolicy

    def __init__(self, policy: Policy, settings: ACERSettings, backend: Backend) -> None:
        self._policy, self._settings, self._comm = policy, settings, backend.comm
        self._train_state = TrainState(policy.actor, "optimizer", settings, backend)
        self._average = TargetNetwork(policy.actor, "average")
        self._steps, self._divergence = StepCounter("gradient_steps"), DivergenceCheck(backend.comm)
        self.stateful_parts = [self._train_state, self._average, self._steps, self._divergence]
        self.fields = {"behaviour": ((policy.actions.size,), torch.float32)}  # The logits of mu.
        self._key = stream_key(settings.seed, RngStream.REPLAY_COUNTS)
        self._compute_gradients = mean_over_ranks(
            self._backward, policy.actor.gradients, len(_STATS), backend.comm
        )

    def update(self, may_replay: bool) -> None:
        self._record_behaviour()
        self._replay.store()
        latest = {name: tensor.to(self._policy.device) for name, tensor in self._latest.items()}
        latest["rewards"] = self._replay.shaped(latest["rewards"])
        latest["discounts"] = self._gamma * ~latest["terminated"]
        latest["continues"] = ~(latest["terminated"] | latest["truncated"])
        self._gradient_step(latest)
        if may_replay:
            rng = np.random.default_rng([self._key, self._steps.count])
            for _ in range(self._comm.broadcast(int(rng.poisson(self._settings.replay_ratio)))):
                self._draw(self._steps.count, self._gamma)
                self._gradient_step(self._replayed)

    def _gradient_step(self, batch: Tensors) -> None:
        self._batch = batch
        self._steps.count += 1
        self._train_state.optimizer.step(self._compute_gradients(0, batch["valid"].numel()))
        self._average.polyak_update(1 - self._settings.average_decay)

    def _backward(self, start: int, samples: int) -> Stats:
        """Sets the network's gradient for the current batch, and returns the values of `_STATS`."""
        s, batch, network = self._settings, self._batch, self._policy.actor
        inputs, shape = batch["observations"].flatten(0, 1), batch["valid"].shape
        next_values = self._policy.critic_outputs(batch["next_observations"].flatten(0, 1))
        outputs, backward = network.vjp(inputs, ("policy", "value"))

        # These four are [T, B, A]. `taken` is one-hot.
        log_probs = _log_probs(outputs["policy"], shape)
        behaviour = _log_probs(batch["behaviour"], shape)
        q_values = outputs["value"].detach().view_as(log_probs)
        actions = torch.arange(q_values.shape[-1], device=q_values.device)
        taken = batch["actions"][..., None] == actions
        # These three are [T, B], for the action that was taken.
        q_taken = (q_values * taken).sum(-1)
        ratios = ((log_probs - behaviour) * taken).sum(-1).exp()
        rewards, discounts, continues = (batch[n] for n in ("rewards", "discounts", "continues"))
        targets = retrace(rewards, discounts, continues, q_taken, next_values.view(shape), ratios)

        ascent = policy_ascent(
            log_probs, behaviour, taken, q_values, targets, s.importance_clip, self._ent_coef
        )
        is_projected = torch.zeros_like(batch["valid"])
        if s.trust_region is not None:
            logits = self._average.network.forward(inputs, ("policy",))["policy"]
            # For a masked action both policies sit at the floor, which would give a ratio of 1.
            is_masked = logits.isneginf().view_as(log_probs)
            average = _log_probs(logits, shape).masked_fill(is_masked, -math.inf)
            ascent, is_projected = within_trust_region(ascent, log_probs, average, s.trust_region)

        weights, errors = batch["valid"] / samples, q_taken - targets
        gradients = {
            "policy": -weights[..., None] * through_softmax(ascent, log_probs),
            "value": (2 * self._vf_coef * weights * errors)[..., None] * taken,
        }
        backward({head: gradient.float().flatten(0, 1) for head, gradient in gradients.items()})

        entropy = -(log_probs.exp() * log_probs).sum(-1)
        stats = errors * errors, q_taken, entropy, ratios.clamp(max=s.importance_clip), is_projected
        return as_stats((torch.stack([x.float() for x in stats]) * weights).sum((1, 2)))

    def attach(self, replay: ReplaySampler) -> None:
        s, policy, latest = self._settings, self._policy, replay.latest
        self._replay, (steps, sequences) = replay, (s.n_steps, s.batch_size or s.n_envs)
        names = ("observations", "next_observations", "actions", "behaviour")
        fields = {name: (latest[name].shape[2:], latest[name].dtype) for name in names}
        buffer = RolloutBuffer(steps, sequences, fields, device=policy.device)
        drawn = Drawn.empty(steps, sequences, policy.device)
        copies = [Copy(name, buffer[name].view(steps * sequences, -1)) for name in names]
        self._draw = replay.bind_draw(drawn, copies)
        self._replayed = {name: buffer[name] for name in names} | drawn._asdict()
        outcome = ("rewards", "terminated", "truncated", "valid")
        self._latest = {name: latest[name] for name in (*names, *outcome)}
        inputs, logits = (latest[name].flatten(0, 1) for name in ("observations", "behaviour"))
        self._record_behaviour = policy.actor.bind_forward(inputs, {"policy": logits})

    def _rule(self, progress: float) -> StepRule:
        return self._train_state.rule(value_at(self._settings.learning_rate, progress), progress)

    def begin_interval(self, progress: float, samples: int) -> None:
        self._train_state.optimizer.begin(self._rule(progress))

    def apply_schedules(self, progress: float) -> None:
        s = self._settings
        self._train_state.optimizer.set_rates(self._rule(progress))
        self._gamma, self._ent_coef, self._vf_coef = (
            value_at(x, progress) for x in (s.gamma, s.ent_coef, s.vf_coef)
        )

    def end_interval(self) -> Metrics:
        metrics: Metrics = {**self._train_state.optimizer.metrics(_STATS)()}
        self._divergence.check(metrics, self._replay, self._gamma)
        return metrics

    def on_weights_replaced(self) -> None:
        self._average.hard_update()
