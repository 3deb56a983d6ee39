"""A search's folder. Several processes may use it at once, so they take turns to write in it."""

import fcntl
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fastrl._config.files import format_config, read_table
from fastrl._experiments.search.problem import Problem
from fastrl._training.runs.run_dir import SUMMARY, is_group_folder, new_folder
from fastrl._utils.errors import FastRLError
from fastrl._utils.files import cannot_write, write_atomically

_LOCK, _DESCRIPTION = ".search.lock", "search.json"


class SearchFolder:
    def __init__(self, path: Path | None, label: str) -> None:
        """Takes a folder that is new or empty, or that a search has taken before."""
        try:
            self.path = new_folder(path, label, _LOCK)
        except FastRLError:
            if path is None or not (path / _LOCK).is_file():
                raise
            self.path = path
        self.journal, self.trials = self.path / "optuna.journal", self.path / "trials.csv"
        self.best_config, self.best_group = self.path / "best.toml", self.path / "best"

    @contextmanager
    def turn(self) -> Iterator[None]:
        try:
            lock = (self.path / _LOCK).open("ab")
        except OSError as error:
            raise cannot_write(self.path / _LOCK, error) from None
        with lock:
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def require_unused_or_same(self, problem: Problem) -> None:
        if (file := self.path / _DESCRIPTION).exists():
            problem.require_same(read_table(file), str(self.path), "choose another --run-dir")

    def write_description(self, problem: Problem) -> None:
        self._write_json(_DESCRIPTION, problem.described())

    def write_best(self, config: Mapping[str, Any]) -> None:
        """The check of an earlier winner is deleted, since it is not of these settings."""
        content = format_config(config).encode()
        try:
            is_same = self.best_config.exists() and self.best_config.read_bytes() == content
            if is_same and is_group_folder(self.best_group):
                return
            (self.path / SUMMARY).unlink(missing_ok=True)
            if self.best_group.exists():
                shutil.rmtree(self.best_group)
        except OSError as error:
            raise cannot_write(self.best_group, error) from None
        write_atomically(self.best_config, content)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        self._write_json(SUMMARY, summary)

    def _write_json(self, name: str, values: Mapping[str, Any]) -> None:
        write_atomically(self.path / name, (json.dumps(values, indent=2) + "\n").encode())
