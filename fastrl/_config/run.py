"""The settings of a run, as opposed to those of its agent."""

from dataclasses import dataclass

from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    FINITE,
    NATURAL,
    choice,
    integer,
    number,
    optional,
    setting,
    text,
)
from fastrl._config.registry import ALGORITHM_SETTINGS


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    algo: str = setting("ppo", choice(*ALGORITHM_SETTINGS), "The algorithm.")
    env: str | None = setting(None, text("ID"), "A Gymnasium id, or module:Id. Required.")
    workers: int | None = setting(
        None, optional(integer(1, 4096)), "Start this many MPI ranks, as mpirun -n would."
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    run_dir: str | None = setting(
        None, optional(text("DIR")), "A new or empty folder for the run; none makes one in runs/."
    )
    resume: str | None = setting(
        None, optional(text("RUN")), "Go on with this run from its last checkpoint."
    )
    init_from: str | None = setting(
        None, optional(text("RUN_OR_FILE")), "Start a new run from these weights and normalisers."
    )
    stop_at_return: float | None = setting(
        None, optional(FINITE), "Stop at this mean return: of evaluations if any, or of training."
    )
    eval_episodes: int = setting(100, NATURAL, "Episodes of the closing evaluation; 0 skips it.")
    eval_freq: int | None = setting(None, optional(COUNT), "Evaluate every this many timesteps.")
    periodic_eval_episodes: int = setting(20, COUNT, "Episodes of each of those evaluations.")
    save_seconds: float = setting(30.0, number(0), "Write the last checkpoint this often.")
    save_freq: int | None = setting(
        None, optional(COUNT), "Timesteps between snapshots; none takes a fifth of the run."
    )
    keep_snapshots: int = setting(5, NATURAL, "How many of the latest snapshots to keep.")
    csv: bool = setting(True, BOOLEAN, "Also log to progress.csv.")
    tensorboard: bool = setting(False, BOOLEAN, "Also log to the run's tensorboard folder.")
    quiet: bool = setting(False, BOOLEAN, "Print warnings and errors only.")

    @property
    def score(self) -> str:
        """The metric that the best checkpoint and stop_at_return go by."""
        return "episode_return" if self.eval_freq is None else "eval_return_mean"
