"""The policy of DDPG, TD3 and SAC: an actor of bounded actions, with critics that judge them."""

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from fastrl._distributions import Distribution
from fastrl._errors import FastRLError
from fastrl._nets.base import Network
from fastrl._nets.build_q import build_q_networks
from fastrl._nets.modules import Parts
from fastrl._nets.workshop import Workshop
from fastrl._policy import ON_POLICY, Evaluate, Policy
from fastrl._settings.agent import AgentSettings
from fastrl._settings.off_policy import QLearningSettings
from fastrl._spaces import ActionCodec, ScaledActionCodec, Space
from fastrl._squashing import Squashed


class QPolicy(Policy):
    """Its networks see actions in units that put the bounds at -1 and 1."""

    _critic_reads_actions = True

    def _actions_for(
        self, space: Space, settings: AgentSettings
    ) -> tuple[ActionCodec, Distribution]:
        plain = ActionCodec(space)
        if plain.segments:
            raise FastRLError(
                f"this algorithm needs Box actions, and the space is {space}."
                f" These fit it: {ON_POLICY}{', acer' * isinstance(space, Discrete)}"
            )
        if not plain.is_bounded.all():
            raise FastRLError(
                f"this algorithm scales actions to their bounds, and {space} is unbounded: give it"
                f" bounds, or take one of {ON_POLICY}"
            )
        stochastic = settings.layout.std_mode == "state_dependent"
        return ScaledActionCodec(space), Squashed(plain.size, True, stochastic=stochastic)

    def _build(self, shop: Workshop, own: Parts) -> tuple[Network, Network]:
        assert isinstance(shop.settings, QLearningSettings)
        actor, self.critics = build_q_networks(shop, own, shop.settings.n_critics)
        return actor, self.critics[0]

    @property
    def networks(self) -> list[Network]:
        return [self.actor, *self.critics]

    def estimate(self, rows: Tensor, evaluate: Evaluate) -> Tensor:
        """The least of the critics' values, for the likeliest action."""
        inputs = torch.cat([rows, evaluate(self.actor, rows, ("policy",))["policy"].tanh()], 1)
        return torch.cat(
            [evaluate(critic, inputs, ("value",))["value"] for critic in self.critics], 1
        ).amin(1)
