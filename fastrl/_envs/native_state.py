"""The state of native environments as bytes: a line of JSON, their memory, and a checksum."""

import json
import zlib
from typing import Any

import numpy as np

from fastrl._envs.native import NativeEnvs
from fastrl._errors import FastRLError
from fastrl._spaces import Array

_VERSION = 1
_MARK = b"fastrl envs "
_CHECKSUM_BYTES = 4


def _describe(envs: NativeEnvs) -> dict[str, Any]:
    task = envs.task
    return {
        "version": _VERSION,
        "environment": task.kind.id,
        "num_envs": envs.count,
        "record_words": task.kind.record_words,
        "max_episode_steps": task.max_episode_steps,
        **{name: task.values[name] for name in task.kind.names(of_reset=False)},
    }


def _arrays(envs: NativeEnvs) -> tuple[Array, Array]:
    return envs.records, envs.buffers.observations


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def save_state(envs: NativeEnvs) -> bytes:
    header = _MARK + json.dumps(_describe(envs)).encode() + b"\n"
    content = b"".join([header, *(array.tobytes() for array in _arrays(envs))])
    return content + _checksum(content)


def restore_state(envs: NativeEnvs, state: bytes) -> None:
    """Changes nothing unless the state is whole and is that of like environments."""
    if not isinstance(state, bytes | bytearray) or not state.startswith(_MARK):
        raise FastRLError(f"this {type(state).__name__} is not a state that get_state returned")
    content = bytes(state[:-_CHECKSUM_BYTES])
    if _checksum(content) != state[-_CHECKSUM_BYTES:]:
        raise FastRLError("the state is damaged or cut short: its checksum does not match")
    header, _, memory = content.removeprefix(_MARK).partition(b"\n")
    found = json.loads(header)
    if found["version"] > _VERSION:
        raise FastRLError(f"the state has version {found['version']}: it needs a newer fastrl")
    for name, own in _describe(envs).items():
        if found.get(name) != own:
            raise FastRLError(f"the state's {name} is {found.get(name)}, but here it is {own}")
    offset = 0
    for array in _arrays(envs):
        array.reshape(-1)[:] = np.frombuffer(memory, array.dtype, array.size, offset)
        offset += array.nbytes
    envs.has_begun = True
