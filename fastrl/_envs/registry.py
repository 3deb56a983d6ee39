"""Looks up environment ids in Gymnasium's registry and among PettingZoo's modules."""

import importlib
import re
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from fastrl._config.retired_ids import successor_of
from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.compiled.task import is_compiled_class, set_time_limit
from fastrl._envs.gym.envpool import pool_ids
from fastrl._envs.gym.sync import Env
from fastrl._envs.id_hints import register_atari_games, unknown_id_hint
from fastrl._envs.native.registry import (
    GYMNASIUM_EQUIVALENTS,
    NATIVE_ENTRY_POINT,
    NATIVE_ENVS,
    NativeTask,
)
from fastrl._utils.errors import FastRLError, fall_back

_PETTINGZOO_APIS = ("parallel", "aec")
# EnvPool runs a retired id if it still has it, except for these.
_REPLACED_ON_ENVPOOL = ("LunarLander-v2", "LunarLanderContinuous-v2", "Pendulum-v0")


def pettingzoo_ids() -> dict[str, str]:
    """Maps each PettingZoo id to its API, `parallel` or `aec`. It is empty without PettingZoo."""
    try:
        pettingzoo = importlib.import_module("pettingzoo")
    except ImportError:
        return {}
    return {
        i: api
        for api in reversed(_PETTINGZOO_APIS)
        for i in getattr(pettingzoo, f"{api}_registry", ())
    }


def make_pettingzoo_env(resolved_id: str, kwargs: Mapping[str, Any]) -> Any:
    """It imports no `module:` prefix, since the id may come from a checkpoint."""
    env_id = resolved_id.rpartition(":")[2]
    try:
        return importlib.import_module("pettingzoo").make(
            pettingzoo_ids()[env_id], env_id, **kwargs
        )
    except TypeError as error:
        if not kwargs or "unexpected keyword argument" not in str(error):
            raise
        raise FastRLError(f"env_kwargs do not fit {env_id}: {error}") from None
    except Exception as error:
        if not isinstance(error.__cause__, ImportError):
            raise
        raise FastRLError(f"{env_id} does not load: {error}") from None


_PENDULUM_LIMITS = ("max_torque", "max_speed")
_GYMNASIUM_EXTRAS = {"box2d": "Box2D", "mujoco": "MuJoCo"}


def _newest_id(env_id: str) -> str | None:
    try:
        namespace, name, _ = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    version = find_highest_version(namespace, name)
    return None if version is None else get_env_id(namespace, name, version)


def import_registrar(env: Any) -> None:
    """Imports the module of an id `module:Id`. Anything else has none."""
    if not isinstance(env, str) or ":" not in env:
        return
    module, _, env_id = env.rpartition(":")
    if not all(part.isidentifier() for part in module.split(".")):
        raise FastRLError(f"{env}: {module!r} is not the name of a module")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FastRLError(f"{env}: cannot import {module}: {error}") from None
    named = getattr(sys.modules[module], env_id, None)
    if is_compiled_class(named) and env_id not in gymnasium.registry:
        gymnasium.register(env_id, env)  # The class's name serves as its id.


def is_registered(env_id: str) -> bool:
    """Whether Gymnasium has the id. A native-only environment is registered here on first use."""
    if env_id not in gymnasium.registry:
        register_atari_games(env_id)
    if (
        env_id in NATIVE_ENVS
        and env_id not in GYMNASIUM_EQUIVALENTS
        and env_id not in gymnasium.registry
    ):
        limit = NATIVE_ENVS[env_id].max_episode_steps or None
        kwargs = {"kind_id": env_id}
        gymnasium.register(env_id, NATIVE_ENTRY_POINT, max_episode_steps=limit, kwargs=kwargs)
    return env_id in gymnasium.registry


def is_pettingzoo_id(env_id: str) -> bool:
    plain = env_id.rpartition(":")[2]
    return not is_registered(plain) and plain in pettingzoo_ids()


