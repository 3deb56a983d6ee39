"""Chooses the backend that simulates an environment, and makes it."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from fastrl._config.base import ENV_BACKEND
from fastrl._config.fields import COUNT, integer, optional, text
from fastrl._config.hints import USE_SB3_CLASSES
from fastrl._config.wrappers import Wrappers
from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.compiled.factory import CompiledFactory, compiled_env_factory
from fastrl._envs.compiled.gym_api import CompiledVectorEnv
from fastrl._envs.compiled.task import CompiledTask, is_compiled_class, registered_class
from fastrl._envs.factory import EnvFactory
from fastrl._envs.gym.atari import is_atari_id
from fastrl._envs.gym.atari_factory import atari_factory
from fastrl._envs.gym.envpool import EnvPoolVectorEnv
from fastrl._envs.gym.factory import EnvPoolFactory, GymnasiumFactory
from fastrl._envs.gym.simulator import is_simulator
from fastrl._envs.gym.vector_factory import VectorFactory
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
from fastrl._envs.wrappers import find_wrappers
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.resources import require_memory


def is_env_maker(env: Any) -> bool:
    """Whether it is a class or a function. An environment itself may be callable too."""
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def why_kwargs_do_not_fit(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> str | None:
    try:
        inspect.signature(function).bind(**kwargs)
    except TypeError as error:
        return str(error)
    except ValueError:  # A compiled function may have no signature, and then the call decides.
        pass
    return None


def _batch_factory(
    env: Any,
    limit: int | None,
    make_again: Callable[[], Any] | None = None,
    env_id: str | None = None,
) -> EnvFactory | None:
    """Returns None unless `env` holds a batch of instances."""
    if isinstance(env, CompiledVectorEnv) and limit is None:
        return CompiledFactory(env.task, None, fixed_count=env.num_envs)
    if not ((simulates := is_simulator(env)) or isinstance(env, VectorEnv)):
        return None
    return VectorFactory(env, limit, is_simulator=simulates, make_again=make_again, env_id=env_id)


def _factory_for_function(
    function: Callable[..., Any], kwargs: Mapping[str, Any], limit: int | None
) -> EnvFactory:
    if kwargs:
        if (problem := why_kwargs_do_not_fit(function, kwargs)) is not None:
            name = getattr(function, "__name__", "the function")
            raise FastRLError(f"env_kwargs do not fit {name}: {problem}")
        function = partial(function, **kwargs)
    made = function()
    if is_pettingzoo_env(made):
        return PettingZooFactory(made, function, None, limit)
    batch = _batch_factory(made, limit, function)
    return batch or GymnasiumFactory(function, {}, limit, made=[made])


def _factory_for_object(env: Any, kwargs: Mapping[str, Any], limit: int | None) -> EnvFactory:
    if is_env_maker(env):
        return _factory_for_function(env, kwargs, limit)
    if kwargs:
        raise FastRLError(
            "env_kwargs apply only when env is an id, a class or a function, and this"
            f" {type(env).__name__} has been made already"
        )
    if is_pettingzoo_env(env):
        return PettingZooFactory(env, None, None, limit)
    if hasattr(env, "step_wait") and hasattr(env, "env_method"):
        raise FastRLError(
            f"env is a {type(env).__name__}, and an agent takes none of Stable-Baselines3's"
            f" VecEnvs: pass an id or a function, with n_envs. {USE_SB3_CLASSES}"
        )
    return _batch_factory(env, limit) or GymnasiumFactory(env, {}, limit)


def _factory_for_gymnasium_id(
    env_id: str, kwargs: Mapping[str, Any], limit: int | None, reason: str
) -> EnvFactory:
    make = partial(make_registered, find_spec(env_id), kwargs, limit)
    made = make()
    # The limit has gone to `gymnasium.make`, which has applied it.
    batch = _batch_factory(made, None, make, env_id)
    return batch or GymnasiumFactory(env_id, kwargs, limit, reason, [made])


def _compiled_task(env: Any, kwargs: Mapping[str, Any], limit: int | None) -> CompiledTask | None:
    """Returns None unless `env` is the class of a `CompiledEnv`, or the id of one."""
    if isinstance(env, partial) and not env.args:
        env, kwargs = env.func, {**env.keywords, **kwargs}
    if is_compiled_class(env):
        return CompiledTask(env, kwargs, limit)
    spec = gymnasium.registry.get(env.rpartition(":")[2]) if isinstance(env, str) else None
    if spec is not None and (env_class := registered_class(spec)) is not None:
        return CompiledTask(env_class, kwargs, limit, spec)
    return None


def original_factory(env: Any, wrappers: Wrappers = (), *, atari: bool = False) -> EnvFactory:
    """The factory for a resolved `env`, which never substitutes a native or EnvPool version.

    With `atari`, the id of an Atari game gets the standard preprocessing.
    """
    settings: dict[str, Any] = {
        "env_wrapper": wrappers,
        "atari_preprocessing": atari and is_atari_id(env),
    }
    if is_compiled_class(env) or (isinstance(env, str) and not is_pettingzoo_id(env)):
        settings["env_backend"] = "gymnasium"
    return choose_env_factory(env, settings)


def choose_env_factory(env: Any, settings: Mapping[str, Any]) -> EnvFactory:
    """Picks the backend for a resolved `env`. The agent's `settings` may omit their defaults."""
    if isinstance(env, EnvFactory):  # `fastrl.sb3` brings its own.
        return env
    wrappers, backend = find_wrappers(settings.get("env_wrapper", ())), settings.get("env_backend")
    if wrappers and backend in ("native", "envpool", "ale"):
        raise FastRLError(
            f"env_wrapper rules out env_backend {backend}, which has no single environments to"
            " wrap: leave env_backend at auto"
        )
    if settings.get("atari_preprocessing") or backend == "ale":
        factory = atari_factory(env, settings)
    else:
        factory = _unwrapped_factory(env, settings)
    if wrappers:
        factory.wrap(wrappers)
    return factory


