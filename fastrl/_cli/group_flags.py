"""The settings of `fastrl train --seeds`, and how `--resume` combines them with a `group.toml`."""

from pathlib import Path
from typing import Any

from fastrl._cli.train_flags import (
    CHANGEABLE_BY_FLAGS,
    GivenSettings,
    read_settings_file,
    split_settings,
)
from fastrl._config.fields import plain_value
from fastrl._config.group import format_seeds
from fastrl._config.run import TaskSettings
from fastrl._distributed.base import Communicator
from fastrl._training.runs.run_dir import GROUP_CONFIG, is_group_folder
from fastrl._utils.errors import FastRLError

# These belong to one call, or to one machine.
_NOT_STORED = ("run_dir", "resume", "quiet", "workers")
_STARTING_POINTS = ("init_from", "vec_normalize")


def resumed_folder(given: GivenSettings) -> Path | None:
    resume = given.run.get("resume")
    return None if resume is None else Path(resume).expanduser()


def is_for_group(given: GivenSettings, comm: Communicator) -> bool:
    if (folder := resumed_folder(given)) is None:
        return given.seeds is not None
    is_group = comm.from_root(lambda: is_group_folder(folder))
    if given.seeds is not None and not is_group:
        raise FastRLError(f"{folder} has no {GROUP_CONFIG}, so it is no group to add seeds to")
    return is_group


def stored_values(given: GivenSettings) -> dict[str, Any]:
    """What `group.toml` holds: all that a member needs to start, whenever its turn comes."""
    assert given.seeds is not None
    values = {"seeds": format_seeds(given.seeds), **given.task, **given.run, **given.agent}
    return {name: plain_value(value) for name, value in values.items() if name not in _NOT_STORED}


def group_settings(given: GivenSettings, comm: Communicator) -> GivenSettings:
    """A resumed group keeps the stored settings that are not given again, and gains any seeds."""
    # The group may be resumed from another working directory.
    sources = {n: str(_absolute(given.run[n])) for n in _STARTING_POINTS if given.run.get(n)}
    given = given._replace(run=given.run | sources)
    if (folder := resumed_folder(given)) is None:
        return given
    file = folder / GROUP_CONFIG
    stored = split_settings(comm.from_root(lambda: read_settings_file(file, {})))
    if stored.seeds is None or not ("env" in stored.task or stored.run.get("init_from")):
        raise FastRLError(f"{file} must have seeds and env")
    _check_flags(folder, given, stored)
    kept = {name: value for name, value in stored.run.items() if name not in _NOT_STORED}
    merged = given._replace(
        task=stored.task | given.task,
        run=kept | given.run,
        agent=stored.agent | given.agent,
        seeds=tuple(sorted({*stored.seeds, *(given.seeds or ())})),
    )
    if "env" in stored.task and "env" not in given.task:
        merged = merged._replace(file_naming_env=file)
    if "env_wrapper" in stored.agent and "env_wrapper" not in given.agent:
        merged = merged._replace(file_naming_wrappers=file)
    if "eval_env" in stored.run and "eval_env" not in given.run:
        merged = merged._replace(file_naming_eval_env=file)
    return merged


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def _check_flags(folder: Path, given: GivenSettings, stored: GivenSettings) -> None:
    """The members that are still to train must be comparable with those that have finished."""
    if _absolute(given.run.get("run_dir") or folder) != _absolute(folder):
        raise FastRLError("resume goes on in the group's own folder, so it takes no other run_dir")
    if "seed" in given.agent:
        raise FastRLError(f"{folder} is a group: to resume one run, name its seed_N folder")
    of_group = {"algo": TaskSettings.algo} | stored.task | stored.run | stored.agent
    requested = (
        given.task | given.agent | {n: v for n, v in given.run.items() if n in _STARTING_POINTS}
    )
    for name, value in requested.items():
        if name not in (*CHANGEABLE_BY_FLAGS, "workers") and value != of_group.get(name):
            known = f"is {plain_value(of_group[name])}" if name in of_group else "was not given"
            raise FastRLError(
                f"the group's {name} {known}, and no flag can change it on resuming: start a new"
                " group"
            )
