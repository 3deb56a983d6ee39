"""Writing files whole or not at all."""

import contextlib
import os
import secrets
from pathlib import Path

from fastrl._utils.errors import RunError

_TEMPORARY_SUFFIX = ".fastrl-tmp"


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the process dies, `path` holds either what it held before or all of `content`."""
    temporary = path.parent / f".{secrets.token_hex(8)}{_TEMPORARY_SUFFIX}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> RunError:
    return RunError(f"cannot write {path}: {error.strerror or error}")


def remove_leftovers(folder: Path) -> None:
    """Deletes the temporary files of killed writes. No other process may be writing in `folder`."""
    for leftover in folder.glob(f".*{_TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError):
            leftover.unlink()
