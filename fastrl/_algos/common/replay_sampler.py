"""An agent's replay memory: between the ring and the float32 rows of collector and networks."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fastrl._buffers.replay_io import export, restore
from fastrl._buffers.ring import Copy, Drawn, Ring, Steps
from fastrl._buffers.rollout import Fields, RolloutBuffer, allocate
from fastrl._config.fields import NATURAL
from fastrl._config.off_policy import OffPolicySettings
from fastrl._models.policy import Policy
from fastrl._utils.errors import RunError
from fastrl._utils.seeding import RngStream, stream_key

_OBSERVATIONS = ("observations", "next_observations")


class _Packing:
    """Observations are kept in their own dtype where that is smaller, and classes as numbers."""

    def __init__(self, policy: Policy) -> None:
        space, frame_stack = policy.observations.space, policy.frame_stack
        self.width, self.dtype, self._classes = policy.input_size, torch.float32, 0
        is_alone = policy.input_size == frame_stack.parts * policy.observations.size
        if (
            frame_stack.differences
            or policy.task_spec.images
            or not (is_alone and policy.observations.is_bare)
        ):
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
            stranger = float(rows[packed.float() != rows][0])
            raise RunError(
                f"an observation holds {stranger:g}, which its space's dtype, {self.dtype}, cannot"
            )

    def unpack(self, packed: Tensor, rows: Tensor) -> None:
        if self._classes:
            packed = (
                packed[..., None] == torch.arange(self._classes, device=packed.device)
            ).flatten(1)
        rows.copy_(packed)


class ReplaySampler:
    """`latest` is the collector's buffer. `kept` are those of its fields that are
    stored, besides the observations and the outcome.
    """

    def __init__(
        self, policy: Policy, settings: OffPolicySettings, latest: RolloutBuffer, kept: Fields
    ) -> None:
        self.latest, self._policy, self._packing = latest, policy, _Packing(policy)
        self.steps_added = 0
        """By each environment, since the memory was last empty."""
        shape, packing = (latest.n_steps, latest.n_envs), self._packing
        slack = latest.n_steps * math.ceil(settings.report_steps / math.prod(shape))
        fields = {"observations": ((packing.width,), packing.dtype), **kept}
        self.ring = Ring(
            settings.buffer_size,
            latest.n_envs,
            fields,
            policy.device,
            slack,
            policy.comm.local_size,
        )
        self._key = stream_key(settings.seed, RngStream.REPLAY, policy.comm.rank)
        tables = {name: latest[name].view(*shape, -1) for name in (*_OBSERVATIONS, *kept)}
        self._packed = {}
        if packing.dtype != torch.float32:
            self._packed = {
                n: allocate((*shape, packing.width), packing.dtype) for n in _OBSERVATIONS
            }
        tables |= self._packed
        outcome = (latest[name] for name in Steps._fields[2:])
        self._add = self.ring.bind_add(Steps(tables, tables["next_observations"], *outcome))
        self.rescale_rewards()

    def rescale_rewards(self) -> None:
        """Rewards are stored raw, and shaped as they are drawn."""
        shaping, scaler = self._policy.reward_shaping, self._policy.reward_scaler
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
        """A function of the generator's step and gamma. Observations arrive in float32."""
        packing, size = self._packing, self._policy.input_size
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

    def frozen(self) -> Callable[[], dict[str, Tensor]]:
        """A function that gives the content as it is now, until the next report has been made."""
        counts, steps = self.ring.counts.clone(), self.steps_added

        def content() -> dict[str, Tensor]:
            assert self.steps_added - steps <= self.ring.slack
            return export(self.ring, counts) | {"steps": torch.tensor(steps, device="cpu")}

        return content

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        restore(self.ring, {name: tensor for name, tensor in stored.items() if name != "steps"})
        # With fewer environments, the same transitions stand for more steps of each.
        envs = len(stored["lengths"])
        steps = NATURAL.parse("the replay buffer's steps", stored.get("steps", 0))
        self.steps_added = steps * envs // self.ring.envs
