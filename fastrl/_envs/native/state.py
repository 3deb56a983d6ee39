"""Saves the core's environments as bytes: a line of JSON, their raw state, and a checksum."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl._envs.native.registry import NativeTask
from fastrl._envs.spaces import Array
from fastrl._utils.errors import FastRLError

_VERSION = 1
_MAGIC = b"fastrl envs "
_CHECKSUM_BYTES = 4


def describe_native(task: NativeTask) -> dict[str, Any]:
    return {
        "environment": task.descriptor.id,
        "record_words": task.descriptor.record_words,
        "max_episode_steps": task.max_episode_steps,
        **{name: task.values[name] for name in task.descriptor.names(of_reset=False)},
    }


def _header(description: Mapping[str, Any], count: int) -> dict[str, Any]:
    first = {"version": _VERSION, "environment": description["environment"], "num_envs": count}
    return {**first, **description}


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def save_state(description: Mapping[str, Any], records: Array, observations: Array) -> bytes:
    header = _MAGIC + json.dumps(_header(description, len(records))).encode() + b"\n"
    content = header + records.tobytes() + observations.tobytes()
    return content + _checksum(content)


def restore_state(
    description: Mapping[str, Any], records: Array, observations: Array, state: bytes
) -> None:
    """Raises, and changes nothing, unless the state is intact and is of matching environments."""
    if not isinstance(state, bytes | bytearray) or not state.startswith(_MAGIC):
        raise FastRLError(f"this {type(state).__name__} is not a state that get_state returned")
    content = bytes(state[:-_CHECKSUM_BYTES])
    if _checksum(content) != state[-_CHECKSUM_BYTES:]:
        raise FastRLError("the state is damaged or cut short: its checksum does not match")
    header, _, memory = content.removeprefix(_MAGIC).partition(b"\n")
    found = json.loads(header)
    if found["version"] > _VERSION:
        raise FastRLError(f"the state has version {found['version']}: it needs a newer fastrl")
    for name, expected in _header(description, len(records)).items():
        if found.get(name) != expected:
            raise FastRLError(f"the state's {name} is {found.get(name)}, but here it is {expected}")
    offset = 0
    for array in (records, observations):
        array.reshape(-1)[:] = np.frombuffer(memory, array.dtype, array.size, offset)
        offset += array.nbytes
