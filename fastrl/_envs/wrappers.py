"""Looks up the wrappers that `env_wrapper` names, and puts them around an environment.

Only `import_wrappers` imports anything, and it is never given the names in a checkpoint.
"""

import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium

from fastrl._config.wrappers import Wrappers, WrapperSpec, is_wrapper_class
from fastrl._envs.gym.sync import Env
from fastrl._utils.errors import FastRLError, suggest


def _found(spec: WrapperSpec) -> WrapperSpec:
    """Looks the name up among the modules that have been imported already."""
    if spec.target is not None:
        return spec
    if spec.name is None:
        raise FastRLError(
            "a file cannot hold the Python function or objects that env_wrapper came from: give"
            " it again, as in fastrl.load(path, env_wrapper=...)"
        )
    module, _, name = spec.name.rpartition(".")
    if sys.modules.get(module) is None:
        raise FastRLError(
            f"the checkpoint's wrapper is {spec.name}, and fastrl never imports a module that a"
            f" checkpoint names: if you trust it, import {module}, or pass env_wrapper= to"
            " fastrl.load"
        )
    # `getattr` could call the module's own `__getattr__`, which may import something.
    members = vars(sys.modules[module])
    if name not in members:
        hint = suggest(name, [key for key, value in members.items() if is_wrapper_class(value)])
        if module == "__main__":
            hint = "; it was defined in the script that trained the agent, so give it again"
        raise FastRLError(f"env_wrapper names {spec.name}, but {module} has no {name}{hint}")
    return _with_class(spec, members[name])


def _with_class(spec: WrapperSpec, target: Any) -> WrapperSpec:
    if not is_wrapper_class(target):
        raise FastRLError(
            f"env_wrapper names {spec.name}, which is not a subclass of gymnasium.Wrapper, so it"
            " is not called; a function that wraps an environment can be passed only in Python"
        )
    return replace(spec, target=target)


def find_wrappers(specs: Wrappers) -> Wrappers:
    return tuple(map(_found, specs))


def _imported(spec: WrapperSpec) -> WrapperSpec:
    if spec.target is not None or spec.name is None:
        return spec
    module, _, name = spec.name.rpartition(".")
    try:
        target = getattr(importlib.import_module(module), name, None)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise FastRLError(f"env_wrapper {spec.name}: cannot import {module}: {error}") from None
    except AttributeError as error:  # Such as from a module that was written for an older library.
        raise FastRLError(f"env_wrapper {spec.name} does not load: {error}") from None
    return _found(spec) if target is None else _with_class(spec, target)


def import_wrappers(specs: Wrappers) -> Wrappers:
    """Imports the modules of names that the user has given. That may register environment ids."""
    return tuple(map(_imported, specs))


def _fitted_kwargs(spec: WrapperSpec, env: Env) -> dict[str, Any]:
    """Checks the arguments against the signature, and makes tuples of the lists that must be."""
    assert spec.target is not None
    kwargs = dict(spec.kwargs)
    try:
        signature = inspect.signature(spec.target)
    except ValueError:  # A compiled function may have no signature, and then the call decides.
        return kwargs
    try:
        signature.bind(env, *spec.args, **kwargs)
    except TypeError as error:
        raise FastRLError(
            f"the arguments of the wrapper {spec.label} do not fit: {error}"
        ) from None
    for name, parameter in signature.parameters.items():
        # YAML, TOML and JSON have no tuples, and `ResizeObservation` takes nothing else.
        annotation = str(parameter.annotation).lower()
        wants_tuple = "tuple" in annotation and "list" not in annotation
        if wants_tuple and isinstance(kwargs.get(name), list):
            kwargs[name] = tuple(kwargs[name])
    return kwargs


def wrap(env: Env, specs: Wrappers) -> Env:
    """The first wrapper is the innermost. `specs` have been through `find_wrappers`."""
    for spec in specs:
        assert spec.target is not None
        kwargs = _fitted_kwargs(spec, env)
        try:
            wrapped = spec.target(env, *spec.args, **kwargs)
        except Exception as error:
            if spec.name is None:  # The user's own function keeps its traceback.
                raise
            raise FastRLError(
                f"the wrapper {spec.name} cannot wrap {env}: {type(error).__name__}: {error}"
            ) from error
        if not isinstance(wrapped, gymnasium.Env):
            raise FastRLError(
                f"env_wrapper must return a gymnasium.Env, and {spec.label} returned"
                f" {type(wrapped).__name__}"
            )
        env = wrapped
    return env


def make_wrapped(make: Callable[[], Env], specs: Wrappers) -> Env:
    return wrap(make(), specs)


def missing_wrappers(env: Any, specs: Wrappers) -> list[str]:
    """The names among `specs` of which `env` has no wrapper."""
    present = set()
    while isinstance(env, gymnasium.Wrapper):
        present |= {base.__name__ for base in type(env).__mro__}
        env = env.env
    names = [spec.name for spec in specs if spec.name is not None]
    return [name for name in names if name.rpartition(".")[2] not in present]
