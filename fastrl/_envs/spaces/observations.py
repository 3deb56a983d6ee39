"""Encodes observations as flat vectors: numbers as they are, and classes one-hot."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._envs.spaces.trees import (
    Array,
    Path,
    Space,
    as_array,
    class_ranges,
    label,
    leaves,
    pick,
)
from fastrl._utils.errors import FastRLError

Write = Callable[[int, Any], None]
"""Encodes one value into the row with the given index."""
_SMALLEST_GREY_IMAGE = 8


class FlattenedFrames(spaces.Box):
    """Stacked colour frames that a stored agent reads as plain numbers, and not as an image."""


class TransposableImage(spaces.Box):
    """An image of a Stable-Baselines3 model, which takes its channels first or last.

    The model's file does not say which of the two the environment gives.
    """

    def from_other_layout(self, images: Array) -> Array:
        """Moves the channels of one image or of a batch to where this space has them."""
        has_channels_first = self.shape[0] < self.shape[2]
        return np.moveaxis(images, -1, -3) if has_channels_first else np.moveaxis(images, -3, -1)

    def is_other_layout(self, shape: tuple[int, ...]) -> bool:
        if len(shape) < 3 or shape[-3:] == self.shape:
            return False
        return self.from_other_layout(np.broadcast_to(0, shape[-3:])).shape == self.shape


def is_image(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8:
        return False
    if isinstance(space, FlattenedFrames):
        return False
    shape = space.shape
    is_shaped = len(shape) >= 3 or (len(shape) == 2 and min(shape) >= _SMALLEST_GREY_IMAGE)
    return is_shaped and bool((space.low == 0).all() and (space.high == 255).all())


def is_stack_of_images(space: Space) -> bool:
    """Whether it is an image with more axes than height, width and channels."""
    return is_image(space) and len(space.shape or ()) > 3


def _wrapper_hint(path: Path) -> str:
    if path == ("mission",):
        return (
            "; for MiniGrid, set env_wrapper to minigrid.wrappers.FlatObsWrapper, or to"
            " minigrid.wrappers.ImgObsWrapper to leave the mission out"
        )
    if path:
        return (
            "; to leave that part out, set env_wrapper to"
            " gymnasium.wrappers.FilterObservation(filter_keys=[...]) with the keys to keep"
        )
    return "; set env_wrapper to a gymnasium.ObservationWrapper that converts it"


class Leaf:
    """A space that is not a `Dict` or a `Tuple`. It fills `columns` of the encoded observation."""

    def __init__(self, root: str, path: Path, space: Space, first_column: int) -> None:
        self.path, self.space, self._name = path, space, label(f"the {root}", path)
        self.shape: tuple[int, ...] = space.shape or ()
        self.classes = class_ranges(space)
        is_known = self.classes or isinstance(space, spaces.Box | spaces.MultiBinary)
        if not is_known or math.prod(self.shape) == 0:
            where = label(" at ", path) if path else ""
            raise FastRLError(
                f"the {root} space {space}{where} is not supported: it"
                " must be a non-empty Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
                + _wrapper_hint(path)
            )
        self.input_shape = (int(self.classes[1].sum()),) if self.classes else self.shape or (1,)
        self.size = math.prod(self.input_shape)
        self.columns = slice(first_column, first_column + self.size)

    def numbers(self, value: Any) -> Array:
        try:
            array = as_array(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise FastRLError(f"{self._name} is not an array of numbers: {error}") from None
        if array.dtype.kind not in "biuf":
            raise FastRLError(
                f"{self._name} must be an array of numbers, not {type(value).__name__}"
                f" of {array.dtype}"
            )
        return array

    def _misshapen(self, shape: tuple[int, ...]) -> FastRLError:
        return FastRLError(f"{self._name} has shape {shape}, but the space's is {self.shape}")

    def encode(self, values: Any) -> tuple[Array, bool]:
        array = self.numbers(values)
        if array.ndim == 0 and math.prod(self.shape) == 1:  # A bare number fills a space of one.
            array = array.reshape(self.shape)
        if isinstance(self.space, TransposableImage) and self.space.is_other_layout(array.shape):
            array = self.space.from_other_layout(array)
        batched = array.shape != self.shape
        if batched and (array.ndim == 0 or array.shape[1:] != self.shape):
            raise self._misshapen(array.shape)
        if self.classes is None:
            with np.errstate(over="ignore"):  # Callers report what is not finite.
                return np.array(array, np.float32, order="C").reshape(-1, self.size), batched
        firsts, counts = self.classes
        entries = array.reshape(-1, len(counts))
        offsets = entries.astype(np.float64) - firsts
        known = ((offsets >= 0) & (offsets < counts) & (offsets == offsets.round())).all(1)
        if not known.all():
            unknown = entries[known.argmin()].reshape(self.shape)
            raise FastRLError(f"{self._name} {unknown} is not in {self.space}")
        rows = np.zeros((len(entries), self.size), np.float32)
        np.put_along_axis(rows, offsets.astype(np.int64) + counts.cumsum() - counts, 1, axis=1)
        return rows, batched

    def writer(self, buffer: Array) -> Write:
        rows, shape = buffer[:, self.columns], self.shape

        def write_any(index: int, value: Any) -> None:
            row, batched = self.encode(value)
            if batched:
                raise self._misshapen(np.shape(value))
            rows[index] = row

        if isinstance(self.space, spaces.Discrete):
            first = int(self.space.start)

            def write_class(index: int, value: Any) -> None:
                is_integer = isinstance(value, int | np.integer)
                if is_integer and 0 <= (column := int(value) - first) < self.size:
                    rows[index] = 0
                    rows[index, column] = 1
                else:
                    write_any(index, value)

            return write_class
        if self.classes:
            return write_any
        shaped = rows.reshape(len(rows), *shape)

        def write_box(index: int, value: Any) -> None:
            # NumPy would silently broadcast a wrong shape.
            if type(value) is np.ndarray and value.shape == shape:
                shaped[index] = value
            else:
                write_any(index, value)

        if len(shape) != 1 or self.space.dtype != rows.dtype:
            return write_box
        views = [row.data for row in rows]

        def write_floats(index: int, value: Any) -> None:
            """A memoryview checks the shape and the dtype itself, in half of NumPy's time."""
            try:
                views[index][:] = value
            except (TypeError, ValueError, BufferError):
                write_box(index, value)

        return write_floats

    def accepts(self, space: Space | None) -> bool:
        if isinstance(self.space, spaces.Box):
            if not isinstance(space, spaces.Box):
                return False
            own = self.space
            is_transposed = isinstance(own, TransposableImage) and own.is_other_layout(space.shape)
            return is_transposed or space.shape == self.shape
        return bool(space == self.space)


