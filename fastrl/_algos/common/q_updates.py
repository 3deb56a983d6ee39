"""The parts of a gradient step of DDPG, TD3, SAC and TQC.

Each part binds its tensors once, so that a step allocates nothing. In the shapes, B is the batch
size, A the number of action dimensions, and N the number of quantiles of one of TQC's critics.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fastrl._algos.common.sgd import TrainState
from fastrl._algos.common.transitions import ContinuousTransitions
from fastrl._config.off_policy import OffPolicyActorCriticSettings, TQCSettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.losses.base import Loss
from fastrl._models.losses.quantile import QuantileLoss
from fastrl._models.losses.value import ValueLoss
from fastrl._models.networks.base import Network
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.optim import StepRule, mean_over_ranks
from fastrl._models.policy import ContinuousQPolicy, critic_prefix
from fastrl._utils.seeding import RngStream, stream_key
from fastrl._utils.state_dict import StatefulGroup
from fastrl.ops._adam import Stats
from fastrl.ops._td import ACTOR_STATS, bind_tanh_gaussian


class NextActions:
    """Samples a' at s' from `actor`, into the minibatch's `next_critic_inputs`."""

    def __init__(
        self,
        actor: Network,
        policy: ContinuousQPolicy,
        settings: OffPolicyActorCriticSettings,
        backend: Backend,
        batch: ContinuousTransitions,
    ) -> None:
        shape = (batch.size, policy.actions.size)
        outputs = {head: batch.zeros(*shape) for head in policy.distribution.heads}
        self.log_probs = batch.zeros(batch.size)
        self._forward = actor.bind_forward(batch.next_observations, outputs)
        key = stream_key(settings.seed, RngStream.TARGET_ACTIONS, backend.comm.rank)
        self._actions = bind_tanh_gaussian(
            outputs, batch.next_critic_inputs, self.log_probs, key, backend.graphs
        )

    def sample(self, step: int, noise_std: float = 0, noise_clip: float = 0) -> None:
        """The noise is added only to a deterministic actor's actions."""
        self._forward()
        self._actions.draw(step, noise_std, noise_clip)


def _critic_loss(settings: OffPolicyActorCriticSettings, td_errors: Tensor | None) -> Loss:
    if isinstance(settings, TQCSettings):
        count = settings.n_quantiles
        return QuantileLoss(count, 1 / (settings.n_critics * count), td_errors=td_errors)
    if td_errors is None:
        return ValueLoss(0.5)
    # This is half of the squared error too, but with the samples' weights and TD errors.
    return QuantileLoss(1, 2, huber_limit=math.inf, td_errors=td_errors)


class CriticUpdate(StatefulGroup):
    """The critics Q_i with their optimisers, and their target networks Q'_i."""

    def __init__(
        self,
        policy: ContinuousQPolicy,
        settings: OffPolicyActorCriticSettings,
        backend: Backend,
        batch: ContinuousTransitions,
    ) -> None:
        self._settings, self._batch_size = settings, batch.size
        values = batch.zeros(len(policy.critics), batch.size, settings.quantiles)
        self.next_values = values if isinstance(settings, TQCSettings) else values[:, :, 0]
        self._critics: list[TrainState] = []
        self.target_networks: list[TargetNetwork] = []
        self._target_passes, self._steps = [], []
        order = torch.arange(batch.size, device=policy.device)
        for index, network in enumerate(policy.critics):
            prefix = critic_prefix(index)
            critic = TrainState(network, f"{prefix}critic_optimizer", settings, backend)
            target = TargetNetwork(network, f"{prefix}target")
            outputs, loss = (
                {"value": values[index]},
                _critic_loss(settings, batch.td_errors_of(index)),
            )
            self._stat_names = loss.stat_names
            compute_gradients = mean_over_ranks(
                network.bind_loss(loss, batch.buffer, order),
                network.gradients,
                len(loss.stat_names),
                backend.comm,
            )
            self._critics.append(critic)
            self.target_networks.append(target)
            self._target_passes.append(
                target.network.bind_forward(batch.next_critic_inputs, outputs)
            )
            self._steps.append((compute_gradients, critic.optimizer))
        self.stateful_parts = [*self._critics, *self.target_networks]

    def evaluate_target_networks(self) -> None:
        """Sets `next_values` to Q'_i(s', a'), as [critics, B], or for TQC, [critics, B, N]."""
        for forward in self._target_passes:
            forward()

    def step(self) -> None:
        """Takes a step of each critic on mean((Q_i(s, a) - y)^2) / 2, or TQC's loss."""
        for compute_gradients, optimizer in self._steps:
            optimizer.step(compute_gradients(0, self._batch_size))

    def _rule(self, progress: float) -> StepRule:
        s = self._settings
        rate = s.learning_rate if s.critic_learning_rate is None else s.critic_learning_rate
        return self._critics[0].rule(value_at(rate, progress), progress)

    def begin_interval(self, progress: float) -> None:
        for critic in self._critics:
            critic.optimizer.begin(self._rule(progress))

    def apply_schedules(self, progress: float) -> None:
        rule = self._rule(progress)
        for critic in self._critics:
            critic.optimizer.set_rates(rule)

    def metrics(self) -> dict[str, float]:
        found = [critic.optimizer.metrics(self._stat_names)() for critic in self._critics]
        if not found[0]["gradient_steps"]:
            return {"gradient_steps": 0}
        return {
            "value_loss": sum(one["value_loss"] for one in found) / len(found),
            "critic_grad_norm": sum(one["grad_norm"] for one in found) / len(found),
            "critic_learning_rate": found[0]["learning_rate"],
            "gradient_steps": found[0]["gradient_steps"],
        }


