"""What `fastrl train` is asked for, from its flags and its config file."""

import dataclasses
import io
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from fastrl._cli.flags import read_flags
from fastrl._config import rl_zoo
from fastrl._config.fields import names_of, parse_settings, setting, text
from fastrl._config.files import plain_names, read_table
from fastrl._config.registry import ALGORITHM_SETTINGS, ANY_ALGORITHM
from fastrl._config.retired_ids import names_for
from fastrl._config.run import RunSettings, TaskSettings
from fastrl._distributed.base import Communicator, require_agreement
from fastrl._utils.errors import FastRLError

_DESCRIPTION = """Train an agent and write a run folder.

A flag overrides the config file, which overrides the environment's preset, which overrides the
defaults below. A COEF is a number, or a linear schedule: lin_START (to 0) or lin_START_END.
Brackets name the algorithms that have a setting, unless all do."""
# These decide which files rank 0 reads for the others.
_SOURCES = ("config", "resume", "init_from", "env", "algo")
_SCHEMAS = (TaskSettings, RunSettings, ANY_ALGORITHM)


@dataclasses.dataclass
class _ConfigFlag:
    config: str | None = setting(
        None, text("FILE"), "These settings in TOML, YAML or JSON, or one of the RL Zoo's files."
    )


class Request(NamedTuple):
    """Only what was given."""

    task: dict[str, Any]
    run: dict[str, Any]
    agent: dict[str, Any]


def _algorithm_of(values: dict[str, Any]) -> str | None:
    """None if it is that of a stored run."""
    if "algo" not in values and (values.get("resume") or values.get("init_from")):
        return None
    return str(
        parse_settings({"algo": values.get("algo", TaskSettings.algo)}, TaskSettings)["algo"]
    )


def read_settings_file(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Checked, but as the file has them. The flags' env picks the entry of a file keyed by id."""
    table, env = read_table(path), flags.get("env")
    _algorithm_of(flags)  # A wrong flag is not the file's fault.
    try:
        if is_keyed := rl_zoo.is_keyed_by_env(table):
            if env is None and len(table) > 1:
                raise FastRLError("its entries are keyed by environment, so pass --env")
            env = env or str(next(iter(table)))
            table = dict(rl_zoo.pick_entry(table, names_for(env)))
        table = plain_names(table)
        algo = _algorithm_of(table | flags)
        schemas = (TaskSettings, RunSettings, ALGORITHM_SETTINGS[algo] if algo else ANY_ALGORITHM)
        values = rl_zoo.translate(
            table, [name for schema in schemas for name in names_of(schema)], algo
        )
        parse_settings(values, *schemas)
    except FastRLError as error:
        raise FastRLError(f"{path}: {error}") from None
    return {**rl_zoo.defaults(algo), "env": env, **values} if is_keyed else values


def split_settings(values: dict[str, Any]) -> Request:
    task, run = (
        parse_settings({n: values[n] for n in names_of(schema) if n in values}, schema)
        for schema in (TaskSettings, RunSettings)
    )
    rest = {name: value for name, value in values.items() if name not in task | run}
    return Request(task, run, parse_settings(rest, ANY_ALGORITHM))


def _read_flags_once(arguments: Sequence[str], comm: Communicator) -> dict[str, Any]:
    """tyro prints help and errors itself, which every rank would do."""
    schemas = (TaskSettings, _ConfigFlag, *_SCHEMAS[1:])
    errors = io.StringIO()
    with ExitStack() as stack:
        if comm.size > 1:
            stack.enter_context(redirect_stderr(errors))
        if comm.rank:
            stack.enter_context(redirect_stdout(io.StringIO()))
        try:
            return read_flags(arguments, "train", _DESCRIPTION, schemas)[0]
        except SystemExit as ending:
            if ending.code and comm.size > 1:
                raise FastRLError(f"the flags cannot be read:\n{errors.getvalue()}") from None
            raise


def read_train_flags(arguments: Sequence[str], comm: Communicator) -> Request:
    values = _read_flags_once(arguments, comm)
    require_agreement(comm, {name: values[name] for name in _SOURCES if name in values})
    if "config" in values:
        path = Path(values.pop("config")).expanduser()
        values = comm.from_root(lambda: read_settings_file(path, values)) | values
    request = split_settings(values)
    if not ("env" in request.task or request.run.get("resume") or request.run.get("init_from")):
        raise FastRLError("train needs an environment: pass --env, such as --env CartPole-v1")
    return request