def _unwrapped_factory(env: Any, settings: Mapping[str, Any]) -> EnvFactory:
    backend, workers = settings.get("env_backend", "auto"), settings.get("env_workers", 0)
    kwargs, limit = settings.get("env_kwargs", {}), settings.get("max_episode_steps")
    if (compiled := _compiled_task(env, kwargs, limit)) is not None:
        return compiled_env_factory(compiled, env if isinstance(env, str) else None, settings)
    if backend == "numba" and isinstance(env, str):
        raise FastRLError(
            f"env_backend numba needs a fastrl.envs.CompiledEnv, and {env} is not one"
        )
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
        return _factory_for_gymnasium_id(env, kwargs, limit, "as asked")
    if workers:
        return _factory_for_gymnasium_id(env, kwargs, limit, "env_workers asks for processes")

    spec = find_spec(env)
    try:
        task = find_task(spec, kwargs, limit)
    except NoNativeVersion as error:
        if backend == "native":
            raise FastRLError(f"the native backend cannot be used: {error}") from None
        return _factory_for_gymnasium_id(env, kwargs, limit, str(error))
    if settings.get("env_wrapper"):
        reason = f"env_wrapper rules out the native {spec.id}, which is much faster"
        return _factory_for_gymnasium_id(env, kwargs, limit, reason)
    if backend == "auto" and not is_verified(spec):
        reason = f"the native {spec.id} is not known to equal the registered one"
        return _factory_for_gymnasium_id(env, kwargs, limit, reason)
    return NativeFactory(env, kwargs, limit, task)


def make(
    id: str | type[CompiledEnv],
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
        id: a Gymnasium id (or `module:Id`), the id of a native or an EnvPool environment, or a
            subclass of `CompiledEnv`.
        num_envs: the number of environment instances.
        backend: `"native"` gives a `NativeVectorEnv`, `"gymnasium"` a `SyncVectorEnv`, and
            `"envpool"` EnvPool's version. `"auto"` is native if the native backend supports the id
            and every keyword argument, and Gymnasium's otherwise. For a `CompiledEnv`, it is
            `"numba"`, whose batch has the methods of a `NativeVectorEnv`.
        autoreset_mode: Gymnasium's `"NextStep"`, `"SameStep"` or `"Disabled"`. EnvPool supports
            only `"NextStep"`.
        max_episode_steps: replaces the time limit that is registered for the id.
        threads: the number of threads that step the native, Numba and EnvPool backends.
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
    env_id = resolve(
        id if is_compiled_class(id) else text("ID").parse("id", id), {"env_backend": backend}
    )
    settings = {"env_backend": backend, "env_kwargs": kwargs, "max_episode_steps": limit}
    factory = choose_env_factory(env_id, settings)
    if factory.backend == "pettingzoo":
        raise FastRLError(f"{env_id} is a multi-agent environment, so it cannot be a VectorEnv")
    if isinstance(factory, VectorFactory):
        raise FastRLError(f"{env_id} is a batch already, so pass it to an agent as it is")
    log.info("%s runs on %s: %s", factory.name, factory.backend, factory.reason)

    if isinstance(factory, NativeFactory):
        return NativeVectorEnv(find_spec(env_id), factory.task, count, mode, threads)
    if isinstance(factory, CompiledFactory):
        return CompiledVectorEnv(factory.task.spec, factory.task, count, mode, threads)
    require_memory(factory.bytes_needed(count, 0), f"{count:,} instances of {factory.name}")
    if backend == "envpool":
        if mode is not AutoresetMode.NEXT_STEP:
            raise FastRLError(f"EnvPool resets in the next step, and has no {mode.value} mode")
        return EnvPoolVectorEnv(env_id, kwargs, limit, count, threads)
    if threads > 1:
        log.warning("threads has no effect on Gymnasium's %s (%s)", factory.name, factory.reason)
    if isinstance(env_id, str):
        make_one: Callable[[], Any] = partial(make_registered, find_spec(env_id), kwargs, limit)
    else:
        make_one = CompiledTask(env_id, kwargs, limit).make_interpreted
    return SyncVectorEnv([make_one] * count, autoreset_mode=mode)
