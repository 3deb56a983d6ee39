"""Actor-critic with experience replay (Wang et al. 2016), for discrete actions.

Each rollout gets one gradient step, and then a Poisson number of replayed sequences get one each.
"""

import math

import numpy as np
import torch
from torch import Tensor

from fastrl._algos.base import Metrics
from fastrl._algos.common.off_policy import OffPolicyBase
from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._algos.common.sgd import TrainState
from fastrl._buffers.ring import Copy, Drawn
from fastrl._buffers.rollout import Fields, RolloutBuffer
from fastrl._config.off_policy import ACERSettings
from fastrl._config.schedules import value_at
from fastrl._models.distributions import Tensors
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.optim import StepRule, as_stats, mean_over_ranks
from fastrl._models.policy import Policy
from fastrl._utils.seeding import RngStream, stream_key
from fastrl.ops._adam import Stats
from fastrl.ops._scan import weighted_cumsum


def retrace(
    rewards: Tensor,
    discounts: Tensor,
    continues: Tensor,
    values: Tensor,
    next_values: Tensor,
    ratios: Tensor,
) -> Tensor:
    """Q_ret[t] = r[t] + discount[t] * (V[t + 1] + min(1, ratio[t + 1]) * (Q_ret - Q)[t + 1]).

    Args:
        discounts: 0 after a termination.
        continues: step t + 1 begins where step t ended. Otherwise V alone stands for the rest.
        values: Q of the action that was taken.
        next_values: V of the observation that step t produced.
        ratios: that action's probability, over its probability when it was taken.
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
    """The objective's gradient g in the probabilities p, times p, which keeps it finite.

    The taken action counts with its importance ratio, truncated, and the Retrace `targets`. What
    the truncation takes off comes back from every action, with the critic's `values`. `taken` is
    one-hot, and `behaviour` has the log-probabilities of the policy that acted.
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
    """The nearest z to g with k . z <= limit, where k = -average / p is the gradient of the KL from
    the average policy: z = g - max(0, (k . g - limit) / |k|^2) k. Both are times p.

    Also returns which rows it changed.
    """
    inverse = (-log_probs).exp()
    k = -average.exp() * inverse
    excess = ((k * ascent * inverse).sum(-1, keepdim=True) - limit).relu()
    return ascent + excess / (k * k).sum(-1, keepdim=True) * average.exp(), excess[..., 0] > 0


def through_softmax(ascent: Tensor, log_probs: Tensor) -> Tensor:
    """From a gradient in the probabilities, times them, to that in the logits."""
    return torch.addcmul(ascent, log_probs.exp(), ascent.sum(-1, keepdim=True), value=-1)


_STATS = ("value_loss", "q_mean", "entropy", "importance_ratio", "projected_fraction")
# With float64, this keeps 1 / p^2 finite.
_LEAST_LOG_PROB = -100.0


def _log_probs(logits: Tensor, shape: torch.Size) -> Tensor:
    return logits.detach().double().log_softmax(-1).clamp(min=_LEAST_LOG_PROB).view(*shape, -1)


