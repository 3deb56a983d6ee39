"""The policy of DDPG, TD3 and SAC: an actor of bounded actions, with critics that judge them."""

import torch
from torch import Tensor

from fastrl._backends import Backends
from fastrl._distributions import Distribution
from fastrl._errors import FastRLError
from fastrl._nets.base import Network
from fastrl._nets.build_q import build_q_networks
from fastrl._nets.modules import Parts
from fastrl._policy import Evaluate, Policy
from fastrl._settings.agent import AgentSettings
from fastrl._settings.off_policy import QLearningSettings
from fastrl._spaces import ActionCodec, ScaledActionCodec, Space
from fastrl._squashing import Squashed

_ON_POLICY = "ppo, a2c, ppg, trpo, npg"


class QPolicy(Policy):
    """Its networks see actions in units that put the bounds at -1 and 1."""

    def _actions_for(
        self, space: Space, settings: AgentSettings
    ) -> tuple[ActionCodec, Distribution]:
        plain = ActionCodec(space)
        if not plain.continuous:
            raise FastRLError(
                f"this algorithm needs Box actions, and the space is {space}."
                f" These fit it: {_ON_POLICY}, acer"
            )
        if not plain.is_bounded.all():
            raise FastRLError(
                f"this algorithm scales actions to their bounds, and {space} is unbounded: give it"
                f" bounds, or take one of {_ON_POLICY}"
            )
        stochastic = settings.layout.std_mode == "state_dependent"
        return ScaledActionCodec(space), Squashed(plain.size, True, stochastic)

    def _build(
        self, own: Parts, settings: AgentSettings, backends: Backends
    ) -> tuple[Network, Network]:
        assert isinstance(settings, QLearningSettings)
        actor, self.critics = build_q_networks(
            self.history.input_shape,
            self.distribution,
            own,
            settings.n_critics,
            settings,
            self.observation_scaler,
            backends,
        )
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
