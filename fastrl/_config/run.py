"""The settings of a run, as opposed to those of its agent."""

from dataclasses import dataclass
from typing import Any

from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    FINITE,
    KEYWORDS,
    NATURAL,
    FieldType,
    choice,
    integer,
    number,
    optional,
    setting,
    text,
)
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._config.schedules import FUNCTION, Code
from fastrl._utils.errors import FastRLError

FEWEST_EPISODES_TO_JUDGE = 20
"""The first few episodes to finish are the shortest, so their mean return says little."""


def _to_env(value: Any) -> str | Code:
    """A file stores any Python object as it does a function, by a word that stands for it."""
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return Code(None) if value == FUNCTION else str(text("ID").convert(value))
    if not (callable(value) or hasattr(value, "step")):
        raise ValueError
    return Code(value)


_ENV = FieldType("ID", "an id, or in Python an environment or a function that makes one", _to_env)


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    algo: str = setting("ppo", choice(*ALGORITHM_SETTINGS), "The algorithm to train with.")
    env: str | None = setting(
        None,
        text("ID"),
        "The Gymnasium or PettingZoo id of the environment. `module:Id` first imports the module"
        " that registers the id. A new run requires an id.",
    )
    workers: int | None = setting(
        None, optional(integer(1, 4096)), "The number of MPI ranks to launch, as `mpirun -n` would."
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    run_dir: str | None = setting(
        None,
        optional(text("DIR")),
        "The run folder, which must be new or empty. By default, fastrl makes a new folder in"
        " `runs/`.",
    )
    resume: str | None = setting(
        None, optional(text("RUN")), "Continue the run in this folder from its last checkpoint."
    )
    init_from: str | None = setting(
        None,
        optional(text("RUN_OR_FILE")),
        "Start a new run from the weights, normalisers and settings of this run, checkpoint or"
        " Stable-Baselines3 `.zip`.",
    )
    vec_normalize: str | None = setting(
        None,
        optional(text("FILE")),
        "The file that `VecNormalize.save` wrote for the `.zip` model of `init_from`.",
    )
    stop_at_return: float | None = setting(
        None,
        optional(FINITE),
        "Stop training when the mean return reaches this value. The return is that of the"
        " periodic evaluations if `eval_freq` is set, and otherwise that of the latest training"
        " episodes.",
    )
    eval_episodes: int = setting(
        100, NATURAL, "The number of episodes in the final evaluation. `0` skips the evaluation."
    )
    eval_freq: int | None = setting(
        None,
        optional(COUNT),
        "The number of timesteps between periodic evaluations. `none` turns them off.",
    )
    periodic_eval_episodes: int = setting(
        20, COUNT, "The number of episodes in each periodic evaluation, if `eval_freq` is set."
    )
    eval_env: str | Code | None = setting(
        None,
        optional(_ENV),
        "The id of the environment for the periodic and the final evaluations. By default, they use"
        " the training environment.",
    )
    eval_env_kwargs: dict[str, Any] = setting(
        {},
        KEYWORDS,
        "The keyword arguments for making `eval_env`. Without `eval_env`, they add to or override"
        " the training environment's `env_kwargs`.",
    )
    save_seconds: float = setting(
        30.0,
        number(0),
        "The least number of seconds between two saves of the `last` checkpoint during training.",
    )
    save_freq: int | None = setting(
        None,
        optional(COUNT),
        "The number of timesteps between snapshots, which are checkpoints named by their"
        " timestep. By default, a snapshot is saved after each fifth of the run.",
    )
    keep_snapshots: int = setting(
        5, NATURAL, "The number of checkpoint snapshots to keep. The oldest are deleted first."
    )
    csv: bool = setting(
        True,
        BOOLEAN,
        "Write the metrics to `progress.csv` in the run folder, under Stable-Baselines3's tags.",
    )
    tensorboard: bool = setting(
        False,
        BOOLEAN,
        "Write the metrics as TensorBoard events to `tensorboard/` in the run folder.",
    )
    quiet: bool = setting(False, BOOLEAN, "Print only warnings and errors.")

    def __post_init__(self) -> None:
        if self.vec_normalize is not None and self.init_from is None:
            raise FastRLError("vec_normalize goes with a .zip model, so it needs init_from")

    @property
    def score(self) -> str:
        """The metric that chooses the `best` checkpoint and is compared with `stop_at_return`."""
        return "episode_return" if self.eval_freq is None else "eval_return_mean"
