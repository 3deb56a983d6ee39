"""TD3 (Fujimoto et al. 2018). With one critic, no smoothing and no delay, it is DDPG (Lillicrap
et al. 2015).
"""

from torch import Tensor

from fastrl._algos.common.off_policy import OffPolicyActorCritic
from fastrl._algos.common.q_updates import Actor, Critics
from fastrl._config.off_policy import TD3Settings
from fastrl._config.schedules import value_at
from fastrl._models.networks.target import TargetNetwork
from fastrl._models.policy import QPolicy


class TD3Algorithm(OffPolicyActorCritic):
    def __init__(self, policy: QPolicy, settings: TD3Settings) -> None:
        super().__init__(policy, settings)
        self._settings, self._target_actor = settings, TargetNetwork(policy.actor)
        self._critics = Critics(policy, settings, self._batch, self._target_actor.network, None)
        self._actor = Actor(policy, settings, self._batch, policy.critics[:1], None)
        self._targets = [self._target_actor, *self._critics.targets]

    def _learn(self, step: int) -> None:
        self._critics.fit(step, self._smoothing, self._settings.target_noise_clip)
        if step % self._settings.policy_delay == 0:
            self._actor.improve(step)
            self._move_targets()

    def schedule(self, progress: float) -> None:
        super().schedule(progress)
        self._smoothing = value_at(self._settings.target_policy_noise, progress)

    def _metrics(self) -> dict[str, float]:
        return {name: value for name, value in self._actor.metrics().items() if name != "entropy"}

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self._target_actor.tensors("target")