class ObservationCodec:
    """Encodes the values of a space, leaving out the top-level keys in `hidden`.

    With `images`, the images come first. The value is read at `path` within what is passed, and
    error messages call it `root`.
    """

    def __init__(
        self,
        space: Space,
        hidden: Collection[str] = (),
        *,
        images: bool = False,
        root: str = "observation",
        path: Path = (),
    ) -> None:
        self.space, self.hidden, self._root = space, hidden, f"the {root}"
        visible = self._visible_leaves(space, path)
        self.leaves: list[Leaf] = []
        self.size = 0
        for leaf_path in sorted(visible, key=lambda p: not (images and is_image(visible[p]))):
            self.leaves.append(leaf := Leaf(root, leaf_path, visible[leaf_path], self.size))
            self.size += leaf.size
        if not self.leaves:
            raise FastRLError(f"the {root} space {space} leaves the actor nothing to see")
        self.images = [leaf for leaf in self.leaves if images and is_image(leaf.space)]
        self.pixels = sum(leaf.size for leaf in self.images)
        self.is_bare = not self.leaves[0].path
        self.input_shape = self.leaves[0].input_shape if self.is_bare else (self.size,)

    def _visible_leaves(self, space: Space, path: Path = ()) -> dict[Path, Space]:
        return {p: leaf for p, leaf in leaves(space, path) if not (p and p[0] in self.hidden)}

    def encode(self, observations: Any) -> tuple[Array, bool]:
        """Encodes one observation or a batch as `[count, size]`, and says if it was a batch."""
        if self.is_bare:
            return self.leaves[0].encode(observations)
        parts = [leaf.encode(pick(observations, leaf.path, self._root)) for leaf in self.leaves]
        sizes = [f"a batch of {len(rows)}" if batched else "one" for rows, batched in parts]
        for leaf, size in zip(self.leaves, sizes, strict=True):
            if size != sizes[0]:
                first, other = (label(self._root, x.path) for x in (self.leaves[0], leaf))
                raise FastRLError(f"{first} is {sizes[0]}, but {other} is {size}")
        return np.concatenate([rows for rows, _ in parts], axis=1), parts[0][1]

    def writer(self, rows: Array) -> Write:
        """Returns a function that encodes an observation into the first `size` columns of a row."""
        writers = [(leaf.path, leaf.writer(rows)) for leaf in self.leaves]
        if self.is_bare:
            return writers[0][1]

        def write_tree(index: int, observation: Any) -> None:
            for path, write in writers:
                write(index, pick(observation, path, self._root))

        return write_tree

    def accepts(self, space: Space) -> bool:
        """Whether observations of `space` have the same layout. Bounds may differ."""
        visible = self._visible_leaves(space)
        return len(visible) == len(self.leaves) and all(
            leaf.accepts(visible.get(leaf.path)) for leaf in self.leaves
        )
