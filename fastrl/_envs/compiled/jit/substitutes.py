"""Stand-ins for everyday Python and NumPy that Numba lacks."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload
from numba.np.unsafe.ndarray import to_fixed_tuple

_LONGEST_TUPLE = 100  # Numba takes long to compile a tuple, in proportion to its length.


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    if a_min is None:
        return np.minimum(a, a_max)
    if a_max is None:
        return np.maximum(a, a_min)
    return np.minimum(np.maximum(a, a_min), a_max)


def _any(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def _all(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


FUNCTIONS = ((np.clip, _clip), (any, _any), (all, _all))
"""Pairs of a function and its stand-in."""
DTYPES = ((int, np.int64), (float, np.float64), (bool, np.bool_))
JOINS = (np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack)
"""These take a tuple of arrays in Numba, but no list."""


def look_up(keys: Any, values: Any, key: Any) -> Any:
    for index, known in enumerate(keys):
        if known == key:
            return values[index]
    raise KeyError("the dictionary has no such key")


def as_index(container: Any, items: Any) -> Any:
    """Stands for `tuple(items)` in `container[tuple(items)]`."""


@overload(as_index, strict=False)
def _as_index(container: Any, items: Any) -> Any:
    if not (isinstance(container, types.Array) and isinstance(items, types.Array)):
        return lambda container, items: tuple(items)
    axes = container.ndim

    def index_of_each_axis(container: Any, items: Any) -> Any:
        if len(items) != axes:
            raise IndexError("an array that is made into an index needs an entry for each axis")
        return to_fixed_tuple(items, axes)

    return index_of_each_axis


def is_float32(kind: Any) -> bool:
    return bool(getattr(kind, "dtype", kind) == types.float32)


@intrinsic
def as_operand(_: Any, value: Any, other: Any) -> Any:
    """Makes a number that meets a float32 into one, as NumPy does with Python's numbers."""
    narrows = is_float32(other) and types.unliteral(value) in (types.float64, types.int64)

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        result = context.cast(builder, arguments[0], value, signature.return_type)
        context.nrt.incref(builder, signature.return_type, result)
        return result

    return (types.float32 if narrows else value)(value, other), generate


def frozen(value: Any) -> Any:
    """Returns a constant in a form that Numba takes: lists and sets become tuples or arrays."""
    if isinstance(value, enum.IntEnum):
        return int(value)
    if isinstance(value, np.ndarray):
        return value if value.flags.c_contiguous else value.copy()
    if hasattr(value, "_fields") or not isinstance(value, tuple | list | set | frozenset | range):
        return value
    items = tuple(frozen(item) for item in value)
    try:
        array = np.array(items)
    except ValueError:  # The items differ in length.
        return items
    if array.dtype.kind not in "bif":
        return items
    if len(items) > _LONGEST_TUPLE and (array.ndim == 1 or isinstance(value, list)):
        return array
    # Only a tuple whose items have one type can be indexed by a variable.
    return _as_floats(items) if array.dtype.kind == "f" and not isinstance(value, tuple) else items


def _as_floats(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_as_floats(item) for item in value)
    return float(value) if isinstance(value, int) else value
