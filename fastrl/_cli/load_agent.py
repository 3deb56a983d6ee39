"""Loads the agent that a command's `RUN_OR_FILE` argument names, together with its environment."""

import os
import sys
from pathlib import Path
from typing import Any

from fastrl._cli.commands import EpisodeSettings
from fastrl._envs.registry import is_known, is_pettingzoo_id, resolve
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._training.agent import Agent
from fastrl._training.checkpoint.format import read_checkpoint
from fastrl._training.checkpoint.load import from_snapshot, reading, recorded_settings
from fastrl._training.runs.run_dir import find_checkpoint, read_run_config
from fastrl._utils.errors import FastRLError


def allow_local_modules(env_id: str) -> str:
    """Lets `module:Id` import from the working directory, as `python -m` does. Returns the id."""
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return env_id


def recorded_env(source: Path, env_id: Any) -> str:
    """The environment id to use for a stored agent, without importing a module that is not trusted.

    A run's `config.toml` may name a module to import, like any config file. A checkpoint on its own
    may not, so the `module:` prefix is dropped from its id.
    """
    if env_id is None:
        raise FastRLError(f"{source} names no environment id: pass --env")
    module, _, plain = str(env_id).rpartition(":")
    if module and source.is_dir() and read_run_config(source).get("env") == env_id:
        return str(env_id)
    if module and not is_known(plain):
        raise FastRLError(
            f"{source} was trained on {env_id}, and fastrl never imports a module that a"
            f" checkpoint names: if you trust the module, pass --env {env_id}"
        )
    return plain


def load_with_env(source: Path, settings: EpisodeSettings) -> Agent:
    file = find_checkpoint(source, settings.checkpoint)
    snapshot = read_checkpoint(file)
    with reading(file):
        stored_id, stored = snapshot.record["env"], recorded_settings(snapshot.record)
    env_id = settings.env or recorded_env(source.expanduser(), stored_id)
    changes: dict[str, Any] = {}
    if settings.max_episode_steps is not None:
        changes["max_episode_steps"] = settings.max_episode_steps
    same_env = env_id.rpartition(":")[2] == str(stored_id).rpartition(":")[2]
    changes["env_kwargs"] = (stored.get("env_kwargs", {}) if same_env else {}) | settings.env_kwargs
    # These commands do not train, and they play in Gymnasium's or PettingZoo's version of the
    # environment. So only that version has to accept the settings, whichever backend trained.
    env_id = allow_local_modules(env_id)
    if stored.get("env_backend") != "envpool":
        env_id = resolve(env_id, {})
        changes["env_backend"] = "pettingzoo" if is_pettingzoo_id(env_id) else "gymnasium"
    return from_snapshot(file, snapshot, env_id, CustomModules(), changes)
