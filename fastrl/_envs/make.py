"""Chooses the backend that simulates an environment, and makes it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl._config.base import ENV_BACKEND
from fastrl._config.fields import COUNT, integer, optional, text
from fastrl._envs.factory import EnvFactory
from fastrl._envs.gym.envpool import EnvPoolVectorEnv
from fastrl._envs.gym.factory import EnvPoolFactory, GymnasiumFactory
from fastrl._envs.multi_agent.factory import PettingZooFactory
from fastrl._envs.multi_agent.pettingzoo import is_pettingzoo_env
from fastrl._envs.native.factory import NativeFactory
from fastrl._envs.native.gym_api import NativeVectorEnv
from fastrl._envs.native.registry import NoNativeVersion, find_task, is_verified
from fastrl._envs.registry import (
    find_spec,
    is_pettingzoo_id,
    make_pettingzoo_env,
    make_registered,
    resolve,
)
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.resources import require_memory


def _factory_for_object(env: Any, kwargs: Mapping[str, Any], limit: int | None) -> EnvFactory:
    if kwargs:
        raise FastRLError("env_kwargs apply only when env is an id")
    if is_pettingzoo_env(env):
        return PettingZooFactory(env, None, None, limit)
    is_function = callable(env) and not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv)
    made = [env()] if is_function else []
    if made and is_pettingzoo_env(made[0]):
        return PettingZooFactory(made[0], env, None, limit)
    return GymnasiumFactory(env, {}, limit, made=made)


def original_factory(env: Any) -> EnvFactory:
    """The factory for a resolved `env`, which never substitutes a native or EnvPool version."""
    is_gymnasium_id = isinstance(env, str) and not is_pettingzoo_id(env)
    return GymnasiumFactory(env, {}, None) if is_gymnasium_id else choose_env_factory(env, {})


def choose_env_factory(env: Any, settings: Mapping[str, Any]) -> EnvFactory:
    """Picks the backend for a resolved `env`. The agent's `settings` may omit their defaults."""
    backend, workers = settings.get("env_backend", "auto"), settings.get("env_workers", 0)
    kwargs, limit = settings.get("env_kwargs", {}), settings.get("max_episode_steps")
    if not isinstance(env, str):
        factory = _factory_for_object(env, kwargs, limit)
        if backend not in ("auto", factory.backend):
            raise FastRLError(
                f"env_backend {backend} needs an id: the {factory.name} that was passed runs on"
                f" {factory.backend}"
            )
        return factory
    if workers and backend in ("native", "envpool"):
        raise FastRLError(f"env_backend {backend} runs on threads, so env_workers must be 0")
    if backend == "envpool":
        return EnvPoolFactory(env, kwargs, limit, strict=settings.get("strict", False))
    if (is_pettingzoo := is_pettingzoo_id(env)) and backend in ("auto", "pettingzoo"):
        make = partial(make_pettingzoo_env, env, kwargs)
        return PettingZooFactory(make(), make, env, limit)
    if is_pettingzoo or backend == "pettingzoo":
        owner = "PettingZoo" if is_pettingzoo else "Gymnasium"
        raise FastRLError(f"env_backend {backend} cannot run {env}, which is {owner}'s")
    if backend == "gymnasium":
        return GymnasiumFactory(env, kwargs, limit, reason="as asked")
    if workers:
        return GymnasiumFactory(env, kwargs, limit, reason="env_workers asks for processes")

    spec = find_spec(env)
    try:
        task = find_task(spec, kwargs, limit)
    except NoNativeVersion as error:
        if backend == "native":
            raise FastRLError(f"the native backend cannot be used: {error}") from None
        return GymnasiumFactory(env, kwargs, limit, reason=str(error))
    if backend == "auto" and not is_verified(spec):
        reason = f"the native {spec.id} is not known to equal the registered one"
        return GymnasiumFactory(env, kwargs, limit, reason=reason)
    return NativeFactory(env, kwargs, limit, task)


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
    """Returns a `gymnasium.vector.VectorEnv` with `num_envs` instances of an environment.

    Args:
        id: a Gymnasium id (or `module:Id`), or the id of a native or an EnvPool environment.
        num_envs: the number of environment instances.
        backend: `"native"` gives a `NativeVectorEnv`, `"gymnasium"` a `SyncVectorEnv`, and
            `"envpool"` EnvPool's version. `"auto"` is native if the native backend supports the id
            and every keyword argument, and Gymnasium's otherwise.
        autoreset_mode: Gymnasium's `"NextStep"`, `"SameStep"` or `"Disabled"`. EnvPool supports
            only `"NextStep"`.
        max_episode_steps: replaces the time limit that is registered for the id.
        threads: the number of threads that step the native and EnvPool backends.
        kwargs: the environment's own keyword arguments.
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
    factory = choose_env_factory(env_id, settings)
    if factory.backend == "pettingzoo":
        raise FastRLError(f"{env_id} is a multi-agent environment, so it cannot be a VectorEnv")
    log.info("%s runs on %s: %s", factory.name, factory.backend, factory.reason)

    if isinstance(factory, NativeFactory):
        return NativeVectorEnv(find_spec(env_id), factory.task, count, mode, threads)
    require_memory(factory.bytes_needed(count, 0), f"{count:,} instances of {factory.name}")
    if backend == "envpool":
        if mode is not AutoresetMode.NEXT_STEP:
            raise FastRLError(f"EnvPool resets in the next step, and has no {mode.value} mode")
        return EnvPoolVectorEnv(env_id, kwargs, limit, count, threads)
    if threads > 1:
        log.warning("threads has no effect on Gymnasium's %s (%s)", factory.name, factory.reason)
    make_one = partial(make_registered, find_spec(env_id), kwargs, limit)
    return SyncVectorEnv([make_one] * count, autoreset_mode=mode)
