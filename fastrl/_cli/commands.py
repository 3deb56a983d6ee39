"""The settings of the commands that read runs: `eval`, `play`, `plot`, `compare` and `export`.

They are kept apart from the commands' code so that `--help` does not import torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastrl._cli.flags import Positional, read_flags
from fastrl._config.analysis import CompareSettings, PlotSettings
from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    KEYWORDS,
    NATURAL,
    WRAPPERS,
    FieldType,
    choice,
    fields_of,
    optional,
    parse_settings,
    setting,
    text,
)
from fastrl._config.wrappers import Wrappers


def _to_checkpoint(value: str) -> str | int:
    name = value.strip().lower()
    return name if name in ("last", "best") else int(NATURAL.convert(name.removeprefix("step_")))


_CHECKPOINT = FieldType("{last,best,STEPS}", "last, best or a snapshot's timesteps", _to_checkpoint)


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    checkpoint: str | int | None = setting(
        None,
        optional(_CHECKPOINT),
        "The checkpoint to open in a run folder: `last`, `best`, or a snapshot's number of"
        " timesteps. By default, `last` is opened.",
    )
    vec_normalize: str | None = setting(
        None, optional(text("FILE")), "The file that `VecNormalize.save` wrote for a `.zip` model."
    )


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings(CheckpointSettings):
    env: str | None = setting(
        None,
        optional(text("ID")),
        "The id of the environment to use. By default, the agent plays in the environment that it"
        " was trained on.",
    )
    env_kwargs: dict[str, Any] = setting(
        {},
        KEYWORDS,
        "Keyword arguments for the environment, which add to or override those used in training.",
    )
    env_wrapper: Wrappers | None = setting(
        None,
        WRAPPERS,
        "The wrappers to use in place of those used in training, which apply by default. The word"
        " `none` removes them.",
    )
    max_episode_steps: int | None = setting(
        None,
        optional(COUNT),
        "Truncate episodes after this many steps. By default, the limit used in training applies.",
    )
    deterministic: bool = setting(
        True, BOOLEAN, "Take the policy's most likely action. If this is off, actions are sampled."
    )
    seed: int = setting(0, NATURAL, "The random seed for the episodes and for sampled actions.")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(EpisodeSettings):
    episodes: int = setting(100, COUNT, "The number of episodes to evaluate on.")
    n_envs: int = setting(
        8, COUNT, "The number of environment instances that run episodes in parallel."
    )
    json: bool = setting(
        False,
        BOOLEAN,
        "Print the result as one JSON object, which includes every episode's return and length.",
    )


@dataclass(frozen=True, kw_only=True)
class PlaySettings(EpisodeSettings):
    episodes: int = setting(1, COUNT, "The number of episodes to play.")
    video: str | None = setting(
        None,
        optional(text("FILE")),
        "Record the episodes to this `.gif` or `.mp4` file. By default, they are shown in a"
        " window.",
    )


@dataclass(frozen=True, kw_only=True)
class ExportSettings(CheckpointSettings):
    output: str | None = setting(
        None, text("FILE"), "The file to write. This flag is required.", letter="o"
    )
    format: str | None = setting(
        None,
        optional(choice("onnx", "c", "npz", "mat")),
        "The format to write. By default, the suffix of the output file decides the format.",
    )


class Command(NamedTuple):
    description: str
    settings: type[Any]
    positional: Positional

    def read(self, name: str, arguments: Sequence[str]) -> tuple[Any, Any]:
        """Parses the command's arguments, and returns the positional argument and the settings."""
        given, positional = read_flags(
            arguments, name, self.description, fields_of(self.settings), self.positional
        )
        return positional, self.settings(**parse_settings(given, self.settings))


_SOURCE = Positional("RUN_OR_FILE", "A run folder, a checkpoint or a Stable-Baselines3 `.zip`.")
_RUNS = Positional(
    "GROUP_OR_RUN [GROUP_OR_RUN ...]",
    "The folders of groups or of runs, or folders that contain those.",
    many=True,
)
COMMANDS = {
    "eval": Command(
        "Evaluate a trained agent, and print its mean episode return.", EvalSettings, _SOURCE
    ),
    "play": Command(
        "Show a trained agent's episodes in a window, or record them as a video.",
        PlaySettings,
        _SOURCE,
    ),
    "plot": Command(
        "Plot learning curves. Runs that differ only in their seed are drawn as one curve of their"
        " mean, with a band for its 95% confidence interval.",
        PlotSettings,
        _RUNS,
    ),
    "compare": Command(
        "Compare groups of runs: their final returns with confidence intervals, their time to a"
        " threshold, and the probability that one beats another.",
        CompareSettings,
        _RUNS,
    ),
    "export": Command(
        "Export a policy as ONNX or C, or its weights, settings and metrics for NumPy or MATLAB.",
        ExportSettings,
        _SOURCE,
    ),
}
