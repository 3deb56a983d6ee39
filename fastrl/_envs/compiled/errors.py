"""Words the failures of a `CompiledEnv`, with the line of the user's code that caused them."""

import linecache
import traceback
from pathlib import Path

from fastrl._envs.compiled.fingerprint import is_library
from fastrl._utils.errors import FastRLError, RunError


class IndexRunError(RunError, IndexError):
    """An index out of range is an `IndexError`, whether the code is compiled or not."""


def show_line(file: str, line: int, function: str) -> str:
    """It looks like an entry of a traceback, so that editors and notebooks link to it."""
    source = linecache.getline(file, line).strip()
    return f'\n  File "{file}", line {line}, in {function}' + (f"\n    {source}" if source else "")


def run_error(where: str, error: Exception) -> RunError:
    line = ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        # The frames that Numba makes for compiled code have no globals.
        is_own = Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parent)
        if not (is_own or is_library(frame.f_globals.get("__name__"))):
            line = show_line(frame.f_code.co_filename, number, frame.f_code.co_name)
    cause = str(error) if isinstance(error, FastRLError) else f"{type(error).__name__}: {error}"
    kind = IndexRunError if isinstance(error, IndexError) else RunError
    return kind(f"{where}: {cause}{line}")
