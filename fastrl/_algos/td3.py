"""Twin delayed DDPG (Fujimoto et al. 2018), and DDPG (Lillicrap et al. 2015).

The policy is deterministic: a = mu(s), between -1 and 1. A gradient step draws B transitions
(s, a, r, s') from the replay buffer, and then updates in this order:

    smoothing  a' = clip(mu'(s') + clip(target_policy_noise * noise, +-target_noise_clip), -1, 1)
    target     y = r + gamma * min_i Q'_i(s', a')
    critics    loss_i = mean((Q_i(s, a) - y)^2) / 2

and on every `policy_delay`-th step:

    actor      loss = -mean(Q_1(s, mu(s)))
    targets    Q'_i = (1 - tau) * Q'_i + tau * Q_i, and likewise mu'

After a termination the target is r alone. With `n_steps`, r sums that many discounted rewards.
DDPG is the case of one critic, no smoothing and no delay.
"""

from fastrl._algos.common.off_policy import OffPolicyActorCritic
from fastrl._algos.common.q_updates import ActorUpdate, NextActions
from fastrl._config.off_policy import TD3Settings
from fastrl._config.schedules import value_at
from fastrl._models.backend import Backend
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.policy import ContinuousQPolicy
from fastrl.ops._td import bind_td_targets


class TD3Algorithm(OffPolicyActorCritic):
    _settings: TD3Settings

    def __init__(self, policy: ContinuousQPolicy, settings: TD3Settings, backend: Backend) -> None:
        super().__init__(policy, settings, backend)
        batch, target_actor = self._batch, TargetNetwork(policy.actor, "target")
        self._target_networks.append(target_actor)
        self._next_actions = NextActions(target_actor.network, policy, settings, backend, batch)
        self._compute_targets = bind_td_targets(
            batch.rewards,  # r, [B]
            batch.discounts,  # gamma, or 0 after a termination, [B]
            self._critics.next_values,  # Q'_i(s', a'), [critics, B]
            out=batch.targets,  # y, [B]
            graphs=backend.graphs,
        )
        self._actor = ActorUpdate(policy, settings, backend, batch, policy.critics[:1])
        self.stateful_parts = [*self.stateful_parts, self._actor, target_actor]

    def _gradient_step(self, step: int) -> None:
        self._next_actions.sample(step, self._smoothing_std, self._settings.target_noise_clip)
        self._critics.evaluate_target_networks()
        self._compute_targets()
        self._critics.step()
        if step % self._settings.policy_delay == 0:
            self._actor.step(step)
            self._polyak_update()

    def apply_schedules(self, progress: float) -> None:
        super().apply_schedules(progress)
        self._smoothing_std = value_at(self._settings.target_policy_noise, progress)

    def _actor_metrics(self) -> dict[str, float]:
        return {name: value for name, value in self._actor.metrics().items() if name != "entropy"}
