"""How the flat inputs of a network divide into the parts of an observation."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fastrl._history import History
from fastrl._spaces import ObservationCodec
from fastrl._spaces.observations import Leaf
from fastrl._spaces.trees import assemble


class Inputs:
    """They are the pixels of each of the history's parts, and then the numbers of each."""

    def __init__(self, codec: ObservationCodec, history: History) -> None:
        self.codec, self._history = codec, history
        self.shape, self.pixels = history.input_shape, history.parts * codec.pixels
        self.size = history.parts * codec.size

    def __deepcopy__(self, memo: Any) -> "Inputs":
        return self

    def frames(self, flat: Tensor, leaf: Leaf) -> Tensor:
        """[rows, the history's parts, *the leaf's shape]"""
        codec, parts, is_image = self.codec, self._history.parts, leaf in self.codec.images
        block = flat[:, : self.pixels] if is_image else flat[:, self.pixels :]
        first = leaf.columns.start - (0 if is_image else codec.pixels)
        own = block.unflatten(1, (parts, -1))[:, :, first : first + leaf.size]
        shaped: Tensor = own.unflatten(2, leaf.input_shape)
        return shaped

    def structured(self, flat: Tensor) -> Any:
        """For a caller's module: a tensor for each leaf, in the space's dicts and tuples."""
        tensors = {
            leaf.path: self.frames(flat, leaf).reshape(
                -1, *replace(self._history, frame_shape=leaf.input_shape).input_shape
            )
            for leaf in self.codec.leaves
        }
        return assemble(self.codec.space, tensors.__getitem__, self.codec.hidden)
