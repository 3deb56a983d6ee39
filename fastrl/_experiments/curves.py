"""Learning curves of groups of runs, and `fastrl.plot`."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastrl._config.analysis import PlotSettings
from fastrl._config.fields import parse_settings, text
from fastrl._experiments.results import Group, RunResult, find_runs, group_runs
from fastrl._experiments.statistics import Scores, bootstrap_interval, interquartile_mean, mean
from fastrl._utils.errors import FastRLError, log, suggest
from fastrl._utils.optional import import_extra
from fastrl._utils.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_POINTS = 400
_RESAMPLES = 1000
_STATISTICS = {"mean": mean, "iqm": interquartile_mean}
_PANEL_INCHES = (6.4, 4.2)
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")


class Curve(NamedTuple):
    x: Scores
    centre: Scores
    low: Scores
    high: Scores
    runs: int


def curve(runs: Sequence[RunResult], x: str, y: str, statistic: str, band: str) -> Curve | None:
    """A statistic of the metric `y` over the runs, each counted until it ends, and its band."""
    lines = [line for run in runs if (line := run.series(x, y)).size]
    if not lines:
        return None
    grid = np.unique(np.concatenate([line[0] for line in lines]))
    if len(lines) == 1:
        return Curve(lines[0][0], lines[0][1], lines[0][1], lines[0][1], 1)
    if len(grid) > _MAX_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _MAX_POINTS).round().astype(int)]
    values = np.array([np.interp(grid, xs, ys, left=np.nan, right=np.nan) for xs, ys in lines])
    function, points = _STATISTICS[statistic], []
    for column in values.T:
        scores = column[~np.isnan(column)]
        ends = bootstrap_interval(function, scores, resamples=_RESAMPLES) if band == "ci" else None
        points.append((float(function(scores)), *(ends or (scores.min(), scores.max()))))
    centre, low, high = np.array(points).T
    return Curve(grid, centre, low, high, len(lines))


def draw_curve(axes: Any, line: Curve, colour: str, dashes: str = "-") -> Any:
    """Returns the line's handle for a legend."""
    marker = "o" if len(line.x) < 15 else None
    (handle,) = axes.plot(line.x, line.centre, color=colour, linestyle=dashes, marker=marker)
    if line.runs > 1:
        axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.2, linewidth=0)
    return handle


def _without_failures(group: Group) -> Group:
    """A diverged run's last values would set the scale. Runs that have all failed are drawn."""
    failed = [str(run.path) for run in group.runs if run.has_failed]
    if len(failed) in (0, len(group.runs)):
        return group
    log.warning("the plot leaves out %s, which ended with an error", ", ".join(failed))
    return group._replace(runs=[run for run in group.runs if not run.has_failed])


def _draw_panel(axes: Any, groups: list[Group], y: str, settings: PlotSettings) -> None:
    from fastrl._experiments.figure import add_legend, label_training_axis

    x = "seconds" if settings.x == "seconds" else "timesteps"
    centre = "mean" if settings.statistic == "mean" else "IQM"
    band = "95% interval" if settings.band == "ci" else "range"
    entries = []
    for index, group in enumerate(groups):
        if (line := curve(group.runs, x, y, settings.statistic, settings.band)) is None:
            log.warning("%s on %s has no %s to draw", group.label, group.env, y)
            continue
        dashes = _DASHES[index // _COLOURS % len(_DASHES)]
        handle = draw_curve(axes, line, f"C{index % _COLOURS}", dashes)
        note = f" ({centre} and {band} of {line.runs} runs)" if line.runs > 1 else ""
        entries.append((handle, group.label + note))
    axes.set_title(printable(groups[0].env))
    axes.set_ylabel(printable(y).replace("_", " "))
    label_training_axis(axes, x)
    add_legend(axes, entries, fontsize="small")


def _as_paths(runs: Any) -> list[Path]:
    is_one = isinstance(runs, str | bytes | os.PathLike) or not isinstance(runs, Iterable)
    paths = []
    for run in [runs] if is_one else runs:
        if not isinstance(run, str | os.PathLike):
            raise FastRLError(
                f"plot takes the paths of run folders, not {type(run).__name__}:"
                " fastrl.train(agent, run_dir=PATH) writes one"
            )
        paths.append(Path(text("RUN").parse("a run's path", run)).expanduser())
    if not paths:
        raise FastRLError("plot needs a run folder")
    return paths


def plot(
    runs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    output: str | os.PathLike[str] | None = None,
    *,
    x: str = "timesteps",
    y: str | Sequence[str] = "episode_return",
    statistic: str = "mean",
    band: str = "ci",
) -> "Figure":
    """Draws learning curves, as `fastrl plot` does. A notebook shows the picture.

    Runs that differ only in their seed are drawn as one curve with a band. It needs Matplotlib.

    Args:
        runs: the path of a run, of a group or of a folder that holds some, or a list of those.
        output: a `.png`, `.svg` or `.pdf` file to write.
        x: `"timesteps"` or `"seconds"`.
        y: the key of a metric, or a list of keys. Each gets its own panel.
        statistic: `"mean"`, or `"iqm"` for the interquartile mean.
        band: `"ci"` shades the statistic's 95% bootstrap confidence interval, and `"range"` shades
            from the lowest to the highest run.

    Returns:
        The Matplotlib `Figure`, which you can edit and save.
    """
    given: dict[str, Any] = {"x": x, "statistic": statistic, "band": band}
    if output is not None:
        given["output"] = output
    settings = PlotSettings(**parse_settings(given, PlotSettings))
    names = y if isinstance(y, list | tuple) and y else [y]
    metrics = [text("NAME").parse("y", name) for name in names]
    groups = [_without_failures(group) for group in group_runs(find_runs(_as_paths(runs)))]
    results = [run for group in groups for run in group.runs]
    for metric in metrics:
        if not any(run.series(metric).size for run in results):
            known = {name for run in results for name in run.metrics} - {metric}
            raise FastRLError(f"no run has a value for {metric}{suggest(metric, known)}")
    import_extra("matplotlib.figure", "matplotlib", "plot", "plot")
    from fastrl._experiments.figure import Picture, styled

    panels = [(env, m) for env in dict.fromkeys(group.env for group in groups) for m in metrics]
    columns = len(metrics) if 1 < len(metrics) <= 3 else min(len(panels), 2)
    rows = math.ceil(len(panels) / columns)
    with styled():
        size = (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows)
        figure = Picture(size, dpi=130, layout="constrained")
        for place, (env, metric) in enumerate(panels, 1):
            own = [group for group in groups if group.env == env]
            _draw_panel(figure.add_subplot(rows, columns, place), own, metric, settings)
    if output is not None:
        figure.write(Path(settings.output).expanduser())
    figure.show_in_notebook()
    return figure
