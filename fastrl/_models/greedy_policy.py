"""The policy of DQN and QR-DQN, which takes the action with the largest Q-value."""

import torch
from torch import Tensor, nn

from fastrl._buffers.rollout import allocate
from fastrl._config.dqn import DQNSettings
from fastrl._models.backend import NetworkDesign
from fastrl._models.distributions import POLICY_NOT_FINITE, Tensors
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.modules.q_network import QNetwork
from fastrl._models.networks.builder import VALUE_GAIN, InitSeed, NetworkBuilder
from fastrl._models.policy import DiscreteQPolicy, Forward
from fastrl._utils.errors import FastRLError, RunError


class GreedyPolicy(DiscreteQPolicy):
    """Its only network is a `QNetwork`, whose Q-values take the place of an actor's logits.

    So masks apply to them, and the policy's mode is the greedy action. A sample is epsilon-greedy.
    """

    def _build_networks(self, builder: NetworkBuilder, custom: CustomModules) -> None:
        s = builder.settings
        assert isinstance(s, DQNSettings)
        if custom.critic is not None and not s.dueling:
            raise FastRLError(
                "critic= gives the state value of a dueling network, but dueling is off. To replace"
                " the Q-network, pass your module as actor="
            )
        quantiles, actions = s.quantiles, self.actions.size
        encoder, features = builder.encoder(custom.encoder)
        hidden, is_raw = (features[0].numel(), *s.net_arch), encoder is None

        def stream(name: str, init_seed: int, *shapes: tuple[int, ...]) -> nn.Module:
            """The user's module of that name, which must return one of `shapes`, or else an MLP."""
            if (module := custom.present().get(name)) is None:
                return builder.mlp(init_seed, (*hidden, *shapes[0]), VALUE_GAIN)
            builder.probe(name, module, features, *shapes, raw=is_raw)
            return module

        actor = stream("actor", InitSeed.ACTOR, (quantiles * actions,), (quantiles, actions))
        critic = None
        if s.dueling:
            shapes = [(1,), ()] if quantiles == 1 else [(quantiles,)]
            critic = stream("critic", InitSeed.CRITIC, *shapes)
        module = QNetwork(builder.inputs, CustomModules(encoder, actor, critic), quantiles, actions)
        heads = {"policy": actions, "value": quantiles * actions}
        (self.actor,) = builder.backend.networks(NetworkDesign(module, heads, builder.actor_spec))
        self.critic = self.actor if s.dueling else None
        self.epsilon = torch.zeros((), dtype=torch.float64, device="cpu")
        """The probability of a random action. Training sets it, and snapshots share it."""

    def _sample(self, outputs: Tensors, key: int, step: int) -> Tensor:
        shape = (1, len(outputs["policy"]))
        actions = allocate(shape, torch.int64)
        sampler = self.distribution.sampler(outputs, actions, allocate(shape), key, 1)
        sampler.act_epsilon_greedily(0, float(self.epsilon))
        if not sampler.sample(0, step):
            raise RunError(POLICY_NOT_FINITE)
        return actions[0]

    def probabilities(self, q_values: Tensor) -> Tensor:
        """The probability that a sample takes each action. An illegal one has a Q-value of -inf."""
        legal = (~q_values.isneginf()).to(q_values.dtype)
        greedy = nn.functional.one_hot(q_values.argmax(1), q_values.shape[1]).to(q_values.dtype)
        return torch.lerp(greedy, legal / legal.sum(1, keepdim=True), float(self.epsilon))

    def estimate_values(self, inputs: Tensor, forward: Forward) -> Tensor:
        """V(s) is the largest Q(s, a) of a legal action."""
        return forward(self.actor, inputs, ("policy",))["policy"].amax(1)
