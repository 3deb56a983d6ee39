"""Chooses the backend that simulates an environment, and makes it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl._config.base import ENV_BACKEND
from fastrl._config.fields import COUNT, integer, optional, text
from fastrl._envs.factory import EnvSource
from fastrl._envs.gym.envpool import PoolVectorEnv
from fastrl._envs.gym.factory import GymnasiumSource, PoolSource
from fastrl._envs.multi_agent.factory import GameSource
from fastrl._envs.multi_agent.pettingzoo import is_game
from fastrl._envs.native.factory import NativeSource
from fastrl._envs.native.gym_api import NativeVectorEnv
from fastrl._envs.native.registry import NoNativeVersion, find_task, is_verified
from fastrl._envs.registry import find_spec, is_game_id, make_game, make_registered, resolve
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.resources import require_memory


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


def make(
    id: str,
    num_envs: int = 1,
    backend: str = "auto",
    *,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    max_episode_steps: int | None = None,
    threads: int = 1,
    **kwargs: Any,
) -> VectorEnv[Any, Any, Any]:
    """`num_envs` copies of an environment.

    Args:
        backend: native, gymnasium (a `SyncVectorEnv`), envpool, or auto: native where that has the
            id and every keyword argument, and otherwise gymnasium.
        autoreset_mode: Gymnasium's NextStep, SameStep or Disabled. EnvPool has only the first.
        max_episode_steps: replaces the id's own limit.
        threads: that step the native and envpool backends.
        kwargs: the environment's own.
    """
    backend = ENV_BACKEND.parse("backend", backend)
    count, threads = COUNT.parse("num_envs", num_envs), integer(1, 1024).parse("threads", threads)
    limit = optional(COUNT).parse("max_episode_steps", max_episode_steps)
    try:
        mode = AutoresetMode(autoreset_mode)
    except ValueError:
        modes = ", ".join(known.value for known in AutoresetMode)
        raise FastRLError(
            f"autoreset_mode must be one of {modes}, not {autoreset_mode!r}"
        ) from None
    env_id = resolve(text("ID").parse("id", id), {"env_backend": backend})
    settings = {"env_backend": backend, "env_kwargs": kwargs, "max_episode_steps": limit}
    source = choose_source(env_id, settings)
    if source.backend == "pettingzoo":
        raise FastRLError(f"{env_id} has several agents, so it is no vector environment")
    log.info("%s runs on %s: %s", source.name, source.backend, source.reason)

    if isinstance(source, NativeSource):
        return NativeVectorEnv(find_spec(env_id), source.task, count, mode, threads)
    require_memory(source.bytes_needed(count, 0), f"{count:,} copies of {source.name}")
    if backend == "envpool":
        if mode is not AutoresetMode.NEXT_STEP:
            raise FastRLError(f"EnvPool resets in the next step, and has no {mode.value} mode")
        return PoolVectorEnv(env_id, kwargs, limit, count, threads)
    if threads > 1:
        log.warning("threads has no effect on Gymnasium's %s (%s)", source.name, source.reason)
    make_one = partial(make_registered, find_spec(env_id), kwargs, limit)
    return SyncVectorEnv([make_one] * count, autoreset_mode=mode)
