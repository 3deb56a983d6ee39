"""Reads a `CompiledEnv`'s annotations, which say what its fields hold."""

import inspect
import sys
import typing
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, Literal
from weakref import WeakKeyDictionary

import gymnasium
import numpy as np

from fastrl._envs.compiled.conversion import DType, Shape, is_numeric

# These belong to Gymnasium's interface or to CompiledEnv's, even if a class annotates them.
RESERVED = frozenset(
    {
        *("observation_space", "action_space", "state_space", "reward_space", "reward_range"),
        *("max_episode_steps", "metadata", "render_mode", "spec", "np_random"),
    }
)


@dataclass(frozen=True)
class Field:
    """What an annotation says. Whatever it leaves open is taken from the field's first value."""

    kind: Literal["number", "array", "tuple", "other"]
    dtype: DType | None = None
    shape: Shape | None = None
    items: tuple[DType, ...] = ()
    """The dtypes of a tuple's entries. If all have one dtype and may be any in number, it is
    `dtype`."""
    may_be_none: bool = False


_FIELDS: WeakKeyDictionary[type, dict[str, Field]] = WeakKeyDictionary()


def fields_of(env_class: type) -> dict[str, Field]:
    """The fields of a class and of its bases."""
    if env_class not in _FIELDS:
        annotations = {}
        for base in reversed(env_class.__mro__):
            if base is not gymnasium.Env:
                for name, annotation in inspect.get_annotations(base).items():
                    annotations[name] = _evaluated(annotation, base)
        _FIELDS[env_class] = {
            name: _field(annotation)
            for name, annotation in annotations.items()
            if name not in RESERVED
            and (typing.get_origin(annotation) or annotation) is not typing.ClassVar
            and not isinstance(getattr(env_class, name, None), property)
        }
    return _FIELDS[env_class]


def _evaluated(annotation: Any, owner: type) -> Any:
    if not isinstance(annotation, str):
        return annotation
    # The globals of a method serve where the module is not importable, as after `exec`.
    methods = [value for value in vars(owner).values() if inspect.isfunction(value)]
    module = vars(sys.modules[owner.__module__]) if owner.__module__ in sys.modules else {}
    scope = {**module, **(methods[0].__globals__ if methods else {}), **vars(owner)}
    try:
        return eval(annotation, scope)
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any  # It may name a function's local variable. The field's value then decides.


def _dtype_of(annotation: Any) -> DType | None:
    if isinstance(annotation, np.dtype):
        return annotation.base if is_numeric(annotation.base) else None
    if typing.get_origin(annotation) is None and isinstance(annotation, type):
        if annotation in np.sctypeDict.values():
            return np.dtype(annotation) if is_numeric(np.dtype(annotation)) else None
        for bases, dtype in (
            (bool, np.bool_),
            ((int, np.integer), np.int64),
            ((float, np.floating), np.float64),
        ):
            if issubclass(annotation, bases):
                return np.dtype(dtype)
    return None


def _leaves(annotation: Any) -> Iterator[Any]:
    """Yields the types and numbers in an annotation, however deeply they are nested."""
    if isinstance(annotation, np.ndarray | np.dtype):
        dtype = annotation if isinstance(annotation, np.dtype) else annotation.dtype
        yield from (dtype.base, *annotation.shape)
    elif isinstance(annotation, tuple | list):
        for part in annotation:
            yield from _leaves(part)
    elif (origin := typing.get_origin(annotation)) is tuple:
        # This is the shape in `np.ndarray[tuple[int, int], ...]`, where `int` is not the dtype.
        yield from (x for x in _leaves(typing.get_args(annotation)) if isinstance(x, int))
    elif origin is not None:
        yield origin
        yield from _leaves(typing.get_args(annotation))
    elif annotation is not None and hasattr(annotation, "__value__"):  # It is a type alias.
        yield from _leaves(annotation.__value__)
    else:
        yield annotation


def _is_array(annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    alias = getattr(origin, "__value__", None)
    return origin is np.ndarray or (alias is not None and _is_array(alias))


def _field(annotation: Any) -> Field:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, UnionType):
        options = [_field(option) for option in arguments if option is not type(None)]
        if all(option.kind == "number" for option in options):
            options = [Field("number", np.result_type(*(option.dtype for option in options)))]
        if len(options) > 1:
            return Field("other")
        return replace(options[0], may_be_none=type(None) in arguments)
    if origin is typing.Final:
        return _field(arguments[0])
    if origin is typing.Annotated and not _is_array(arguments[0]):
        return _field(arguments[0])
    if annotation is tuple or origin is tuple:
        dtypes = [_dtype_of(item) for item in arguments if item is not Ellipsis]
        known = tuple(dtype for dtype in dtypes if dtype is not None)
        if len(known) < len(dtypes):
            return Field("other")
        return Field("tuple", known[0]) if Ellipsis in arguments else Field("tuple", items=known)

    leaves = list(_leaves(annotation))
    shape = tuple(int(x) for x in leaves if isinstance(x, int | np.integer))
    dtype = next((found for x in leaves if (found := _dtype_of(x)) is not None), None)
    is_array = origin is typing.Annotated or _is_array(annotation)
    if is_array or (shape and isinstance(annotation, np.ndarray | np.dtype | tuple)):
        return Field("array", dtype, shape or None)
    if (dtype := _dtype_of(annotation)) is not None:
        return Field("number", dtype)
    return Field("other")
