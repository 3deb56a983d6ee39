"""What to tell a user whose environment id is not registered."""

import difflib
import importlib.util
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple


class _Package(NamedTuple):
    distribution: str
    module: str
    """Importing it registers the ids."""
    ids: str
    """A regular expression for how its ids begin."""


_ATARI_GAMES = (
    "Asterix|Asteroids|BeamRider|Boxing|Breakout|Enduro|Freeway|MontezumaRevenge|MsPacman|Pong"
    "|Qbert|Seaquest|SpaceInvaders"
)
_ATARI_IDS = rf"ALE/|\w+(NoFrameskip|Deterministic)-v|({_ATARI_GAMES})(-|$)"
_PACKAGES = (
    _Package("minigrid", "minigrid", "MiniGrid-|BabyAI-"),
    _Package(
        "gymnasium-robotics",
        "gymnasium_robotics",
        "Fetch[A-Z]|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_|FrankaKitchen",
    ),
    _Package("panda-gym", "panda_gym", "Panda[A-Z]"),
    _Package("highway-env", "highway_env", "(highway|merge|roundabout|parking|intersection)-"),
    _Package("rl_zoo3", "rl_zoo3.import_envs", r"\w+NoVel-v"),
    _Package("pybullet-envs-gymnasium", "pybullet_envs_gymnasium", r"\w+Bullet\w*Env-v"),
    _Package("mpe2", "mpe2", "mpe/"),
)
# Below this, two names share little more than their length and a few letters.
_LEAST_SIMILARITY = 0.75


def register_atari_games(env_id: str) -> None:
    """Importing ale-py registers its ids, so those need no `ale_py:` prefix."""
    if re.match(_ATARI_IDS, env_id) and importlib.util.find_spec("ale_py") is not None:
        importlib.import_module("ale_py")


def _split_version(env_id: str) -> tuple[str, int]:
    """Returns the id's name in lower case, and its version, which is -1 if it has none."""
    if match := re.fullmatch(r"(.*)[-_]v(\d{1,9})", env_id.lower()):
        return match[1], int(match[2])
    return env_id.lower(), -1


def _closest_id(env_id: str, known: Iterable[str]) -> str | None:
    """It compares names only, since a shared namespace or version makes any two ids look alike."""
    typed, typed_version = _split_version(env_id)
    namespace, _, name = typed.rpartition("/")
    ranked = []
    for other in known:
        other_name, version = _split_version(other)
        other_namespace, _, other_name = other_name.rpartition("/")
        similarity = difflib.SequenceMatcher(None, name, other_name).ratio()
        if similarity >= _LEAST_SIMILARITY:
            matches = (other_namespace == namespace, version == typed_version)
            ranked.append((similarity, *matches, version, other))
    return max(ranked)[-1] if ranked else None


def _package_hint(env_id: str) -> str | None:
    """Names the package that has such ids, unless it has already registered its own."""
    if re.match(_ATARI_IDS, env_id) and sys.modules.get("ale_py") is None:
        return "; Atari games need ale-py: pip install ale-py"
    if re.fullmatch(rf"({_ATARI_GAMES})-v5", env_id):
        return f"; did you mean ALE/{env_id}?"  # Version 5 exists only in this namespace.
    for package in _PACKAGES:
        if re.match(package.ids, env_id) and package.module not in sys.modules:
            is_installed = importlib.util.find_spec(package.module.partition(".")[0]) is not None
            install = "" if is_installed else f"pip install {package.distribution}, and "
            return (
                f"; {package.distribution} registers such ids: {install}name it"
                f" {package.module}:{env_id}"
            )
    return None


def unknown_id_hint(env_id: str, known: Iterable[str], *, name_packages: bool) -> str:
    """Returns the end of the message. EnvPool has its own ids, so no package can add to those."""
    if name_packages and (hint := _package_hint(env_id)):
        return hint
    if closest := _closest_id(env_id, known):
        return f"; did you mean {closest}?"
    return "; for an id that a package registers, type package:Id" if name_packages else ""
