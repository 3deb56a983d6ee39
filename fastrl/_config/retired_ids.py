"""Environment ids that have been retired, and their successors."""

import importlib.util
import re

import gymnasium
from gymnasium.envs.registration import EnvSpec

_VERSIONED_ID = re.compile(r"(.+)-v(\d{1,9})")
_MOST_RETIRED_VERSIONS = 100


def _is_placeholder(spec: EnvSpec) -> bool:
    """Gymnasium keeps the ids of its mujoco-py tasks, with a function that only raises.

    Gymnasium-Robotics keeps the classes too, which run only if mujoco-py is installed.
    """
    if isinstance(spec.entry_point, str) and ":MujocoPy" in spec.entry_point:
        return importlib.util.find_spec("mujoco_py") is None
    return getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"


def successor_of(env_id: str) -> str | None:
    """Returns the newest version of a retired id, and None for any other id.

    As in Gymnasium, an id is retired if it is not registered and a later version of it is.
    """
    match, registered = _VERSIONED_ID.fullmatch(env_id), gymnasium.registry.get(env_id)
    if match is None or (registered is not None and not _is_placeholder(registered)):
        return None
    name, version = match[1], int(match[2])
    versions = [
        spec.version
        for spec in gymnasium.registry.values()
        if spec.version is not None and spec.id == f"{name}-v{spec.version}"
    ]
    newest = max(versions, default=version)
    return f"{name}-v{newest}" if newest > version else None


def equivalent_ids(env_id: str) -> list[str]:
    """The ids that may name this environment, in order of preference.

    They are the id without any `module:`, the id as given, its successor if it is retired, and the
    retired versions that have the same successor, newest first.
    """
    plain = env_id.rpartition(":")[2]
    current = successor_of(plain) or plain
    retired = []
    if match := _VERSIONED_ID.fullmatch(current):
        versions = reversed(range(min(int(match[2]), _MOST_RETIRED_VERSIONS)))
        older_ids = (f"{match[1]}-v{version}" for version in versions)
        retired = [older for older in older_ids if successor_of(older) == current]
    return list(dict.fromkeys([plain, env_id, current, *retired]))
