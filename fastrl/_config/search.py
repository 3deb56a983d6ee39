"""The settings of `fastrl tune`, as opposed to those of the agents that it trains."""

from dataclasses import dataclass

from fastrl._config.fields import BOOLEAN, COUNT, NATURAL, integer, optional, setting, text

FIRST_TRIAL_SEED = 1000
"""Trials train with the seeds from here up, which leaves the usual ones unseen."""


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    trials: int = setting(
        100, COUNT, "The number of trials, counting those that the search has already."
    )
    space: str | None = setting(
        None,
        optional(text("FILE")),
        "A TOML, YAML or JSON file with the settings to search, each a list of choices or a table"
        " with `low` and `high`. By default, the algorithm's built-in space is searched.",
    )
    config: str | None = setting(
        None,
        optional(text("FILE")),
        "A config file with settings for all trials. The space overrides those that it searches.",
    )
    run_dir: str | None = setting(
        None,
        optional(text("DIR")),
        "The folder for `best.toml` and the other results. If it holds this search, the search"
        " goes on. By default, fastrl makes a new folder in `runs/`.",
    )
    storage: str | None = setting(
        None,
        optional(text("URL_OR_FILE")),
        "Where Optuna keeps the trials: a database's URL, such as `sqlite:///search.db`, or a"
        " journal file. Several machines can share it. By default, it is a file in `run_dir`.",
    )
    study: str | None = setting(
        None,
        optional(text("NAME")),
        "The name of the search in the storage. By default, it is `ALGO_ENV`.",
    )
    seeds_per_trial: int = setting(
        3, integer(1, 1000), "The number of seeds whose mean return is a trial's score."
    )
    trial_episodes: int = setting(
        30, COUNT, "The number of episodes in each evaluation of a trial's agent."
    )
    prune: bool = setting(
        True, BOOLEAN, "Stop a trial early unless it is in the best third of the latest trials."
    )
    check_seeds: int = setting(
        5,
        integer(1, FIRST_TRIAL_SEED),
        "The number of unseen seeds with which the winning settings are trained again.",
    )
    eval_episodes: int = setting(
        100, COUNT, "The number of episodes in the evaluation of each of those runs."
    )
    seed: int = setting(0, NATURAL, "The random seed with which Optuna chooses settings.")
    workers: int | None = setting(
        None,
        optional(integer(1, 4096)),
        "The number of trials that run side by side. By default, each core runs one.",
    )
    quiet: bool = setting(False, BOOLEAN, "Print only warnings and errors.")
