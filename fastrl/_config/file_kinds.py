"""Tells apart the kinds of nested config file: the RL Zoo's, rl_games' and other libraries'."""

import re
from collections.abc import Mapping
from typing import Any

import gymnasium

from fastrl._utils.errors import FastRLError

# A version, or the end of a module or a namespace. The name of a section has none of these.
_MARK_OF_AN_ID = re.compile(r"[-_]v\d+$|[:/]", re.IGNORECASE)
SHARED_ENTRIES = ("default", "atari")
# Besides the keys that end in `_kwargs`, these may have a table as their value in a flat file.
_KEYS_OF_TABLES = ("normalize", "net_arch", "env_wrapper", "vec_env_wrapper", "callback")
# The sections by which another library's files are known.
_SECTIONS_OF_LIBRARIES = (
    ("rsl_rl", {"algorithm", "policy"}),
    ("rsl_rl", {"algorithm", "runner"}),
    ("rsl_rl", {"algorithm", "actor", "critic"}),
    ("skrl", {"models", "agent"}),
    ("ML-Agents", {"behaviors"}),
)
_INSIDE_RL_GAMES_PARAMS = {"algo", "model", "network", "config"}


def _may_hold_a_table(key: Any) -> bool:
    name = str(key).strip().lower().replace("-", "_")
    return name.endswith("_kwargs") or name in _KEYS_OF_TABLES


def _is_env_id(key: str, entry: Mapping[Any, Any]) -> bool:
    if _MARK_OF_AN_ID.search(key):
        return True
    # An id need not have a version, but unlike most names of sections it is capitalised.
    return key[:1].isupper() and "n_timesteps" in entry


def is_keyed_by_env(table: Mapping[Any, Any], env_ids: list[str]) -> bool:
    """Whether a file has one entry for each environment id, as the Zoo's files do.

    `env_ids` are the names of the environment that the user has chosen, if any.
    """
    if any(not isinstance(entry, dict) or _may_hold_a_table(key) for key, entry in table.items()):
        return False
    if all(key in SHARED_ENTRIES for key in table):
        return True
    known_ids = {*env_ids, *(spec.name for spec in gymnasium.registry.values())}
    return any(key in known_ids or _is_env_id(str(key), entry) for key, entry in table.items())


def is_of_rl_games(table: Mapping[Any, Any]) -> bool:
    params = table.get("params")
    return isinstance(params, dict) and not _INSIDE_RL_GAMES_PARAMS.isdisjoint(params)


def require_flat(table: Mapping[str, Any]) -> None:
    """Raises an error that says what the file is, unless its top-level keys may be settings."""
    if {"log_folder", "trained_agent"} <= set(table):
        raise FastRLError(
            "it holds the arguments of the RL Zoo's command: pass the config.yml beside it, with"
            " --algo and --env"
        )
    sections = [k for k, v in table.items() if isinstance(v, dict) and not _may_hold_a_table(k)]
    if not sections:
        return
    remedy = "write fastrl's settings as the top-level keys of a file"
    for library, telling in _SECTIONS_OF_LIBRARIES:
        if telling <= set(sections):
            raise FastRLError(
                f"it looks like a config file of {library}, with settings under"
                f" {' and '.join(sorted(telling))}, and fastrl does not read those: {remedy}"
            )
    raise FastRLError(
        f"it has nested sections ({', '.join(sections[:5])}), which fastrl does not read: {remedy},"
        " or if a section is named after an environment, choose it with --env"
    )
