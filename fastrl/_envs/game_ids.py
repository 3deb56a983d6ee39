"""The ids in PettingZoo's registry."""

import importlib
from collections.abc import Mapping
from typing import Any

from fastrl._errors import FastRLError

_KINDS = ("parallel", "aec")


def game_ids() -> dict[str, str]:
    """Each one's kind. There are none without PettingZoo."""
    try:
        zoo = importlib.import_module("pettingzoo")
    except ImportError:
        return {}
    return {i: kind for kind in reversed(_KINDS) for i in getattr(zoo, f"{kind}_registry", ())}


def make_game(resolved_id: str, kwargs: Mapping[str, Any]) -> Any:
    module, _, env_id = resolved_id.rpartition(":")
    if module:  # A worker process has yet to register it.
        importlib.import_module(module)
    try:
        return importlib.import_module("pettingzoo").make(game_ids()[env_id], env_id, **kwargs)
    except TypeError as error:
        if not kwargs or "unexpected keyword argument" not in str(error):
            raise
        raise FastRLError(f"env_kwargs do not fit {env_id}: {error}") from None
    except Exception as error:
        if not isinstance(error.__cause__, ImportError):
            raise
        raise FastRLError(f"{env_id} does not load: {error}") from None
