"""Reads the settings of `fastrl train` from its flags and its config file, and prints its help."""

import dataclasses
import io
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from fastrl._cli.flags import read_flags, with_note
from fastrl._config import rl_games, rl_zoo
from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.fields import fields_of, names_of, parse_settings, setting, text
from fastrl._config.file_kinds import SHARED_ENTRIES, is_keyed_by_env, is_of_rl_games, require_flat
from fastrl._config.files import normalize_keys, read_table, shortened
from fastrl._config.group import GroupSettings
from fastrl._config.registry import ALGORITHM_SETTINGS, ANY_ALGORITHM
from fastrl._config.retired_ids import equivalent_ids
from fastrl._config.run import RunSettings, TaskSettings
from fastrl._distributed.base import Communicator, require_agreement
from fastrl._utils.errors import FastRLError

_DESCRIPTION = """Train an agent and write a run folder.

A flag overrides the config file, which overrides the environment's preset (its tuned settings),
which overrides the defaults below. Those are the defaults of `--algo {algo}`.

A COEF is a number or a linear schedule: `lin_START` falls to 0, and `lin_START_END` goes to END."""
_COMMON_FLAGS = (
    *("algo", "env", "config", "total_timesteps", "seed", "seeds", "device", "threads"),
    *("run_dir", "resume", "init_from", "eval_episodes", "eval_freq", "tensorboard"),
    *("n_envs", "n_steps", "batch_size", "learning_rate", "gamma", "net_arch"),
)
_COMMON_HELP_ENDING = """\
These are only the common flags.
`fastrl train --algo NAME --help` lists every flag of one algorithm."""
_HELP_FLAGS = ("-h", "--help")
BUDGET = ("total_timesteps", "total_episodes")
# On resuming, flags may change only these of an agent's settings. After any other change,
# `config.toml` would no longer describe the earlier part of the run, so that takes a deliberate
# edit of the file.
CHANGEABLE_BY_FLAGS = (*BUDGET, *MACHINE_SETTINGS, "env_backend", "net_backend", "save_replay")
# These settings decide which files rank 0 reads on behalf of the other ranks.
_MUST_MATCH_ACROSS_RANKS = ("config", "resume", "init_from", "env", "algo", "seeds")


@dataclasses.dataclass
class _ConfigFlag:
    config: str | None = setting(
        None,
        text("FILE"),
        "Read settings from this TOML, YAML or JSON file, which may be one of the RL Zoo's or"
        " of rl_games.",
    )


class GivenSettings(NamedTuple):
    """The settings that the user gave, without defaults or presets, in three groups."""

    task: dict[str, Any]
    run: dict[str, Any]
    agent: dict[str, Any]
    file_naming_env: Path | None = None
    """The config file that `env` comes from, unless the command line gives it."""
    file_naming_wrappers: Path | None = None
    """The same for `env_wrapper`."""
    file_naming_eval_env: Path | None = None
    """The same for `eval_env`."""
    seeds: tuple[int, ...] | None = None
    """The seeds of a group, whose runs share all the other settings."""


def _parse_algorithm(name: Any) -> str:
    return str(parse_settings({"algo": name}, TaskSettings)["algo"])


def _algorithm_of(values: dict[str, Any]) -> str | None:
    """The algorithm's name, or `None` if a stored run or checkpoint will decide it."""
    if "algo" not in values and (values.get("resume") or values.get("init_from")):
        return None
    return _parse_algorithm(values.get("algo", TaskSettings.algo))


