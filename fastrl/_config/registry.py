"""Which algorithm has which settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastrl._config.base import AgentSettings
from fastrl._config.fields import fields_of, names_of, parse_settings
from fastrl._config.off_policy import ACERSettings, DDPGSettings, SACSettings, TD3Settings
from fastrl._config.ppo import A2CSettings, PPGSettings, PPOSettings
from fastrl._config.trpo import NPGSettings, TRPOSettings
from fastrl._utils.errors import FastRLError

ALGORITHM_SETTINGS: dict[str, type[AgentSettings]] = {
    "ppo": PPOSettings,
    "a2c": A2CSettings,
    "ppg": PPGSettings,
    "trpo": TRPOSettings,
    "npg": NPGSettings,
    "acer": ACERSettings,
    "ddpg": DDPGSettings,
    "td3": TD3Settings,
    "sac": SACSettings,
}
# What a checkpoint's weights depend on.
_SHAPING = (
    *("seed", "preset", "env_kwargs", "env_backend", "max_episode_steps", "frame_stack"),
    *("obs_differences", "reward_shift", "reward_scale", "reward_clip", "net_backend", "net_arch"),
    *("critic_net_arch", "shared_trunk", "activation", "std_mode", "baseline", "n_critics"),
    *("normalize_obs", "normalize_reward", "normalize_value", "norm_obs_keys", "normalize_state"),
    *("use_masks", "central_critic", "state_key", "critic_sees_actions", "self_play", "cnn"),
    *("rnn", "rnn_size", "rnn_for"),
)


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
    """The first algorithm's version, with the help of all, and their values."""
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
    # The first algorithm's kinds take all that the others' do, but for SAC's temperature.
    field_type = (
        versions["sac"].metadata["type"] if first.name == "ent_coef" else first.metadata["type"]
    )
    metadata = {
        **first.metadata,
        "type": field_type,
        "help": " ".join(texts),
        "other_defaults": others,
    }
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
    own = names_of(ALGORITHM_SETTINGS[algo])
    return {name: value for name, value in values.items() if name in _SHAPING and name in own}
