"""Which algorithm has which settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastrl._errors import FastRLError
from fastrl._settings.agent import AgentSettings
from fastrl._settings.on_policy import OnPolicySettings
from fastrl._settings.ppo import A2CSettings, PPGSettings, PPOSettings
from fastrl._settings.schema import fields_of, names_of, parse_settings
from fastrl._settings.trpo import NPGSettings, TRPOSettings

ALGORITHM_SETTINGS: dict[str, type[OnPolicySettings]] = {
    "ppo": PPOSettings,
    "a2c": A2CSettings,
    "ppg": PPGSettings,
    "trpo": TRPOSettings,
    "npg": NPGSettings,
}


def parse_for(algo: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """`parse_settings`, whose error says so if a name is another algorithm's."""
    for name in values:
        owners = list(_VERSIONS.get(name, [algo]))
        if algo not in owners:
            raise FastRLError(f"{algo} has no setting {name}, which is for {', '.join(owners)}")
    return parse_settings(values, ALGORITHM_SETTINGS[algo])


def _versions() -> dict[str, dict[str, "dataclasses.Field[Any]"]]:
    """Each setting as each algorithm has it."""
    versions: dict[str, dict[str, dataclasses.Field[Any]]] = {}
    for algo, schema in ALGORITHM_SETTINGS.items():
        for field in fields_of(schema):
            versions.setdefault(field.name, {})[algo] = field
    return versions


def _merged(versions: Mapping[str, "dataclasses.Field[Any]"]) -> Any:
    """The first algorithm's version, whose kind is the widest, with the help of all."""
    helps: dict[str, list[str]] = {}
    defaults: dict[Any, list[str]] = {}
    for algo, field in versions.items():
        helps.setdefault(field.metadata["help"], []).append(algo)
        defaults.setdefault(field.default, []).append(algo)
    first = next(iter(versions.values()))
    texts = [
        text if len(algos) == len(ALGORITHM_SETTINGS) else f"[{', '.join(algos)}] {text}"
        for text, algos in helps.items()
    ]
    others = {", ".join(algos): default for default, algos in list(defaults.items())[1:]}
    metadata = {**first.metadata, "help": " ".join(texts), "other_defaults": others}
    default = None if first.default is dataclasses.MISSING else first.default
    return dataclasses.field(default=default, metadata=metadata)


_VERSIONS = _versions()
ANY_ALGORITHM = dataclasses.make_dataclass(
    "AnyAlgorithm", [(name, Any, _merged(versions)) for name, versions in _VERSIONS.items()]
)
"""The schema of flags and files, which are read before the algorithm is known."""


def shared_by(algo: str, other: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """What `algo` can take over from the settings of `other`: all, or what shapes the policy."""
    if algo == other:
        return dict(values)
    shaping = {*names_of(AgentSettings), "std_mode", "baseline"} - {
        "total_timesteps",
        "total_episodes",
    }
    return {name: value for name, value in values.items() if name in shaping}
