"""Compiles a `CompiledEnv`'s methods into one C function, or loads that from the cache on disk."""

import hashlib
import inspect
import os
import re
import shutil
import sys
import uuid
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from gymnasium import spaces
from numba.core import errors, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NativeLowering
from numba.core.untyped_passes import InlineClosureLikes

from fastrl._envs.compiled import entry as entry_module
from fastrl._envs.compiled.entry import Entry
from fastrl._envs.compiled.errors import show_line
from fastrl._envs.compiled.fingerprint import Fingerprint, is_library
from fastrl._envs.compiled.jit import memory
from fastrl._envs.compiled.jit.lowering import CheckedLowering
from fastrl._envs.compiled.jit.memory import InstanceType, Refusal
from fastrl._envs.compiled.jit.names import without_super_opcode
from fastrl._envs.compiled.jit.rewrite import Rewriter
from fastrl._envs.compiled.layout import Layout
from fastrl._envs.spaces.trees import Space, branches
from fastrl._utils.errors import FastRLError, log

_SIGNATURE = types.int64(*[types.int64] * 7)
_ENTRY_FILE = "<entry>"
_LOADED: dict[str, Any] = {}
"""Maps a digest to its C function. Numba never unloads code, so neither does this."""


def cache_directory() -> Path:
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastrl" / "compiled"


def _digest_of_compiler() -> str:
    package = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(file.read_bytes())
    versions = sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK
    return f"{digest.hexdigest()} {versions}"


_COMPILER = _digest_of_compiler()


def _dict_keys(space: Space) -> list[list[Any]]:
    children = branches(space) or {}
    own = [list(children)] if isinstance(space, spaces.Dict) else []
    return own + [keys for child in children.values() for keys in _dict_keys(child)]


class Program:
    """`env` is an instance that has been reset, and gives the constants their values."""

    def __init__(self, env: Any, layout: Layout, entry: Entry, observation_space: Space) -> None:
        self.env, self.layout, self._entry = env, layout, entry
        self.dict_keys = _dict_keys(observation_space)
        self.fingerprint = Fingerprint(env, entry.methods, layout.slots)
        described = (
            *(_COMPILER, self.fingerprint.digest, layout.slots, self.dict_keys),
            *(entry.source, entry.helpers, [x.tolist() for x in entry.constants.values()]),
            None if self.fingerprint.is_complete else uuid.uuid4(),
        )
        self.digest = hashlib.sha256(repr(described).encode()).hexdigest()[:32]
        self._functions: dict[Any, Any] = {}
        self.getters: dict[str, Any] = {}
        self.setters: dict[str, Any] = {}
        self.was_compiled = False
        """False if the code came from the cache, or was in memory already."""
        self._scope: dict[str, Any] = {}
        if self.digest not in _LOADED:
            _LOADED[self.digest] = self._load()
        self.address: int = _LOADED[self.digest].address

    def raise_from_compiled_code(self, *addresses: int) -> None:
        """Calls the function, and lets any exception through. It has to compile it again."""
        numba.njit(_SIGNATURE.args)(self._entry_function("entry_that_raises", _ENTRY_FILE))(
            *addresses
        )

    def _load(self) -> Any:
        if not self.fingerprint.is_complete:
            return self._c_function(_ENTRY_FILE)
        try:
            directory = cache_directory()
            file = self._write_source(directory / self.digest)
        except (OSError, RuntimeError) as error:
            log.warning("the compiled %s is not cached: %s", type(self.env).__name__, error)
            return self._c_function(_ENTRY_FILE)
        try:
            return self._c_function(str(file))
        except FastRLError:
            raise
        except Exception as error:  # Unpickling a damaged file may raise anything.
            log.warning("the cache in %s failed (%r), so that entry is removed", directory, error)
            for path in directory.glob(f"{self.digest}*"):
                shutil.rmtree(path, ignore_errors=True)
            return self._c_function(_ENTRY_FILE)

    def _write_source(self, directory: Path) -> Path:
        """Numba caches a function beside its file, so a file named by the digest is the key."""
        file, source = directory / "entry.py", self._entry.source.encode()
        if not file.exists() or file.read_bytes() != source:
            directory.mkdir(parents=True, exist_ok=True)
            draft = directory / f"{uuid.uuid4().hex}.tmp"  # Other ranks may be doing the same.
            draft.write_bytes(source)
            draft.replace(file)
        return file

    def _c_function(self, file: str) -> Any:
        compile_ = numba.cfunc(_SIGNATURE, cache=file != _ENTRY_FILE)
        try:
            function = compile_(self._entry_function("entry", file))
        except FastRLError as error:  # Its traceback is hundreds of lines of Numba's own.
            raise error.with_traceback(None) from None
        self.was_compiled = not function.cache_hits
        return function

    def _entry_function(self, name: str, file: str) -> FunctionType:
        if not self._scope:
            self._prepare()
        scope = dict(self._scope)
        exec(compile(self._entry.source, file, "exec"), scope)
        scope["run"] = self._scope["run"]
        function: FunctionType = scope[name]
        function.__qualname__ = f"{name}_{self.digest}"
        return function

    def _prepare(self) -> None:
        layout, entry = self.layout, self._entry
        for name, slot in layout.slots.items():
            self.getters[name] = memory.field_getter(layout, name)
            if slot.kind != "shared array":
                self.setters[name] = memory.field_setter(layout, name)
        self._scope = {
            "__name__": __name__,
            "open_instance": memory.instance_opener(layout, InstanceType(self.digest)),
            "settle": memory.instance_settler(layout),
            "word_at": memory.word_at,
            "check_classes": self.compiled(entry_module.check_classes),
            "make_one_hot": self.compiled(entry_module.make_one_hot),
            "check_mask": self.compiled(entry_module.check_mask),
            **entry.constants,
            **{name: getattr(memory, maker)(*x) for name, (maker, x) in entry.helpers.items()},
        }
        exec(compile(entry.source, _ENTRY_FILE, "exec"), self._scope)
        self._scope["run"] = self.compiled(self._scope["run"])

    def compiled(self, function: Any) -> Any:
        """Returns a Numba function for a Python function, or for a method of a constant."""
        key = id(getattr(function, "__self__", None)), getattr(function, "__func__", function)
        if key not in self._functions:
            name = f"{function.__name__.strip('<>')}_{self.digest}_{len(self._functions)}"
            original = key[1]
            code, inherited = without_super_opcode(original)
            # Numba imports a cached function's module, which the user's may not allow. And it tells
            # functions apart by their names, so those of different programs must differ.
            scope = {**original.__globals__, **inherited, "__name__": __name__}
            copy = FunctionType(code, scope, name, original.__defaults__, original.__closure__)
            copy.__qualname__, copy.__kwdefaults__ = name, original.__kwdefaults__
            pipeline = type("Pipeline", (_Pipeline,), {"program": self, "function": [function]})
            self._functions[key] = numba.njit(
                copy, pipeline_class=pipeline, boundscheck=True, no_cpython_wrapper=True
            )
        return self._functions[key]

    def compile_error(self, function: FunctionType, error: Exception) -> FastRLError:
        code, text = function.__code__, _COLOURS.sub("", str(error))
        loc = getattr(error, "loc", None)
        lines = re.findall(rf'{re.escape(Path(code.co_filename).name)}(?:", line | \()(\d+)', text)
        line = loc.line if loc is not None and loc.filename == code.co_filename else None
        line = line or int(lines[-1] if lines else code.co_firstlineno)
        reason = _reason(text)
        if code.co_filename == _ENTRY_FILE:
            name = self._entry.method_of_line.get(line, "observe")
            code = inspect.unwrap(getattr(type(self.env), name, function)).__code__
            line, reason = _last_line(code), f"{reason} (in what {name} takes or returns)"
        return FastRLError(
            f"{type(self.env).__name__} cannot be compiled: {reason}"
            f"{show_line(code.co_filename, line, code.co_name)}\n"
            'To run it interpreted, pass env_backend="gymnasium".'
        )


