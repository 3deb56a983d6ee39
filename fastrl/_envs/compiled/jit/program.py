"""Compiles a `CompiledEnv`'s methods into one C function, or loads that from the cache on disk."""

import hashlib
import inspect
import re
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
from fastrl._envs.compiled.jit import cache, memory
from fastrl._envs.compiled.jit.lowering import CheckedLowering
from fastrl._envs.compiled.jit.memory import InstanceType, Refusal
from fastrl._envs.compiled.jit.names import without_super_opcode
from fastrl._envs.compiled.jit.rewrite import Rewriter
from fastrl._envs.compiled.layout import Layout
from fastrl._envs.spaces.trees import Space, branches
from fastrl._utils.errors import FastRLError, log

_ADDRESSES = (types.int64,) * 7
_ENTRY_FILE = "<entry>"
_LOADED: dict[str, Any] = {}
"""Maps a digest to Numba's result of compiling. Numba never unloads code, so neither does this."""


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
            *(_COMPILER, cache.processor(), self.fingerprint.digest, layout.slots, self.dict_keys),
            *(entry.source, entry.helpers, [x.tolist() for x in entry.constants.values()]),
            None if self.fingerprint.is_complete else uuid.uuid4(),
        )
        self.digest = hashlib.sha256(repr(described).encode()).hexdigest()[:32]
        self._functions: dict[Any, Any] = {}
        self.getters: dict[str, Any] = {}
        self.setters: dict[str, Any] = {}
        self._scope: dict[str, Any] = {}
        if self.digest not in _LOADED:
            _LOADED[self.digest] = cache.load(self.digest) or self._compile_and_save()
        result = _LOADED[self.digest]
        wrapper = result.fndesc.llvm_cfunc_wrapper_name
        self.address: int = result.library.get_pointer_to_function(wrapper)

    def raise_from_compiled_code(self, *addresses: int) -> None:
        """Calls the function, and lets any exception through. It has to compile it again."""
        self._compile("entry_that_raises")(*addresses)

    def _compile_and_save(self) -> Any:
        name = type(self.env).__name__
        log.info("compiling %s", name)
        (result,) = self._compile("entry", no_cpython_wrapper=True).overloads.values()
        problem: str | None = "it uses an object whose content cannot be digested"
        if not self.fingerprint.is_complete or (problem := cache.save(self.digest, result)):
            log.warning("%s will be compiled in every run, since %s", name, problem)
        return result

    def _compile(self, name: str, **options: bool) -> Any:
        if not self._scope:
            self._prepare()
        function = self._scope[name]
        function.__qualname__ = f"{name}_{self.digest}"
        try:
            return numba.njit([_ADDRESSES], **options)(function)
        except FastRLError as error:  # Its traceback is hundreds of lines of Numba's own.
            raise error.with_traceback(None) from None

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
