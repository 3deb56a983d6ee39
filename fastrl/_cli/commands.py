"""The settings of the commands that read runs. Apart, so that their help needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastrl._cli.flags import Operand, read_flags
from fastrl._config.fields import (
    BOOLEAN,
    COUNT,
    KEYWORDS,
    NATURAL,
    FieldType,
    choice,
    optional,
    parse_settings,
    setting,
    text,
)


def _to_checkpoint(value: str) -> str | int:
    name = value.strip().lower()
    return name if name in ("last", "best") else int(NATURAL.convert(name.removeprefix("step_")))


_CHECKPOINT = FieldType("{last,best,STEPS}", "last, best or a snapshot's timesteps", _to_checkpoint)
_NAMES = replace(text("NAME [NAME ...]"), takes_many_words=True)


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    checkpoint: str | int | None = setting(
        None, optional(_CHECKPOINT), "Which of a run's checkpoints; none takes the last."
    )


@dataclass(frozen=True, kw_only=True)
class StoredAgent(StoredFile):
    env: str | None = setting(None, optional(text("ID")), "An environment other than its own.")
    env_kwargs: dict[str, Any] = setting({}, KEYWORDS, "Keyword arguments to add or to change.")
    max_episode_steps: int | None = setting(
        None, optional(COUNT), "Truncate episodes at this length."
    )
    deterministic: bool = setting(True, BOOLEAN, "Take the likeliest actions, or else sample them.")
    seed: int = setting(0, NATURAL, "Decides the episodes and the samples.")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(StoredAgent):
    episodes: int = setting(100, COUNT, "How many to play.")
    n_envs: int = setting(8, COUNT, "How many to play side by side.")
    json: bool = setting(False, BOOLEAN, "Print one JSON object, with every episode's return.")


@dataclass(frozen=True, kw_only=True)
class PlaySettings(StoredAgent):
    episodes: int = setting(1, COUNT, "How many to play.")
    video: str | None = setting(
        None, optional(text("FILE")), "A .gif or .mp4 to write; none opens a window."
    )


@dataclass(frozen=True, kw_only=True)
class PlotSettings:
    output: str = setting("curves.png", text("FILE"), "A .png, .svg or .pdf.", letter="o")
    x: str = setting("timesteps", choice("timesteps", "steps", "seconds"), "The horizontal axis.")
    y: str = setting("episode_return", _NAMES, "Metrics of metrics.jsonl, a panel each.")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(StoredFile):
    output: str | None = setting(None, text("FILE"), "The file to write. Required.", letter="o")
    format: str | None = setting(
        None, optional(choice("onnx", "npz", "mat")), "None goes by the file's suffix."
    )


class Command(NamedTuple):
    description: str
    settings: type[Any]
    operand: Operand

    def read(self, name: str, arguments: Sequence[str]) -> tuple[Any, Any]:
        """The operand and the settings."""
        given, operand = read_flags(
            arguments, name, self.description, [self.settings], self.operand
        )
        return operand, self.settings(**parse_settings(given, self.settings))


_SOURCE = Operand("RUN_OR_FILE", "A run folder or a checkpoint.")
COMMANDS = {
    "eval": Command("Score an agent on whole episodes.", EvalSettings, _SOURCE),
    "play": Command("Watch an agent in a window, or film it.", PlaySettings, _SOURCE),
    "plot": Command(
        "Draw learning curves. Runs that differ only in their seeds become one line and a band.",
        PlotSettings,
        Operand("RUN [RUN ...]", "Run folders, or folders of them.", many=True),
    ),
    "export": Command(
        "Write the policy as ONNX, or the weights, settings and logs for NumPy or MATLAB.",
        ExportSettings,
        _SOURCE,
    ),
}
