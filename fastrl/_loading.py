"""From a checkpoint file back to an agent."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fastrl._agent import Agent
from fastrl._agents import AGENTS
from fastrl._checkpoint import read_checkpoint
from fastrl._envs.choice import choose_source
from fastrl._envs.registry import resolve
from fastrl._errors import FastRLError
from fastrl._nets.modules import Parts
from fastrl._run_folder import LAST_CHECKPOINT
from fastrl._settings.schema import parse_settings
from fastrl._spaces import space_from_json

# Where a checkpoint was written says nothing about where it is loaded.
_MACHINE_SETTINGS = ("device", "threads", "env_workers", "strict")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FastRLError as error:
        raise FastRLError(f"cannot load {path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError) as e:
        raise FastRLError(f"{path} has damaged metadata: {e!r}") from None


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    encoder: nn.Module | None = None,
    actor: nn.Module | None = None,
    critic: nn.Module | None = None,
    **settings: Any,
) -> Agent:
    """The agent in a checkpoint file, or in a run folder's last one.

    It imports and runs nothing that the file names, and `predict` needs no environment.

    Args:
        env: what to train on. Without it, the recorded id is made when training needs it.
        encoder, actor, critic: modules like those that the agent was built with, if any. They
            receive the stored weights.
        settings: override the stored ones.
    """
    file = Path(path) / LAST_CHECKPOINT if Path(path).is_dir() else Path(path)
    record, tensors = read_checkpoint(file)
    own = Parts(encoder, actor, critic)
    with _reading(file):
        if record["algo"] not in AGENTS:
            raise FastRLError(f"this release has no algorithm {record['algo']!r}")
        if list(own.present()) != record["own_modules"]:
            wanted = ", ".join(f"{name}=" for name in record["own_modules"]) or "no modules"
            raise FastRLError(f"a checkpoint holds weights and no code; this one needs {wanted}")
        agent_type = AGENTS[record["algo"]]
        stored = parse_settings(record["settings"], agent_type._settings_type)
        spaces = (
            space_from_json(record["observation_space"]),
            space_from_json(record["action_space"]),
        )
        recorded_id = record["env"]

    given = parse_settings(settings, agent_type._settings_type)
    values = {name: value for name, value in stored.items() if name not in _MACHINE_SETTINGS}
    env = resolve(env, values | given)
    if env is not None and env != recorded_id:
        values["env_kwargs"] = {}
        if values.get("env_backend") != "envpool" or not isinstance(env, str):
            values["env_backend"] = "auto"
    values |= given
    source = None
    if env is not None:
        source = choose_source(env, values)
        values |= source.count_setting(given.get("n_envs"))

    agent = agent_type.__new__(agent_type)
    agent._assemble(spaces, own, values)
    with _reading(file):
        agent._restore(record, tensors)
    if source is not None:
        agent._attach(source)
    return agent
