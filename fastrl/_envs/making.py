"""`fastrl.envs.make`."""

from functools import partial
from typing import Any

from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl._envs.choice import choose_source
from fastrl._envs.native_source import NativeSource
from fastrl._envs.native_vector import NativeVectorEnv
from fastrl._envs.pool import PoolVectorEnv
from fastrl._envs.registry import find_spec, make_registered, resolve
from fastrl._errors import FastRLError, log
from fastrl._machine import require_memory
from fastrl._settings.agent import ENV_BACKEND
from fastrl._settings.kinds import COUNT, integer, optional, text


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
