"""The settings of `fastrl plot` and `fastrl compare`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastrl._config.fields import BOOLEAN, FINITE, FieldType, choice, optional, setting, text

EVERY_ENV = ""
"""The key of a value that was given without an environment's id."""


def _to_image_file(value: Any) -> str:
    name = str(text("FILE").convert(value))
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError
    return name


def _by_env(convert: Callable[[str], Any]) -> Callable[[str], dict[str, Any]]:
    """Reads `VALUE` or `ID=VALUE,ID=VALUE`."""

    def convert_all(value: str) -> dict[str, Any]:
        entries = [entry.rpartition("=") for entry in value.split(",")]
        values = {env.strip(): convert(own) for env, _, own in entries}
        if len(values) < len(entries):
            raise ValueError
        return values

    return convert_all


def _to_range(value: str) -> tuple[float, float]:
    low, high = map(FINITE.convert, value.split(":"))
    if low >= high:
        raise ValueError
    return low, high


def _to_labels(value: str) -> list[str]:
    return [text("LABEL").convert(label).strip() for label in value.split(",")]


_IMAGE_FILE = FieldType("FILE", "a file name, which must end in .png, .svg or .pdf", _to_image_file)
_METRICS = replace(text("NAME [NAME ...]"), takes_many_words=True)
_THRESHOLDS = FieldType(
    "RETURN|ID=RETURN,...", "a number, or ID=NUMBER for each environment", _by_env(FINITE.convert)
)
_RANGES = FieldType(
    "ID=LOW:HIGH,...", "ID=LOW:HIGH for each environment, with LOW below HIGH", _by_env(_to_range)
)
_LABELS = FieldType("LABEL,...", "names with commas between them", _to_labels)


@dataclass(frozen=True, kw_only=True)
class PlotSettings:
    output: str = setting(
        "curves.png",
        _IMAGE_FILE,
        "The image file to write, which must end in `.png`, `.svg` or `.pdf`.",
        letter="o",
    )
    x: str = setting(
        "timesteps",
        choice("timesteps", "steps", "seconds"),
        "The quantity on the horizontal axis. `steps` is another name for `timesteps`.",
    )
    y: str = setting(
        "episode_return",
        _METRICS,
        "The metrics to plot, by their keys in `metrics.jsonl`. Each metric gets its own panel.",
    )
    statistic: str = setting(
        "mean",
        choice("mean", "iqm"),
        "What the curve of several runs shows: their `mean`, or their interquartile mean (`iqm`),"
        " which leaves out the lowest and the highest quarter.",
    )
    band: str = setting(
        "ci",
        choice("ci", "range"),
        "What is shaded around the curve of several runs: its 95% bootstrap confidence interval"
        " (`ci`), or the `range` from the lowest to the highest run.",
    )


@dataclass(frozen=True, kw_only=True)
class CompareSettings:
    output: str | None = setting(
        None,
        optional(_IMAGE_FILE),
        "Also draw a figure in this file, which must end in `.png`, `.svg` or `.pdf`.",
        letter="o",
    )
    json: bool = setting(False, BOOLEAN, "Print a JSON list, with an entry for each group.")
    threshold: dict[str, float] | None = setting(
        None,
        optional(_THRESHOLDS),
        "Report the steps and the seconds that training took to reach this return. By default, it"
        " is the `reward_threshold` that Gymnasium has for the environment.",
    )
    score_range: dict[str, tuple[float, float]] | None = setting(
        None,
        optional(_RANGES),
        "The returns that count as 0 and as 1 when several environments are summarised together."
        " By default, they are the lowest and the highest final return of the compared runs.",
    )
    labels: list[str] | None = setting(
        None,
        optional(_LABELS),
        "A name for each group, in place of its folder's. Groups with the same name on different"
        " environments are summarised together.",
    )
