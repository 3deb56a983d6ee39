"""A run's folder, which one process at a time may hold."""

import errno
import fcntl
import itertools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastrl._errors import FastRLError, log
from fastrl._files import remove_leftovers, write_atomically
from fastrl._run_files import CHECKPOINTS, CONFIG, METRICS, SUMMARY
from fastrl._settings.files import format_config


def _claim(path: Path) -> bool:
    """Takes a folder that is new or empty. Of two processes that try, only one succeeds."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            return False
    except OSError as error:
        raise FastRLError(f"cannot use {path} as a run folder: {error.strerror}") from None
    try:
        (path / METRICS).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError as error:
        raise FastRLError(f"cannot write in {path}: {error.strerror}") from None
    return True


class RunFolder:
    """An existing folder, locked until `close` or the end of the process, however that comes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # The lock is on a file that is open for writing, as NFS requires.
            self._lock = (path / METRICS).open("ab")
        except OSError as error:
            raise FastRLError(f"cannot write in {path}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self.close()
                raise FastRLError(f"{path} is in use by another process") from None
            log.warning("%s cannot be locked (%s): resume it only once", path, error.strerror)
        for folder in (path, path / CHECKPOINTS):
            remove_leftovers(folder)

    @classmethod
    def create(cls, path: Path | None, label: str) -> "RunFolder":
        """At `path`, or without one, under runs/ with `label` and the time in its name."""
        if path is None:
            safe_label = "".join(c if c.isalnum() or c in "-_" else "_" for c in label)
            stem = f"runs/{safe_label}_{time.strftime('%Y%m%d-%H%M%S')}"
            names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            path = next(filter(_claim, map(Path, names)))
        elif not _claim(path):
            advice = ", or go on with --resume" if (path / CONFIG).exists() else ""
            raise FastRLError(
                f"{path} is not empty, and a run never overwrites: choose another{advice}"
            )
        return cls(path)

    def write_config(self, values: Mapping[str, Any]) -> None:
        write_atomically(self.path / CONFIG, format_config(values).encode())

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_atomically(self.path / SUMMARY, (json.dumps(summary, indent=2) + "\n").encode())

    def close(self) -> None:
        self._lock.close()
