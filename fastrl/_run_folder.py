"""A run's folder: its settings, metrics, summary and checkpoints."""

import itertools
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastrl._checkpoint import write_atomically
from fastrl._errors import FastRLError, RunError
from fastrl._settings.files import format_config

LAST_CHECKPOINT = Path("checkpoints/last.safetensors")
_BEST_CHECKPOINT = Path("checkpoints/best.safetensors")
_SECONDS_BETWEEN_CHECKPOINTS = 30


def _claim(path: Path) -> bool:
    """Takes a folder that is new or empty. Of two processes that try, only one succeeds."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            return False
    except OSError as error:
        raise FastRLError(f"cannot use {path} as a run folder: {error.strerror}") from None
    try:
        (path / "metrics.jsonl").touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError as error:
        raise FastRLError(f"cannot write in {path}: {error.strerror}") from None
    return True


class RunFolder:
    """At `path`, or without one, under runs/ with `label` and the time in its name."""

    def __init__(self, path: Path | None, label: str, save: Callable[[Path], None]) -> None:
        if path is None:
            safe_label = "".join(c if c.isalnum() or c in "-_" else "_" for c in label)
            stem = f"runs/{safe_label}_{time.strftime('%Y%m%d-%H%M%S')}"
            names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            path = next(filter(_claim, map(Path, names)))
        elif not _claim(path):
            raise FastRLError(f"{path} is not empty, and a run never overwrites: choose another")
        self.path = path
        self._save = save
        self._saved_at: float | None = None
        self._latest_return: float | None = None
        self._best_return: float | None = None

    def write_config(self, values: Mapping[str, Any]) -> None:
        write_atomically(self.path / "config.toml", format_config(values).encode())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(
            self.path / "summary.json", (json.dumps(summary, indent=2) + "\n").encode()
        )

    def record(self, report: Mapping[str, Any]) -> None:
        """Logs an update, and saves after the first one and whenever a save is due."""
        metrics = self.path / "metrics.jsonl"
        try:
            with metrics.open("a") as file:
                file.write(json.dumps(report) + "\n")
        except OSError as error:
            raise RunError(f"cannot write {metrics}: {error.strerror}") from None
        self._latest_return = report["episode_return"]
        if (
            self._saved_at is None
            or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        ):
            self.checkpoint()

    def checkpoint(self) -> None:
        self._save(self.path / LAST_CHECKPOINT)
        latest, best = self._latest_return, self._best_return
        if best is None or (latest is not None and latest > best):
            self._save(self.path / _BEST_CHECKPOINT)
            self._best_return = latest
        self._saved_at = time.monotonic()
