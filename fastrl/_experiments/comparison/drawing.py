"""The figure of a comparison, with a row of panels for each section. It needs Matplotlib."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from fastrl._experiments.comparison.sections import Row, Section
from fastrl._experiments.curves import curve, draw_curve
from fastrl._experiments.figure import Picture, add_legend, label_training_axis, styled
from fastrl._experiments.statistics import Interval
from fastrl._utils.text import printable

# Okabe and Ito's colours, which readers with a colour vision deficiency can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_GREY = "0.35"
_WIDTH_INCHES, _ROW_INCHES, _INCHES_PER_LINE = 9.0, 2.5, 0.32
_LABEL_COLUMNS = 22

Styles = dict[Row, tuple[str, str]]
"""Each row's colour and dashes."""


def _styles(sections: Sequence[Section]) -> Styles:
    """A method has the same colour on every environment."""
    overall = [row for s in sections if s.score_ranges is not None for row in s.rows]
    of_method = {entry: place for place, row in enumerate(overall) for entry in row.entries}
    styles = {}
    for section in sections:
        spare = iter(range(len(overall), len(overall) + len(section.rows)))
        for row in section.rows:
            place = of_method[row.entries[0]] if row.entries[0] in of_method else next(spare)
            dashes = _DASHES[place // len(_COLOURS) % len(_DASHES)]
            styles[row] = (_COLOURS[place % len(_COLOURS)], dashes)
    return styles


def _draw_curves(axes: Any, section: Section, styles: Styles) -> None:
    drawn = []
    for row in section.rows:
        if line := curve(row.entries[0].scored, "timesteps", section.metric, "iqm", "ci"):
            drawn.append((draw_curve(axes, line, *styles[row]), row.label))
    if len(section.rows) > len(_COLOURS):  # The colours of the names no longer tell them apart.
        add_legend(axes, drawn, fontsize="small", ncols=2)
    low, high = axes.get_ylim()
    if section.threshold is not None and low <= section.threshold <= high:
        axes.axhline(section.threshold, color=_GREY, linestyle=":", linewidth=0.8)
    source = "training" if section.metric == "episode_return" else "evaluation"
    axes.set_ylabel(f"{source} return (IQM)")
    label_training_axis(axes, "timesteps")


def _draw_profiles(axes: Any, section: Section, styles: Styles) -> None:
    """The performance profile of Agarwal et al."""
    levels = np.unique(np.concatenate([[0, 1], *(s for row in section.rows for s in row.samples)]))
    for row in section.rows:
        shares = np.mean([(sample >= levels[:, None]).mean(1) for sample in row.samples], axis=0)
        axes.step(levels, shares, where="pre", color=styles[row][0], linestyle=styles[row][1])
    axes.set(xlabel="normalised return", ylabel="share of runs that reach it", ylim=(-0.03, 1.03))


def _draw_interval(
    axes: Any, height: float, value: float, interval: Interval | None, colour: str, marker: str
) -> None:
    if interval is not None:
        axes.hlines(height, *interval, color=colour, linewidth=2.2)
    axes.plot(value, height, marker, color=colour, markerfacecolor="white", markersize=4.5)


def _name_lines(axes: Any, labels: Sequence[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    axes.spines["left"].set_visible(False)


def _short(row: Row) -> str:
    """The title names the environment, so a label such as `ppo/CartPole-v1` need not."""
    label, env = row.label, row.entries[0].env
    if env and env in label:
        label = label.replace(env, "").strip("/_- ") or label
    return textwrap.fill(printable(label), _LABEL_COLUMNS)


def _draw_scores(axes: Any, section: Section, styles: Styles) -> None:
    labels = []
    for place, row in enumerate(section.rows):
        scores, colour, s = np.concatenate(row.samples), styles[row][0], row.statistics
        labels.append(f"{_short(row)}\n(n = {len(scores)})")
        if len(scores):
            _draw_interval(axes, place - 0.2, s["iqm"], s["iqm_ci95"], colour, "o")
            _draw_interval(axes, place, s["mean"], s["ci95"], colour, "D")
            heights = np.full(len(scores), place + 0.2)
            axes.plot(scores, heights, "|", color=colour, alpha=0.7, markersize=5)
    _name_lines(axes, labels)
    # The names have the colours of the curves, and so serve as their legend too.
    for text, row in zip(axes.get_yticklabels(), section.rows, strict=True):
        text.set_color(styles[row][0])
    axes.set_xlabel("final return" if section.score_ranges is None else "normalised return")


def _draw_pairs(axes: Any, section: Section, styles: Styles) -> None:
    pairs = section.shown_pairs
    for place, pair in enumerate(pairs):
        _draw_interval(axes, place, pair.probability, pair.interval, styles[pair.first][0], "s")
    _name_lines(axes, [f"{_short(p.first)}\n> {_short(p.second)}" for p in pairs])
    axes.axvline(0.5, color=_GREY, linestyle=":", linewidth=0.8)
    axes.set(xlabel="probability of\nimprovement", xlim=(-0.04, 1.04), xticks=(0, 0.5, 1))


def _add_key(figure: Picture) -> None:
    hollow: dict[str, Any] = {"color": _GREY, "markerfacecolor": "white", "markersize": 4.5}
    entries = [
        (Line2D([], [], marker="o", linestyle="", **hollow), "interquartile mean (IQM)"),
        (Line2D([], [], marker="D", linestyle="", **hollow), "mean"),
        (Line2D([], [], marker="|", linestyle="", color=_GREY), "one run"),
        (Line2D([], [], color=_GREY, linewidth=2.2), "bars and bands: 95% bootstrap intervals"),
    ]
    add_legend(figure, entries, loc="outside lower center", ncols=len(entries))


def draw(sections: Sequence[Section]) -> Picture:
    styles = _styles(sections)
    lines = [max(len(section.rows), len(section.shown_pairs)) for section in sections]
    heights = [max(_ROW_INCHES, 0.8 + _INCHES_PER_LINE * count) for count in lines]
    widths = [1.5, 1.1, 0.8] if any(section.pairs for section in sections) else [1.5, 1.1]
    with styled(font_size=8.5, lines_linewidth=1.4, lines_markersize=3):
        figure = Picture((_WIDTH_INCHES, sum(heights) + 0.3), dpi=300, layout="constrained")
        grid = figure.add_gridspec(
            len(sections), len(widths), width_ratios=widths, height_ratios=heights
        )
        for place, section in enumerate(sections):
            first = figure.add_subplot(grid[place, 0])
            first.set_title(printable(section.title), loc="left", fontweight="bold")
            if section.score_ranges is None:
                _draw_curves(first, section, styles)
            else:
                _draw_profiles(first, section, styles)
            _draw_scores(figure.add_subplot(grid[place, 1]), section, styles)
            if section.pairs:
                _draw_pairs(figure.add_subplot(grid[place, 2]), section, styles)
        _add_key(figure)
    return figure
