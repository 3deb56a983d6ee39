"""Importing what only some commands need."""

import importlib
from typing import Any

from fastrl._utils.errors import FastRLError


def import_extra(module: str, package: str, extra: str, purpose: str) -> Any:
    """`package` is what pip calls it, and `extra` is the one of ours that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FastRLError(
            f"{purpose} needs {package} ({error}): pip install {package}, or"
            f" pip install '.[{extra}]' in the checkout"
        ) from None
