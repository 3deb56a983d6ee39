"""Reads the members of a `.zip` model, and refuses any that would unpack to an absurd size."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from fastrl._training.checkpoint.format import Snapshot, read_checkpoint
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import format_bytes, require_memory

CHECKPOINT_MEMBER = "fastrl.safetensors"
"""A `.zip` that `fastrl.sb3` has saved holds an ordinary checkpoint under this name."""
ZIP_MAGIC = b"PK\x03\x04"
# Stable-Baselines3 compresses nothing. If a user has, trained weights shrink by about a tenth.
_LARGEST_RATIO, _ANY_RATIO_BYTES = 50, 16 << 20
# A member is in memory as bytes, as tensors, and as their converted copies.
_COPIES = 3
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


def is_archive(path: Path) -> bool:
    """It goes by the content. A checkpoint's header would have to be 67 MB long to begin so."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    except OSError:
        return False  # Reading it as a checkpoint will report the cause.


def require_plausible(what: str, unpacked: int, packed: int) -> None:
    if unpacked > max(_ANY_RATIO_BYTES, _LARGEST_RATIO * packed):
        raise FastRLError(
            f"{what} is too large: it would unpack from {format_bytes(packed)} to"
            f" {format_bytes(unpacked)}, as no model does"
        )
    require_memory(_COPIES * unpacked, what)


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._zip = zipfile.ZipFile(path)

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *exception: object) -> None:
        self._zip.close()

    def __contains__(self, name: str) -> bool:
        return name in self._zip.namelist()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, *_ZIP_ERRORS) as error:
            raise FastRLError(f"{self.path} is a truncated or damaged archive: {error}") from None

    def read(self, name: str) -> bytes:
        if name not in self:
            # A truncated model may pass for the last of the archives that it holds.
            raise FastRLError(
                f"{self.path} is truncated or damaged, or is not a checkpoint or a saved model: it"
                f" has no member {name}"
            )
        member, what = self._zip.getinfo(name), f"the member {name} of {self.path}"
        # Python unpacks the other methods without a limit on the size.
        is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if not is_plain or member.flag_bits & 1:
            raise FastRLError(f"{what} is encrypted, or compressed by another method than deflate")
        packed = min(member.compress_size, self.path.stat().st_size)
        require_plausible(what, member.file_size, packed)
        with self._reading(), self._zip.open(member) as file:
            # With a size, no more is unpacked than the archive has declared.
            return file.read(member.file_size)

    def read_checkpoint(self) -> Snapshot:
        content = self.read(CHECKPOINT_MEMBER)
        with TemporaryDirectory() as folder:
            file = Path(folder, CHECKPOINT_MEMBER)
            file.write_bytes(content)
            try:
                return read_checkpoint(file)
            except FastRLError as error:
                raise FastRLError(str(error).replace(str(file), str(self.path))) from None
