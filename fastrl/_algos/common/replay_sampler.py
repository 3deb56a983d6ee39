"""An agent's replay buffer. It stores a collector's steps compactly, and draws float32 inputs."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fastrl._buffers.frames import SharedFrames, StackShape
from fastrl._buffers.priorities import STORED_NAMES, Priorities, PrioritizedBatch, priorities_for
from fastrl._buffers.replay_io import export, restore
from fastrl._buffers.ring import Copy, Draw, Drawn, Ring, Steps
from fastrl._buffers.rollout import CPU, Fields, RolloutBuffer, allocate, row_bytes
from fastrl._config.fields import NATURAL
from fastrl._config.off_policy import OffPolicySettings
from fastrl._config.replay import TransitionReplaySettings
from fastrl._config.schedules import value_at
from fastrl._distributed.base import Communicator
from fastrl._models.policy import Policy
from fastrl._utils.chunked_tensor import ChunkedTensor
from fastrl._utils.errors import RunError
from fastrl._utils.seeding import RngStream, stream_key
from fastrl._utils.state_dict import StateDict, Stateful

_OBSERVATIONS = ("observations", "next_observations")
_BYTES_AT_ONCE = 1 << 24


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


class _Mirrors:
    """Gives tensors counterparts on `device`. A tensor that is already there is its own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def _is_there(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._device.type

    def of(self, tensor: Tensor) -> Tensor:
        if self._is_there(tensor):
            return tensor
        self.pairs.append((tensor, allocate(tensor.shape, tensor.dtype, self._device)))
        return self.pairs[-1][1]

    def fetch(self) -> None:
        for original, mirror in self.pairs:
            mirror.copy_(original)

    def write_back(self) -> None:
        for original, mirror in self.pairs:
            original.copy_(mirror)


def _stack_shape(policy: Policy, packing: _Packing) -> StackShape | None:
    """Returns None unless the packed input vectors hold a stack of images, as bytes."""
    layout = policy.layout
    depth, codec = layout.frame_stack.parts, layout.codec.observations
    if depth > 1 and codec.pixels:
        return StackShape(depth, codec.pixels, layout.size, torch.float32)
    # The network takes these pixels as plain numbers.
    if depth > 1 and packing.dtype == torch.uint8 and policy.observes_one_image:
        return StackShape(depth, codec.size, layout.size, torch.uint8)
    return None


@dataclass(eq=False)
class _Snapshot:
    read: Callable[[], dict[str, ChunkedTensor]]

    def __call__(self) -> dict[str, ChunkedTensor]:
        return self.read()


class Relabeler(Protocol):
    """Changes each minibatch on the host after it has been drawn, as HER does."""

    reward_range: list[float]
    """The least and the greatest reward that it has given, before shaping."""

    def bind(self, ring: Ring, drawn: Drawn, inputs: Sequence[Tensor], key: int) -> Draw:
        """`inputs` are all the copies of the drawn observations and next observations."""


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
        relabeler: Relabeler | None = None,
    ) -> None:
        self.latest, self._policy, self._packing = latest, policy, _Packing(policy)
        self.steps_added = 0
        """How many steps each environment has added since the buffer was last empty."""
        samples = latest.n_steps * latest.n_envs
        self.interval_steps = latest.n_steps * math.ceil(settings.report_steps / samples)
        """The most steps that each environment takes in one logging interval."""
        self._key = stream_key(settings.seed, RngStream.REPLAY, comm.rank)
        self._relabeler, stack = relabeler, _stack_shape(policy, self._packing)
        self._stored_as = (self._packing.width,), self._packing.dtype
        if stack is not None:
            self._stored_as = (stack.compact_width,), torch.int64
        # The environment computes the relabelled rewards on the host, so HER's buffer stays there.
        device = policy.device if relabeler is None else CPU
        self.ring = ring = Ring(
            settings.buffer_size,
            latest.n_envs,
            {"observations": self._stored_as, **kept},
            device,
            self.interval_steps,
            comm.local_size,
        )
        self.frames: SharedFrames | None = None
        if stack is not None:
            self.frames = SharedFrames(ring, stack, comm.local_size if device == CPU else 1)
        self.priorities: Priorities | None = None
        self._beta, self._settings = 1.0, settings
        self._update_priorities: Callable[[], None] | None = None
        if isinstance(settings, TransitionReplaySettings) and settings.prioritized_replay:
            self.priorities = priorities_for(ring, settings.prioritized_replay_alpha)
        self._store_latest = self._bind_store(latest)
        self._snapshots: weakref.WeakSet[_Snapshot] = weakref.WeakSet()
        self.rescale_rewards()
        self.apply_schedules(0)

    def _bind_store(self, steps: RolloutBuffer) -> Callable[[], None]:
        """Returns a function that adds whatever `steps` holds."""
        shape, packing, downloads = (steps.n_steps, steps.n_envs), self._packing, _Mirrors(CPU)
        tensors = {n: steps[n].view(*shape, -1) for n in ("next_observations", *self.ring.fields)}
        tensors |= {name: steps[name] for name in Steps._fields[2:]}
        if self.ring.device == CPU or self.frames is not None:
            tensors = {name: downloads.of(tensor) for name, tensor in tensors.items()}
        valid, stacks = tensors["valid"], [tensors[name] for name in _OBSERVATIONS]
        to_pack: list[tuple[Tensor, Tensor]] = []
        if packing.dtype != torch.float32:
            packed = [allocate((*shape, packing.width), packing.dtype) for _ in stacks]
            to_pack, stacks = list(zip(stacks, packed, strict=True)), packed
        to_store = stacks
        if self.frames is not None:
            width = self.frames.shape.compact_width
            to_store = [allocate((*shape, width), torch.int64) for _ in stacks]
        tensors |= dict(zip(_OBSERVATIONS, to_store, strict=True))
        add = self.ring.bind_add(Steps(tensors, *(tensors[n] for n in Steps._fields[1:])))

        def store() -> None:
            if downloads.pairs:
                downloads.fetch()
            for rows, packed_rows in to_pack:
                packing.pack(rows, packed_rows)
            if self.frames is not None:
                self.frames.add(stacks, valid, to_store)
            add()
            if self.priorities is not None:
                self.priorities.add_new(shape[0])

        return store

    def apply_schedules(self, progress: float) -> None:
        s = self._settings
        if isinstance(s, TransitionReplaySettings) and s.prioritized_replay_beta is not None:
            self._beta = value_at(s.prioritized_replay_beta, progress)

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
        extremes = torch.stack(self.ring.rewards.aminmax())
        if self._relabeler is not None:
            extremes = torch.cat([extremes, extremes.new_tensor(self._relabeler.reward_range)])
        return float(self.shaped(extremes).abs().max())

    def store(self) -> None:
        self._store_latest()
        self.steps_added += self.latest.n_steps

    def insert(self, transitions: Mapping[str, Tensor], instances: Tensor) -> None:
        """Adds a user's transitions, in order, each to the ring of its entry in `instances`.

        They are on the host, under the names in `latest`. They do not count in `steps_added`.
        """
        ring, packing = self.ring, self._packing
        if packing.dtype != torch.float32:  # It may refuse, and then nothing must have been added.
            for rows in (transitions[name] for name in _OBSERVATIONS):
                packing.pack(rows, allocate((len(rows), packing.width), packing.dtype))
        lengths = instances.bincount(minlength=ring.envs)
        if bool((ring.counts.cpu() + lengths > ring.capacity).any()):
            self._detach_snapshots()
        order = instances.argsort(stable=True)
        fields: dict[str, tuple[Sequence[int], torch.dtype]] = {
            name: (self.latest[name].shape[2:], self.latest[name].dtype) for name in transitions
        }
        fields["valid"] = ((), torch.bool)
        longest, chunk = (
            int(lengths.max()),
            math.ceil(_BYTES_AT_ONCE / ring.envs / row_bytes(fields)),
        )
        for first in range(0, longest, chunk):
            places = torch.arange(first, min(first + chunk, longest), device=CPU)[:, None]
            rows = order[(lengths.cumsum(0) - lengths + places).clamp(max=len(order) - 1)]
            steps = RolloutBuffer(len(places), ring.envs, fields)
            for name, values in transitions.items():
                steps[name].copy_(values[rows].view_as(steps[name]))
            steps["valid"].copy_(places < lengths)
            self._bind_store(steps)()

    def unpacked(self, stored: Tensor) -> Tensor:
        """Returns the input vectors of observations that were drawn from the ring as they are."""
        rows = allocate((len(stored), self._policy.layout.size), device=stored.device)
        self._unpack(stored, rows)
        return rows

    def bind_draw(
        self, drawn: Drawn, copies: Sequence[Copy], n_steps: int = 1, weights: Tensor | None = None
    ) -> Callable[[int, float], None]:
        """Returns a function that fills `drawn` and the `copies`, given a step number and gamma.

        The step number seeds the draw. Observations arrive as float32 input vectors. Prioritised
        replay also writes the importance `weights`, and then needs `update_priorities`.
        """
        uploads = _Mirrors(self.ring.device)
        drawn = Drawn._make(map(uploads.of, drawn))
        # Several copies may fill different columns of one target.
        targets = {id(copy.target): copy.target for copy in copies}
        targets = {key: uploads.of(target) for key, target in targets.items()}
        copies = [copy._replace(target=targets[id(copy.target)]) for copy in copies]
        choose, choices, relabel = None, None, None
        if self.priorities is not None:
            assert weights is not None
            self._prioritized = PrioritizedBatch.around(uploads.of(weights))
            choose = self.priorities.bind_draw(self._prioritized, self._key)
            choices, self._update_priorities = self._prioritized.choices, None
        if self._relabeler is not None:
            inputs = [self._input_vectors(copy) for copy in copies if copy.name in _OBSERVATIONS]
            relabel = self._relabeler.bind(self.ring, drawn, inputs, self._key)
        direct, unpacking = self._stage(copies)
        run = self.ring.bind_draw(drawn, direct, n_steps, self._key, choices)

        def draw(step: int, gamma: float) -> None:
            coefficients = (gamma, *self._shaping)
            if choose is not None:
                choose(step, self._beta)
            run(step, coefficients)
            for packed, rows in unpacking:
                self._unpack(packed, rows)
            if relabel is not None:
                relabel(step, coefficients)
            if uploads.pairs:
                uploads.write_back()

        return draw

    def _input_vectors(self, copy: Copy) -> Tensor:
        return copy.target[:, copy.column : copy.column + self._policy.layout.size]

    def _stage(self, copies: Sequence[Copy]) -> tuple[list[Copy], list[tuple[Tensor, Tensor]]]:
        """Returns the copies for the ring, and pairs of packed rows and where to unpack them."""
        staged, unpacking = {}, []
        row, dtype = self._stored_as
        for copy in copies:
            if dtype != torch.float32 and copy.name in _OBSERVATIONS:
                if copy.name not in staged:
                    staged[copy.name] = allocate((len(copy.target), *row), dtype, self.ring.device)
                unpacking.append((staged[copy.name], self._input_vectors(copy)))
        direct = [copy for copy in copies if copy.name not in staged]
        return [*direct, *(Copy(*pair) for pair in staged.items())], unpacking

    def _unpack(self, packed: Tensor, rows: Tensor) -> None:
        if self.frames is None:
            self._packing.unpack(packed, rows)
        else:
            self.frames.shape.expand(packed, self.frames.table, rows)

    def update_priorities(self, td_errors: Tensor) -> None:
        """Takes the errors of the latest draw, `[batch]` or `[critics, batch]`.

        Every call must pass the same tensor, because the first one binds it.
        """
        if self._update_priorities is None:
            assert self.priorities is not None
            self._errors = _Mirrors(self.ring.device)
            errors = self._errors.of(td_errors).view(-1, td_errors.shape[-1])
            self._update_priorities = self.priorities.bind_update(self._prioritized, errors)
        self._errors.fetch()
        self._update_priorities()

    def snapshot(self) -> Callable[[], dict[str, ChunkedTensor]]:
        """Returns a function that gives the state as it is now. Only priorities are copied yet.

        The ring keeps the transitions that it displaces for one more logging interval, so the
        function may be called until the end of the next one.
        """
        counts, steps = self.ring.counts.clone(), self.steps_added
        with_frames = dict if self.frames is None else self.frames.snapshot()
        priorities = {} if self.priorities is None else self.priorities.export()

        def tensors() -> dict[str, ChunkedTensor]:
            assert self.steps_added - steps <= self.ring.slack
            stored_steps = ChunkedTensor.of(torch.tensor(steps, device="cpu"))
            return with_frames(export(self.ring, counts)) | priorities | {"steps": stored_steps}

        snapshot = _Snapshot(tensors)
        self._snapshots.add(snapshot)
        return snapshot

    def _detach_snapshots(self) -> None:
        """A user is about to overwrite transitions that a run's checkpoint may yet have to read."""
        while self._snapshots:
            snapshot = self._snapshots.pop()
            snapshot.read = {n: ChunkedTensor.of(t.whole()) for n, t in snapshot().items()}.copy

    def state_dict(self) -> StateDict:
        return StateDict(per_rank={name: t.whole() for name, t in self.snapshot()().items()})

    def load_state_dict(self, state: StateDict) -> None:
        """Unlike other parts of an agent, it must be given its own entries and no others."""
        self._detach_snapshots()
        stored = dict(state.per_rank)
        steps = NATURAL.parse("the replay buffer's steps", stored.pop("steps", 0))
        priorities = {name: stored.pop(name) for name in STORED_NAMES if name in stored}
        recoding = None if self.frames is None else self.frames.recoding(stored.pop("frames", None))
        runs = restore(self.ring, stored, recoding)
        if self.priorities is not None:
            self.priorities.restore(priorities, runs)
        # With fewer environments, the same transitions stand for more steps of each.
        self.steps_added = steps * len(stored["lengths"]) // self.ring.envs
