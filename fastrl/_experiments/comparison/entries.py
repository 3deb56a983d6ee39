"""Turns the folders that are to be compared into entries: one for each group, or for a lone run."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastrl._experiments.results import (
    RunResult,
    as_number,
    describe_differences,
    folders_of_runs,
    group_runs,
    is_run,
    read_summary,
)
from fastrl._training.runs.run_dir import is_group_folder
from fastrl._utils.errors import FastRLError, counted


@dataclass(eq=False)
class Entry:
    folder: Path
    runs: list[RunResult]
    """All that have begun, also those that have failed or are unfinished."""
    part: str = ""
    """What tells these runs from the other runs in their folder, if there are others."""
    summary: dict[str, Any] = field(default_factory=dict)
    """The summary of a group that `--seeds` made."""
    label: str = ""
    is_renamed: bool = False
    method: str = ""
    """Entries of the same method on different environments are summarised together."""

    @property
    def env(self) -> str:
        return self.runs[0].env

    @property
    def scored(self) -> list[RunResult]:
        """The runs that the statistics are of."""
        return [run for run in self.runs if run.final_return is not None]

    @property
    def returns(self) -> list[float]:
        return [score for run in self.runs if (score := run.final_return) is not None]

    def members(self) -> list[tuple[Any, RunResult | None]]:
        """Each seed with its run, which is None if it has not begun."""
        recorded = self.summary.get("seeds")
        planned = [s for s in recorded if type(s) is int] if isinstance(recorded, list) else []
        begun = [run.seed for run in self.runs]
        members: list[tuple[Any, RunResult | None]] = [(run.seed, run) for run in self.runs]
        members += [(seed, None) for seed in planned if seed not in begun]
        places = {seed: place for place, seed in enumerate(planned)}
        return sorted(members, key=lambda member: places.get(member[0], len(places)))

    @property
    def failed_seeds(self) -> list[Any]:
        """A run that was killed cannot say so, and then only its group's summary does."""
        recorded = self.summary.get("failed")
        killed = recorded if isinstance(recorded, dict) else {}
        return [
            seed
            for seed, run in self.members()
            if (run and run.has_failed) or (str(seed) in killed and not (run and run.has_finished))
        ]

    @property
    def unfinished_seeds(self) -> list[Any]:
        failed = self.failed_seeds
        return [
            s for s, run in self.members() if s not in failed and not (run and run.has_finished)
        ]

    @property
    def wall_seconds(self) -> float | None:
        """The group's own time, or else the sum of its runs' times."""
        summaries = [self.summary] if self.summary else [run.summary for run in self.runs]
        times = [as_number(summary.get("wall_seconds")) for summary in summaries]
        return sum(seconds for seconds in times if seconds >= 0) or None


def _entries_in(path: Path) -> Iterator[Entry]:
    folders = [] if is_run(path) else list(folders_of_runs(path))
    if not folders and is_group_folder(path):
        raise FastRLError(f"no run of the group {path} has begun")
    if not folders:
        yield Entry(path, [RunResult(path)])
    for folder, runs in folders:
        if is_group_folder(folder):
            results = [RunResult(run) for run in runs]
            yield Entry(folder, results, "", read_summary(folder))
            continue
        groups = group_runs(runs)
        for group in groups:
            rivals = [other for other in groups if other.env == group.env]
            yield Entry(folder, group.runs, group.label if len(rivals) > 1 else "")


def _name_by_folders(entries: Sequence[Entry]) -> None:
    """A label is the folder's path, without the part that all the folders share."""
    folders = [Path(os.path.abspath(entry.folder)) for entry in entries]
    shared = os.path.commonpath([folder.parent for folder in folders])
    for entry, folder in zip(entries, folders, strict=True):
        entry.label = str(folder.relative_to(shared))
        if entry.part:
            is_only_folder = len(set(folders)) == 1
            entry.label = entry.part if is_only_folder else f"{entry.label}: {entry.part}"


def _find_methods(by_argument: Sequence[Sequence[Entry]], paths: Sequence[Path]) -> None:
    """A method is a folder with one algorithm on several environments, or a set of settings."""
    entries = [entry for own in by_argument for entry in own]
    differences = describe_differences([entry.runs[0] for entry in entries])
    for entry, label in zip(entries, differences, strict=True):
        entry.method = label
    names = [Path(os.path.abspath(path)).name for path in paths]
    for own, path, name in zip(by_argument, paths, names, strict=True):
        algos = {entry.runs[0].settings.get("algo") for entry in own}
        if len({entry.env for entry in own}) == len(own) > 1 and len(algos) == 1:
            for entry in own:
                entry.method = name if names.count(name) == 1 else str(path)


def find_entries(paths: Sequence[Path], labels: Sequence[str] | None) -> list[Entry]:
    """The entries in the order of `paths`. `labels`, if given, has a name for each."""
    if not paths:
        raise FastRLError("compare needs the folder of a group or of a run")
    by_argument = [list(_entries_in(path)) for path in paths]
    entries = [entry for own in by_argument for entry in own]
    contents = [frozenset(run.path.resolve() for run in entry.runs) for entry in entries]
    for entry, content in zip(entries, contents, strict=True):
        if contents.count(content) > 1:
            raise FastRLError(f"the runs of {entry.folder} are named twice")
    _name_by_folders(entries)
    _find_methods(by_argument, paths)
    if labels is None:
        return entries
    if len(labels) != len(entries):
        raise FastRLError(
            f"labels has {counted(len(labels), 'name')}, and needs one for each of"
            f" {', '.join(entry.label for entry in entries)}"
        )
    for entry, label in zip(entries, labels, strict=True):
        entry.label = entry.method = label
        entry.is_renamed = True
    for (env, label), count in Counter((entry.env, entry.label) for entry in entries).items():
        if count > 1:
            raise FastRLError(f"labels gives the name {label} to {count} groups on {env}")
    return entries
