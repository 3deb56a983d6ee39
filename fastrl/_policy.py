"""A policy is all that acting needs: spaces, networks and normalisers."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._backends import Backends
from fastrl._distributions import Distribution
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
from fastrl._settings.on_policy import OnPolicySettings
from fastrl._spaces import ActionCodec, Array, ObservationCodec, Space

_BYTES_PER_INPUT = 24  # A normaliser's.


class Policy:
    def __init__(
        self,
        spaces: tuple[Space, Space],
        own: Parts,
        settings: OnPolicySettings,
        backends: Backends,
    ) -> None:
        self.observations, self.actions = ObservationCodec(spaces[0]), ActionCodec(spaces[1])
        self.distribution = Distribution(self.actions.size, self.actions.continuous)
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
            ObservationScaler(size, comm, device) if settings.normalize_obs else None
        )
        self.reward_scaler = RewardScaler(comm, device) if settings.normalize_reward else None
        self.value_scaler = ValueScaler(comm, device) if settings.normalize_value else None
        self.actor, self.critic = build_networks(
            self.history.input_shape,
            self.distribution,
            own,
            settings,
            self.observation_scaler,
            backends,
        )
        self.linear_baseline = LinearBaseline(size, device) if self.critic is None else None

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
        return rows if self.observation_scaler is None else self.observation_scaler.apply(rows)

    def critic_outputs(self, rows: Tensor, steps: Tensor | None = None) -> Tensor:
        """`steps` are those of each row's episode so far, for a linear baseline. None is 0."""
        if self.critic is not None:
            return self.critic.forward(rows, ("value",))["value"][:, 0]
        linear, inputs = self.linear_baseline, self.scaled(rows.to(self.device))
        assert linear is not None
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
        for network in self.networks:
            tensors |= network.module.state_dict()
        if self.linear_baseline is not None:
            tensors |= self.linear_baseline.state_dict(prefix="baseline.")
        for prefix, moments in self._moments().items():
            tensors |= {f"{prefix}.{name}": value for name, value in moments.tensors().items()}
        return tensors

    def module_buffers(self) -> dict[str, Tensor]:
        return {name: b for net in self.networks for name, b in net.module.named_buffers()}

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
