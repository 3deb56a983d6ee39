"""Which parts of an input vector the actor and the critic read, and how those are normalised."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastrl._config.base import AgentSettings
from fastrl._distributed.base import Communicator
from fastrl._envs.spaces import Array, ObservationCodec
from fastrl._envs.spaces.input_layout import FrameStack, InputLayout
from fastrl._envs.spaces.observations import Leaf
from fastrl._envs.spaces.step_codec import width
from fastrl._envs.spaces.trees import assemble
from fastrl._models.normalizers import ObservationScaler, Scaling
from fastrl._utils.errors import FastRLError, suggest
from fastrl._utils.resources import require_memory


class RnnState(NamedTuple):
    """What recurrent layers take besides their inputs."""

    hidden_states: Mapping[str, Tensor]
    """Each recurrent layer's hidden state before each sample."""
    sequence_mask: Tensor | None = None
    """True where a sample continues the one before it. If it is None, every sample starts from its
    stored hidden state.
    """


@dataclass(frozen=True)
class InputSpec:
    """Says which parts of an input vector one network reads.

    The network's inputs are the vector's first `pixels` bytes, followed by its `numbers`,
    normalised by `scaler`. `InputLayout` describes the whole vector.
    """

    row_size: int
    numbers: slice
    scaler: Scaling | None = None
    pixels: int = 0
    mask: slice = field(default_factory=lambda: slice(0, 0))
    hidden_states: Mapping[str, slice] = field(default_factory=dict)
    continues_sequence: int | None = None

    @property
    def size(self) -> int:
        return self.pixels + width(self.numbers)

    def inputs(self, rows: Tensor) -> Tensor:
        """The result is always a copy, so that an in-place module cannot change stored
        observations.
        """
        numbers = rows if width(self.numbers) == self.row_size else rows[:, self.numbers]
        if self.scaler is not None:
            numbers = self.scaler.apply(numbers)
        if not self.pixels:
            is_new = self.scaler is not None
            return numbers if is_new else numbers.clone(memory_format=torch.contiguous_format)
        inputs = rows.new_empty((len(rows), self.size))
        inputs[:, : self.pixels] = rows.view(torch.uint8)[:, : self.pixels]
        inputs[:, self.pixels :] = numbers
        return inputs

    def sequence_mask(self, rows: Tensor) -> Tensor | None:
        return None if self.continues_sequence is None else rows[:, self.continues_sequence] != 0

    def rnn_state(self, rows: Tensor, *, in_order: bool) -> RnnState:
        hidden_states = {name: rows[:, columns] for name, columns in self.hidden_states.items()}
        return RnnState(hidden_states, self.sequence_mask(rows) if in_order else None)


class ObsStructure:
    """Finds an observation's parts in a network's flat inputs.

    Those inputs hold the pixels of every stacked frame first, and then the numbers of every frame.
    """

    def __init__(self, codec: ObservationCodec, frame_stack: FrameStack) -> None:
        self.codec, self._frame_stack = codec, frame_stack
        self.shape, self.pixels = frame_stack.input_shape, frame_stack.parts * codec.pixels
        self.size = frame_stack.parts * codec.size

    def __deepcopy__(self, memo: Any) -> "ObsStructure":
        return self

    def frames(self, flat: Tensor, leaf: Leaf) -> Tensor:
        """Returns one leaf of the observation as [samples, stacked frames, *the leaf's shape]."""
        codec, parts, is_image = self.codec, self._frame_stack.parts, leaf in self.codec.images
        block = flat[:, : self.pixels] if is_image else flat[:, self.pixels :]
        first = leaf.columns.start - (0 if is_image else codec.pixels)
        own = block.unflatten(1, (parts, -1))[:, :, first : first + leaf.size]
        shaped: Tensor = own.unflatten(2, leaf.input_shape)
        return shaped

    def structured(self, flat: Tensor) -> Any:
        """Returns a tensor for each leaf, in the space's dicts and tuples, for a user's module."""
        tensors = {
            leaf.path: self.frames(flat, leaf).reshape(
                -1, *replace(self._frame_stack, frame_shape=leaf.input_shape).input_shape
            )
            for leaf in self.codec.leaves
        }
        return assemble(self.codec.space, tensors.__getitem__, self.codec.hidden)


_BYTES_PER_INPUT = 32  # This is what a normaliser takes.


def _standardized_features(layout: InputLayout, keys: tuple[str, ...] | None) -> Array:
    """Returns a flag for each feature, which says whether `normalize_obs` applies to it."""
    codec = layout.codec.observations
    numeric = [leaf for leaf in codec.leaves if leaf not in codec.images]
    known = list(dict.fromkeys(str(leaf.path[0]) for leaf in numeric if leaf.path))
    for key in keys or ():
        if key not in known:
            has = f"those are {', '.join(known)}" if known else "it has none"
            raise FastRLError(
                f"norm_obs_keys names {key}, which is no key of the observation's numbers"
                f"{suggest(key, known) or '; ' + has}"
            )
    chosen = [keys is None or str(leaf.path[:1] and leaf.path[0]) in keys for leaf in numeric]
    frame = np.repeat(np.array(chosen, bool), [leaf.size for leaf in numeric])
    return np.tile(frame, layout.frame_stack.parts)


class ObsGroups:
    """The `InputSpec` of the `actor` and of the `critic`, with their normalisers.

    A central critic reads the features and the privileged state, and no images. A Q-function's
    input vectors end in `actions` more entries.
    """

    def __init__(
        self,
        layout: InputLayout,
        settings: AgentSettings,
        comm: Communicator,
        device: torch.device,
        actions: int,
    ) -> None:
        require_memory(_BYTES_PER_INPUT * layout.size, f"{layout.size:,} inputs (frame_stack)")
        self._first = first = layout.features.start
        self.scalers: dict[str, ObservationScaler] = {}
        chosen = _standardized_features(layout, settings.norm_obs_keys)
        continues_sequence = layout.continues_sequence.start if layout.hidden_states else None
        self.actor = InputSpec(
            layout.size,
            layout.features,
            None,
            layout.pixels,
            layout.mask,
            layout.hidden_states,
            continues_sequence,
        )
        self.critic = replace(
            self.actor,
            row_size=layout.size + actions,
            numbers=slice(first, layout.other_actions.stop + actions),
            pixels=0 if width(layout.state) else layout.pixels,
        )
        passing = width(layout.other_actions) + actions
        if settings.normalize_obs and len(chosen):
            scaler = self.scalers["obs_normalizer"] = ObservationScaler(
                chosen, comm, device, passing, settings.clip_obs
            )
            self.actor = replace(self.actor, scaler=scaler.scaling)
            if not width(layout.state):
                self.critic = replace(self.critic, scaler=scaler.with_actions)
        if width(layout.state) and settings.normalizes_state:
            chosen = np.concatenate([chosen, np.ones(width(layout.state), bool)])
            scaler = self.scalers["state_normalizer"] = ObservationScaler(
                chosen, comm, device, passing, settings.clip_obs
            )
            self.critic = replace(self.critic, scaler=scaler.with_actions)

    def observe(self, inputs: Tensor, rows: Tensor) -> None:
        """Updates the normalisers with the input vectors at those indices."""
        for scaler in self.scalers.values():
            columns = inputs[:, self._first : self._first + len(scaler.mean)]
            scaler.update(columns.contiguous(), rows)
