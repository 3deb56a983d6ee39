"""Writing files whole or not at all."""

import contextlib
import fcntl
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fastrl._utils.errors import RunError

_TEMPORARY_SUFFIX = ".fastrl-tmp"
_OPEN_FILES = "/proc/self/fd"


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file, which takes the place of `path` when the block ends without an error.

    Whenever the process dies, `path` holds either what it held before or all of the new content.
    """
    # A hash stands for the name, which may be too long to add to.
    prefix = f"{zlib.crc32(os.fsencode(path.name)):08x}"
    temporary = path.parent / f".{prefix}{secrets.token_hex(8)}{_TEMPORARY_SUFFIX}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(path.parent, prefix)
        try:
            unnamed = _open_unnamed(path.parent)
            with unnamed or temporary.open("xb") as file:
                with contextlib.suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield file
                file.flush()
                os.fsync(file.fileno())
                if unnamed:
                    _give_name(unnamed, temporary)
                os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """Opens a file that vanishes if the process is killed. Only Linux's local disks have those."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir(_OPEN_FILES):
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def _give_name(file: BinaryIO, path: Path) -> None:
    # Python follows the descriptor's symbolic link only if it is given a folder's descriptor.
    open_files = os.open(_OPEN_FILES, os.O_RDONLY)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=open_files)
    finally:
        os.close(open_files)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Deletes what killed writes of one file have left, and spares any write in progress.

    A writer locks its temporary file before the first byte, and holds the lock to the end.
    """
    for leftover in folder.glob(f".{prefix}*{_TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError), leftover.open("r+b") as file:
            if leftover.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                leftover.unlink()


def cannot_write(path: Path, error: OSError) -> RunError:
    return RunError(f"cannot write {path}: {error.strerror or error}")


def remove_leftovers(folder: Path) -> None:
    """Deletes the temporary files of killed writes. No other process may be writing in `folder`."""
    for leftover in folder.glob(f".*{_TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError):
            leftover.unlink()
