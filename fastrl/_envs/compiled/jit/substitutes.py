"""Stand-ins for everyday Python and NumPy that Numba lacks."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload
from numba.np.unsafe.ndarray import to_fixed_tuple

_LONGEST_TUPLE = 100  # Numba takes long to compile a tuple, in proportion to its length.
_MOST_BYTES_IN_CODE = 10**6
_LARGE_CONSTANTS: list[Any] = []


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


def _is_vector_of(kind: Any, *dtypes: Any) -> bool:
    return isinstance(kind, types.Array) and kind.ndim == 1 and isinstance(kind.dtype, dtypes)


def dot(a: Any, b: Any) -> Any:
    """Stands for `np.dot` and `@`, which Numba has only for floats of one dtype."""


@overload(dot, strict=False)
def _dot(a: Any, b: Any) -> Any:
    if all(_is_vector_of(x, types.Integer, types.Boolean) for x in (a, b)):
        return lambda a, b: (a * b).sum()
    if not (isinstance(a, types.Array) and isinstance(b, types.Array)):
        return lambda a, b: dot(np.asarray(a), np.asarray(b))
    if a.dtype == b.dtype:
        return lambda a, b: np.dot(np.ascontiguousarray(a), np.ascontiguousarray(b))
    return lambda a, b: dot(a.astype(np.float64), b.astype(np.float64))


def _norm(x: Any) -> Any:
    """NumPy takes the root of a dot product. Numba takes no integers, and rounds otherwise."""
    flat = np.asarray(x).ravel()
    return np.sqrt(dot(flat, flat))


def total(a: Any) -> Any:
    """Stands for a sum of all entries. It adds up to 128 floats in NumPy's order."""


@overload(total, strict=False)
def _total(a: Any) -> Any:
    if not isinstance(a, types.Array):
        return lambda a: total(np.asarray(a))
    if not isinstance(a.dtype, types.Float):
        return lambda a: a.sum()
    zero = a.dtype.cast_python_value(0)

    def in_eight_lanes(a: Any) -> Any:
        flat, result, rest = a.flat, zero, a.size - a.size % 8
        if rest:
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zero
            for i in range(0, rest, 8):
                s0, s1, s2, s3 = s0 + flat[i], s1 + flat[i + 1], s2 + flat[i + 2], s3 + flat[i + 3]
                s4, s5 = s4 + flat[i + 4], s5 + flat[i + 5]
                s6, s7 = s6 + flat[i + 6], s7 + flat[i + 7]
            result = ((s0 + s1) + (s2 + s3)) + ((s4 + s5) + (s6 + s7))
        for i in range(rest, a.size):
            result += flat[i]
        return result

    return in_eight_lanes


def _mean(a: Any) -> Any:
    array = np.asarray(a)
    return total(array) / array.size


FUNCTIONS = ((np.clip, _clip), (any, _any), (all, _all))
"""Pairs of a function and its stand-in."""
OF_ARRAYS_ALONE = ((np.sum, total), (np.mean, _mean), (np.linalg.norm, _norm), (np.dot, dot))
"""These stand in only for a call that has no `axis` or other option."""
METHODS = {"sum": np.sum, "mean": np.mean, "dot": np.dot}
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


def flat_index(array: Any, index: Any) -> Any:
    """Checks the index in `array.flat[index]`, which Numba does not."""
    if not -array.size <= index < array.size:
        raise IndexError("index is out of bounds")
    return index + array.size if index < 0 else index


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
        return _kept(value.copy())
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
        return _kept(array)
    # Only a tuple whose items have one type can be indexed by a variable.
    return _as_floats(items) if array.dtype.kind == "f" and not isinstance(value, tuple) else items


def _kept(array: Any) -> Any:
    """Machine code holds a small array's content, but only the address of a large one."""
    if array.nbytes > _MOST_BYTES_IN_CODE:
        _LARGE_CONSTANTS.append(array)
    return array


def _as_floats(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(_as_floats(item) for item in value)
    return float(value) if isinstance(value, int) else value
