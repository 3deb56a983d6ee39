"""Loads the compiled core, and selects the instruction set that `FASTRL_ISA` names."""

import os

try:
    import fastrl._core as core
except ModuleNotFoundError as error:
    raise ImportError(
        "fastrl's compiled core is not built for this Python: run `pip install .` in the checkout"
    ) from error

__all__ = ["core"]

if _isa := os.environ.get("FASTRL_ISA"):
    core.select_isa(_isa)
