"""Checkpoint files: safetensors with JSON metadata. docs/checkpoints.md gives the format.

The safetensors package reads them. They are written here, because that package needs every tensor
whole in memory, and a replay buffer may be too large to copy.
"""

import io
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import safetensors
import torch
from torch import Tensor

from fastrl._utils.chunked_tensor import ChunkedTensor, on_one_thread
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.files import replacing

FORMAT_VERSION = 1
_TENSOR_CHECKSUMS, _RECORD_CHECKSUM = "fastrl_tensors_crc32", "fastrl_crc32"
_DTYPE_NAMES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_LENGTH_BYTES = 8


class DamagedCheckpointError(FastRLError):
    """The file is torn or corrupt, so a run may go on from an older checkpoint in its place."""


class Snapshot(NamedTuple):
    """A checkpoint in memory, without any replay buffers: those are read as they are written."""

    record: dict[str, Any]
    tensors: dict[str, Tensor]

    def save(self, path: Path, buffers: Mapping[str, ChunkedTensor] | None = None) -> None:
        with replacing(path) as file:
            self._write(file, buffers or {})

    def to_bytes(self, buffers: Mapping[str, ChunkedTensor] | None = None) -> bytes:
        file = io.BytesIO()
        self._write(file, buffers or {})
        return file.getvalue()

    @on_one_thread()
    def _write(self, file: BinaryIO, buffers: Mapping[str, ChunkedTensor]) -> None:
        tensors = {name: ChunkedTensor.of(t) for name, t in self.tensors.items()} | dict(buffers)
        # With the widest dtypes first, every tensor is aligned.
        tensors = dict(sorted(tensors.items(), key=lambda pair: (-pair[1].dtype.itemsize, pair[0])))
        record, checksums = json.dumps(self.record), dict.fromkeys(tensors, 0)
        file.write(_header(record, tensors, checksums))
        for name, tensor in tensors.items():
            for chunk in tensor.chunks():
                content = _bytes_of(chunk)
                checksums[name] = zlib.crc32(content, checksums[name])
                file.write(content)
        # The checksums are now known. They have a fixed width, so the header keeps its length.
        file.seek(0)
        file.write(_header(record, tensors, checksums))


def _bytes_of(tensor: Tensor) -> memoryview:
    if tensor.numel() == 0:  # Its strides may be such that torch refuses the view.
        return memoryview(b"")
    flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def _as_text(checksum: int) -> str:
    return f"{checksum:08x}"


def _header(
    record: str, tensors: Mapping[str, ChunkedTensor], checksums: Mapping[str, int]
) -> bytes:
    metadata = {
        "fastrl_format": str(FORMAT_VERSION),
        "fastrl": record,
        _RECORD_CHECKSUM: _as_text(zlib.crc32(record.encode())),
        _TENSOR_CHECKSUMS: json.dumps({name: _as_text(crc) for name, crc in checksums.items()}),
    }
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, tensor in tensors.items():
        dtype = _DTYPE_NAMES.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None:
            raise FastRLError(f"{name} has the dtype {tensor.dtype}, which no checkpoint can hold")
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise FastRLError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    try:
        path.open("rb").close()  # safetensors would not say why a file cannot be opened.
        with safetensors.safe_open(path, framework="pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
            yield file
    except OSError as error:
        raise FastRLError(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise DamagedCheckpointError(
            f"{path} is truncated, damaged or not a checkpoint: {error}"
        ) from None


def _json_object(path: Path, metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[key]))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} has damaged metadata: {error!r}") from None


def _record_in(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    version = metadata.get("fastrl_format")
    if version is None:
        raise FastRLError(f"{path} is a safetensors file, but not a fastrl checkpoint")
    if version != str(FORMAT_VERSION):
        raise FastRLError(
            f"{path} has format version {version}, and this fastrl reads {FORMAT_VERSION}:"
            " it needs a newer release"
        )
    return _json_object(path, metadata, "fastrl")


def read_record(path: Path) -> dict[str, Any]:
    """Reads only the file's header, and checks no checksum."""
    with _opened(path) as file:
        return _record_in(path, file.metadata() or {})


def read_checkpoint(path: Path) -> Snapshot:
    with _opened(path) as file:
        metadata, names = file.metadata() or {}, file.keys()
        record = _record_in(path, metadata)
        tensors = {name: file.get_tensor(name) for name in names}
    if _TENSOR_CHECKSUMS in metadata:  # The first release wrote none.
        _verify(path, metadata, tensors)
    return Snapshot(record, tensors)


def _verify(path: Path, metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> None:
    checksums = _json_object(path, metadata, _TENSOR_CHECKSUMS)
    for name, tensor in tensors.items():
        if name in checksums and checksums[name] != _as_text(zlib.crc32(_bytes_of(tensor))):
            raise DamagedCheckpointError(
                f"{path} is damaged: the tensor {name} does not match its checksum"
            )
    # These are only warnings, since a user may edit the record, or drop a replay buffer.
    if metadata.get(_RECORD_CHECKSUM) != _as_text(zlib.crc32(metadata["fastrl"].encode())):
        log.warning("the metadata of %s does not match its checksum: it is edited or damaged", path)
    if names := sorted(checksums.keys() ^ tensors.keys()):
        log.warning("%s has gained or lost tensors since it was saved, such as %s", path, names[0])


def cpu_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
