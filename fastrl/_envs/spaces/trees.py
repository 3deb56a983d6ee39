"""Dict and Tuple spaces, and their values, as trees."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastrl._utils.errors import FastRLError

Array = NDArray[Any]
Space = spaces.Space[Any]
Path = tuple[str | int, ...]


def as_array(values: Any) -> Array:
    """Also converts a torch tensor on any device, without torch, which workers do not import."""
    return np.asarray(values.detach().cpu() if hasattr(values, "is_cuda") else values)


def label(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def branches(space: Space) -> dict[Any, Space] | None:
    """Returns the children of a `Dict` or a `Tuple` space, and None for any other space."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def leaves(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    if not (children := branches(space)):
        yield path, space
    for key, child in (children or {}).items():
        if not isinstance(key, str | int):
            raise FastRLError(f"a Dict space's keys must be strings or integers, not {key!r}")
        yield from leaves(child, (*path, key))


def assemble(
    space: Space, leaf: Callable[[Path], Any], without: Collection[str] = (), path: Path = ()
) -> Any:
    """Builds a value of the space from `leaf(path)`, leaving out the top-level keys `without`."""
    if (children := branches(space)) is None:
        return leaf(path)
    values = {
        key: assemble(child, leaf, (), (*path, key))
        for key, child in children.items()
        if key not in without
    }
    return values if isinstance(space, spaces.Dict) else tuple(values.values())


def pick(value: Any, path: Path, root: str) -> Any:
    for depth, key in enumerate(path):
        try:
            value = value[key]
        except (LookupError, TypeError):
            where = label(root, path[:depth])
            if isinstance(value, Mapping | tuple | list):
                kind = "key" if isinstance(value, Mapping) else "entry"
                raise FastRLError(f"{where} lacks the {kind} {key!r}") from None
            found = type(value).__name__
            raise FastRLError(f"{where} must hold {key!r}, but is a {found}") from None
    return value


def take(batch: Any, index: int | slice) -> Any:
    """Indexes a tree of batched arrays. A single float stays an array, as a `Box` requires."""
    if isinstance(batch, dict):
        return {key: take(child, index) for key, child in batch.items()}
    if isinstance(batch, tuple):
        return tuple(take(child, index) for child in batch)
    return batch[index, ...] if batch.dtype.kind == "f" else batch[index]


def unbatched(batch: Any, count: int) -> Any:
    """Returns a sequence whose entry `i` is the action for row `i` of the batch."""
    return batch if isinstance(batch, np.ndarray) else [take(batch, i) for i in range(count)]


def class_ranges(space: Space) -> tuple[Array, Array] | None:
    """Returns each entry's first class and number of classes, or None if it has no classes."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64).ravel(), space.nvec.astype(np.int64).ravel()
    return None
