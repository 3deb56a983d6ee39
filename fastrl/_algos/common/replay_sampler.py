"""An agent's replay buffer. It stores a collector's steps compactly, and draws float32 inputs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fastrl._buffers.replay_io import export, restore
from fastrl._buffers.ring import Copy, Drawn, Ring, Steps
from fastrl._buffers.rollout import Fields, RolloutBuffer, allocate
from fastrl._config.fields import NATURAL
from fastrl._config.off_policy import OffPolicySettings
from fastrl._distributed.base import Communicator
from fastrl._models.policy import Policy
from fastrl._utils.chunked_tensor import ChunkedTensor
from fastrl._utils.errors import RunError
from fastrl._utils.seeding import RngStream, stream_key
from fastrl._utils.state_dict import StateDict, Stateful

_OBSERVATIONS = ("observations", "next_observations")


class _Packing:
    """Stores observations in their own dtype if that is smaller, and classes as indices."""

    def __init__(self, policy: Policy) -> None:
        layout, codec = policy.layout, policy.layout.codec.observations
        space, frame_stack = codec.space, layout.frame_stack
        self.width, self.dtype, self._classes = layout.size, torch.float32, 0
        is_only_the_observation = codec.is_bare and layout.size == frame_stack.parts * codec.size
        if frame_stack.differences or policy.task_spec.images or not is_only_the_observation:
            return
        if isinstance(space, spaces.Discrete):
            self.width, self.dtype, self._classes = frame_stack.frames, torch.int32, int(space.n)
        elif isinstance(space, spaces.MultiDiscrete):
            self.dtype = torch.uint8
        elif np.dtype(space.dtype).itemsize < torch.float32.itemsize:
            own = torch.from_numpy(np.zeros(0, space.dtype)).dtype
            # Few of torch's operations take uint16.
            self.dtype = torch.float32 if own == torch.uint16 else own

    def pack(self, rows: Tensor, packed: Tensor) -> None:
        if self._classes:
            packed.copy_(rows.unflatten(-1, (self.width, self._classes)).argmax(-1))
        elif not packed.copy_(rows).float().equal(rows):
            value = float(rows[packed.float() != rows][0])
            raise RunError(
                f"an observation holds {value:g}, which its space's dtype, {self.dtype}, cannot"
            )

    def unpack(self, packed: Tensor, rows: Tensor) -> None:
        if self._classes:
            packed = (
                packed[..., None] == torch.arange(self._classes, device=packed.device)
            ).flatten(1)
        rows.copy_(packed)


class ReplaySampler(Stateful):
    """`store` adds the steps in `latest`, which is the collector's buffer. It keeps their
    observations, rewards and flags, and the fields in `kept`.
    """

    def __init__(
        self,
        policy: Policy,
        settings: OffPolicySettings,
        comm: Communicator,
        latest: RolloutBuffer,
        kept: Fields,
    ) -> None:
        self.latest, self._policy, self._packing = latest, policy, _Packing(policy)
        self.steps_added = 0
        """How many steps each environment has added since the buffer was last empty."""
        shape, packing = (latest.n_steps, latest.n_envs), self._packing
        self.interval_steps = latest.n_steps * math.ceil(settings.report_steps / math.prod(shape))
        """The most steps that each environment takes in one logging interval."""
        fields = {"observations": ((packing.width,), packing.dtype), **kept}
        self.ring = Ring(
            settings.buffer_size,
            latest.n_envs,
            fields,
            policy.device,
            self.interval_steps,
            comm.local_size,
        )
        self._key = stream_key(settings.seed, RngStream.REPLAY, comm.rank)
        tensors = {name: latest[name].view(*shape, -1) for name in (*_OBSERVATIONS, *kept)}
        self._packed = {}
        if packing.dtype != torch.float32:
            self._packed = {
                n: allocate((*shape, packing.width), packing.dtype) for n in _OBSERVATIONS
            }
        tensors |= self._packed
        outcome = (latest[name] for name in Steps._fields[2:])
        self._add = self.ring.bind_add(Steps(tensors, tensors["next_observations"], *outcome))
        self.rescale_rewards()

    def rescale_rewards(self) -> None:
        """Takes up the reward normaliser's scale. Rewards are stored raw, and shaped when drawn."""
        preprocessor = self._policy.preprocessor
        shaping, scaler = preprocessor.reward_shaping, preprocessor.reward_scaler
        divisor = 1.0 if scaler is None else float(scaler.divisor_for(self.latest["rewards"]))
        self._shaping = (shaping.shift, shaping.scale / divisor, shaping.clip or math.inf)

    def shaped(self, rewards: Tensor) -> Tensor:
        shift, scale, clip = self._shaping
        return ((rewards + shift) * scale).clamp(-clip, clip)

    def largest_reward(self) -> float:
        return float(self.shaped(torch.stack(self.ring.rewards.aminmax())).abs().max())

    def store(self) -> None:
        for name, packed in self._packed.items():
            self._packing.pack(self.latest[name], packed)
        self._add()
        self.steps_added += self.latest.n_steps

    def bind_draw(
        self, drawn: Drawn, copies: Sequence[Copy], n_steps: int = 1
    ) -> Callable[[int, float], None]:
        """Returns a function that fills `drawn` and the `copies`, given a step number and gamma.

        The step number seeds the draw. Observations arrive as float32 input vectors.
        """
        packing, size = self._packing, self._policy.layout.size
        staged, unpacking = {}, []
        for name, target, column in copies:
            if self._packed and name in _OBSERVATIONS:
                if name not in staged:
                    staged[name] = allocate(
                        (len(target), packing.width), packing.dtype, target.device
                    )
                unpacking.append((staged[name], target[:, column : column + size]))
        direct = [copy for copy in copies if copy.name not in staged]
        run = self.ring.bind_draw(
            drawn, [*direct, *(Copy(*pair) for pair in staged.items())], n_steps, self._key
        )

        def draw(step: int, gamma: float) -> None:
            run(step, (gamma, *self._shaping))
            for packed, rows in unpacking:
                packing.unpack(packed, rows)

        return draw

    def snapshot(self) -> Callable[[], dict[str, ChunkedTensor]]:
        """Returns a function that gives the state as it is now, without copying anything yet.

        The ring keeps the transitions that it displaces for one more logging interval, so the
        function may be called until the end of the next one.
        """
        counts, steps = self.ring.counts.clone(), self.steps_added

        def tensors() -> dict[str, ChunkedTensor]:
            assert self.steps_added - steps <= self.ring.slack
            stored_steps = ChunkedTensor.of(torch.tensor(steps, device="cpu"))
            return export(self.ring, counts) | {"steps": stored_steps}

        return tensors

    def state_dict(self) -> StateDict:
        return StateDict(per_rank={name: t.whole() for name, t in self.snapshot()().items()})

    def load_state_dict(self, state: StateDict) -> None:
        """Unlike other parts of an agent, it must be given its own entries and no others."""
        stored = dict(state.per_rank)
        steps = NATURAL.parse("the replay buffer's steps", stored.pop("steps", 0))
        restore(self.ring, stored)
        # With fewer environments, the same transitions stand for more steps of each.
        self.steps_added = steps * len(stored["lengths"]) // self.ring.envs
