"""The minibatch that each gradient step of Q-learning draws again from the replay buffer.

In the shapes, B is the batch size, S the size of an input vector and A the number of action
dimensions.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._buffers.ring import Copy, Drawn
from fastrl._buffers.rollout import Fields, RolloutBuffer, allocate
from fastrl._config.dqn import DQNSettings
from fastrl._config.off_policy import OffPolicyActorCriticSettings, QLearningSettings, TQCSettings
from fastrl._models.policy import Policy


class Transitions:
    """A subclass says in `_copies` where the observations and the actions go."""

    _copies: list[Copy]

    def __init__(
        self, policy: Policy, settings: QLearningSettings, fields: Fields, critics: int
    ) -> None:
        self.size, self._device, self._n_steps = (
            settings.batch_size,
            policy.device,
            settings.n_steps,
        )
        self.buffer = RolloutBuffer(
            1, self.size, {**fields, "weights": ((), torch.float32)}, device=policy.device
        )
        """It has a critic's inputs and targets, under the names by which a loss finds them."""
        self._drawn = Drawn.empty(1, self.size, policy.device)
        self.rewards, self.discounts = self._drawn.rewards[0], self._drawn.discounts[0]  # [B]
        self.next_observations = self.zeros(self.size, policy.layout.size)  # s'
        self.targets = self.buffer["returns"][0]  # y, [B] or [B, quantiles]
        self.td_errors = self.zeros(critics, self.size) if settings.prioritized_replay else None
        """The losses write these, and they become the transitions' priorities."""

    def zeros(self, *shape: int) -> Tensor:
        return allocate(shape, device=self._device)

    def td_errors_of(self, critic: int) -> Tensor | None:
        return None if self.td_errors is None else self.td_errors[critic]

    def bind_draw(self, replay: ReplaySampler) -> Callable[[int, float], None]:
        """Returns a function of the step and gamma that fills everything but a' and y."""
        weights = None if self.td_errors is None else self.buffer["weights"][0]
        return replay.bind_draw(self._drawn, self._copies, self._n_steps, weights)


class DiscreteTransitions(Transitions):
    """For a network that maps s to the values of all actions."""

    def __init__(self, policy: Policy, settings: DQNSettings) -> None:
        fields = {
            "observations": ((policy.layout.size,), torch.float32),
            "actions": ((), torch.int64),
            "returns": ((settings.quantiles,), torch.float32),
        }
        super().__init__(policy, settings, fields, 1)
        self._copies = [
            Copy("observations", self.buffer["observations"][0]),
            Copy("next_observations", self.next_observations),
            Copy("actions", self.buffer["actions"].view(-1, 1)),
        ]


class ContinuousTransitions(Transitions):
    """For an actor that reads s, and critics that read s and a."""

    def __init__(self, policy: Policy, settings: OffPolicyActorCriticSettings) -> None:
        obs_size, critic_size = policy.layout.size, policy.layout.size + policy.actions.size
        targets = (settings.kept_quantiles,) if isinstance(settings, TQCSettings) else ()
        fields = {
            "observations": ((critic_size,), torch.float32),
            "returns": (targets, torch.float32),
        }
        super().__init__(policy, settings, fields, settings.n_critics)
        self.observations = self.zeros(self.size, obs_size)  # s
        self.critic_inputs = self.buffer["observations"][0]  # (s, a), [B, S + A]
        self.next_critic_inputs = self.zeros(self.size, critic_size)  # (s', a')
        self._copies = [
            Copy("observations", self.observations),
            Copy("observations", self.critic_inputs),
            Copy("next_observations", self.next_observations),
            Copy("next_observations", self.next_critic_inputs),
            Copy("actions", self.critic_inputs, obs_size),
        ]
