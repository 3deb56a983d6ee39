"""What happens to observations and rewards on their way to the networks, and to values on the way
back: encoding, frame stacking, reward shaping and the normalisers.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._config.base import AgentSettings
from fastrl._envs.spaces import ActionCodec, Array, Space
from fastrl._envs.spaces.input_layout import FrameStack, InputLayout
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.backend import Backend
from fastrl._models.fast_paths import Workload
from fastrl._models.inputs import ObsGroups
from fastrl._models.modules.actor_critic import ACTOR_HIDDEN_STATE, CRITIC_HIDDEN_STATE
from fastrl._models.modules.recurrent import hidden_state_size
from fastrl._models.normalizers import RewardScaler, RewardShaping, RunningMoments, ValueScaler
from fastrl._utils.errors import FastRLError
from fastrl._utils.state_dict import StateDict, Stateful


def workload_of(
    spaces: tuple[Space, Space], settings: AgentSettings, task_spec: TaskSpec | None = None
) -> Workload:
    """Lays out the policy's inputs and actions for a task, before a backend has been chosen."""
    codec, spec, actions = (
        StepCodec(spaces, task_spec),
        settings.network_spec,
        ActionCodec(spaces[1]),
    )
    frame_stack = FrameStack(
        settings.frame_stack, settings.obs_differences, codec.observations.input_shape
    )
    hidden_states = {}
    if spec.rnn and spec.recurrent_actor:
        hidden_states[ACTOR_HIDDEN_STATE] = hidden_state_size(spec.rnn, spec.rnn_size)
    if spec.rnn and spec.recurrent_critic:
        hidden_states[CRITIC_HIDDEN_STATE] = hidden_state_size(spec.rnn, spec.rnn_size)
    other_actions = codec.task_spec.agents * actions.size if spec.other_actions else 0
    return Workload(InputLayout(codec, frame_stack, other_actions, hidden_states), actions)


class Preprocessor(Stateful):
    """Its state is the running statistics of the normalisers that are turned on."""

    def __init__(
        self, layout: InputLayout, settings: AgentSettings, backend: Backend, critic_actions: int
    ) -> None:
        """`critic_actions` is how many action dimensions follow the critic's other inputs."""
        self._layout, comm, device = layout, backend.comm, backend.tensor_device
        components = layout.codec.task_spec.rewards
        self.obs_groups = ObsGroups(layout, settings, comm, device, critic_actions)
        self.reward_shaping = RewardShaping(
            settings.reward_shift / components, settings.reward_scale, settings.reward_clip
        )
        self.reward_scaler: RewardScaler | None = None
        self.value_scaler: ValueScaler | None = None
        self._normalizers: dict[str, RunningMoments] = {**self.obs_groups.scalers}
        if settings.normalize_reward:
            self.reward_scaler = RewardScaler(comm, device)
            self._normalizers["reward_normalizer"] = self.reward_scaler
        if settings.normalize_value:
            self.value_scaler = ValueScaler(comm, device, components)
            self._normalizers["value_normalizer"] = self.value_scaler

    def encode(
        self,
        observations: Any,
        state: Any = None,
        episode_start: Any = None,
        privileged: Any = None,
    ) -> tuple[Tensor, bool, Array]:
        """Turns a user's observation, or batch of them, into input vectors.

        It also returns whether they were a batch, and the frame stack that now includes them.
        """
        encoded, batched = self._layout.codec.encode(observations, privileged)
        inputs, stack = self.policy_inputs(encoded, state, episode_start)
        return inputs, batched, stack

    def policy_inputs(self, encoded: Array, state: Any, episode_start: Any) -> tuple[Tensor, Array]:
        """Joins encoded steps with the `state` that came before them. Returns the new stack too."""
        inputs, stack = self._layout.policy_inputs(encoded, state, episode_start)
        if not np.isfinite(inputs[:, self._layout.features]).all():
            raise FastRLError("the observation holds NaN, or a value too large for float32")
        return torch.from_numpy(inputs), stack

    def to_returns(self, critic_outputs: Tensor) -> Tensor:
        """Converts the critic's outputs to the units of the rewards that training sees."""
        scaler = self.value_scaler
        return critic_outputs if scaler is None else scaler.restore(critic_outputs)

    def to_values(self, critic_outputs: Tensor) -> Tensor:
        """Converts them to the environment's units. A reward shift or clip cannot be undone."""
        returns = self.to_returns(critic_outputs) / self.reward_shaping.scale
        scaler = self.reward_scaler
        return returns if scaler is None else returns * scaler.divisor_for(returns)

    def state_dict(self) -> StateDict:
        tensors = {}
        for name, moments in self._normalizers.items():
            tensors[f"{name}.count"] = moments.count
            tensors[f"{name}.mean"] = moments.mean
            tensors[f"{name}.variance"] = moments.variance
        return StateDict(shared=tensors)

    def load_state_dict(self, state: StateDict) -> None:
        super().load_state_dict(state)
        self.refresh()

    def refresh(self) -> None:
        """Call this after writing to the statistics: the networks read values derived from them."""
        for moments in self._normalizers.values():
            moments.refresh()
