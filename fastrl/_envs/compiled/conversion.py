"""Converts what an interpreted `CompiledEnv` stores, observes and is given as an action.

Python and Numba disagree on arithmetic with narrow types: a float32 times a Python float is a
float32 in NumPy and a float64 in Numba. So the user's code is only ever handed 64-bit numbers, and
a narrower dtype rounds what is stored. jit/memory.py applies the same rules to compiled code.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._envs.spaces.trees import Array, Path, Space, assemble, branches, label, pick
from fastrl._utils.errors import FastRLError

DType = np.dtype[Any]
Shape = tuple[int, ...]
_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64}


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in _WIDEST


def widened(dtype: DType) -> DType:
    """The dtype in which the user's code sees numbers that are stored as `dtype`."""
    return np.dtype(_WIDEST[dtype.kind])


def whole_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype, as far as an int64 reaches."""
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1)


def _flattened(value: Any, what: str) -> list[Array]:
    if isinstance(value, tuple | list):
        if value and all(type(item) is float for item in value):  # This is usual, and quicker.
            return [np.array(value)]
        return [part for item in value for part in _flattened(item, what)]
    array = np.asarray(value)
    if isinstance(value, int) and not is_numeric(array.dtype):
        raise FastRLError(f"{what} must fit in 64 bits, and {value} does not")
    if not is_numeric(array.dtype):
        raise FastRLError(f"{what} must be numeric, not {value!r}")
    return [array.ravel()]


def dtype_of(value: Any, what: str) -> DType:
    """The dtype that NumPy would give the numbers in `value`."""
    return np.result_type(*(_flattened(value, what) or [np.zeros(0)]))


def as_numbers(value: Any, shape: Shape, dtype: DType, what: str) -> Array:
    """Returns a new array of `shape`, in the widened `dtype`, with the numbers in `value`.

    `value` is a number, an array, or a tuple or list of such values, which are joined.
    """
    parts = _flattened(value, what)
    count = sum(len(part) for part in parts)
    is_array = isinstance(value, np.ndarray)
    is_transposed = is_array and value.ndim == len(shape) and value.shape != shape
    if count != math.prod(shape) or is_transposed:
        found = f"an array of shape {value.shape}" if is_array else f"{count}"
        wanted = f"have the shape {shape}" if shape else "be one number"
        unit = "" if is_array else " numbers" if count != 1 else " number"
        raise FastRLError(f"{what} must {wanted}, but is {found}{unit}")
    for part in parts if dtype.kind in "iu" else ():
        if part.dtype.kind in "fu":
            is_whole = (np.abs(part) < 2.0**63) & (part == np.trunc(part))
            if not is_whole.all():
                raise FastRLError(
                    f"{what} holds 64-bit integers, and cannot take {part[~is_whole][0]}: convert"
                    " the value with int() or round(), or declare floats"
                )
    joined = np.concatenate(
        [np.empty(0, widened(dtype)), *parts], dtype=widened(dtype), casting="unsafe"
    )
    return joined.reshape(shape)


def rounded(numbers: Array, dtype: DType) -> Array:
    """Rounds or wraps widened numbers as storing them in an array of `dtype` would."""
    with np.errstate(over="ignore"):
        return numbers.astype(dtype).astype(numbers.dtype)


def as_observation(value: Any, space: Space, path: Path = ()) -> Any:
    """Turns what `observe` returned into a value of `space`."""
    what = label("the observation", path)
    if (children := branches(space)) is not None:
        if isinstance(value, Mapping) and value.keys() == children.keys():
            value = tuple(value[key] for key in children)
        if not isinstance(value, tuple) or len(value) != len(children):
            raise FastRLError(f"{what} must have the parts {list(children)}, but is {value!r}")
        parts = {
            key: as_observation(part, child, (*path, key))
            for (key, child), part in zip(children.items(), value, strict=True)
        }
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if space.dtype is None or space.shape is None or not is_numeric(space.dtype):
        raise FastRLError(f"a CompiledEnv cannot observe the space {space}")
    numbers = as_numbers(value, space.shape, space.dtype, what)
    with np.errstate(over="ignore"):
        observation = numbers.astype(space.dtype)
    if space.dtype.kind in "iu" and (observation != numbers).any():
        outside = numbers[observation != numbers][0]
        raise FastRLError(f"{what} holds {outside}, which is not a {space.dtype}")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and observation not in space:
        raise FastRLError(f"{what} {observation} is not in {space}")
    return observation[()] if isinstance(space, spaces.Discrete) else observation


def as_action(action: Any, space: Space, leaf_spaces: Mapping[Path, Space]) -> Any:
    """Returns the action as `step_state` takes it: Python numbers, and arrays of 64-bit ones."""

    def of_leaf(path: Path) -> Any:
        leaf, what = leaf_spaces[path], label("the action", path)
        value = pick(action, path, "the action")
        is_class = isinstance(leaf, spaces.Discrete) and isinstance(value, int | np.integer)
        if is_class and value in leaf:  # This is usual, and quicker.
            return int(value)
        numbers = checked_actions(value, leaf, leaf.shape or (), what)
        return numbers if numbers.ndim else numbers.item()

    return assemble(space, of_leaf)


def checked_actions(value: Any, leaf: Space, shape: Shape, what: str) -> Array:
    """Widens one action of the space `leaf`, or a batch. It may exceed the bounds of a `Box`."""
    assert leaf.dtype is not None
    numbers = as_numbers(value, shape, np.dtype(np.float64), what)
    is_allowed = np.isfinite(numbers)
    if leaf.dtype.kind != "f":
        is_allowed &= numbers == np.trunc(numbers)
    if isinstance(leaf, spaces.Discrete):
        is_allowed &= (numbers >= leaf.start) & (numbers < leaf.start + leaf.n)
    elif isinstance(leaf, spaces.MultiDiscrete):
        is_allowed &= (numbers >= leaf.start) & (numbers < leaf.start + leaf.nvec)
    elif isinstance(leaf, spaces.MultiBinary):
        is_allowed &= (numbers == 0) | (numbers == 1)
    if not is_allowed.all():
        raise FastRLError(f"{what} holds {numbers[~is_allowed][0]:g}, which is not in {leaf}")
    return rounded(numbers, leaf.dtype) if leaf.dtype.kind == "f" else numbers.astype(np.int64)
