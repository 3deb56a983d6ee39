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
    is_box = isinstance(space, spaces.Box) and space.low.dtype.kind == "f"
    if size and (is_box or class_ranges(space)):
        return class_ranges(space)
    where = label(" at ", path) if path else ""
    raise FastRLError(
        f"the action space {space}{where} is not supported: it must be"
        " a non-empty Discrete, MultiDiscrete, MultiBinary, Box of floats, Dict or Tuple"
    )


class ActionCodec:
    """Decodes a policy's samples into actions.

    A sample has a class index for each of `segments`, followed by `dims` unbounded values. For a
    `Discrete` space, it is one int64, and for any other space it is a vector of floats.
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
            ends = [np.stack([box.low.ravel(), box.high.ravel()]) for box in boxes]
            finite = [x.clip(np.finfo(x.dtype).min, np.finfo(x.dtype).max) for x in ends]
            self.low, self.high = np.concatenate(finite, axis=1)
            # Some environments declare float32's extremes for no bounds.
            sizes = np.abs(np.concatenate(ends, axis=1, dtype=np.float64))
            self.is_bounded: Array = np.asarray((sizes < _LARGEST_BOUND).all(0))

    def decode(self, samples: Array) -> Any:
        """Returns a new batch of actions, which the environments may keep or change."""
        space, count = self.space, len(self.segments)
        if self._is_discrete:
            first = self.first_classes.item()
            return (samples + first if first else samples).astype(space.dtype)
        if self.continuous:
            return _shaped(self._clipped(samples), space)
        classes = samples[:, :count].astype(np.int64) + self.first_classes
        values = self._clipped(samples[:, count:]) if self.dims else classes

        def of_leaf(path: Path) -> Array:
            leaf = self.leaves[path]
            return _shaped((classes if leaf.is_discrete else values)[:, leaf.entries], leaf.space)

        return assemble(space, of_leaf)

    def _clipped(self, values: Array) -> Array:
        clipped: Array = np.minimum(np.maximum(values, self.low), self.high)
        return clipped


def _shaped(entries: Array, space: Space) -> Array:
    return entries.astype(space.dtype, copy=False).reshape(-1, *(space.shape or ()))


class ScaledActionCodec(ActionCodec):
    """Maps samples from -1 to 1 onto each dimension's bounds."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        low, high = (bound.astype(np.float64) / 2 for bound in (self.low, self.high))
        self.centre, self.half_range = low + high, high - low

    def decode(self, samples: Array) -> Any:
        return super().decode(samples * self.half_range + self.centre)
