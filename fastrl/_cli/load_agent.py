"""Loads the agent that a command's `RUN_OR_FILE` argument names, together with its environment."""

import shlex
from pathlib import Path
from typing import Any

from fastrl._cli.commands import EpisodeSettings
from fastrl._cli.env_modules import (
    allow_local_modules,
    allow_stored_module,
    import_given_wrappers,
    import_stored_wrappers,
    modules_to_import,
    wrapper_flag,
)
from fastrl._config.fields import WRAPPERS
from fastrl._config.wrappers import Wrappers
from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._envs.registry import is_known, is_pettingzoo_id, resolve
from fastrl._envs.wrappers import find_wrappers
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training.agent import Agent
from fastrl._training.checkpoint.load import (
    from_sb3_model,
    from_snapshot,
    is_sb3_model,
    read_saved,
    reading,
    recorded_settings,
    without_module,
)
from fastrl._training.runs.run_dir import CONFIG, find_checkpoint, read_run_config
from fastrl._utils.errors import FastRLError


def recorded_env(source: Path, env_id: Any, comm: Communicator = SINGLE_PROCESS) -> str:
    """The environment id to use for a stored agent, without importing a module that is not trusted.

    A run's `config.toml` may name a module to import, like any config file. A checkpoint on its own
    may not, so the `module:` prefix is dropped from its id.
    """
    if env_id is None:
        raise FastRLError(f"{source} names no environment id: pass --env")
    source = source.expanduser()
    module, _, plain = str(env_id).rpartition(":")
    if not module:
        return plain
    if comm.from_root(lambda: source.is_dir() and read_run_config(source).get("env") == env_id):
        return allow_stored_module(env_id, source / CONFIG, source)
    if not is_known(plain):
        raise FastRLError(
            f"{source} was trained on {env_id}, and fastrl never imports a module that a"
            f" checkpoint names: if you trust the module, pass --env {shlex.quote(env_id)}"
        )
    return plain


def recorded_wrappers(
    source: Path, wrappers: Wrappers, comm: Communicator = SINGLE_PROCESS
) -> Wrappers:
    """A stored agent's wrappers. As with its id, only a run's `config.toml` may cause an import."""
    if any(spec.name is None for spec in wrappers):
        raise FastRLError(
            f"{source} was trained with a Python function or objects in env_wrapper, which no file"
            " can hold: name a wrapper class with --env-wrapper, or use fastrl.load"
        )
    if not wrappers:
        return ()
    source = source.expanduser()
    config = comm.from_root(lambda: read_run_config(source) if (source / CONFIG).is_file() else {})
    named = {spec.name for spec in WRAPPERS.parse("env_wrapper", config.get("env_wrapper"))}
    if all(spec.name in named for spec in wrappers):
        return import_stored_wrappers(wrappers, source / CONFIG, source)
    if modules := modules_to_import(wrappers):
        raise FastRLError(
            f"{source} was trained with a wrapper from {modules[0]}, and fastrl never imports a"
            f" module that a checkpoint names: if you trust it, pass {wrapper_flag(wrappers)}"
        )
    return find_wrappers(wrappers)


def load_with_env(source: Path, settings: EpisodeSettings) -> Agent:
    file = find_checkpoint(source, settings.checkpoint)
    snapshot = None if is_sb3_model(file) else read_saved(file)
    stored_id, stored = None, {}  # Stable-Baselines3 records nothing about the environment.
    if snapshot is not None:
        with reading(file):
            stored_id, stored = snapshot.record["env"], recorded_settings(snapshot.record)
    # The wrappers come first, since importing their package may register the id.
    if settings.env_wrapper is None:
        wrappers = recorded_wrappers(source, stored.get("env_wrapper", ()))
    else:
        wrappers = import_given_wrappers(settings.env_wrapper)
    env_id = allow_local_modules(settings.env) if settings.env else recorded_env(source, stored_id)
    changes: dict[str, Any] = {"env_wrapper": wrappers}
    if settings.max_episode_steps is not None:
        changes["max_episode_steps"] = settings.max_episode_steps
    same_env = without_module(env_id) == without_module(stored_id)
    changes["env_kwargs"] = (stored.get("env_kwargs", {}) if same_env else {}) | settings.env_kwargs
    # These commands do not train, and they play in Gymnasium's or PettingZoo's version of the
    # environment. So only that version has to accept the settings, whichever backend trained.
    if stored.get("env_backend") != "envpool" or wrappers:
        env_id = resolve(env_id, {})
        changes["env_backend"] = "pettingzoo" if is_pettingzoo_id(env_id) else "gymnasium"
    if snapshot is None:
        return from_sb3_model(file, env_id, CustomModules(), changes, settings.vec_normalize)
    return from_snapshot(file, snapshot, env_id, CustomModules(), changes, settings.vec_normalize)
