"""A policy holds all that acting needs: spaces, networks and normalisers."""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from fastrl._buffers.rollout import allocate
from fastrl._config.base import AgentSettings
from fastrl._config.off_policy import OffPolicyActorCriticSettings
from fastrl._envs.spaces import ActionCodec, Array, ScaledActionCodec, Space
from fastrl._envs.spaces.input_layout import FrameStack, InputLayout
from fastrl._envs.spaces.step_codec import StepCodec, width
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.backend import Backend
from fastrl._models.distributions import Distribution, Tensors, masked
from fastrl._models.fast_paths import Workload
from fastrl._models.inputs import ObsGroups, ObsStructure
from fastrl._models.losses.td import TanhGaussian
from fastrl._models.modules.actor_critic import (
    ACTOR_HIDDEN_STATE,
    CRITIC_HIDDEN_STATE,
    CustomModules,
)
from fastrl._models.modules.linear_baseline import LinearBaseline
from fastrl._models.modules.recurrent import hidden_state_size
from fastrl._models.networks.base import Network
from fastrl._models.networks.builder import NetworkBuilder, build_networks, build_q_networks
from fastrl._models.normalizers import RewardScaler, RewardShaping, RunningMoments, ValueScaler
from fastrl._utils.errors import FastRLError

ON_POLICY = "ppo, a2c, ppg, trpo, npg"

Evaluate = Callable[[Network, Tensor, Collection[str]], Tensors]
"""A network's forward pass, or that of a copy that is being exported."""


def input_layout(
    spaces: tuple[Space, Space], task_spec: TaskSpec | None, settings: AgentSettings
) -> InputLayout:
    encoded, needs = StepCodec(spaces, task_spec), settings.network_spec
    shape = encoded.observations.input_shape
    frame_stack = FrameStack(settings.frame_stack, settings.obs_differences, shape)
    recurrent = {
        ACTOR_HIDDEN_STATE: needs.recurrent_actor,
        CRITIC_HIDDEN_STATE: needs.recurrent_critic,
    }
    hidden_states = {
        n: hidden_state_size(needs.rnn or "", needs.rnn_size) for n, on in recurrent.items() if on
    }
    other_actions = (
        encoded.task_spec.agents * ActionCodec(spaces[1]).size if needs.other_actions else 0
    )
    return InputLayout(encoded, frame_stack, other_actions, hidden_states)


def workload_of(
    spaces: tuple[Space, Space], settings: AgentSettings, task_spec: TaskSpec | None = None
) -> Workload:
    """That of the built-in networks, with environments that are not on a GPU."""
    return Workload(input_layout(spaces, task_spec, settings), ActionCodec(spaces[1]))


