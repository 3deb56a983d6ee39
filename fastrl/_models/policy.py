"""Policies: an actor and its critics. Each algorithm names the kind of policy that it trains."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from fastrl._config.base import AgentSettings
from fastrl._config.off_policy import OffPolicyActorCriticSettings, TQCSettings
from fastrl._envs.spaces import ActionCodec, Array, ScaledActionCodec
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.spaces.observations import is_image
from fastrl._models.backend import Backend
from fastrl._models.distributions import Distribution, TanhGaussian, Tensors, masked
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.modules.linear_baseline import LinearBaseline
from fastrl._models.networks.base import Network
from fastrl._models.networks.builder import NetworkBuilder, build_networks
from fastrl._models.networks.q_builder import build_q_networks
from fastrl._models.preprocessing import Preprocessor
from fastrl._utils.errors import FastRLError
from fastrl._utils.state_dict import StateDict, Stateful, with_prefix

ON_POLICY = "ppo, a2c, ppg, trpo, npg"

Forward = Callable[[Network, Tensor, Collection[str]], Tensors]
"""Runs a network forward. An export passes one that runs its own copy of the network instead."""


class Policy(Stateful):
    """Everything that acting needs. A subclass decides what its critics estimate.

    Its methods take input vectors as [samples, layout.size], which `preprocessor` makes from
    observations. Its state is the networks' weights and the normalisers' statistics.
    """

    _critic_reads_actions: ClassVar[bool] = False
    actor: Network
    critic: Network | None
    """It is the actor itself if the two share an optimiser, and None if no network is a critic."""
    linear_baseline: LinearBaseline | None = None

    def __init__(
        self, layout: InputLayout, custom: CustomModules, settings: AgentSettings, backend: Backend
    ) -> None:
        self.layout, self.task_spec = layout, layout.codec.task_spec
        self.device = backend.tensor_device
        actions = ActionCodec(layout.codec.spaces[1])
        self.actions, self.distribution = self._action_model(actions, settings)
        self.sde = settings.network_spec.sde
        if self.sde and actions.segments:
            raise FastRLError(f"use_sde needs Box actions, and the space is {actions.space}")
        critic_actions = actions.size if self._critic_reads_actions else 0
        self.preprocessor = Preprocessor(layout, settings, backend, critic_actions)
        groups = self.preprocessor.obs_groups
        builder = NetworkBuilder(
            layout, self.distribution, groups.actor, groups.critic, settings, backend
        )
        self._build_networks(builder, custom)

    def _action_model(
        self, actions: ActionCodec, settings: AgentSettings
    ) -> tuple[ActionCodec, Distribution]:
        """Raises if this kind of policy cannot act in the space."""
        return actions, Distribution.of(actions)

    @abstractmethod
    def _build_networks(self, builder: NetworkBuilder, custom: CustomModules) -> None:
        """Sets `actor` and `critic`."""

    @abstractmethod
    def estimate_values(self, inputs: Tensor, forward: Forward) -> Tensor:
        """V(s) by the networks, in the units that the critic outputs."""

    @property
    def networks(self) -> list[Network]:
        critic = self.critic
        return [self.actor] if critic is None or critic is self.actor else [self.actor, critic]

    @property
    def observes_one_image(self) -> bool:
        """Whether the whole observation is an image, even if no CNN reads it."""
        return is_image(self.layout.codec.observations.space)

    def step_outputs(
        self, heads: Tensors, next_hidden_states: Tensors
    ) -> list[tuple[Network, Tensors]]:
        """Shares the outputs of one step among the networks. The actor comes first.

        A separate critic has a part only if it is recurrent, since its hidden state must keep up.
        """
        passes: list[tuple[Network, Tensors]] = []
        for network in self.networks if self.critic else [self.actor]:
            states = {n: s for n, s in next_hidden_states.items() if n in network.head_sizes}
            if network is self.actor:
                passes.append((network, {**heads, **states}))
            elif states:
                passes.append((network, states))
        return passes

    def act(
        self,
        inputs: Tensor,
        noise: tuple[int, int] | None,
        next_hidden_states: Mapping[str, Array],
        masks: Array | None = None,
    ) -> Any:
        """Actions in the action space: the mode, or a sample for `noise`, a (key, step) pair.

        The same forward pass fills `next_hidden_states`.
        """
        states = {name: torch.from_numpy(array) for name, array in next_hidden_states.items()}
        outputs: dict[str, Tensor] = {}
        for network, own_states in self.step_outputs({}, states):
            heads = self.distribution.heads if network is self.actor else ()
            outputs |= network.forward(inputs, (*heads, *own_states))
            for name, state in own_states.items():
                state.copy_(outputs.pop(name))
        if masks is not None:
            outputs["policy"] = masked(outputs["policy"], torch.from_numpy(masks))
        if noise is None:
            return self.actions.decode(self.distribution.mode(outputs).numpy())
        return self.actions.decode(self._sample(outputs, *noise).numpy())

    def _sample(self, outputs: Tensors, key: int, step: int) -> Tensor:
        return self.distribution.sample(outputs, key, step)

    def critic_outputs(
        self,
        inputs: Tensor,
        episode_steps: Tensor | None = None,
        forward: Forward = Network.forward,
    ) -> Tensor:
        """V(s) in the critic's units. Only a linear baseline reads `episode_steps`; None is 0."""
        if (linear := self.linear_baseline) is None:
            return self.estimate_values(inputs, forward)
        features = self.preprocessor.obs_groups.critic.inputs(inputs.to(self.device))
        steps = features.new_zeros(len(inputs)) if episode_steps is None else episode_steps
        pieces = (tensor.split(linear.rows_at_once) for tensor in (features, steps))
        return torch.cat(list(map(linear, *pieces))).to(inputs.device)

    def values(self, inputs: Tensor) -> Tensor:
        """V(s) in the units of the environment's rewards."""
        outputs = self.critic_outputs(inputs, None, lambda network, *given: network.forward(*given))
        return self.preprocessor.to_values(outputs)

    def follow_modules(self) -> None:
        """Call this after the user's code has run, since that may have changed their modules."""
        for network in self.networks:
            network.follow_module()

    def snapshot(self) -> Policy:
        """A copy that acts as this policy does now. It has no critic, and does not train."""
        frozen, spec = copy.copy(self), self.actor.input_spec
        frozen.actor = self.actor.copy(replace(spec, scaler=spec.scaler and spec.scaler.copy()))
        frozen.critic = None
        return frozen

    def state_dict(self) -> StateDict:
        tensors: dict[str, Tensor] = {}
        for prefix, network in self._named_networks():
            tensors |= with_prefix(prefix, network.named_tensors())
        if self.linear_baseline is not None:
            tensors |= self.linear_baseline.state_dict(prefix="baseline.")
        return StateDict(shared=tensors) | self.preprocessor.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.preprocessor.refresh()

    def module_buffers(self) -> dict[str, Tensor]:
        """The buffers of the user's modules, such as batch normalisation's running means."""
        buffers: dict[str, Tensor] = {}
        for prefix, network in self._named_networks():
            buffers |= with_prefix(prefix, dict(network.module.named_buffers()))
        return buffers

    def _named_networks(self) -> list[tuple[str, Network]]:
        """The actor's and the first critic's tensors have distinct names without a prefix."""
        return [(critic_prefix(i - 1), network) for i, network in enumerate(self.networks)]


