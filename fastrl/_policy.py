"""A policy is all that acting needs: spaces, networks and normalisers."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._backends import Backends
from fastrl._distributions import Distribution, Tensors
from fastrl._errors import FastRLError
from fastrl._history import History
from fastrl._machine import require_memory
from fastrl._nets.base import Network
from fastrl._nets.build import build_networks
from fastrl._nets.linear_baseline import LinearBaseline
from fastrl._nets.modules import Parts
from fastrl._normalize import (
    ObservationScaler,
    RewardScaler,
    RewardShaping,
    RunningMoments,
    ValueScaler,
)
from fastrl._settings.agent import AgentSettings
from fastrl._spaces import ActionCodec, Array, ObservationCodec, Space

_BYTES_PER_INPUT = 24  # A normaliser's.


Evaluate = Callable[[Network, Tensor, Collection[str]], Tensors]
"""A network's forward pass, or that of a copy that is being exported."""


class Policy:
    """An actor with a critic of states."""

    def __init__(
        self,
        spaces: tuple[Space, Space],
        own: Parts,
        settings: AgentSettings,
        backends: Backends,
    ) -> None:
        self.observations = ObservationCodec(spaces[0])
        self.actions, self.distribution = self._actions_for(spaces[1], settings)
        self.history = History(
            settings.frame_stack, settings.obs_differences, self.observations.input_shape
        )
        size = self.input_size = math.prod(self.history.input_shape)
        require_memory(_BYTES_PER_INPUT * size, f"{size:,} inputs (frame_stack)")
        self.reward_shaping = RewardShaping(
            settings.reward_shift, settings.reward_scale, settings.reward_clip
        )
        comm = self.comm = backends.comm
        device = self.device = backends.device if backends.gpu is None else backends.gpu.device
        self.observation_scaler = (
            ObservationScaler(size, comm, device, self.actions.size)
            if settings.normalize_obs
            else None
        )
        self.reward_scaler = RewardScaler(comm, device) if settings.normalize_reward else None
        self.value_scaler = ValueScaler(comm, device) if settings.normalize_value else None
        self.linear_baseline = (
            LinearBaseline(size, device) if settings.layout.linear_baseline else None
        )
        self._value_heads = ("policy", "value") if settings.layout.action_values else ("value",)
        self.actor, self.critic = self._build(own, settings, backends)

    def _actions_for(
        self, space: Space, settings: AgentSettings
    ) -> tuple[ActionCodec, Distribution]:
        actions = ActionCodec(space)
        if settings.layout.action_values and actions.continuous:
            others = "ppo, a2c, ppg, trpo, npg" + ", ddpg, td3, sac" * bool(
                actions.is_bounded.all()
            )
            raise FastRLError(
                f"this algorithm needs Discrete actions, and the space is {space}."
                f" These fit it: {others}"
            )
        return actions, Distribution(actions.size, actions.continuous)

    def _build(
        self, own: Parts, settings: AgentSettings, backends: Backends
    ) -> tuple[Network, Network | None]:
        scaling = self.observation_scaler.scaling if self.observation_scaler else None
        return build_networks(
            self.history.input_shape, self.distribution, own, settings, scaling, backends
        )

    @property
    def networks(self) -> list[Network]:
        critic = self.critic
        return [self.actor] if critic is None or critic is self.actor else [self.actor, critic]

    def encode(
        self, observations: Any, window: Any = None, episode_start: Any = None
    ) -> tuple[Tensor, bool, Array | None]:
        """Rows for a caller's observation or batch, whether it was a batch, and the next window."""
        rows, batched = self.observations.encode(observations)
        if self.history.depth > 1:
            window = self.history.advance(window, rows, episode_start)
            rows = self.history.inputs(window)
        elif window is not None:
            raise FastRLError("this policy has no memory, so state must be None")
        if not np.isfinite(rows).all():
            raise FastRLError("the observation holds NaN, or a value too large for float32")
        return torch.from_numpy(rows), batched, window

    def act(self, rows: Tensor, noise: tuple[int, int] | None) -> Array:
        """Actions in the space: the likeliest, or a sample for `noise`, a (key, step) pair."""
        outputs = self.actor.forward(rows, self.distribution.heads)
        if noise is None:
            return self.actions.decode(self.distribution.mode(outputs).numpy())
        return self.actions.decode(self.distribution.sample(outputs, *noise).numpy())

    def scaled(self, rows: Tensor) -> Tensor:
        return rows if self.actor.scaler is None else self.actor.scaler.apply(rows)

    def estimate(self, rows: Tensor, evaluate: Evaluate) -> Tensor:
        """Each row's value, by the networks."""
        assert self.critic is not None
        outputs = evaluate(self.critic, rows, self._value_heads)
        if "policy" in self._value_heads:
            return (outputs["policy"].softmax(1) * outputs["value"]).sum(1)
        return outputs["value"][:, 0]

    def critic_outputs(self, rows: Tensor, steps: Tensor | None = None) -> Tensor:
        """`steps` are those of each row's episode so far, for a linear baseline. None is 0."""
        if (linear := self.linear_baseline) is None:
            return self.estimate(rows, Network.forward)
        inputs = self.scaled(rows.to(self.device))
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
            "obs_normalizer": self.observation_scaler,
            "reward_normalizer": self.reward_scaler,
            "value_normalizer": self.value_scaler,
        }
        return {name: scaler for name, scaler in scalers.items() if scaler is not None}
