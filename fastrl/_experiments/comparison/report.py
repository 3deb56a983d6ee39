"""A comparison as tables of text, and as JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from fastrl._experiments.comparison.cautions import trained_steps
from fastrl._experiments.comparison.entries import Entry
from fastrl._experiments.comparison.sections import Row, Section
from fastrl._experiments.statistics import Interval
from fastrl._utils.text import printable

_NOTHING = "-"


def _aligned(table: Sequence[Sequence[str]], *, left: Sequence[int] = (0,)) -> Iterator[str]:
    """Nothing is cut to fit a terminal. The columns `left` are aligned to the left."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        padded = (
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        yield "   ".join(padded).rstrip()


def with_interval(value: float | None, interval: Interval | None, decimals: int) -> str:
    if value is None:
        return _NOTHING
    bounds = f" [{interval[0]:.{decimals}f}, {interval[1]:.{decimals}f}]" if interval else ""
    return f"{value:.{decimals}f}{bounds}"


def decimals_for(scores: Sequence[float]) -> int:
    """Enough for three significant digits of the largest score, and at least one."""
    largest = max(map(abs, scores), default=0)
    return max(2 - math.floor(math.log10(largest)), 1) if largest else 1


def _whole(value: float | None) -> str:
    return _NOTHING if value is None else f"{value:,.0f}"


def _cells(section: Section, row: Row, decimals: int) -> dict[str, str]:
    scored = sum(map(len, row.samples))
    planned = sum(len(entry.members()) for entry in row.entries)
    runs = str(scored) if scored == planned else f"{scored} of {planned}"
    if section.score_ranges is None:
        steps = _whole(trained_steps(row.entries[0]))
        cells = {"group": printable(row.label), "seeds": runs, "timesteps": steps}
        if row.entries[0].is_renamed:  # Names in the wrong order must not go unnoticed.
            cells["group"] += printable(f" ({row.entries[0].folder})")
    else:
        cells = {"method": printable(row.label), "runs": runs}
    s = row.statistics
    cells["mean [95% CI]"] = with_interval(s["mean"], s["ci95"], decimals)
    cells["IQM [95% CI]"] = with_interval(s["iqm"], s["iqm_ci95"], decimals)
    if section.threshold is not None:
        reached, steps_taken, seconds = row.reaching or (0, None, None)
        cells[f"reached {section.threshold:g}"] = f"{reached} of {scored}"
        cells["steps"] = _whole(steps_taken)
        cells["seconds"] = _NOTHING if seconds is None else f"{seconds:,.2f}"
    return cells


def _subject(section: Section) -> str:
    if section.score_ranges is not None:
        ranges = section.score_ranges.items()
        listed = ", ".join(f"{low:.4g} to {high:.4g} on {env}" for env, (low, high) in ranges)
        return f"normalised return, where 0 to 1 is {listed}"
    runs = [run for row in section.rows for run in row.entries[0].scored]
    if runs and not any(run.was_evaluated for run in runs):
        return "return of the last training episodes"
    return "return in the final evaluation"


def table_lines(section: Section) -> Iterator[str]:
    yield printable(f"{section.title}: {_subject(section)}")
    decimals = decimals_for([score for row in section.rows for s in row.samples for score in s])
    if section.score_ranges is not None:
        decimals = 2
    cells = [_cells(section, row, decimals) for row in section.rows]
    yield from _aligned([list(cells[0]), *(list(row.values()) for row in cells)])
    if section.threshold is not None:
        source = "training" if section.metric == "episode_return" else "periodic evaluation's"
        yield f"Steps and seconds are medians, until the {source} return reached the threshold."
        if section.metric == "episode_return":
            yield "That return lags behind the policy. Runs with --eval-freq go by evaluations."
    elif section.score_ranges is None:
        yield "--threshold RETURN adds the steps and the seconds that it took to reach a return."
    if section.shown_pairs:
        table = [["X", "Y", "probability that X beats Y [95% CI]", "verdict on X"]]
        for pair in section.shown_pairs:
            chance = with_interval(pair.probability, pair.interval, 2)
            labels = (printable(pair.first.label), printable(pair.second.label))
            table.append([*labels, chance, pair.verdict])
        yield ""
        yield from _aligned(table, left=(0, 1, 3))


def _improvements(section: Section, row: Row) -> dict[str, Any]:
    return {
        pair.second.label: {
            "probability": pair.probability,
            "ci95": pair.interval,
            "verdict": pair.verdict,
        }
        for pair in section.pairs_of(row)
    }


def json_entry(entry: Entry, sections: Sequence[Section]) -> dict[str, Any]:
    (section, row), *others = [(s, r) for s in sections for r in s.rows if entry in r.entries]
    reached, steps, seconds = row.reaching or (None, None, None)
    overall = None
    for of_all, method in others:
        overall = {
            "label": method.label,
            "score_ranges": of_all.score_ranges,
            **method.statistics,
            "probability_of_improvement": _improvements(of_all, method),
        }
    return {
        "label": entry.label,
        "path": str(entry.folder),
        "algo": entry.runs[0].settings.get("algo"),
        "env": entry.env or None,
        "seeds": [seed for seed, _ in entry.members()],
        "returns": [run and run.final_return for _, run in entry.members()],
        **row.statistics,
        "wall_seconds": entry.wall_seconds,
        "timesteps": trained_steps(entry),
        "failed_seeds": entry.failed_seeds,
        "unfinished_seeds": entry.unfinished_seeds,
        "threshold": section.threshold,
        "reached_threshold": reached,
        "steps_to_threshold": steps,
        "seconds_to_threshold": seconds,
        "probability_of_improvement": _improvements(section, row),
        "overall": overall,
    }