class Policy:
    """An actor with a critic of states."""

    _critic_reads_actions = False

    def __init__(
        self,
        spaces: tuple[Space, Space],
        custom: CustomModules,
        settings: AgentSettings,
        backend: Backend,
        task_spec: TaskSpec | None = None,
    ) -> None:
        self.layout, needs = input_layout(spaces, task_spec, settings), settings.network_spec
        self.step_codec, self.frame_stack = self.layout.codec, self.layout.frame_stack
        self.observations, self.task_spec = self.step_codec.observations, self.step_codec.task_spec
        self.actions, self.distribution = self._actions_for(spaces[1], settings)
        self.backend = backend
        self.input_size = self.layout.size
        self.value_shape = (self.task_spec.rewards,) * (self.task_spec.rewards > 1)
        self.reward_shaping = RewardShaping(
            settings.reward_shift / self.task_spec.rewards,
            settings.reward_scale,
            settings.reward_clip,
        )
        comm = self.comm = backend.comm
        device = self.device = backend.device if backend.gpu is None else backend.gpu.device
        actions = self.actions.size * self._critic_reads_actions
        self.obs_groups = obs_groups = ObsGroups(self.layout, settings, comm, device, actions)
        self.reward_scaler = RewardScaler(comm, device) if settings.normalize_reward else None
        self.value_scaler = (
            ValueScaler(comm, device, self.task_spec.rewards) if settings.normalize_value else None
        )
        self.linear_baseline = (
            LinearBaseline(obs_groups.critic.size, device) if needs.linear_baseline else None
        )
        self._value_heads = ("policy", "value") if needs.action_values else ("value",)
        inputs = ObsStructure(self.observations, self.frame_stack)
        builder = NetworkBuilder(
            inputs,
            self.distribution,
            self.task_spec,
            obs_groups.actor,
            obs_groups.critic,
            settings,
            backend,
        )
        self.actor, self.critic = self._build(builder, custom)

    def _actions_for(
        self, space: Space, settings: AgentSettings
    ) -> tuple[ActionCodec, Distribution]:
        actions = ActionCodec(space)
        distribution = Distribution.of(actions)
        if settings.network_spec.action_values and (actions.dims or distribution.segments):
            is_bounded = not actions.segments and actions.is_bounded.all()
            raise FastRLError(
                f"this algorithm needs Discrete actions, and the space is {space}."
                f" These fit it: {ON_POLICY}{', ddpg, td3, sac' * bool(is_bounded)}"
            )
        return actions, distribution

    def _build(
        self, builder: NetworkBuilder, custom: CustomModules
    ) -> tuple[Network, Network | None]:
        return build_networks(builder, custom, width(self.layout.other_actions))

    @property
    def networks(self) -> list[Network]:
        critic = self.critic
        return [self.actor] if critic is None or critic is self.actor else [self.actor, critic]

    def frozen(self) -> "Policy":
        """One that can only act, as this one does now."""
        twin, input_spec = copy.copy(self), self.actor.input_spec
        twin.actor = self.actor.copy(
            replace(input_spec, scaler=input_spec.scaler and input_spec.scaler.copy())
        )
        twin.critic = None
        return twin

    def encode(
        self,
        observations: Any,
        state: Any = None,
        episode_start: Any = None,
        privileged: Any = None,
    ) -> tuple[Tensor, bool, Array]:
        """Rows for a caller's observation or batch, whether it was a batch, and the next window."""
        encoded, batched = self.step_codec.encode(observations, privileged)
        rows, stack = self.policy_inputs(encoded, state, episode_start)
        return rows, batched, stack

    def policy_inputs(self, encoded: Array, state: Any, episode_start: Any) -> tuple[Tensor, Array]:
        rows, stack = self.layout.policy_inputs(encoded, state, episode_start)
        if not np.isfinite(rows[:, self.layout.features]).all():
            raise FastRLError("the observation holds NaN, or a value too large for float32")
        return torch.from_numpy(rows), stack

    def bind_hidden_state(self, rows: Array) -> Callable[[], Array]:
        """A function that gives the memories after what `rows` then hold."""
        first, inputs = self.layout.hidden_state.start, torch.from_numpy(rows)
        hidden_state, passes = allocate((len(rows), width(self.layout.hidden_state))), []
        for network in self.networks if self.critic else [self.actor]:
            outputs = {
                name: hidden_state[:, columns.start - first : columns.stop - first]
                for name, columns in self.layout.hidden_states.items()
                if name in network.head_sizes
            }
            passes += [network.bind_forward(inputs, outputs)] if outputs else []

        def next_hidden_state() -> Array:
            for run in passes:
                run()
            return hidden_state.numpy()

        return next_hidden_state

    def next_state(self, rows: Tensor, stack: Array) -> Array | None:
        """What a caller carries from these rows to the next."""
        if not self.layout.is_stateful:
            return None
        return self.layout.state_of(stack, self.bind_hidden_state(rows.numpy())())

    def act(self, rows: Tensor, noise: tuple[int, int] | None, masks: Array | None = None) -> Any:
        """Actions in the space: the likeliest, or a sample for `noise`, a (key, step) pair."""
        outputs = self.actor.forward(rows, self.distribution.heads)
        if masks is not None:
            outputs["policy"] = masked(outputs["policy"], torch.from_numpy(masks))
        if noise is None:
            return self.actions.decode(self.distribution.mode(outputs).numpy())
        return self.actions.decode(self.distribution.sample(outputs, *noise).numpy())

    def estimate(self, rows: Tensor, evaluate: Evaluate) -> Tensor:
        """Each row's value, by the networks."""
        assert self.critic is not None
        outputs = evaluate(self.critic, rows, self._value_heads)
        if "policy" in self._value_heads:
            return (outputs["policy"].softmax(1) * outputs["value"]).sum(1)
        return outputs["value"] if self.value_shape else outputs["value"][:, 0]

    def critic_outputs(self, rows: Tensor, steps: Tensor | None = None) -> Tensor:
        """`steps` are those of each row's episode so far, for a linear baseline. None is 0."""
        if (linear := self.linear_baseline) is None:
            return self.estimate(rows, Network.forward)
        inputs = self.obs_groups.critic.inputs(rows.to(self.device))
        steps = inputs.new_zeros(len(rows)) if steps is None else steps
        pieces = (table.split(linear.rows_at_once) for table in (inputs, steps))
        return torch.cat(list(map(linear, *pieces))).to(rows.device)

    def to_returns(self, critic_outputs: Tensor) -> Tensor:
        """In the units of the rewards that training sees."""
        scaler = self.value_scaler
        return critic_outputs if scaler is None else scaler.restore(critic_outputs)

    def values(self, rows: Tensor) -> Tensor:
        return self.to_values(self.critic_outputs(rows))

    def to_values(self, critic_outputs: Tensor) -> Tensor:
        """In the units of the environment's own rewards. A shift or a clip cannot be undone."""
        returns = self.to_returns(critic_outputs) / self.reward_shaping.scale
        scaler = self.reward_scaler
        return returns if scaler is None else returns * scaler.divisor_for(returns)

    def tensors(self) -> dict[str, Tensor]:
        """The live weights and statistics by name. Call `refresh` after writing to them."""
        tensors: dict[str, Tensor] = {}
        for prefix, network in self._by_prefix():
            tensors |= network.module.state_dict(prefix=prefix)
        if self.linear_baseline is not None:
            tensors |= self.linear_baseline.state_dict(prefix="baseline.")
        for prefix, moments in self._moments().items():
            tensors |= {f"{prefix}.{name}": value for name, value in moments.tensors().items()}
        return tensors

    def module_buffers(self) -> dict[str, Tensor]:
        return {
            p + name: b for p, net in self._by_prefix() for name, b in net.module.named_buffers()
        }

    def _by_prefix(self) -> list[tuple[str, Network]]:
        """The actor and the first critic need none."""
        return [(f"twin{i - 1}." * (i > 1), network) for i, network in enumerate(self.networks)]

    def refresh(self) -> None:
        for moments in self._moments().values():
            moments.refresh()

    def _moments(self) -> dict[str, RunningMoments]:
        scalers = {
            **self.obs_groups.scalers,
            "reward_normalizer": self.reward_scaler,
            "value_normalizer": self.value_scaler,
        }
        return {name: scaler for name, scaler in scalers.items() if scaler is not None}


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
        stochastic = settings.network_spec.std_mode == "state_dependent"
        return ScaledActionCodec(space), TanhGaussian(plain.size, True, stochastic=stochastic)

    def _build(self, builder: NetworkBuilder, custom: CustomModules) -> tuple[Network, Network]:
        assert isinstance(builder.settings, OffPolicyActorCriticSettings)
        actor, self.critics = build_q_networks(builder, custom, builder.settings.n_critics)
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
