"""A run folder: where its files are, how it is created and locked, and how it is read."""

import errno
import fcntl
import itertools
import json
import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from fastrl._config.files import format_config, read_config
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.files import remove_leftovers, write_atomically

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
CHECKPOINTS = "checkpoints"
GROUP_CONFIG = "group.toml"
"""The file that makes a folder a group of runs."""


def checkpoint_path(run: Path, name: str | int) -> Path:
    """`name` is `last`, `best`, or a numbered snapshot's timesteps."""
    stem = f"step_{name:012}" if isinstance(name, int) else name
    return run / CHECKPOINTS / f"{stem}.safetensors"


def snapshot_steps(run: Path) -> list[int]:
    names = (file.name for file in (run / CHECKPOINTS).glob("step_*.safetensors"))
    matches = (re.fullmatch(r"step_(\d{12,})\.safetensors", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def find_checkpoint(path: Path, name: str | int | None = None) -> Path:
    """Returns `path` if it is a file, and otherwise the run's named or last checkpoint."""
    path = path.expanduser()
    if not path.exists() and Path(f"{path}.zip").is_file():
        path = Path(f"{path}.zip")  # Stable-Baselines3 adds the suffix when it saves and loads.
    if not path.is_dir():
        if name is not None and path.exists():
            raise FastRLError(f"checkpoint picks one from a run folder, but {path} is a file")
        return path
    if is_group_folder(path):
        raise FastRLError(f"{path} is a group of runs: name one of its seed_N folders")
    file = checkpoint_path(path, "last" if name is None else name)
    if not file.exists():
        known = [n for n in ("last", "best") if checkpoint_path(path, n).exists()]
        others = ", ".join([*known, *map(str, snapshot_steps(path))])
        hint = f"; the run has {others}" if others else ""
        raise FastRLError(f"{file} does not exist{hint}")
    return file


def run_of(path: Path) -> Path | None:
    """Returns the run folder that `path` is, or that holds it as a checkpoint, or else None."""
    path = path.expanduser()
    folder = path.parent.parent if path.parent.name == CHECKPOINTS and path.is_file() else path
    return folder if (folder / CONFIG).is_file() else None


def is_run_folder(folder: Path) -> bool:
    """A project may have a `config.toml` too, so that file alone makes no run."""
    results = (folder / METRICS, checkpoint_path(folder, "last"), checkpoint_path(folder, "best"))
    # Unlike pathlib's methods, these do not raise for a folder that may not be read.
    return os.path.isfile(folder / CONFIG) and any(map(os.path.exists, results))


def is_group_folder(folder: Path) -> bool:
    return os.path.isfile(folder / GROUP_CONFIG)


def read_run_config(run: Path) -> dict[str, Any]:
    if is_group_folder(run):
        raise FastRLError(f"{run} is a group of runs: name one of its seed_N folders")
    if not (run / CONFIG).is_file():
        problem = f"has no {CONFIG}" if run.is_dir() else "is no folder"
        raise FastRLError(f"{run} is not a run: it {problem if run.exists() else 'does not exist'}")
    return read_config(run / CONFIG)


def metric_lines(run: Path) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yields each line's length and its report. The report is None if a crash has torn the line."""
    try:
        with (run / METRICS).open("rb") as file:
            for line in file:
                try:
                    report = json.loads(line) if line.endswith(b"\n") else None
                except (ValueError, RecursionError):
                    report = None
                is_report = isinstance(report, dict) and type(report.get("timesteps")) is int
                yield len(line), report if is_report else None
    except OSError as error:
        raise FastRLError(f"cannot read {run / METRICS}: {error.strerror}") from None


def read_metrics(run: Path) -> list[dict[str, Any]]:
    reports = [report for _, report in metric_lines(run)]
    whole = [report for report in reports if report is not None]
    # The last line of a run that is still going may be half written.
    if damaged := reports[:-1].count(None):
        log.warning("skipped %d damaged lines of %s", damaged, run / METRICS)
    return whole


def _claim(path: Path, marker: str) -> bool:
    """Takes a folder that is new or empty. Of two processes that try, only one succeeds."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            return False
    except OSError as error:
        raise FastRLError(f"cannot use {path} as a run folder: {error.strerror}") from None
    try:
        (path / marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError as error:
        raise FastRLError(f"cannot write in {path}: {error.strerror}") from None
    return True


def new_folder(path: Path | None, label: str, marker: str) -> Path:
    """Makes the folder `path`, or else one in runs/ that has `label` and the time as its name.

    The folder gets an empty file `marker`, which keeps other processes from taking it too.
    """
    if path is None:
        safe_label = "".join(c if c.isalnum() or c in "-_" else "_" for c in label)
        stem = f"runs/{safe_label}_{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        return next(path for path in map(Path, names) if _claim(path, marker))
    if not _claim(path, marker):
        can_resume = (path / CONFIG).exists() or is_group_folder(path)
        advice = ", or go on with --resume" if can_resume else ""
        raise FastRLError(
            f"{path} is not empty, and a run never overwrites: choose another{advice}"
        )
    return path


def lock_folder(path: Path, marker: str) -> BinaryIO:
    """The lock lasts until the returned file is closed, or until the process ends in any way."""
    try:
        # The lock is on a file that is open for writing, as NFS requires.
        lock = (path / marker).open("ab")
    except OSError as error:
        raise FastRLError(f"cannot write in {path}: {error.strerror}") from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            lock.close()
            raise FastRLError(f"{path} is in use by another process") from None
        log.warning("%s cannot be locked (%s): resume it only once", path, error.strerror)
    return lock


def resume_command(folder: Path) -> str:
    # A name that begins with a dash would be read as a flag.
    name = f"./{folder}" if str(folder).startswith("-") else str(folder)
    return shlex.join(["fastrl", "train", "--resume", name])


class RunFolder:
    """An existing run folder. It is locked until `close`."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, lock_folder(path, METRICS)
        for folder in (path, path / CHECKPOINTS):
            remove_leftovers(folder)

    @classmethod
    def create(cls, path: Path | None, label: str) -> "RunFolder":
        return cls(new_folder(path, label, METRICS))

    def write_config(self, values: Mapping[str, Any]) -> None:
        write_atomically(self.path / CONFIG, format_config(values).encode())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self.path / SUMMARY, (json.dumps(summary, indent=2) + "\n").encode())

    def close(self) -> None:
        self._lock.close()
