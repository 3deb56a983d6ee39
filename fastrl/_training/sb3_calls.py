"""Recognises a call that was written for Stable-Baselines3, and points to `fastrl.sb3`."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fastrl._config.hints import SB3_ARGUMENTS, USE_SB3_CLASSES, hint_for
from fastrl._config.registry import FIELDS_BY_NAME
from fastrl._utils.errors import FastRLError

MethodT = TypeVar("MethodT", bound=Callable[..., Any])


def _is_policy(value: Any) -> bool:
    """Whether it is a name such as `MlpPolicy`, or one of the classes that such names stand for."""
    if isinstance(value, type):
        return hasattr(value, "obs_to_tensor")
    pattern = "(Mlp|Cnn|MultiInput)(Lstm)?Policy"
    return isinstance(value, str) and re.fullmatch(pattern, value) is not None


def refusing_sb3_arguments(method: MethodT) -> MethodT:
    """Python's own error for a second positional argument would not say what to do."""

    @functools.wraps(method)
    def checked(self: Any, *arguments: Any, **named: Any) -> Any:
        if "policy" in named or (arguments and _is_policy(arguments[0])):
            raise FastRLError(
                "an agent takes no policy argument, since its policy follows from the spaces, and"
                f" net_arch gives its layers. {USE_SB3_CLASSES}"
            )
        for name in named:
            if name in SB3_ARGUMENTS:
                hint = hint_for(name, FIELDS_BY_NAME).removesuffix("?")
                end = "?" if "did you mean" in hint else "."
                raise FastRLError(f"unknown setting {name!r}{hint}{end} {USE_SB3_CLASSES}")
        return method(self, *arguments, **named)

    return cast(MethodT, checked)