def critic_prefix(index: int) -> str:
    """What the stored names of a critic's tensors begin with."""
    return f"twin{index}." if index > 0 else ""


class StateValuePolicy(Policy):
    """Its critic estimates V(s), with an output for each component of the reward."""

    def _build_networks(self, builder: NetworkBuilder, custom: CustomModules) -> None:
        if builder.settings.network_spec.linear_baseline:
            self.linear_baseline = LinearBaseline(builder.critic_spec.size, self.device)
        self.actor, self.critic = build_networks(builder, custom, self.task_spec.rewards)

    def estimate_values(self, inputs: Tensor, forward: Forward) -> Tensor:
        assert self.critic is not None
        values = forward(self.critic, inputs, ("value",))["value"]
        return values if self.task_spec.value_shape else values[:, 0]


class DiscreteQPolicy(Policy):
    """Its critic outputs Q(s, a) for every action of a Discrete space."""

    def _action_model(
        self, actions: ActionCodec, settings: AgentSettings
    ) -> tuple[ActionCodec, Distribution]:
        if not isinstance(actions.space, Discrete):
            is_bounded_box = not actions.segments and actions.is_bounded.all()
            others = f"{ON_POLICY}, ddpg, td3, sac, tqc" if is_bounded_box else ON_POLICY
            raise FastRLError(
                f"this algorithm needs Discrete actions, and the space is {actions.space}."
                f" These fit it: {others}"
            )
        return super()._action_model(actions, settings)

    def _build_networks(self, builder: NetworkBuilder, custom: CustomModules) -> None:
        self.actor, self.critic = build_networks(builder, custom, self.actions.size)

    def estimate_values(self, inputs: Tensor, forward: Forward) -> Tensor:
        """V(s) is the mean of Q(s, a) under the policy."""
        outputs = forward(self.actor, inputs, ("policy", "value"))
        return (outputs["policy"].softmax(1) * outputs["value"]).sum(1)


class ContinuousQPolicy(Policy):
    """Each of its critics maps s and a to Q(s, a). The networks' actions range from -1 to 1."""

    _critic_reads_actions = True

    def _action_model(
        self, actions: ActionCodec, settings: AgentSettings
    ) -> tuple[ActionCodec, Distribution]:
        space = actions.space
        if actions.segments:
            others = f"{ON_POLICY}, acer, dqn, qrdqn" if isinstance(space, Discrete) else ON_POLICY
            raise FastRLError(
                f"this algorithm needs Box actions, and the space is {space}."
                f" These fit it: {others}"
            )
        if not actions.is_bounded.all():
            raise FastRLError(
                f"this algorithm scales actions to their bounds, and {space} is unbounded: give it"
                f" bounds, or take one of {ON_POLICY}"
            )
        stochastic = settings.network_spec.std_mode == "state_dependent"
        return ScaledActionCodec(space), TanhGaussian(actions.size, True, stochastic=stochastic)

    def _build_networks(self, builder: NetworkBuilder, custom: CustomModules) -> None:
        s = builder.settings
        assert isinstance(s, OffPolicyActorCriticSettings)
        self.actor, self.critics = build_q_networks(builder, custom, s.n_critics, s.quantiles)
        self._has_quantiles = isinstance(s, TQCSettings)
        self.critic = self.critics[0]

    @property
    def networks(self) -> list[Network]:
        return [self.actor, *self.critics]

    def estimate_values(self, inputs: Tensor, forward: Forward) -> Tensor:
        """V(s) is the minimum of the critics' Q(s, a), where a is the policy's mode.

        For TQC, it is the mean of all their quantiles.
        """
        actions = forward(self.actor, inputs, ("policy",))["policy"].tanh()
        critic_inputs = torch.cat([inputs, actions], 1)
        values = [forward(critic, critic_inputs, ("value",))["value"] for critic in self.critics]
        pooled = torch.cat(values, 1)
        return pooled.mean(1) if self._has_quantiles else pooled.amin(1)
