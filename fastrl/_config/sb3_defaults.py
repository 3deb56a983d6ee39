"""The options of Stable-Baselines3 that fastrl lacks, at the values that ask for nothing.

Files often spell these out. At any other value, fastrl would have to ignore the option, so it
refuses the file.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from fastrl._config.fields import BOOLEAN, FINITE
from fastrl._config.off_policy import OffPolicyActorCriticSettings
from fastrl._config.registry import ALGORITHM_SETTINGS

CLIP_OBS = 10
# No value of these changes what is learnt. They decide what is printed, or save memory in a way
# that fastrl always does.
_HARMLESS = ("verbose", "progress_bar", "log_interval", "optimize_memory_usage")
# Stable-Baselines3 reads these only with `use_sde`.
_ONLY_WITH_SDE = {
    "sde_sample_freq": -1,
    "use_sde_at_warmup": False,
    "full_std": True,
    "use_expln": False,
    "clip_mean": 2,
}
SDE_OPTIONS = ("use_sde", *_ONLY_WITH_SDE)
# `None` also stands for an empty table or list.
_TOP_LEVEL: dict[str, Any] = {
    "use_sde": False,
    "stats_window_size": 100,
    "_init_setup_model": True,
    "clip_obs": CLIP_OBS,
    **dict.fromkeys(("action_noise", "tensorboard_log", "policy_kwargs")),
    **dict.fromkeys(("replay_buffer_class", "replay_buffer_kwargs")),
    **dict.fromkeys(("rollout_buffer_class", "rollout_buffer_kwargs")),
    **dict.fromkeys(("vec_env_wrapper", "callback", "monitor_kwargs")),
    **dict.fromkeys(("seed", "frame_stack")),
}
_BUFFER_CLASSES = {
    "replay_buffer_class": ("ReplayBuffer", "DictReplayBuffer"),
    "rollout_buffer_class": ("RolloutBuffer", "DictRolloutBuffer"),
}
_POLICY_KWARGS: dict[str, Any] = {
    "use_sde": False,
    "squash_output": False,
    "normalize_images": True,
    "n_lstm_layers": 1,
    "shared_lstm": False,
    **dict.fromkeys(("features_extractor_kwargs", "optimizer_kwargs", "lstm_kwargs")),
}
_VEC_NORMALIZE: dict[str, Any] = {"training": True, "epsilon": 1e-8}
_REPLAY_BUFFER_KWARGS: dict[str, Any] = {
    "handle_timeout_termination": True,
    "copy_info_dict": False,
    "online_sampling": True,
}
_EXTRACTORS = {"cnn": "NatureCNN", "multiinput": "CombinedExtractor"}


class Unsupported(ValueError):
    """Each argument names an option that fastrl does not support, ending with the option's key."""


def means(value: Any, default: Any) -> bool:
    """Whether `value` is one of the ways in which a file may write `default`."""
    if default is None:
        if isinstance(value, str):
            return value.strip().lower() in ("", "none", "null", "{}", "dict()")
        return value is None or value in ([], {})
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return bool((BOOLEAN if isinstance(default, bool) else FINITE).convert(value) == default)
    return False


def class_name(value: Any) -> str:
    """The last part of a name such as `torch.nn.ReLU`."""
    return str(value).rpartition(".")[2]


def uses_sde(entry: Mapping[str, Any]) -> bool:
    return means(entry.get("use_sde"), True)


def _is_default_of_sde(key: str, value: Any, entry: Mapping[str, Any]) -> bool:
    return key in _ONLY_WITH_SDE and (not uses_sde(entry) or means(value, _ONLY_WITH_SDE[key]))


def is_default_option(key: str, value: Any, entry: Mapping[str, Any]) -> bool:
    """`entry` holds all of the file's options."""
    if key in _HARMLESS or _is_default_of_sde(key, value, entry):
        return True
    if key in _BUFFER_CLASSES and class_name(value) in _BUFFER_CLASSES[key]:
        return True
    # An empty table is a choice here: it turns normalising on, or clears inherited arguments.
    if key in ("normalize", "env_kwargs"):
        return value is None
    return key in _TOP_LEVEL and means(value, _TOP_LEVEL[key])


def is_default_normalize_option(key: str, value: Any) -> bool:
    return key in _VEC_NORMALIZE and means(value, _VEC_NORMALIZE[key])


def is_default_replay_buffer_kwarg(key: str, value: Any) -> bool:
    return key in _REPLAY_BUFFER_KWARGS and means(value, _REPLAY_BUFFER_KWARGS[key])


def is_default_policy_kwarg(
    key: str, value: Any, algo: str | None, entry: Mapping[str, Any]
) -> bool:
    """Some of these defaults depend on the algorithm, or on the file's other options."""
    schema = ALGORITHM_SETTINGS[algo or "ppo"]
    kind = str(entry.get("policy") or "mlp").lower().removesuffix("policy").removesuffix("lstm")
    if _is_default_of_sde(key, value, entry):
        return True
    if key == "net_arch":
        return value is None or (isinstance(value, str) and value.lower() == "none")
    if key == "share_features_extractor":
        is_shared = not issubclass(schema, OffPolicyActorCriticSettings)
        return kind == "mlp" or means(value, is_shared)  # An MLP's extractor has no weights.
    if key == "features_extractor_class":
        return class_name(value) == _EXTRACTORS.get(kind, "FlattenExtractor")
    if key == "optimizer_class":
        return class_name(value) == "Adam" and not hasattr(schema, "use_rms_prop")
    if key == "optimizer_kwargs" and isinstance(value, dict) and list(value) == ["eps"]:
        return means(value["eps"], schema().adam_epsilon)
    if key == "n_critics":
        return algo == "ddpg" and means(value, 1)
    return key in _POLICY_KWARGS and means(value, _POLICY_KWARGS[key])
