"""Reads a pickle as data. Nothing that it names is imported or called.

Every class and function that it names is replaced by a `StandIn`, which only records what the
pickle does with it. The functions below then rebuild the few kinds of value that fastrl needs.
"""

import io
import math
import pickle
import pickletools
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from fastrl._envs.spaces import Array, Space
from fastrl._utils.errors import FastRLError

# A space, a schedule or a `VecNormalize` takes some hundreds, and a few more for each environment.
_MOST_OPCODES = 100_000
_MOST_DEPTH = 16
_NUMBER_CODES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_MOST_CLASSES = 1 << 24


class StandIn:
    """A subclass stands for a class or a function, and an instance for the result of a call."""

    origin: ClassVar[str]
    """The full name of what it stands for."""
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        # cloudpickle stores a script's own classes and functions as calls of its helpers.
        if name_of(cls) == "_make_skeleton_class":
            return _stand_in_for(f"__main__.{arguments[1]}")
        if name_of(cls) == "_function_setstate":
            arguments[0].state = arguments[1]
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, None, []
        return self

    def __call__(self, *arguments: Any) -> Any:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def extend(self, items: list[Any]) -> None:
        self.items += items

    def __repr__(self) -> str:
        return f"<{self.origin}>"


def _stand_in_for(origin: str) -> type[StandIn]:
    return type(origin.rpartition(".")[2], (StandIn,), {"origin": origin})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _stand_in_for(f"{module}.{name}")


def unpickle(content: bytes) -> Any:
    try:
        # The unpickler trusts the lengths and the indices in its input, and allocates by them.
        for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
            is_far = opcode.name.endswith("PUT") and int(argument or 0) > _MOST_OPCODES
            if count > _MOST_OPCODES or is_far:
                raise FastRLError("it has far too many parts")
            if opcode.name.startswith(
                "EXT"
            ):  # Those skip `find_class` once Python has cached them.
                raise FastRLError("it uses pickle's extension registry")
        return _Unpickler(io.BytesIO(content)).load()
    except Exception as error:  # Damage shows as almost any kind of error.
        raise FastRLError(f"it is damaged, or is no pickle: {error}") from None


def origin_of(value: Any) -> str:
    """The full name of a pickled class, or of a pickled object's class."""
    is_pickled = isinstance(value, StandIn | type)
    return str(getattr(value, "origin", "")) if is_pickled else type(value).__name__


def name_of(value: Any) -> str:
    return origin_of(value).rpartition(".")[2]


def fields_in(value: Any) -> dict[str, Any]:
    """The attributes of a pickled object."""
    state = value.state if isinstance(value, StandIn) else None
    return state if isinstance(state, dict) else {}


def _dtype(value: StandIn) -> np.dtype[Any]:
    code, byte_order = value.arguments[0], value.state[1]
    if code not in _NUMBER_CODES or byte_order not in ("<", ">", "|", "="):
        raise FastRLError("it has an array of something other than numbers")
    return np.dtype(f"{byte_order}{code}")


def to_array(value: Any) -> Array:
    """Rebuilds an array or a number, in any of the ways in which NumPy pickles them."""
    match name_of(value):
        case "_frombuffer":
            content, dtype, shape, order = value.arguments[:4]
        case "_reconstruct":
            _, shape, dtype, is_fortran, content = value.state
            order = "F" if is_fortran else "C"
        case "scalar":
            (dtype, content), shape, order = value.arguments, (), "C"
        case "bool" | "int" | "float":
            return np.array(value)
        case other:
            raise FastRLError(f"it has {other} in place of an array")
    array: Array = np.frombuffer(content, _dtype(dtype))
    if order == "K":  # The axes lie in memory in an order of their own.
        array = array.reshape(shape).transpose(value.arguments[4])
    else:
        array = array.reshape(shape, order=order)
    return array.astype(array.dtype.newbyteorder("="))


def to_plain(value: Any) -> Any:
    """Rebuilds NumPy's numbers and ordered dicts within `value`. Other objects stay stand-ins."""
    budget = _MOST_OPCODES

    def plain(part: Any, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or depth > _MOST_DEPTH:
            raise FastRLError("it has far too many parts")
        if isinstance(part, StandIn) and name_of(part) == "OrderedDict":
            part = dict(part.items)
        if isinstance(part, dict):
            return {key: plain(entry, depth + 1) for key, entry in part.items()}
        if isinstance(part, list | tuple):
            return [plain(entry, depth + 1) for entry in part]
        is_number = isinstance(part, StandIn) and name_of(part) == "scalar"
        return to_array(part).item() if is_number else part

    return plain(value, 0)


def _counts(value: Any) -> Array:
    counts = np.array(value, np.int64) if isinstance(value, list | tuple) else to_array(value)
    if counts.sum(dtype=np.float64) > _MOST_CLASSES:
        raise FastRLError(f"it has a space of more than {_MOST_CLASSES:,} classes")
    return counts


def to_space(value: Any, *, is_top: bool = True) -> Space:
    """Rebuilds a space of Gymnasium, or of Gym. Stable-Baselines3 allows no nested `Dict`."""
    fields, name = fields_in(value), name_of(value)
    if to_array(fields.get("start", 0)).any():
        raise FastRLError(
            f"it has a {name} space that does not start at 0, which Stable-Baselines3 ignores"
        )
    # A subclass of a space has another name, but the same attributes.
    if "low" in fields:
        low, high = to_array(fields["low"]), to_array(fields["high"])
        return spaces.Box(low, high, dtype=low.dtype.type)
    if "nvec" in fields:
        return spaces.MultiDiscrete(_counts(fields["nvec"]), _dtype(fields["dtype"]).type)
    if name == "MultiBinary":
        shape = _counts(to_plain(fields["n"])).tolist()
        if math.prod(np.ravel(shape).tolist()) > _MOST_CLASSES:
            raise FastRLError(f"it has a space of shape {shape}")
        return spaces.MultiBinary(shape)
    if "n" in fields:
        dtype = _dtype(fields["dtype"])
        # Older Gymnasium releases have no dtype argument.
        typed: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}
        discrete: Space = spaces.Discrete(_counts(fields["n"]).item(), **typed)
        return discrete
    if is_top and isinstance(parts := to_plain(fields.get("spaces")), dict):
        return spaces.Dict([(key, to_space(part, is_top=False)) for key, part in parts.items()])
    raise FastRLError(f"it has a space of the unsupported kind {name}")