class ActorUpdate(StatefulGroup):
    """Trains the actor on mean(alpha * log pi(a | s) - min_i Q_i(s, a)), for its own actions a.

    The chain rule is applied by hand: each of the `critics` gives dQ/da, the tanh-Gaussian turns
    that into gradients of the actor's outputs, and the actor's backward pass does the rest.
    Without `log_alpha` the policy is deterministic, and there is no entropy term. For TQC, the mean
    of all the critics' quantiles takes the place of the minimum.
    """

    def __init__(
        self,
        policy: ContinuousQPolicy,
        settings: OffPolicyActorCriticSettings,
        backend: Backend,
        batch: ContinuousTransitions,
        critics: Sequence[Network],
        log_alpha: Tensor | None = None,
    ) -> None:
        self._settings, self._batch_size = settings, batch.size
        self._actor = TrainState(policy.actor, "optimizer", settings, backend)
        self.stateful_parts = [self._actor]

        shape = (batch.size, policy.actions.size)
        outputs = {head: batch.zeros(*shape) for head in policy.distribution.heads}
        d_outputs = {head: batch.zeros(*shape) for head in policy.distribution.heads}
        self._actor_pass = policy.actor.bind_saved_forward(batch.observations, outputs, d_outputs)

        # These actions overwrite the stored ones, which the critics' step has already used.
        key = stream_key(settings.seed, RngStream.ACTOR_ACTIONS, backend.comm.rank)
        self._actions = bind_tanh_gaussian(
            outputs, batch.critic_inputs, batch.zeros(batch.size), key, backend.graphs
        )

        count = settings.quantiles
        values = batch.zeros(len(critics), batch.size, count)  # Q_i(s, a), or [critics, B, N]
        d_actions = batch.zeros(len(critics), *shape)  # dQ_i/da, [critics, B, A]
        shares = {"value": batch.zeros(batch.size, count).fill_(1 / count)}
        self._critic_passes: list[Callable[[], object]] = [
            critic.bind_input_gradients(batch.critic_inputs, {"value": q}, shares, dq_da)
            for critic, q, dq_da in zip(critics, values, d_actions, strict=True)
        ]
        if isinstance(settings, TQCSettings):
            # The loss then sees a single critic, which is the mean of them all.
            mean_values, mean_d_actions = batch.zeros(1, batch.size, 1), batch.zeros(1, *shape)
            self._critic_passes += [
                partial(torch.mean, values, (0, 2), True, out=mean_values),
                partial(torch.mean, d_actions, 0, True, out=mean_d_actions),
            ]
            values, d_actions = mean_values, mean_d_actions
        self._actions.bind_loss(
            values[:, :, 0], d_actions, log_alpha, d_outputs["policy"], d_outputs.get("log_std")
        )
        self._compute_gradients = mean_over_ranks(
            self._backward, policy.actor.gradients, len(ACTOR_STATS), backend.comm
        )

    def step(self, step: int) -> Stats:
        """Takes one step on the minibatch, and returns the values of `ACTOR_STATS`."""
        self._actor_pass.forward()
        self._actions.draw(step, 0, 0)
        stats = self._compute_gradients(0, self._batch_size)
        self._actor.optimizer.step(stats)
        return stats

    def _backward(self, start: int, stop: int) -> Stats:
        for evaluate_critic in self._critic_passes:
            evaluate_critic()
        stats = self._actions.differentiate()
        self._actor_pass.backward()
        return stats

    def _rule(self, progress: float) -> StepRule:
        return self._actor.rule(value_at(self._settings.learning_rate, progress), progress)

    def begin_interval(self, progress: float) -> None:
        self._actor.optimizer.begin(self._rule(progress))

    def apply_schedules(self, progress: float) -> None:
        self._actor.optimizer.set_rates(self._rule(progress))

    def metrics(self) -> dict[str, float]:
        found = self._actor.optimizer.metrics(ACTOR_STATS)()
        if not found["gradient_steps"]:
            return {}
        return {
            ("actor_gradient_steps" if n == "gradient_steps" else n): v for n, v in found.items()
        }
