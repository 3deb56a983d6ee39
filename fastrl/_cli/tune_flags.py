"""Reads the settings of `fastrl tune` from its flags, its config file and its space's file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastrl._cli.flags import read_flags, with_note
from fastrl._cli.train_flags import GivenSettings, read_settings_file, split_settings
from fastrl._config.fields import fields_of, names_of, parse_settings
from fastrl._config.registry import ANY_ALGORITHM, parse_for
from fastrl._config.run import RunSettings, TaskSettings
from fastrl._config.search import TuneSettings
from fastrl._experiments.search.space import Space, read_space
from fastrl._utils.errors import FastRLError, log

DEFAULT_TIMESTEPS = 100_000
_DESCRIPTION = """Search an algorithm's settings with Optuna, check the winner on unseen seeds, and
write its settings to `best.toml`.

Every setting of an agent is a flag here too, as `fastrl train --algo NAME --help` lists them. Such
a flag holds for all trials, and takes its setting out of the built-in space."""


class GivenSearch(NamedTuple):
    settings: TuneSettings
    trial: GivenSettings
    """The task and the agent's settings, from the flags and the config file."""
    pinned: set[str]
    """The agent's settings that flags give. Unlike those of the config file, none is searched."""
    space: Space | None
    """The space from a file."""


def _read_flags(arguments: Sequence[str]) -> dict[str, Any]:
    fields = {f.name: f for schema in (TaskSettings, TuneSettings) for f in fields_of(schema)}
    of_agents = {f.name: f for f in fields_of(ANY_ALGORITHM) if f.name not in fields}
    if "-h" in arguments or "--help" in arguments:
        note = f"default: the preset's, even with --no-preset, or else {DEFAULT_TIMESTEPS:,}"
        budget = with_note(of_agents["total_timesteps"], note)
        read_flags(
            ["--help"], "tune", _DESCRIPTION, [*fields.values(), budget, of_agents["preset"]]
        )
    return read_flags(arguments, "tune", "", (fields | of_agents).values())[0]


def _without_run_settings(stored: GivenSettings, path: Path) -> GivenSettings:
    """A run's `config.toml` is a good start for a search, but a trial is no run."""
    defaults = RunSettings()
    unused = [name for name, value in stored.run.items() if value != getattr(defaults, name)]
    unused += [name for name in ("seed", "workers") if (stored.agent | stored.task).get(name)]
    if stored.seeds is not None:
        unused.append("seeds")
    if unused:
        log.warning("a search does not use these settings of %s: %s", path, ", ".join(unused))
    task = {name: value for name, value in stored.task.items() if name != "workers"}
    return GivenSettings(task, {}, {n: v for n, v in stored.agent.items() if n != "seed"})


def read_tune_flags(arguments: Sequence[str]) -> GivenSearch:
    flags = _read_flags(arguments)
    own = {name: flags.pop(name) for name in names_of(TuneSettings) if name in flags}
    settings = TuneSettings(**parse_settings(own, TuneSettings))
    trial = split_settings(flags)
    pinned = set(trial.agent)
    if settings.config is not None:
        path = Path(settings.config).expanduser()
        trial = _without_run_settings(split_settings(read_settings_file(path, flags) | flags), path)
        if "env" in trial.task and "env" not in flags:
            trial = trial._replace(file_naming_env=path)
        if "env_wrapper" in trial.agent and "env_wrapper" not in flags:
            trial = trial._replace(file_naming_wrappers=path)
    if "env" not in trial.task:
        raise FastRLError("tune needs an environment: pass --env, such as --env Pendulum-v1")
    algo = trial.task.get("algo", TaskSettings.algo)
    trial = trial._replace(task=trial.task | {"algo": algo}, agent=parse_for(algo, trial.agent))
    if settings.space is None:
        return GivenSearch(settings, trial, pinned, None)
    space = read_space(algo, Path(settings.space).expanduser())
    if twice := [name for name in space if name in pinned]:
        raise FastRLError(f"{twice[0]} is both a flag and in {settings.space}: leave out one")
    return GivenSearch(settings, trial, pinned, space)