def read_settings_file(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Returns a config file's settings, which are checked but not yet converted.

    If the file has an entry for each environment, as the RL Zoo's do, `flags["env"]` chooses one.
    """
    table, env = read_table(path), flags.get("env")
    _algorithm_of(flags)  # Check `--algo` first, so that its error does not blame the file.
    try:
        if is_of_rl_games(table):
            table = rl_games.translate(table, flags)
        is_keyed = is_keyed_by_env(table, equivalent_ids(env) if env else [])
        # The Zoo saves the entry that an agent was trained with as an `OrderedDict`.
        is_from_zoo = is_keyed or isinstance(table, OrderedDict)
        if is_keyed:
            if env is None and (len(table) > 1 or set(table) <= set(SHARED_ENTRIES)):
                raise FastRLError("its entries are keyed by environment, so pass --env")
            env = env or str(next(iter(table)))
            table = {"env": env, **rl_zoo.pick_entry(table, equivalent_ids(env))}
        table = normalize_keys(table)
        require_flat(table)
        algo = _algorithm_of(table | flags)
        of_agent = ALGORITHM_SETTINGS[algo] if algo else ANY_ALGORITHM
        schemas = (TaskSettings, GroupSettings, RunSettings, of_agent)
        values = rl_zoo.translate(
            table, [name for schema in schemas for name in names_of(schema)], algo
        )
        parse_settings(values, *schemas)
    except FastRLError as error:
        raise FastRLError(f"{path}: {shortened(error)}") from None
    if not is_from_zoo:
        return values
    values = rl_zoo.defaults(algo, table) | values
    name = "target_update_interval"
    if algo in rl_zoo.LIKE_SAC and name in values and name not in flags:
        values[name] = rl_zoo.target_update_interval(values | flags)
    return values


def split_settings(values: dict[str, Any]) -> GivenSettings:
    task, group, run = (
        parse_settings({n: values[n] for n in names_of(schema) if n in values}, schema)
        for schema in (TaskSettings, GroupSettings, RunSettings)
    )
    rest = {name: value for name, value in values.items() if name not in task | group | run}
    return GivenSettings(task, run, parse_settings(rest, ANY_ALGORITHM), seeds=group.get("seeds"))


def _flag_fields(agent_schema: type) -> list["dataclasses.Field[Any]"]:
    schemas = (TaskSettings, _ConfigFlag, GroupSettings, RunSettings, agent_schema)
    return [field for schema in schemas for field in fields_of(schema)]


def _print_help_and_exit(arguments: Sequence[str]) -> None:
    """Prints every flag of the algorithm that `--algo` names, or else only the common flags."""
    words = [part for word in arguments if word not in _HELP_FLAGS for part in word.split("=", 1)]
    algos = [value for flag, value in pairwise(words) if flag == "--algo"]
    algo = _parse_algorithm(algos[-1]) if algos else TaskSettings.algo
    fields = _flag_fields(ALGORITHM_SETTINGS[algo])
    by_name = {field.name: field for field in fields}
    if algos:
        # Beside this algorithm's defaults, "default: ppo" would suggest that they are PPO's.
        by_name["algo"] = with_note(by_name["algo"], f"chosen: {algo}")
    else:
        by_name = {name: by_name[name] for name in _COMMON_FLAGS}
    try:
        read_flags(["--help"], "train", _DESCRIPTION.format(algo=algo), by_name.values())
    except SystemExit:  # tyro exits as soon as it has printed the help.
        if not algos:
            print(_COMMON_HELP_ENDING)
        raise


def _read_flags_once(arguments: Sequence[str], comm: Communicator) -> dict[str, Any]:
    """Reads the flags so that under MPI, tyro's help and errors appear once, not on every rank."""
    errors = io.StringIO()
    with ExitStack() as stack:
        if comm.size > 1:
            stack.enter_context(redirect_stderr(errors))
        if comm.rank:
            stack.enter_context(redirect_stdout(io.StringIO()))
        if any(word in _HELP_FLAGS for word in arguments):
            _print_help_and_exit(arguments)
        try:
            return read_flags(arguments, "train", "", _flag_fields(ANY_ALGORITHM))[0]
        except SystemExit as exit_request:
            if exit_request.code and comm.size > 1:
                raise FastRLError(f"the flags cannot be read:\n{errors.getvalue()}") from None
            raise


def _with_seed_or_seeds(given: GivenSettings, flags: set[str]) -> GivenSettings:
    """A flag for either one overrides the other in the config file."""
    if ("seed" in flags) == ("seeds" in flags):
        raise FastRLError("seed is for one run and seeds for a group, so give only one of them")
    if "seed" in flags:
        return given._replace(seeds=None)
    return given._replace(agent={n: value for n, value in given.agent.items() if n != "seed"})


def read_train_flags(arguments: Sequence[str], comm: Communicator) -> GivenSettings:
    values = _read_flags_once(arguments, comm)
    require_agreement(
        comm, {name: values[name] for name in _MUST_MATCH_ACROSS_RANKS if name in values}
    )
    path, flags = None, set(values)
    # The Zoo's name for PPO with an LSTM.
    is_recurrent = str(values.get("algo")).lower() == "ppo_lstm"
    if is_recurrent:
        values["algo"] = "ppo"
    if "config" in values:
        path = Path(values.pop("config")).expanduser()
        values = comm.from_root(lambda: read_settings_file(path, values)) | values
    given = split_settings({"rnn": "lstm"} | values if is_recurrent else values)
    if given.seeds is not None and "seed" in given.agent:
        given = _with_seed_or_seeds(given, flags)
    if "env" in given.task and "env" not in flags:
        given = given._replace(file_naming_env=path)
    if "eval_env" in given.run and "eval_env" not in flags:
        given = given._replace(file_naming_eval_env=path)
    if "env_wrapper" in given.agent and "env_wrapper" not in flags:
        given = given._replace(file_naming_wrappers=path)
    if not ("env" in given.task or given.run.get("resume") or given.run.get("init_from")):
        raise FastRLError("train needs an environment: pass --env, such as --env CartPole-v1")
    return given
