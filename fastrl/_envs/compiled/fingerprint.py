"""Digests everything that compiled code depends on, which is the key of the cache on disk.

Numba's own key is the file of one function, so it misses a changed helper, base class or constant.
This one follows the bytecode's names through globals, closures, modules, classes and objects. It
may cover more than the code reads, which costs a compilation, but never less.
"""

import enum
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fastrl._envs.compiled.fields import RESERVED

_LIBRARIES = ("numpy", "scipy", "numba", "gymnasium", "torch", "fastrl")
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...), np.generic)
_DEEPEST = 60


def is_library(module_name: str | None) -> bool:
    """Whether a module is Python's or a library's, whose functions only Numba can implement."""
    root = (module_name or "").partition(".")[0]
    if root in sys.stdlib_module_names:  # A user's module may shadow one of these.
        file = getattr(sys.modules.get(root), "__file__", None)
        return file is None or file.startswith(sysconfig.get_path("stdlib"))
    return root in _LIBRARIES


def _home_of_type(value: Any) -> str:
    # In some of Cython's types, `__module__` is a descriptor.
    return str(type(value).__module__)


def is_jitted(value: Any) -> bool:
    """Whether it is a function that the user has decorated with `numba.njit`."""
    return _home_of_type(value).startswith("numba.") and hasattr(value, "py_func")


def attribute_of(env: Any, name: str, after: type | None = None) -> Any:
    """Looks up `env.name`, or `super(after, env).name`, but binds no method or property."""
    if after is None:
        if name in RESERVED:
            return getattr(env, name)
        if name in vars(env):
            value = vars(env)[name]
            return staticmethod(value) if isinstance(value, FunctionType) else value
    bases = type(env).__mro__
    for base in bases[bases.index(after) + 1 :] if after else bases:
        if name in vars(base):
            value = vars(base)[name]
            return getattr(env, name) if isinstance(value, cached_property) else value
    raise AttributeError(name)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


class Fingerprint:
    """Digests `env`'s `methods` and all that they use, except the attributes `in_memory`."""

    def __init__(self, env: Any, methods: Iterable[str], in_memory: Iterable[str]) -> None:
        self.is_complete = True
        """False if the code may use something whose content cannot be digested."""
        self.calls_jitted_code = False
        self._env, self._names = env, set(methods)
        skipped = {*in_memory, "np_random"}
        known: set[str] = set()
        while known != self._names:  # Any function may read any name of an object that it is given.
            known = set(self._names)
            self._hash, self._known = hashlib.sha256(), sorted(known)
            self._seen: dict[int, tuple[int, Any]] = {}
            for name in sorted(known - skipped):
                self._add_attribute_of_env(name)
        self.digest = self._hash.hexdigest()

    def _add_attribute_of_env(self, name: str) -> None:
        for after in (None, *type(self._env).__mro__):
            try:
                value = attribute_of(self._env, name, after)
            except AttributeError:
                continue
            self._write(name, after and after.__qualname__)
            self._add(value, 0)

    def _write(self, *texts: Any) -> None:
        self._hash.update(repr(texts).encode())

    def _add(self, value: Any, depth: int) -> None:
        self._write(type(value).__qualname__)
        if isinstance(value, _PLAIN) and not isinstance(value, enum.Enum):
            self._write(value.tobytes() if isinstance(value, np.generic) else value)
        elif value is self._env or (isinstance(value, np.dtype) and not value.fields):
            self._write(None if value is self._env else str(value))
        elif id(value) in self._seen:
            self._write(self._seen[id(value)][0])
        elif depth > _DEEPEST:
            self.is_complete = False
        else:
            # Keeping the value alive stops another from getting its id.
            self._seen[id(value)] = (len(self._seen), value)
            for part in self._parts(value):
                self._add(part, depth + 1)
            self._write("end")

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype.hasobject else _digest_of(value)
            return str(value.dtype), value.shape, value.flags.f_contiguous, content
        if isinstance(value, np.dtype):
            return [str(value)]
        if isinstance(value, Mapping):
            return [*value.items(), None if type(value) is dict else self._parts_of_object(value)]
        if isinstance(value, tuple | list | set | frozenset):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            return [getattr(value, "_fields", None), *items]
        if isinstance(value, enum.Enum):
            return value.name, value.value, type(value), self._parts_of_object(value)
        if isinstance(value, CodeType):
            arguments = (value.co_argcount, value.co_kwonlyargcount, value.co_flags)
            names = (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars)
            handlers = getattr(value, "co_exceptiontable", None)
            return value.co_code, handlers, value.co_consts, names, arguments
        if isinstance(value, staticmethod):
            return [value.__func__]
        if isinstance(value, classmethod):
            return value.__func__, type(self._env)
        if isinstance(value, property):
            return [value.fget]
        if inspect.ismethod(value):
            return value.__func__, value.__self__
        if is_jitted(value):
            self.calls_jitted_code = True
            return [value.py_func]
        if isinstance(value, ModuleType) and is_library(value.__name__):
            # A library's functions do not change, but a user can set one of its constants.
            found = {name: vars(value).get(name) for name in self._known}
            return [value.__name__, *(x for x in found.items() if isinstance(x[1], int | float))]
        if isinstance(value, FunctionType) and not is_library(value.__module__):
            return self._parts_of_function(value)
        if callable(value) and not isinstance(value, type):
            owner = _home_of_type(value)
            if owner.startswith(("numba.", "ctypes", "_cffi")):
                self.is_complete = False
            if is_library(owner):
                return getattr(value, "__module__", None), getattr(value, "__name__", None)
        return self._parts_of_object(value)

    def _parts_of_function(self, function: FunctionType) -> Iterable[Any]:
        names = sorted({name for code in _nested_code(function.__code__) for name in code.co_names})
        self._names.update(names)
        used = [
            (name, function.__globals__[name]) for name in names if name in function.__globals__
        ]
        cells = []
        for cell in function.__closure__ or ():
            try:
                cells.append(cell.cell_contents)
            except ValueError:  # The variable has no value yet.
                cells.append(None)
        return function.__code__, function.__defaults__, function.__kwdefaults__, used, cells

    def _parts_of_object(self, value: Any) -> Iterable[Any]:
        parts: list[Any] = []
        if isinstance(value, type):
            if _home_of_type(value).startswith("numba."):
                self.is_complete = False
            home = value.__module__ if is_library(value.__module__) else None
            parts += [home, value.__qualname__, getattr(value, "_fields", None)]
            parts += [getattr(value, "_field_defaults", None), getattr(value, "__members__", None)]
        for name in self._known:
            try:
                parts.append((name, getattr(value, name)))
            except Exception:  # A property may raise anything, and then so would the user's code.
                continue
        return parts


def _digest_of(array: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def digest_of_values(values: Mapping[str, Any]) -> str:
    """Digests numbers, text, arrays and their containers. Anything else counts only by its type."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.shape, _digest_of(value)
        if isinstance(value, Mapping):
            return [(repr(key), plain(item)) for key, item in value.items()]
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        return value if isinstance(value, _PLAIN) else type(value).__name__

    return hashlib.sha256(repr(plain(values)).encode()).hexdigest()[:16]
