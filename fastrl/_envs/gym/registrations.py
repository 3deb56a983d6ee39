"""Copies the registered environment ids to a worker process, which never runs the user's script."""

import dataclasses
import importlib
import pickle
import sys
import warnings
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
from gymnasium.envs.registration import EnvSpec

from fastrl._utils.errors import FastRLError

_REGISTRIES = (
    ("gymnasium", "registry"),
    ("pettingzoo", "aec_registry"),
    ("pettingzoo", "parallel_registry"),
)
_SCRIPT = "__main__"


class _Parcel:
    """A pickled value. Most ids are never made, so a failure is raised only when it is opened."""

    def __init__(self, env_id: str, value: Any) -> None:
        self._env_id, self._pickled, self._failure = env_id, b"", ""
        try:
            self._pickled = cloudpickle.dumps(value)
        except Exception as error:
            self._failure = repr(error)

    def open(self) -> Any:
        failure = self._failure
        if not failure:
            try:
                return pickle.loads(self._pickled)
            except Exception as error:
                failure = repr(error)
        raise FastRLError(f"env_workers cannot send {self._env_id} to a process: {failure}")


class _LazyEntryPoint:
    """Stands for a class or a function, so that a worker imports only the ones that it uses."""

    def __init__(self, parcel: _Parcel) -> None:
        self._parcel = parcel

    @cached_property
    def _target(self) -> Any:
        return self._parcel.open()

    @property
    def metadata(self) -> Any:
        """`gymnasium.make` reads an environment class's render modes from this."""
        return self._target.metadata

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> "_LazyEntryPoint":
        return self


class Registrations(NamedTuple):
    specs: dict[tuple[str, str], dict[str, _Parcel]]
    """The spec of each id in each registry."""
    script_names: dict[str, _LazyEntryPoint]
    """What the entry points of the form `__main__:Name` refer to."""


def _with_lazy_entry_points(spec: Any) -> Any:
    lazy = {
        name: _LazyEntryPoint(_Parcel(spec.id, entry_point))
        for name in ("entry_point", "vector_entry_point")
        if callable(entry_point := getattr(spec, name, None))
    }
    return dataclasses.replace(spec, **lazy)


def _script_names(spec: Any) -> dict[str, _LazyEntryPoint]:
    names = {}
    for part in (spec, *getattr(spec, "additional_wrappers", ())):
        module, _, name = str(part.entry_point).partition(":")
        if module == _SCRIPT and hasattr(sys.modules[_SCRIPT], name):
            names[name] = _LazyEntryPoint(_Parcel(spec.id, getattr(sys.modules[_SCRIPT], name)))
    return names


def pack_registrations() -> Registrations:
    packed = Registrations({}, {})
    for module, attribute in _REGISTRIES:
        for env_id, spec in getattr(sys.modules.get(module), attribute, {}).items():
            parcels = packed.specs.setdefault((module, attribute), {})
            parcels[env_id] = _Parcel(env_id, _with_lazy_entry_points(spec))
            packed.script_names.update(_script_names(spec))
    return packed


def install_registrations(packed: Registrations) -> None:
    # A module that the worker imports later registers its ids again, which is harmless.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    vars(sys.modules[_SCRIPT]).update(packed.script_names)
    for (module, attribute), parcels in packed.specs.items():
        registry = getattr(importlib.import_module(module), attribute)
        for env_id, parcel in parcels.items():
            try:
                registry[env_id] = parcel.open()
            except FastRLError:
                # Making this id opens the parcel again, and so raises the same error.
                spec_class = EnvSpec if module == "gymnasium" else sys.modules[module].EnvSpec
                registry[env_id] = spec_class(env_id, _LazyEntryPoint(parcel))
