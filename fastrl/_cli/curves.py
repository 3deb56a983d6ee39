"""From run folders to the lines of a plot."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastrl._errors import FastRLError
from fastrl._run_files import CONFIG, SUMMARY, read_metrics, read_run_config
from fastrl._settings.agent import MACHINE_SETTINGS
from fastrl._settings.run import RunSettings
from fastrl._settings.schema import names_of
from fastrl._spaces import Array

# Runs that differ only in these are the same experiment.
_INCIDENTAL = {"seed", "preset", *MACHINE_SETTINGS, *names_of(RunSettings)} - {"init_from"}
_POINTS = 400


class Group(NamedTuple):
    env: str
    label: str
    runs: list[list[dict[str, Any]]]
    """Each one's reports."""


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
    """Each group is labelled by what tells it from its algorithm's others on its environment."""
    by_env: dict[str, list[tuple[Path, dict[str, str]]]] = defaultdict(list)
    for run in runs:
        config = {n: str(v) for n, v in read_run_config(run).items() if n not in _INCIDENTAL}
        config.pop("workers", None)  # Under mpirun, only the summary knows them.
        with suppress(OSError, ValueError, LookupError, TypeError):
            config["workers"] = str(json.loads((run / SUMMARY).read_text())["workers"])
        by_env[config.pop("env", "")].append((run, config))
    groups = []
    for env, members in by_env.items():
        by_label = defaultdict(list)
        for run, config in members:
            alike = [other for _, other in members if other.get("algo") == config.get("algo")]
            # A setting that an older release did not record cannot tell runs apart.
            names = [n for n in alike[0] if len({other[n] for other in alike if n in other}) > 1]
            differences = [f"{n}={config.get(n, '?')}" for n in names]
            by_label[", ".join([config.get("algo", "?"), *differences])].append(read_metrics(run))
        groups += [Group(env, label, reports) for label, reports in by_label.items()]
    return groups


def curve(group: Group, x: str, y: str) -> Curve | None:
    """The mean and the range over its runs. A run that has ended counts no further."""
    lines = []
    for reports in group.runs:
        points = [(r[x], r[y]) for r in reports if r.get(x) is not None and r.get(y) is not None]
        lines += [np.array(points, float).T] if points else []
    if not lines:
        return None
    grid = np.unique(np.concatenate([line[0] for line in lines]))
    if len(lines) > 1 and len(grid) > _POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, _POINTS).round().astype(int)]
    values = np.array([np.interp(grid, xs, ys, left=np.nan, right=np.nan) for xs, ys in lines])
    return Curve(grid, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))
