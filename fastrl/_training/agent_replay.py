"""What `agent.replay_buffer` returns: the agent's own buffer, in the environment's terms.

The buffer stores input vectors, and actions between -1 and 1. This class translates both ways.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrl._buffers.replay import ReplayBuffer
from fastrl._buffers.rollout import require_tensors
from fastrl._envs.factory import EnvFactory
from fastrl._envs.spaces import Array, ObservationCodec, ScaledActionCodec
from fastrl._envs.spaces.masks import MASK_KEY
from fastrl._envs.spaces.observations import Leaf
from fastrl._envs.spaces.trees import Path, as_array, assemble
from fastrl._models.inputs import InputSpec, ObsStructure
from fastrl._models.policy import Policy
from fastrl._models.probabilities import encode_actions, is_within_bounds
from fastrl._training.off_policy import OffPolicyTrainer
from fastrl._utils.errors import FastRLError, log, suggest
from fastrl._utils.seeding import RngStream, stream_key
from fastrl._utils.state_dict import StateDict

_FIELDS = ("observations", "actions", "next_observations")


class AgentReplayBuffer(ReplayBuffer):
    """It shares its transitions with the agent, and samples them with a generator of its own."""

    def __init__(
        self, trainer: OffPolicyTrainer, policy: Policy, env_factory: EnvFactory | None, seed: int
    ) -> None:
        self._trainer, self._policy = trainer, policy
        self._sampler = trainer.open_replay(env_factory)
        self.n_envs = self._sampler.ring.envs
        self._use(self._sampler.ring, stream_key(seed, RngStream.REPLAY))
        self._open_stacks: dict[int, Array] = {}
        """The frame stack of each episode that a later `add` may continue."""
        self._open_instance: int | None = None
        """The instance that holds the unfinished episode of the latest consecutive transitions."""

    @property
    def nbytes(self) -> int:
        frames = self._sampler.frames
        return self._ring.nbytes + (0 if frames is None else frames.table.nbytes)

    def add(
        self, *, rewards: Any, terminated: Any, truncated: Any, valid: Any = None, **values: Any
    ) -> None:
        """Takes a step of each instance, or any other number of consecutive transitions."""
        steps, valid = self._encoded(rewards, terminated, truncated, valid, values)
        is_one_step = len(valid) == self.n_envs > 1
        steps = {name: array[valid] for name, array in steps.items()}
        if is_one_step:
            instances = episodes = np.flatnonzero(valid)
        else:
            instances, episodes = self._spread(steps), np.full(int(valid.sum()), -1)
        self._store(steps, instances, episodes)

    def _encoded(
        self, rewards: Any, terminated: Any, truncated: Any, valid: Any, values: Mapping[str, Any]
    ) -> tuple[dict[str, Array], Array]:
        """Checks all that was given. Returns arrays with a row for each transition, and `valid`."""
        self._require_addable()
        for name in sorted(values.keys() ^ set(_FIELDS)):
            if name in values:
                raise FastRLError(f"the buffer has no field {name!r}{suggest(name, _FIELDS)}")
            raise FastRLError(f"add needs {name}")
        steps = {name: self._encoded_steps(name, values[name]) for name in _FIELDS[::2]}
        count, codec = len(steps["observations"]), self._policy.actions
        if (found := len(steps["next_observations"])) != count:
            raise FastRLError(f"there are {count} observations and {found} next_observations")
        steps["actions"] = actions = encode_actions(codec, values["actions"], count)
        if isinstance(codec, ScaledActionCodec):
            if not (within := is_within_bounds(codec, actions)).all():
                raise FastRLError(f"action {within.argmin()} is outside {codec.space}")
            steps["actions"] = actions.clip(-1, 1)
        steps["rewards"] = _column("rewards", rewards, count)
        steps["terminated"] = _column("terminated", terminated, count) != 0
        steps["truncated"] = _column("truncated", truncated, count) != 0
        return steps, np.ones(count, bool) if valid is None else _column("valid", valid, count) != 0

    def _require_addable(self) -> None:
        codec, reason = self._policy.layout.codec, None
        if self._trainer.algorithm.fields:
            reason = "ACER needs the probabilities of the policy that took each action"
        elif codec.task_spec.masks and not codec.mask_key:
            reason = f"the action masks are not the observation's key {MASK_KEY}"
        elif codec.states is not None and not codec.has_state_key:
            reason = "the critic's privileged state is not a key of the observation"
        elif codec.states is not None and codec.task_spec.agents > 1:
            reason = "a central critic must know which agent took each action"
        if reason is not None:
            raise FastRLError(f"transitions cannot be added to this replay buffer, since {reason}")

    def _encoded_steps(self, name: str, observations: Any) -> Array:
        codec = self._policy.layout.codec
        try:
            encoded, _ = codec.encode(observations)
        except FastRLError as error:
            raise FastRLError(f"in {name}, {error}") from None
        for key in codec.observations.hidden:
            if key not in observations:
                raise FastRLError(f"{name} lacks the key {key!r}")
        if not np.isfinite(encoded).all():
            raise FastRLError(f"{name} holds NaN, or a value too large for float32")
        return encoded

    def _spread(self, steps: Mapping[str, Array]) -> Array:
        """Chooses an environment instance for each of some consecutive transitions.

        An episode stays in one instance's ring, since n-step returns and HER follow it there. It
        goes to the emptiest, and is cut only where it would overwrite what another has room for.
        """
        counts, capacity = self._ring.counts.cpu().numpy().copy(), self._ring.capacity
        ends = steps["terminated"] | steps["truncated"]
        if len(ends) > (size := capacity * self.n_envs):
            log.warning(f"the replay buffer holds only {size:,} of the {len(ends):,} transitions")
        instances, instance = np.zeros(len(ends), np.int64), self._open_instance
        for index, is_last in enumerate(ends.tolist()):
            if instance is None:
                instance = int(counts.argmin())
            instances[index] = instance
            counts[instance] += 1
            if is_last or counts[instance] % capacity == 0:
                instance = None
        self._open_instance = instance
        return instances

    def _store(self, steps: dict[str, Array], instances: Array, episodes: Array) -> None:
        """`episodes` says which transitions may continue each other's frame stacks."""
        layout, encoded = self._policy.layout, (steps["observations"], steps["next_observations"])
        stacks = self._frame_stacks(steps, episodes)
        for name, rows, stack in zip(_FIELDS[::2], encoded, stacks, strict=True):
            steps[name] = layout.input_vectors(rows, stack)
        tensors = {name: torch.from_numpy(array) for name, array in steps.items()}
        with self._trainer.editing_replay():
            self._sampler.insert(tensors, torch.from_numpy(instances))

    def _frame_stacks(self, steps: Mapping[str, Array], episodes: Array) -> tuple[Array, Array]:
        """Returns the stacks that the policy would have seen before and after each transition."""
        layout, frame_stack = self._policy.layout, self._policy.layout.frame_stack
        frames, following = (layout.frames(steps[name]) for name in _FIELDS[::2])
        stacks = frame_stack.start(frames)
        if frame_stack.depth > 1:
            ends = steps["terminated"] | steps["truncated"]
            for index, episode in enumerate(episodes.tolist()):
                earlier = self._open_stacks.pop(episode, None)
                if earlier is not None and np.array_equal(earlier[-1], frames[index]):
                    stacks[index] = earlier
                if not ends[index]:
                    self._open_stacks[episode] = np.vstack([stacks[index, 1:], following[index]])
        return stacks, frame_stack.push(stacks, following)

    def sample(
        self, batch_size: int, *, n_steps: int = 1, gamma: float = 0.99, length: int | None = None
    ) -> dict[str, Any]:
        """The draw is uniform, and the rewards are raw, whatever the agent itself replays."""
        samples: dict[str, Any] = super().sample(
            batch_size, n_steps=n_steps, gamma=gamma, length=length
        )
        leading, device = samples["rewards"].shape, self._ring.device

        def as_tensors(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: as_tensors(part) for key, part in value.items()}
            if isinstance(value, tuple):
                return tuple(map(as_tensors, value))
            tensor = torch.from_numpy(np.ascontiguousarray(value))
            return tensor.to(device).unflatten(0, leading)

        stored = {name: samples[name].flatten(0, len(leading) - 1) for name in _FIELDS}
        for name in _FIELDS[::2]:
            samples[name] = as_tensors(self._observations(self._sampler.unpacked(stored[name])))
        samples["actions"] = as_tensors(self._policy.actions.decode(as_array(stored["actions"])))
        samples.pop("behaviour", None)
        return samples

    def _observations(self, rows: Tensor) -> Any:
        """Decodes input vectors. With `frame_stack`, the second axis has the stacked frames."""
        layout, codec, rows = self._policy.layout, self._policy.layout.codec, rows.cpu()
        inputs = InputSpec(layout.size, layout.features, None, layout.pixels).inputs(rows)
        structure, stack = ObsStructure(codec.observations, layout.frame_stack), layout.frame_stack
        parts: dict[Path, Array] = {}
        for leaf in codec.observations.leaves:
            frames = structure.frames(inputs, leaf)[:, :: 1 + stack.differences].flatten(2).numpy()
            parts[leaf.path] = _decoded(leaf, frames if stack.frames > 1 else frames[:, 0])

        def add_parts(other: ObservationCodec, columns: slice, prefix: Path) -> None:
            for leaf in other.leaves:
                encoded = rows.numpy()[:, columns][:, leaf.columns]
                parts.setdefault((*prefix, *leaf.path), _decoded(leaf, encoded))

        if codec.mask_key is not None:
            add_parts(codec.mask_key, layout.mask, ())
        if codec.states is not None and codec.has_state_key:
            add_parts(codec.states, layout.state, (codec.task_spec.state_key,))
        return assemble(codec.spaces[0], parts.__getitem__)

    def state_dict(self) -> dict[str, Tensor]:
        """It is in the agent's own encoding, and has any priorities."""
        return self._sampler.state_dict().per_rank

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Takes the `state_dict` of another agent's buffer."""
        require_tensors(state_dict)
        if "draws" in state_dict:
            raise FastRLError(
                "this state_dict is of a ReplayBuffer that belongs to no agent, and an agent"
                " encodes its observations and actions: pass the transitions to add instead"
            )
        with self._trainer.editing_replay():
            stored = {name: tensor.cpu() for name, tensor in state_dict.items()}
            self._sampler.load_state_dict(StateDict(per_rank=stored))
        self._is_empty, self._open_instance, self._open_stacks = True, None, {}


def _column(name: str, values: Any, count: int) -> Array:
    """Checks that there is a finite number for each transition."""
    try:
        with np.errstate(over="ignore"):
            array: Array = as_array(values).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise FastRLError(f"{name} is not an array of numbers: {error}") from None
    if np.atleast_1d(array).shape != (count,):
        raise FastRLError(f"{name} must have shape [{count}], not {list(array.shape)}")
    if not np.isfinite(array).all():
        raise FastRLError(f"{name} holds NaN, or a value too large for float32")
    return array.reshape(count)


def _decoded(leaf: Leaf, encoded: Array) -> Array:
    """The inverse of `leaf.encode`, along the last axis."""
    if leaf.classes is not None:
        firsts, counts = leaf.classes
        entries = np.split(encoded, counts.cumsum()[:-1], axis=-1)
        encoded = np.stack([entry.argmax(-1) for entry in entries], axis=-1) + firsts
    return encoded.astype(leaf.space.dtype).reshape(*encoded.shape[:-1], *leaf.shape)
