"""Converts a policy's samples to actions that lie in the action space."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from fastrl._envs.spaces.trees import Array, Path, Space, assemble, class_ranges, label, leaves
from fastrl._utils.errors import FastRLError

_LARGEST_BOUND = 1e30


class ActionLeaf(NamedTuple):
    space: Space
    is_discrete: bool
    entries: slice
    """Its position among a sample's class indices if it is discrete, or else among its values."""


def _classes_of(path: Path, space: Space) -> tuple[Array, Array] | None:
    """Returns each entry's first class and number of classes, or None for a `Box`."""
    size = math.prod(space.shape or ())
    if isinstance(space, spaces.MultiBinary) and size:
        return np.zeros(size, np.int64), np.full(size, 2)
    if size and (isinstance(space, spaces.Box) or class_ranges(space)):
        return class_ranges(space)
    where = label(" at ", path) if path else ""
    raise FastRLError(
        f"the action space {space}{where} is not supported: it must be"
        " a non-empty Discrete, MultiDiscrete, MultiBinary, Box, Dict or Tuple; set env_wrapper"
        " to a gymnasium.ActionWrapper that converts it"
    )


def is_integer_box(space: Space) -> bool:
    """Whether it is a `Box` of whole numbers. Booleans count as 0 and 1."""
    return isinstance(space, spaces.Box) and space.low.dtype.kind != "f"


def _finite_bounds(box: spaces.Box) -> Array:
    """Returns the lower and the upper bounds as floats that lie in the space: `[2, size]`."""
    ends: Array = np.stack([box.low.ravel(), box.high.ravel()])
    if not is_integer_box(box):
        return ends.clip(np.finfo(ends.dtype).min, np.finfo(ends.dtype).max)
    # Beyond 2**53 the nearest float64 may lie outside the bounds. Python compares exactly.
    low, high = ends.astype(np.float64)
    low = np.where(low.astype(object) < ends[0].astype(object), np.nextafter(low, np.inf), low)
    high = np.where(high.astype(object) > ends[1].astype(object), np.nextafter(high, -np.inf), high)
    if (low > high).any():
        raise FastRLError(f"the action space {box} holds no number that a float64 can represent")
    return np.stack([low, high])


def _is_bounded(box: spaces.Box) -> Array:
    """Returns a flag for each entry. Some environments declare a dtype's extremes for no bounds."""
    low, high = box.low.ravel(), box.high.ravel()
    bounded: Array = np.asarray((np.abs([low, high], dtype=np.float64) < _LARGEST_BOUND).all(0))
    # The whole range of a narrower integer is a fair set of actions.
    if is_integer_box(box) and low.itemsize >= 4:
        limits = np.iinfo(low.dtype.name)
        bounded &= ((low > limits.min) | (low == 0)) & (high < limits.max)
    return bounded


class ActionCodec:
    """Decodes a policy's samples into actions.

    A sample has a class index for each of `segments`, followed by `dims` unbounded values. For a
    `Discrete` space, it is one int64, and for any other space it is a vector of floats. The values
    are clipped to the bounds, and for a `Box` of integers they are rounded.
    """

    def __init__(self, space: Space) -> None:
        self.space, self.continuous = space, isinstance(space, spaces.Box)
        self.leaves: dict[Path, ActionLeaf] = {}
        self.segments: tuple[int, ...] = ()
        """The number of classes of each discrete entry."""
        self.dims = 0
        firsts: list[int] = []
        boxes = []
        for path, leaf in leaves(space):
            before, size = len(firsts), math.prod(leaf.shape or ())
            if classes := _classes_of(path, leaf):
                firsts += classes[0].tolist()
                self.segments += tuple(classes[1].tolist())
            else:
                assert isinstance(leaf, spaces.Box)
                boxes.append(leaf)
                before, self.dims = self.dims, self.dims + size
            self.leaves[path] = ActionLeaf(leaf, bool(classes), slice(before, before + size))
        self.first_classes = np.array(firsts, np.int64)
        self.logits = sum(self.segments)
        self.size = self.logits + self.dims
        """The size of the policy's output: the logits, and then the means."""
        self._is_discrete = isinstance(space, spaces.Discrete)
        if boxes:
            self.low, self.high = np.concatenate([_finite_bounds(box) for box in boxes], axis=1)
            self.is_bounded: Array = np.concatenate([_is_bounded(box) for box in boxes])
            self.is_integer: Array = np.concatenate(
                [np.full(box.low.size, is_integer_box(box)) for box in boxes]
            )
            self._has_integers = bool(self.is_integer.any())

    def decode(self, samples: Array) -> Any:
        """Returns a new batch of actions, which the environments may keep or change."""
        space, count = self.space, len(self.segments)
        if self._is_discrete:
            first = self.first_classes.item()
            return (samples + first if first else samples).astype(space.dtype)
        if self.continuous:
            return _shaped(self._nearest_in_space(samples), space)
        classes = samples[:, :count].astype(np.int64) + self.first_classes
        values = self._nearest_in_space(samples[:, count:]) if self.dims else classes

        def of_leaf(path: Path) -> Array:
            leaf = self.leaves[path]
            return _shaped((classes if leaf.is_discrete else values)[:, leaf.entries], leaf.space)

        return assemble(space, of_leaf)

    def _nearest_in_space(self, values: Array) -> Array:
        clipped: Array = np.minimum(np.maximum(values, self.low), self.high)
        if self._has_integers:
            np.rint(clipped, out=clipped, where=self.is_integer)
        return clipped


def _shaped(entries: Array, space: Space) -> Array:
    return entries.astype(space.dtype, copy=False).reshape(-1, *(space.shape or ()))


class ScaledActionCodec(ActionCodec):
    """Maps samples from -1 to 1 onto each dimension's bounds."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        low, high = (bound.astype(np.float64) / 2 for bound in (self.low, self.high))
        # Without the extra half, rounding would give the two bounds half the share of the others.
        self.centre, self.half_range = low + high, high - low + 0.5 * self.is_integer

    def decode(self, samples: Array) -> Any:
        return super().decode(samples * self.half_range + self.centre)