class ACERAlgorithm(OffPolicyBase):
    def __init__(self, policy: Policy, settings: ACERSettings) -> None:
        super().__init__(policy.comm)
        self._policy, self._settings = policy, settings
        self._learner = TrainState(policy.actor, settings, policy.backend)
        self._average = TargetNetwork(policy.actor)
        self.fields: Fields = {"behaviour": ((policy.actions.size,), torch.float32)}
        self._key = stream_key(settings.seed, RngStream.REPLAY_COUNTS)
        self._accumulate = mean_over_ranks(
            self._differentiate, policy.actor.gradients, len(_STATS), policy.comm
        )

    def attach(self, memory: ReplaySampler) -> None:
        s, policy, latest = self._settings, self._policy, memory.latest
        self._memory, shape = memory, (s.n_steps, s.batch_size or s.n_envs)
        names = ("observations", "next_observations", "actions", "behaviour")
        fields = {name: (latest[name].shape[2:], latest[name].dtype) for name in names}
        buffer = RolloutBuffer(*shape, fields, device=policy.device)
        drawn = Drawn.empty(*shape, policy.device)
        self._draw = memory.bind_draw(
            drawn, [Copy(n, buffer[n].view(shape[0] * shape[1], -1)) for n in names]
        )
        self._replayed = {name: buffer[name] for name in names} | drawn._asdict()
        self._own = {
            name: latest[name] for name in (*names, "rewards", "terminated", "truncated", "valid")
        }
        inputs, logits = (latest[name].flatten(0, 1) for name in ("observations", "behaviour"))
        self._record_behaviour = policy.actor.bind_forward(inputs, {"policy": logits})

    def begin_report(self, progress: float, rows: int) -> None:
        self._learner.optimizer.begin(self._rule(progress))

    def _rule(self, progress: float) -> StepRule:
        return self._learner.rule(value_at(self._settings.learning_rate, progress), progress)

    def schedule(self, progress: float) -> None:
        s = self._settings
        self._learner.optimizer.set_rates(self._rule(progress))
        self._gamma, self._ent_coef, self._vf_coef = (
            value_at(x, progress) for x in (s.gamma, s.ent_coef, s.vf_coef)
        )

    def update(self, may_replay: bool) -> None:
        self._record_behaviour()
        self._memory.store()
        own = {name: table.to(self._policy.device) for name, table in self._own.items()}
        own["rewards"] = self._memory.shaped(own["rewards"])
        own["discounts"] = self._gamma * ~own["terminated"]
        own["continues"] = ~(own["terminated"] | own["truncated"])
        self._step(own)
        if may_replay:
            count = np.random.default_rng([self._key, self._steps]).poisson(
                self._settings.replay_ratio
            )
            for _ in range(self._policy.comm.broadcast(int(count))):
                self._draw(self._steps, self._gamma)
                self._step(self._replayed)

    def _step(self, batch: Tensors) -> None:
        self._batch, self._steps = batch, self._steps + 1
        self._learner.optimizer.step(self._accumulate(0, batch["valid"].numel()))
        self._average.move(1 - self._settings.average_decay)

    def _differentiate(self, start: int, rows: int) -> Stats:
        s, batch, network = self._settings, self._batch, self._policy.actor
        inputs, shape = batch["observations"].flatten(0, 1), batch["valid"].shape
        next_values = self._policy.critic_outputs(batch["next_observations"].flatten(0, 1))
        outputs, backward = network.vjp(inputs, ("policy", "value"))
        log_probs, behaviour = (
            _log_probs(x, shape) for x in (outputs["policy"], batch["behaviour"])
        )
        values = outputs["value"].detach().view_as(log_probs)
        taken = batch["actions"][..., None] == torch.arange(values.shape[-1], device=values.device)
        value, log_ratio = ((table * taken).sum(-1) for table in (values, log_probs - behaviour))
        ratios = log_ratio.exp()

        rewards, discounts, continues = (batch[n] for n in ("rewards", "discounts", "continues"))
        targets = retrace(rewards, discounts, continues, value, next_values.view(shape), ratios)
        ascent = policy_ascent(
            log_probs, behaviour, taken, values, targets, s.importance_clip, self._ent_coef
        )
        is_projected = torch.zeros_like(batch["valid"])
        if s.trust_region is not None:
            logits = self._average.network.forward(inputs, ("policy",))["policy"]
            # Where a mask forbids an action, two floors would make a ratio of 1, and not of 0.
            is_masked = logits.isneginf().view_as(log_probs)
            average = _log_probs(logits, shape).masked_fill(is_masked, -math.inf)
            ascent, is_projected = within_trust_region(ascent, log_probs, average, s.trust_region)
        shares, errors = batch["valid"] / rows, value - targets
        gradients = {
            "policy": -shares[..., None] * through_softmax(ascent, log_probs),
            "value": (2 * self._vf_coef * shares * errors)[..., None] * taken,
        }
        backward({head: gradient.float().flatten(0, 1) for head, gradient in gradients.items()})

        entropy = -(log_probs.exp() * log_probs).sum(-1)
        columns = torch.stack(
            [
                x.float()
                for x in (
                    errors * errors,
                    value,
                    entropy,
                    ratios.clamp(max=s.importance_clip),
                    is_projected,
                )
            ]
        )
        return as_stats((columns * shares).sum((1, 2)))

    def end_report(self) -> Metrics:
        metrics: Metrics = {**self._learner.optimizer.metrics(_STATS)()}
        self._limit.check(metrics, self._memory, self._gamma)
        return metrics

    def tensors(self) -> dict[str, Tensor]:
        return self._learner.tensors("optimizer") | self._average.tensors("average")

    def forget_weights(self) -> None:
        self._average.restart()
