"""Imports optional dependencies, and says how to install one that is missing."""

import importlib
from typing import Any

from fastrl._utils.errors import FastRLError


def import_extra(module: str, package: str, extra: str, purpose: str) -> Any:
    """`package` is the module's name for pip, and `extra` is the fastrl extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FastRLError(
            f"{purpose} needs {package} ({error}): pip install {package}, or"
            f" pip install '.[{extra}]' in the checkout"
        ) from None
