"""Decides whether the module of a wrapper or an id `module:Id` may be imported, and from where.

A run folder may have been downloaded, so no code in one runs unless the command line names it.
"""

import importlib.util
import os
import shlex
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from fastrl._cli.train_flags import GivenSettings
from fastrl._config.run import RunSettings
from fastrl._config.wrappers import Wrappers
from fastrl._envs.registry import import_registrar
from fastrl._envs.wrappers import import_wrappers
from fastrl._training.runs.run_dir import CONFIG, is_group_folder, is_run_folder
from fastrl._utils.errors import FastRLError, log


def _enclosing_run(path: Path, known_run: Path | None = None) -> Path | None:
    """The run folder that holds `path`, or that holds the file that `path` links to."""
    known = known_run and known_run.resolve()
    for form in (Path(os.path.abspath(path)), path.resolve()):
        for folder in (form, *form.parents):
            if folder.resolve() == known or is_run_folder(folder) or is_group_folder(folder):
                return folder
    return None


def works_inside_a_run(known_run: Path | None = None) -> bool:
    return _enclosing_run(Path.cwd(), known_run) is not None


def _search_working_directory() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def allow_local_modules(env_id: str) -> str:
    """Lets an id from the command line import from the working directory. Returns the id."""
    if ":" in env_id:
        _search_working_directory()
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


def _is_installed(module: str) -> bool:
    spec = _find_installed(module.partition(".")[0])
    return spec is not None and spec.origin is not None


def _allow_module_from_file(module: str, config: Path, run: Path | None, flag: str) -> None:
    """Refuses a module inside a run folder, and logs any other. `flag` is the way to trust it."""
    # The working directory is searched only if it must be, since a run there could have the name
    # of an optional library.
    if not _is_installed(module) and not works_inside_a_run(run):
        _search_working_directory()
    for location in _locations(module):
        if folder := _enclosing_run(Path(location), run):
            raise FastRLError(
                f"{config} names the module {module}, which is inside the run folder {folder}, and"
                f" fastrl runs no code from there unasked: if you trust it, pass {flag}"
            )
    log.warning("importing %s, which %s names", module, config)


def allow_stored_module(
    env_id: str, config: Path, run: Path | None = None, *, flag: str = "--env"
) -> str:
    """Like `allow_local_modules`, for an id from the file `config`, which may be that of `run`."""
    module = env_id.rpartition(":")[0]
    # Otherwise there is no module, or else looking up the id refuses its name.
    if all(part.isidentifier() for part in module.split(".")):
        _allow_module_from_file(module, config, run, f"{flag} {shlex.quote(env_id)}")
    return env_id


def import_eval_env(run: RunSettings, given: GivenSettings) -> None:
    """Imports the module of `eval_env`, which a flag, a config file or a resumed run names."""
    if not isinstance(env_id := run.eval_env, str):
        return
    if given.file_naming_eval_env is not None:
        allow_stored_module(env_id, given.file_naming_eval_env, flag="--eval-env")
    elif "eval_env" in given.run:
        allow_local_modules(env_id)
    elif run.resume is not None:
        folder = Path(run.resume).expanduser()
        allow_stored_module(env_id, folder / CONFIG, folder, flag="--eval-env")
    import_registrar(env_id)


def wrapper_flag(wrappers: Wrappers) -> str:
    return shlex.join(["--env-wrapper", *map(str, wrappers)])


def modules_to_import(wrappers: Wrappers) -> list[str]:
    modules = dict.fromkeys(spec.module for spec in wrappers)
    return [module for module in modules if module is not None and module not in sys.modules]


def import_given_wrappers(wrappers: Wrappers) -> Wrappers:
    """Wrappers that the command line names may come from the working directory."""
    if not all(map(_is_installed, modules_to_import(wrappers))):
        _search_working_directory()
    return import_wrappers(wrappers)


def import_stored_wrappers(wrappers: Wrappers, config: Path, run: Path | None = None) -> Wrappers:
    """Imports the wrappers that the file `config` names, which may be that of `run`."""
    for module in modules_to_import(wrappers):
        _allow_module_from_file(module, config, run, wrapper_flag(wrappers))
    return import_wrappers(wrappers)
