"""`fastrl plot`."""

import io
import json
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastrl._cli.commands import PlotSettings
from fastrl._config.base import MACHINE_SETTINGS
from fastrl._config.fields import names_of
from fastrl._config.run import RunSettings
from fastrl._envs.spaces import Array
from fastrl._training.runs.run_dir import CONFIG, SUMMARY, read_metrics, read_run_config
from fastrl._utils.errors import FastRLError, log, suggest
from fastrl._utils.files import write_atomically
from fastrl._utils.optional import import_extra
from fastrl._utils.text import printable

# Runs that differ only in these are the same experiment.
_IGNORED_SETTINGS = {"seed", "preset", *MACHINE_SETTINGS, *names_of(RunSettings)} - {"init_from"}
_MAX_POINTS = 400


class Group(NamedTuple):
    """Runs of the same experiment, which are drawn as one curve."""

    env: str
    label: str
    runs: list[list[dict[str, Any]]]
    """For each run, the lines of its `metrics.jsonl`."""


class Curve(NamedTuple):
    x: Array
    mean: Array
    low: Array
    high: Array


def find_runs(paths: Sequence[str]) -> list[Path]:
    runs: dict[Path, Path] = {}
    for path in (Path(text).expanduser() for text in paths):
        inside = [] if (path / CONFIG).exists() else sorted(path.glob(f"*/{CONFIG}"))
        for run in [config.parent for config in inside] or [path]:
            runs.setdefault(run.resolve(), run)
    if not runs:
        raise FastRLError("plot needs a run folder")
    return list(runs.values())


def group_runs(runs: Sequence[Path]) -> list[Group]:
    """Groups the runs that have the same settings.

    A group's label shows the settings in which it differs from the other groups that have the same
    algorithm and environment.
    """
    by_env: dict[str, list[tuple[Path, dict[str, str]]]] = defaultdict(list)
    for run in runs:
        config = {n: str(v) for n, v in read_run_config(run).items() if n not in _IGNORED_SETTINGS}
        config.pop("workers", None)  # Under mpirun, only the summary has the number of ranks.
        with suppress(OSError, ValueError, LookupError, TypeError):
            config["workers"] = str(json.loads((run / SUMMARY).read_text())["workers"])
        by_env[config.pop("env", "")].append((run, config))
    groups = []
    for env, members in by_env.items():
        by_label = defaultdict(list)
        for run, config in members:
            same_algo = [other for _, other in members if other.get("algo") == config.get("algo")]
            # A setting that an older release did not record cannot tell runs apart.
            names = [
                n for n in same_algo[0] if len({other[n] for other in same_algo if n in other}) > 1
            ]
            differences = [f"{n}={config.get(n, '?')}" for n in names]
            by_label[", ".join([config.get("algo", "?"), *differences])].append(read_metrics(run))
        groups += [Group(env, label, rows) for label, rows in by_label.items()]
    return groups


def curve(group: Group, x: str, y: str) -> Curve | None:
    """The mean and the range of metric `y` over a group's runs, each counted until it ends."""
    lines = []
    for rows in group.runs:
        points = [(r[x], r[y]) for r in rows if r.get(x) is not None and r.get(y) is not None]
        if points:
            lines.append(np.array(points, float).T)
    if not lines:
        return None
    grid = np.unique(np.concatenate([line[0] for line in lines]))
    if len(lines) > 1 and len(grid) > _MAX_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MAX_POINTS).round().astype(int)]
    values = np.array([np.interp(grid, xs, ys, left=np.nan, right=np.nan) for xs, ys in lines])
    return Curve(grid, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))


_PANEL_INCHES = (6.4, 4.2)
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")


def _draw(axes: Any, groups: list[Group], x: str, y: str) -> None:
    labels = []
    for index, group in enumerate(groups):
        if (line := curve(group, x, y)) is None:
            log.warning("%s on %s has no %s to draw", group.label, group.env, y)
            continue
        colour, count = f"C{index % _COLOURS}", len(group.runs)
        label = f"{group.label} (mean and range of {count} runs)" if count > 1 else group.label
        labels.append(textwrap.fill(printable(label), 70))
        axes.plot(
            line.x,
            line.mean,
            color=colour,
            linestyle=_DASHES[index // _COLOURS % len(_DASHES)],
            marker="o" if len(line.x) < 15 else None,
        )
        if count > 1:
            axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.2, linewidth=0)
    # Matplotlib would otherwise read the text between two dollar signs as a formula.
    axes.set_title(printable(groups[0].env), parse_math=False)
    axes.set_xlabel("seconds of training" if x == "seconds" else "timesteps")
    axes.set_ylabel(printable(y).replace("_", " "), parse_math=False)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        # The labels are filled in afterwards, since a legend skips any that starts with "_".
        legend = axes.legend(axes.lines, [""] * len(labels), fontsize="small", frameon=False)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)


def run(paths: list[str], settings: PlotSettings) -> None:
    output = Path(settings.output).expanduser()
    if (suffix := output.suffix.lower()) not in (".png", ".svg", ".pdf"):
        raise FastRLError(f"a plot must end in .png, .svg or .pdf, and {output} does not")
    groups, metrics = group_runs(find_runs(paths)), settings.y.split()
    rows = [row for group in groups for run in group.runs for row in run]
    for metric in metrics:
        if all(row.get(metric) is None for row in rows):
            known = {name for row in rows for name in row} - {metric}
            raise FastRLError(f"no run has a value for {metric}{suggest(metric, known)}")
    figures = import_extra("matplotlib.figure", "matplotlib", "plot", "plot")
    ticker = import_extra("matplotlib.ticker", "matplotlib", "plot", "plot")

    x = "seconds" if settings.x == "seconds" else "timesteps"
    panels = [(env, y) for env in dict.fromkeys(group.env for group in groups) for y in metrics]
    columns = len(metrics) if 1 < len(metrics) <= 3 else min(len(panels), 2)
    panel_rows = math.ceil(len(panels) / columns)
    size = (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * panel_rows)
    figure = figures.Figure(size, dpi=130, layout="constrained")
    for place, (env, y) in enumerate(panels, 1):
        axes = figure.add_subplot(panel_rows, columns, place)
        _draw(axes, [group for group in groups if group.env == env], x, y)
        if x == "timesteps":
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    content = io.BytesIO()
    figure.savefig(content, format=suffix[1:])
    write_atomically(output, content.getvalue())
    print(f"wrote {output}")
