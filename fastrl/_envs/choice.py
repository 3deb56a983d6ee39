"""The one place that chooses what simulates an environment."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium

from fastrl._envs.game_ids import make_game
from fastrl._envs.game_source import GameSource
from fastrl._envs.games import is_game
from fastrl._envs.gymnasium_source import GymnasiumSource
from fastrl._envs.native_source import NativeSource
from fastrl._envs.native_tasks import NoNativeVersion, find_task, is_verified
from fastrl._envs.pool_source import PoolSource
from fastrl._envs.registry import find_spec, is_game_id
from fastrl._envs.source import EnvSource
from fastrl._errors import FastRLError


def _ready_made(env: Any, kwargs: Mapping[str, Any], limit: int | None) -> EnvSource:
    if kwargs:
        raise FastRLError("env_kwargs apply only when env is an id")
    if is_game(env):
        return GameSource(env, None, None, limit)
    is_function = callable(env) and not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)
    made = [env()] if is_function else []
    if made and is_game(made[0]):
        return GameSource(made[0], env, None, limit)
    return GymnasiumSource(env, {}, limit, made=made)


def own_implementation(env: Any) -> EnvSource:
    """Of something that is resolved: never a native or pooled stand-in."""
    is_of_gymnasium = isinstance(env, str) and not is_game_id(env)
    return GymnasiumSource(env, {}, None) if is_of_gymnasium else choose_source(env, {})


def choose_source(env: Any, settings: Mapping[str, Any]) -> EnvSource:
    """`env` is resolved. `settings` are an agent's, and may leave out what has its default."""
    backend, workers = settings.get("env_backend", "auto"), settings.get("env_workers", 0)
    kwargs, limit = settings.get("env_kwargs", {}), settings.get("max_episode_steps")
    if not isinstance(env, str):
        source = _ready_made(env, kwargs, limit)
        if backend not in ("auto", source.backend):
            raise FastRLError(
                f"env_backend {backend} needs an id: the {source.name} that was passed runs on"
                f" {source.backend}"
            )
        return source
    if workers and backend in ("native", "envpool"):
        raise FastRLError(f"env_backend {backend} runs on threads, so env_workers must be 0")
    if backend == "envpool":
        return PoolSource(env, kwargs, limit, strict=settings.get("strict", False))
    if (is_of_the_zoo := is_game_id(env)) and backend in ("auto", "pettingzoo"):
        make = partial(make_game, env, kwargs)
        return GameSource(make(), make, env, limit)
    if is_of_the_zoo or backend == "pettingzoo":
        owner = "PettingZoo" if is_of_the_zoo else "Gymnasium"
        raise FastRLError(f"env_backend {backend} cannot run {env}, which is {owner}'s")
    if backend == "gymnasium":
        return GymnasiumSource(env, kwargs, limit, reason="as asked")
    if workers:
        return GymnasiumSource(env, kwargs, limit, reason="env_workers asks for processes")

    spec = find_spec(env)
    try:
        task = find_task(spec, kwargs, limit)
    except NoNativeVersion as error:
        if backend == "native":
            raise FastRLError(f"the native backend cannot be used: {error}") from None
        return GymnasiumSource(env, kwargs, limit, reason=str(error))
    if backend == "auto" and not is_verified(spec):
        reason = f"the native {spec.id} is not known to equal the registered one"
        return GymnasiumSource(env, kwargs, limit, reason=reason)
    return NativeSource(env, kwargs, limit, task)
