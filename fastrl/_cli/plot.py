"""`fastrl plot`."""

import io
import textwrap
from pathlib import Path
from typing import Any

from fastrl._cli.commands import PlotSettings
from fastrl._cli.curves import Group, curve, find_runs, group_runs
from fastrl._errors import FastRLError, log, suggest
from fastrl._extras import import_extra
from fastrl._files import write_atomically

_PANEL_INCHES = (6.4, 4.2)
_COLOURS, _DASHES = 10, ("-", "--", ":", "-.")


def _draw(axes: Any, groups: list[Group], x: str, y: str) -> None:
    for index, group in enumerate(groups):
        if (line := curve(group, x, y)) is None:
            log.warning("%s on %s has no %s to draw", group.label, group.env, y)
            continue
        colour, count = f"C{index % _COLOURS}", len(group.runs)
        label = group.label + f" (mean and range of {count} runs)" * (count > 1)
        axes.plot(
            line.x,
            line.mean,
            color=colour,
            linestyle=_DASHES[index // _COLOURS % len(_DASHES)],
            marker="o" if len(line.x) < 15 else None,
            label=textwrap.fill(label, 70).replace("$", r"\$"),
        )
        if count > 1:
            axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.2, linewidth=0)
    axes.set(
        title=groups[0].env,
        xlabel="seconds of training" if x == "seconds" else "timesteps",
        ylabel=y.replace("_", " "),
    )
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.lines:
        axes.legend(fontsize="small", frameon=False)


def run(paths: list[str], settings: PlotSettings) -> None:
    output = Path(settings.output).expanduser()
    if (suffix := output.suffix.lower()) not in (".png", ".svg", ".pdf"):
        raise FastRLError(f"a plot must end in .png, .svg or .pdf, unlike {output}")
    groups, metrics = group_runs(find_runs(paths)), settings.y.split()
    reports = [report for group in groups for run in group.runs for report in run]
    for metric in metrics:
        if all(report.get(metric) is None for report in reports):
            known = {name for report in reports for name in report} - {metric}
            raise FastRLError(f"no run has a value for {metric}{suggest(metric, known)}")
    figures = import_extra("matplotlib.figure", "matplotlib", "plot", "plot")
    ticker = import_extra("matplotlib.ticker", "matplotlib", "plot", "plot")

    x = "seconds" if settings.x == "seconds" else "timesteps"
    panels = [(env, y) for env in dict.fromkeys(group.env for group in groups) for y in metrics]
    columns = len(metrics) if 1 < len(metrics) <= 3 else min(len(panels), 2)
    rows = -(-len(panels) // columns)
    size = (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows)
    figure = figures.Figure(size, dpi=130, layout="constrained")
    for place, (env, y) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        _draw(axes, [group for group in groups if group.env == env], x, y)
        if x == "timesteps":
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    content = io.BytesIO()
    figure.savefig(content, format=suffix[1:])
    write_atomically(output, content.getvalue())
    print(f"wrote {output}")
