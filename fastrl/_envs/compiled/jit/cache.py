"""Keeps machine code on disk, in a file that is named by the digest of all that it depends on.

Numba's own cache is not used. Its key is one source file, it has no checksum, and before it loads
anything it imports every implementation that Numba has, which takes most of a second.
"""

import hashlib
import importlib
import os
import pickle
import uuid
from pathlib import Path
from typing import Any

from numba.core import serialize
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from fastrl._utils.errors import log

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_RECURSIVE_CALL = ".numba.unresolved$"


def cache_directory() -> Path:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen, "fastrl")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastrl")


def processor() -> Any:
    """The kind of processor that code is made for, since machines may share a home folder."""
    return cpu_target.target_context.codegen().magic_tuple()


def load(digest: str) -> Any:
    """Returns Numba's result of compiling, or None if the cache has no intact one."""
    file = cache_directory() / f"{digest}.bin"
    try:
        content = file.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(digest, payload):
        log.warning("%s is damaged, so the environment is compiled again", file)
        return None
    with global_compiler_lock:
        # These two define the symbols that machine code may refer to, beyond the built-in ones.
        rtsys.initialize(cpu_target.target_context)
        importlib.import_module("numba.cpython.hashing")
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(payload))


def save(digest: str, result: Any) -> str | None:
    """Returns the reason if it could not be saved."""
    if result.library.has_dynamic_globals:
        return "it reads a constant array of over 1 MB, which could be a keyword argument instead"
    if _RECURSIVE_CALL in result.library.get_llvm_str():
        return "a function calls itself, and Numba cannot load such code"
    payload, directory = serialize.dumps(result._reduce()), cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        draft = directory / f"{uuid.uuid4().hex}.tmp"  # Other ranks may be saving the same.
        draft.write_bytes(_checksum(digest, payload) + payload)
        draft.replace(directory / f"{digest}.bin")
    except OSError as error:
        return f"the cache cannot be written ({error})"
    return None


def _checksum(digest: str, payload: bytes) -> bytes:
    return hashlib.sha256(digest.encode() + payload).digest()
