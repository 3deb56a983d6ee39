"""Decides whether the module of an id such as `module:Id` may be imported, and from where.

A run folder may have been downloaded, so no code in one runs unless the command line names it.
"""

import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from fastrl._training.runs.run_dir import is_run_folder
from fastrl._utils.errors import FastRLError, log


def _enclosing_run(path: Path, known_run: Path | None = None) -> Path | None:
    """The run folder that holds `path`, or that holds the file that `path` links to."""
    known = known_run and known_run.resolve()
    for form in (Path(os.path.abspath(path)), path.resolve()):
        for folder in (form, *form.parents):
            if folder.resolve() == known or is_run_folder(folder):
                return folder
    return None


def works_inside_a_run(known_run: Path | None = None) -> bool:
    return _enclosing_run(Path.cwd(), known_run) is not None


def allow_local_modules(env_id: str) -> str:
    """Lets an id from the command line import from the working directory. Returns the id."""
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return env_id


def _find_installed(name: str) -> ModuleSpec | None:
    """Looks for a top-level module, which imports nothing."""
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # It is already imported, and has no spec.
        return None


def _locations(module: str) -> Iterator[str]:
    """Yields the files and folders that importing `module` would use, without importing it."""
    first, *rest = module.split(".")
    spec = _find_installed(first) or PathFinder.find_spec(first, [os.getcwd()])
    while spec is not None:
        folders = list(spec.submodule_search_locations or ())
        if spec.has_location and spec.origin is not None:
            yield spec.origin
        yield from folders
        spec = PathFinder.find_spec(rest.pop(0), folders) if rest else None


def allow_stored_module(env_id: str, config: Path, run: Path | None = None) -> str:
    """Like `allow_local_modules`, for an id from the file `config`, which may be that of `run`.

    It refuses a module inside a run folder, and logs any other.
    """
    module = env_id.rpartition(":")[0]
    if not all(part.isidentifier() for part in module.split(".")):
        return env_id  # There is no module, or else looking up the id refuses its name.
    # The working directory is searched only if it must be, since a run there could have the name
    # of an optional library.
    installed = _find_installed(module.partition(".")[0])
    if (installed is None or installed.origin is None) and not works_inside_a_run(run):
        allow_local_modules(env_id)
    for location in _locations(module):
        if folder := _enclosing_run(Path(location), run):
            raise FastRLError(
                f"{config} names the module {module}, which is inside the run folder {folder}, and"
                " fastrl runs no code from there unasked: if you trust it, pass"
                f" --env {shlex.quote(env_id)}"
            )
    log.warning("importing %s, which %s names", module, config)
    return env_id
