"""Translates the RL Zoo's `env_wrapper` and `vec_env_wrapper`, some of which are settings here."""

from typing import Any

from fastrl._config.fields import WRAPPERS
from fastrl._config.sb3_defaults import Unsupported, class_name, means
from fastrl._config.wrappers import WrapperSpec

_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_ATARI_DEFAULTS = {
    "noop_max": 30,
    "frame_skip": 4,
    "screen_size": 84,
    "terminal_on_life_loss": True,
    "clip_reward": True,
    "action_repeat_probability": 0,
}
_SCOREKEEPER = WrapperSpec("gymnasium.wrappers.RecordEpisodeStatistics")
# fastrl always does what these do.
_BUILT_IN = ("VecMonitor", "VecCheckNan", "VecTransposeImage")


def _is_standard_atari(spec: WrapperSpec) -> bool:
    return (
        spec.name == _ATARI_WRAPPER
        and not spec.args
        and all(
            key in _ATARI_DEFAULTS and means(value, _ATARI_DEFAULTS[key])
            for key, value in spec.kwargs.items()
        )
    )


def env_wrapper(value: Any, values: dict[str, Any]) -> dict[str, Any]:
    """`values` is the whole entry. One with `atari_preprocessing` is left as it is."""
    specs = WRAPPERS.parse("env_wrapper", value)
    if not specs or specs[0].name != _ATARI_WRAPPER or "atari_preprocessing" in values:
        return {"env_wrapper": specs}
    if _is_standard_atari(specs[0]):
        return {"atari_preprocessing": True, "env_wrapper": specs[1:]}
    # The Zoo records the scores inside this wrapper, which clips the rewards.
    return {"atari_preprocessing": False, "env_wrapper": (_SCOREKEEPER, *specs)}


def vec_env_wrapper(value: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    rejected = []
    for spec in WRAPPERS.parse("vec_env_wrapper", value):
        name = class_name(spec.name)
        if name == "VecFrameStack" and list(spec.kwargs) == ["n_stack"] and not settings:
            settings["frame_stack"] = spec.kwargs["n_stack"]
        elif name not in _BUILT_IN:
            rejected.append(f"vec_env_wrapper's {spec.name}")
    if rejected:
        raise Unsupported(*rejected)
    return settings
