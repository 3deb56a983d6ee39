"""Loads the agent that a command's `RUN_OR_FILE` argument names, together with its environment."""

import shlex
from pathlib import Path
from typing import Any

from fastrl._cli.commands import EpisodeSettings
from fastrl._cli.env_modules import allow_local_modules, allow_stored_module
from fastrl._distributed.base import SINGLE_PROCESS, Communicator
from fastrl._envs.registry import is_known, is_pettingzoo_id, resolve
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training.agent import Agent
from fastrl._training.checkpoint.format import read_checkpoint
from fastrl._training.checkpoint.load import (
    from_snapshot,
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


def load_with_env(source: Path, settings: EpisodeSettings) -> Agent:
    file = find_checkpoint(source, settings.checkpoint)
    snapshot = read_checkpoint(file)
    with reading(file):
        stored_id, stored = snapshot.record["env"], recorded_settings(snapshot.record)
    env_id = allow_local_modules(settings.env) if settings.env else recorded_env(source, stored_id)
    changes: dict[str, Any] = {}
    if settings.max_episode_steps is not None:
        changes["max_episode_steps"] = settings.max_episode_steps
    same_env = without_module(env_id) == without_module(stored_id)
    changes["env_kwargs"] = (stored.get("env_kwargs", {}) if same_env else {}) | settings.env_kwargs
    # These commands do not train, and they play in Gymnasium's or PettingZoo's version of the
    # environment. So only that version has to accept the settings, whichever backend trained.
    if stored.get("env_backend") != "envpool":
        env_id = resolve(env_id, {})
        changes["env_backend"] = "pettingzoo" if is_pettingzoo_id(env_id) else "gymnasium"
    return from_snapshot(file, snapshot, env_id, CustomModules(), changes)
