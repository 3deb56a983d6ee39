"""Which algorithm has which settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fastrl._config.acer import ACERSettings
from fastrl._config.base import AgentSettings
from fastrl._config.dqn import DQNSettings, QRDQNSettings
from fastrl._config.fields import fields_of, names_of, parse_settings
from fastrl._config.off_policy import (
    DDPGSettings,
    SACSettings,
    TD3Settings,
    TQCSettings,
)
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
    "tqc": TQCSettings,
    "dqn": DQNSettings,
    "qrdqn": QRDQNSettings,
}
# A checkpoint's weights depend on these settings, so they carry over to another algorithm.
_TRANSFERABLE = (
    *("seed", "preset", "env_kwargs", "env_backend", "max_episode_steps", "frame_stack"),
    *("obs_differences", "reward_shift", "reward_scale", "reward_clip", "net_backend", "net_arch"),
    *("critic_net_arch", "shared_trunk", "activation", "std_mode", "baseline", "n_critics"),
    *("normalize_obs", "normalize_reward", "normalize_value", "norm_obs_keys", "normalize_state"),
    *("use_masks", "central_critic", "state_key", "critic_sees_actions", "self_play", "cnn"),
    *("rnn", "rnn_size", "rnn_for", "layer_norm", "residual_blocks", "dueling"),
    *("env_wrapper", "atari_preprocessing", "clip_obs", "use_sde", "use_expln"),
)


def _fields_by_name() -> dict[str, dict[str, "dataclasses.Field[Any]"]]:
    fields: dict[str, dict[str, dataclasses.Field[Any]]] = {}
    for algo, schema in ALGORITHM_SETTINGS.items():
        for field in fields_of(schema):
            fields.setdefault(field.name, {})[algo] = field
    return fields


FIELDS_BY_NAME = _fields_by_name()
"""For each setting's name, the field of every algorithm that has the setting."""


def _most_permissive_field(name: str) -> Any:
    """A copy of the field whose type accepts the values that any algorithm accepts for `name`."""
    by_algo = FIELDS_BY_NAME[name]
    # That is the first algorithm's field, except that only SAC's `ent_coef` accepts `auto`.
    field = by_algo["sac"] if name == "ent_coef" else next(iter(by_algo.values()))
    default = None if field.default is dataclasses.MISSING else field.default
    return dataclasses.field(default=default, metadata=field.metadata)


ANY_ALGORITHM = dataclasses.make_dataclass(
    "AnyAlgorithm", [(name, Any, _most_permissive_field(name)) for name in FIELDS_BY_NAME]
)
"""The settings of all algorithms, for parsing flags and files before the algorithm is known."""


def parse_for(algo: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Parses the settings of `algo`. For another algorithm's setting, the error names its owner."""
    for name in values:
        owners = list(FIELDS_BY_NAME.get(name, [algo]))
        if algo not in owners:
            raise FastRLError(f"{algo} has no setting {name}, which is for {', '.join(owners)}")
    return parse_settings(values, ALGORITHM_SETTINGS[algo])


def transferable_settings(algo: str, source_algo: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that `algo` inherits when it starts from a checkpoint of `source_algo`."""
    if algo == source_algo:
        return dict(values)
    accepted = set(_TRANSFERABLE) & set(names_of(ALGORITHM_SETTINGS[algo]))
    return {name: value for name, value in values.items() if name in accepted}
