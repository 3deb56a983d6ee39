"""Deep Q-networks (Mnih et al. 2015), and quantile regression DQN (Dabney et al. 2018).

The policy is epsilon-greedy on Q(s, a). A gradient step draws B transitions (s, a, r, s') from the
replay buffer, and fits Q to the target network Q':

    next action  a' = argmax over the legal actions of Q'(s', .), or with `double_q`, of Q(s', .)
    target       y = r + gamma * Q'(s', a')
    loss         mean(huber(y - Q(s, a)))

QR-DQN's network gives N quantiles z_i of the return, at the levels t_i = (i + 1/2) / N, and Q is
their mean:

    targets      y_j = r + gamma * z'_j(s', a')
    loss         mean(sum_i mean_j |t_i - [y_j < z_i(s, a)]| * huber(y_j - z_i(s, a)))

Every `target_update_interval` timesteps, Q' = (1 - tau) * Q' + tau * Q.

After a termination the target is r alone. With `n_steps`, r sums that many discounted rewards.
"""

import torch

from fastrl._algos.base import Metrics
from fastrl._algos.common.off_policy import QLearning, StepCounter
from fastrl._algos.common.sgd import TrainState
from fastrl._algos.common.transitions import DiscreteTransitions
from fastrl._config.dqn import DQNSettings, QRDQNSettings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.greedy_policy import GreedyPolicy
from fastrl._models.losses.quantile import QuantileLoss
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.optim import StepRule, mean_over_ranks
from fastrl._utils.state_dict import StateDict
from fastrl.ops._td import bind_greedy_targets


class DQNAlgorithm(QLearning):
    policy_class = GreedyPolicy
    _settings: DQNSettings

    def __init__(self, policy: GreedyPolicy, settings: DQNSettings, backend: Backend) -> None:
        batch, network = DiscreteTransitions(policy, settings), policy.actor
        super().__init__(settings, backend, batch)
        self._epsilon, self._ranks = policy.epsilon, backend.comm.size
        self._online = TrainState(network, "optimizer", settings, backend)
        target, self._env_steps = TargetNetwork(network, "target"), StepCounter("env_steps")
        self._target_networks = [target]
        self.stateful_parts = [*self.stateful_parts, self._online, target, self._env_steps]

        next_q = batch.zeros(batch.size, network.head_sizes["policy"])
        next_quantiles = batch.zeros(batch.size, network.head_sizes["value"])
        passes = [(target.network, {"policy": next_q, "value": next_quantiles})]
        if settings.double_q:
            passes = [(network, {"policy": next_q}), (target.network, {"value": next_quantiles})]
        self._next_passes = [net.bind_forward(batch.next_observations, out) for net, out in passes]
        self._compute_targets = bind_greedy_targets(
            batch.rewards,  # r, [B]
            batch.discounts,  # gamma, or 0 after a termination, [B]
            next_q,  # What chooses a', [B, actions]
            next_quantiles,  # Q'(s', .) or z'(s', .), [B, N * actions]
            out=batch.targets,  # y, [B, N]
            graphs=backend.graphs,
        )
        # DQN's Huber loss is twice the quantile loss of a single quantile.
        coefficient = 1 if isinstance(settings, QRDQNSettings) else 2
        self._loss = QuantileLoss(
            settings.quantiles, coefficient, has_actions=True, td_errors=batch.td_errors_of(0)
        )
        order = torch.arange(batch.size, device=policy.device)
        self._compute_gradients = mean_over_ranks(
            network.bind_loss(self._loss, batch.buffer, order),
            network.gradients,
            len(self._loss.stat_names),
            backend.comm,
        )

    def _gradient_step(self, step: int) -> None:
        for forward in self._next_passes:
            forward()
        self._compute_targets()
        self._online.optimizer.step(self._compute_gradients(0, self._batch.size))

    def update(self, may_replay: bool) -> None:
        before, period = self._env_steps.count, self._target_period
        self._env_steps.count += self._settings.rollout_steps
        for _ in range(before // period, self._env_steps.count // period):
            self._polyak_update()
        super().update(may_replay)

    def _rule(self, progress: float) -> StepRule:
        return self._online.rule(value_at(self._settings.learning_rate, progress), progress)

    def begin_interval(self, progress: float, samples: int) -> None:
        super().begin_interval(progress, samples)
        self._online.optimizer.begin(self._rule(progress))
        all_envs = samples * self._ranks // self._settings.rollout_steps
        self._target_period = max(self._settings.target_update_interval // all_envs, 1)

    def apply_schedules(self, progress: float) -> None:
        super().apply_schedules(progress)
        self._online.optimizer.set_rates(self._rule(progress))

    def _metrics(self) -> Metrics:
        found = self._online.optimizer.metrics(self._loss.stat_names)()
        return {**found, "exploration_rate": float(self._epsilon)}

    def state_dict(self) -> StateDict:
        return super().state_dict() | StateDict(shared={"exploration_rate": self._epsilon})

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self._epsilon.copy_(state.shared.get("exploration_rate", self._epsilon))
