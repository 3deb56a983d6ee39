"""An off-policy model's replay buffer, with the methods of Stable-Baselines3's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._envs.spaces import ScaledActionCodec
from fastrl._training.checkpoint.format import Snapshot, read_checkpoint
from fastrl._utils.errors import FastRLError
from fastrl.sb3._files import found, writing

if TYPE_CHECKING:
    from fastrl.sb3._model import Model

_RECORD = {"content": "replay buffer"}
_PICKLE_START = b"\x80"


class HerReplayBuffer:
    """Pass this class, or Stable-Baselines3's, as `replay_buffer_class` for hindsight replay.

    `replay_buffer_kwargs` may have `n_sampled_goal` and `goal_selection_strategy`.
    """


class Samples(NamedTuple):
    observations: Any
    actions: Tensor
    next_observations: Any
    dones: Tensor
    rewards: Tensor


class ReplayBufferView:
    """As in Stable-Baselines3, it counts steps of all the environments together, and its
    continuous actions lie between -1 and 1.
    """

    def __init__(self, model: Model) -> None:
        self._model = model

    @property
    def _buffer(self) -> Any:
        return self._model.agent.replay_buffer

    @property
    def n_envs(self) -> int:
        return self._model.n_envs

    @property
    def buffer_size(self) -> int:
        return max(int(self._model.agent.settings["buffer_size"]) // self.n_envs, 1)

    def size(self) -> int:
        return len(self._buffer) // self.n_envs

    @property
    def full(self) -> bool:
        return self.size() >= self.buffer_size

    @property
    def pos(self) -> int:
        return int(self._buffer._ring.counts[0]) % self.buffer_size

    def reset(self) -> None:
        self._model._rebuild(self._model._internals.env_factory, {}, keeps_replay=False)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        codec, done = self._model._internals.policy.actions, np.ravel(done).astype(bool)
        truncated = done & [bool(info.get("TimeLimit.truncated")) for info in infos]
        if isinstance(codec, ScaledActionCodec):
            action = codec.decode(np.reshape(action, (len(done), -1)))
        else:
            action = np.ravel(action)
        self._buffer.add(
            observations=obs,
            next_observations=next_obs,
            actions=action,
            rewards=np.ravel(reward),
            terminated=done & ~truncated,
            truncated=truncated,
        )

    def sample(self, batch_size: int, env: Any = None) -> Samples:
        """The draw is uniform, and HER relabels nothing here. `env` is a `VecNormalize`."""
        drawn, codec = self._buffer.sample(batch_size), self._model._internals.policy.actions
        actions = drawn["actions"].reshape(batch_size, -1)
        if isinstance(codec, ScaledActionCodec):
            centre, half_range = (actions.new_tensor(x) for x in (codec.centre, codec.half_range))
            actions = (actions - centre) / half_range
        rewards, pair = drawn["rewards"][:, None], ("observations", "next_observations")
        first, second = (drawn[name] for name in pair)
        if env is not None:
            rewards = _through_numpy(env.normalize_reward, rewards)
            first, second = (_through_numpy(env.normalize_obs, x) for x in (first, second))
        return Samples(first, actions, second, drawn["terminated"][:, None].float(), rewards)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"fastrl.sb3's replay buffer has no attribute {name!r}: read it with sample, or"
            " through model.agent.replay_buffer"
        )


def _through_numpy(function: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        return torch.as_tensor(function(value.cpu().numpy()), device=value.device)
    results = function({key: part.cpu().numpy() for key, part in value.items()})
    return {key: torch.as_tensor(results[key], device=value[key].device) for key in value}


def save_buffer(model: Model, path: Any) -> None:
    content = Snapshot(_RECORD, model.agent.replay_buffer.state_dict()).to_bytes()
    with writing(path, ".pkl") as file:
        file.write(content)


def load_buffer(model: Model, path: Any) -> None:
    with found(path, ".pkl") as file:
        with file.open("rb") as opened:
            start = opened.read(9)
        if start.startswith(_PICKLE_START) and not start.endswith(b"{"):
            raise FastRLError(
                f"{path} is a pickle, as Stable-Baselines3's replay buffers are, and loading it"
                " could run any code. Open it there, and pass its transitions to replay_buffer.add"
            )
        record, tensors = read_checkpoint(file)
    if record != _RECORD:
        raise FastRLError(f"{path} is a checkpoint, and not what save_replay_buffer writes")
    model.agent.replay_buffer.load_state_dict(tensors)