def resolve(env: Any, settings: Mapping[str, Any]) -> Any:
    """Returns the registered id that `env` stands for, keeping any `module:` prefix.

    Anything that is not a string is returned as it is.
    """
    if not isinstance(env, str):
        return env
    pooled = pool_ids() if settings.get("env_backend") == "envpool" else []
    if env in pooled and env not in _REPLACED_ON_ENVPOOL:
        return env
    module, colon, env_id = env.rpartition(":")
    import_registrar(env)
    is_listed = is_registered(env_id)  # It may register the id's other versions too.
    successor = successor_of(env_id)
    if successor is None and is_listed:
        return env
    # Older PettingZoo names end in `_v3`, and its registry accepts both spellings.
    hyphenated = re.sub(r"_v(?=\d+$)", "-v", env_id)
    if successor is None and hyphenated in pettingzoo_ids():
        return module + colon + hyphenated
    newest = _newest_id(env_id)
    if successor is not None:
        is_own = str(find_spec(successor).entry_point).startswith("gymnasium.")
        problem = f"Gymnasium has retired {env_id}" if is_own else f"{env_id} is not registered"
    elif newest is not None and parse_env_id(env_id)[2] is None:
        problem, successor = f"{env_id} names no version", newest
    else:
        known = pooled or [*gymnasium.registry, *NATIVE_ENVS, *pettingzoo_ids()]
        if newest is not None and not pooled:
            hint = f"; did you mean {newest}?"
        else:
            hint = unknown_id_hint(env_id, known, name_packages=not pooled)
        raise FastRLError(f"unknown environment id {env_id!r}{hint}")
    fall_back(problem, successor, strict=settings.get("strict", False))
    return module + colon + successor


def is_known(env_id: str) -> bool:
    return is_registered(env_id.rpartition(":")[2]) or is_pettingzoo_id(env_id)


def require_registered(recorded_id: str) -> None:
    """Checks an id from a checkpoint. Unlike `resolve`, it never lets the id import a module."""
    if successor := successor_of(recorded_id.rpartition(":")[2]):
        raise FastRLError(
            f"the checkpoint's environment {recorded_id} is not registered, but a later version is:"
            f" to use that, pass env={successor!r} to fastrl.load"
        )
    if not is_known(recorded_id):
        raise FastRLError(
            f"the checkpoint's environment {recorded_id} is not registered: import what registers"
            " it, or pass env= to fastrl.load"
        )


def find_spec(resolved_id: str) -> EnvSpec:
    return gymnasium.registry[resolved_id.rpartition(":")[2]]


def make_registered(spec: EnvSpec, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Env:
    # `SyncVecEnv` checks every step, which makes Gymnasium's checker redundant.
    options: dict[str, Any] = {"disable_env_checker": True, **kwargs}
    if max_episode_steps is not None:
        options["max_episode_steps"] = max_episode_steps
    limits = {}
    if spec.entry_point == GYMNASIUM_EQUIVALENTS["Pendulum-v1"]:
        limits = {name: options.pop(name) for name in _PENDULUM_LIMITS if name in options}
    try:
        env = gymnasium.make(spec, **options)
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        raise FastRLError(_why_missing(spec, error)) from None
    except TypeError as error:
        if not kwargs or "unexpected keyword argument" not in str(error):
            raise
        cause = str(error).partition(" was raised from")[0]
        raise FastRLError(f"env_kwargs do not fit {spec.id}: {cause}") from None
    if isinstance(env.unwrapped, CompiledEnv) and options.get("max_episode_steps") is not None:
        # It truncates its own episodes, so a longer limit would have no effect.
        limit = options["max_episode_steps"]
        set_time_limit(env.unwrapped, None if limit == -1 else limit)
    if limits:
        _set_pendulum_limits(env.unwrapped, limits)
    return env


def _set_pendulum_limits(pendulum: Any, limits: Mapping[str, Any]) -> None:
    """Gymnasium's pendulum has them as attributes, but takes no argument for them."""
    task = NativeTask.build("Pendulum-v1", NATIVE_ENVS["Pendulum-v1"], limits, None)
    pendulum.observation_space, pendulum.action_space = task.spaces()
    for name in limits:
        setattr(pendulum, name, task.values[name])


def _why_missing(spec: EnvSpec, error: Exception) -> str:
    for extra, package in _GYMNASIUM_EXTRAS.items():
        if str(spec.entry_point).startswith(f"gymnasium.envs.{extra}"):
            return f'{spec.id} needs {package}: pip install "gymnasium[{extra}]"'
    newest = _newest_id(spec.id)
    if newest not in (None, spec.id):
        return f"{spec.id} does not load ({_one_line(error)}); try {newest}"
    return f"{spec.id} does not load: {_one_line(error)}"


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