_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def _last_line(code: CodeType) -> int:
    return max(line or 0 for _, _, line in code.co_lines())


def _reason(text: str) -> str:
    """Picks the cause out of one of Numba's messages, which run to many lines."""
    if found := re.search(f"{Refusal.MARK}(.*)", text):
        return found[1]
    if "yield in a closure" in text:
        return "Numba has no generator expressions, so make it a list comprehension"
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("Failed in nopython mode")]
    if found := re.search(r">>> (.*)", text):
        hint = "; constants are read-only" if found[1].startswith("setitem(readonly") else ""
        return f"Numba has no {found[1]}{hint}"
    return lines[0] if lines else "Numba failed"


@register_pass(mutates_CFG=False, analysis_only=False)
class _Rewrite(FunctionPass):
    _name = "fastrl_rewrite"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        pipeline = state.pipeline
        Rewriter(pipeline.program, pipeline.function[0], state.func_ir, state.args).run()
        state.typingctx.refresh()  # The rewriting may have registered functions.
        state.targetctx.refresh()
        return True


class _Pipeline(CompilerBase):
    """Numba's passes for one function, with fastrl's rewriting and lowering among them."""

    program: Program
    function: list[Any]
    """The user's function. The list keeps it from becoming a method of this class."""

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_Rewrite, InlineClosureLikes)
        passes.add_pass_after(CheckedLowering, NativeLowering)
        passes.passes = [pair for pair in passes.passes if pair[0] is not NativeLowering]
        passes.finalize()
        return [passes]

    def compile_extra(self, func: Any) -> Any:
        (function,) = self.function
        try:
            return super().compile_extra(func)
        except (FastRLError, errors.ForceLiteralArg):
            raise
        except Exception as error:
            if is_library(function.__module__) and function.__code__.co_filename != _ENTRY_FILE:
                raise
            # Numba lets other errors through, so the innermost function gives the line.
            log.debug("Numba's own message: %s", error)
            raise self.program.compile_error(function, error) from None
