"""Stable-Baselines3 itself, which is used only if the caller has imported it."""

import sys
from typing import Any

_PACKAGES = ("stable_baselines3", "sb3_contrib")


def imported(module: str) -> Any:
    """Returns a module of `stable_baselines3.common`, or None if nobody has imported it."""
    return sys.modules.get(f"stable_baselines3.common.{module}")


def is_theirs(kind: Any) -> bool:
    """Whether it is a class that Stable-Baselines3 or sb3-contrib defines, and not a subclass."""
    return isinstance(kind, type) and kind.__module__.partition(".")[0] in _PACKAGES
