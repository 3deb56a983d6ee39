"""Checkpoint files: safetensors with JSON metadata. docs/checkpoints.md gives the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from fastrl._utils.errors import FastRLError

FORMAT_VERSION = 1


class Snapshot(NamedTuple):
    """A checkpoint in memory."""

    record: dict[str, Any]
    tensors: dict[str, Tensor]

    def with_tensors(self, more: Mapping[str, Tensor]) -> "Snapshot":
        return Snapshot(self.record, {**self.tensors, **more})

    def to_bytes(self) -> bytes:
        metadata = {"fastrl_format": str(FORMAT_VERSION), "fastrl": json.dumps(self.record)}
        try:
            arrays = {name: tensor.numpy() for name, tensor in self.tensors.items()}
        except TypeError:  # NumPy lacks one of the dtypes, so torch's slower writer is needed.
            return safetensors.torch.save(self.tensors, metadata)
        return safetensors.numpy.save(arrays, metadata)


def read_checkpoint(path: Path) -> Snapshot:
    if not path.is_file():
        raise FastRLError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    try:
        with safetensors.safe_open(path, framework="pt") as file:  # type: ignore[no-untyped-call,unused-ignore]
            metadata = file.metadata() or {}
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise FastRLError(f"{path} is truncated, damaged or not a checkpoint: {error}") from None
    version = metadata.get("fastrl_format")
    if version is None:
        raise FastRLError(f"{path} is a safetensors file, but not a fastrl checkpoint")
    if version != str(FORMAT_VERSION):
        raise FastRLError(
            f"{path} has format version {version}, and this fastrl reads {FORMAT_VERSION}:"
            " it needs a newer release"
        )
    try:
        return Snapshot(dict(json.loads(metadata["fastrl"])), tensors)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FastRLError(f"{path} has damaged metadata: {error!r}") from None


def cpu_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
