"""Translates the arguments of Stable-Baselines3's classes to an agent's settings.

An entry of the RL Zoo is a table of such arguments, so `rl_zoo` does most of the work.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._config import rl_zoo
from fastrl._config.fields import NOT_NEGATIVE_COEF, names_of
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._config.schedules import Function
from fastrl._envs.spaces import Space
from fastrl._utils.errors import FastRLError
from fastrl.sb3._extractors import EXTRACTOR_KEYS, ExtractorChoice, NatureCNN
from fastrl.sb3._library import is_theirs

Schedule = float | Callable[[float], float]
Options = dict[str, Any] | None
# The model itself honours these.
_NOT_SETTINGS = ("stats_window_size", "tensorboard_log", "verbose", "action_noise")
TIME_LIMIT_KEY = "handle_timeout_termination"


def policy_kind(policy: Any, *, is_recurrent: bool) -> str:
    """Returns `Mlp`, `Cnn` or `MultiInput` for a policy's name, or for one of SB3's own classes."""
    ending = "LstmPolicy" if is_recurrent else "Policy"
    if is_theirs(policy):
        found = re.search("Cnn|MultiInput", policy.__name__)
        return found[0] if found else "Mlp"
    if isinstance(policy, type):
        raise FastRLError(
            f"the policy class {policy.__name__} is not supported, since fastrl builds the networks"
            f" itself: pass the name Mlp{ending}, with any features_extractor_class, or give your"
            " modules to one of fastrl's own agents as actor= and critic="
        )
    if isinstance(policy, str) and (found := re.fullmatch(f"(Mlp|Cnn|MultiInput){ending}", policy)):
        return found[1]
    raise FastRLError(
        f"policy must be Mlp{ending}, Cnn{ending} or MultiInput{ending}, not {policy!r}"
    )


def require_fitting_policy(kind: str, policy_kwargs: Mapping[str, Any], space: Space) -> None:
    is_dict = isinstance(space, spaces.Dict)
    if is_dict and kind != "MultiInput":
        raise FastRLError(f"a Dict observation space needs a MultiInputPolicy, not {kind}Policy")
    if kind == "MultiInput" and not (is_dict or "features_extractor_class" in policy_kwargs):
        raise FastRLError(f"a MultiInputPolicy needs a Dict observation space, not {space}")


def as_table(name: str, value: Any) -> dict[str, Any]:
    if not (value is None or isinstance(value, Mapping)):
        raise FastRLError(f"{name} must be a dict or None, not {value!r}")
    return dict(value or {})


def _as_in_a_file(value: Any) -> Any:
    """A file names a class. A class of the user's gets a name that no library's class has."""
    if isinstance(value, type):
        is_known = is_theirs(value) or value.__module__.startswith(("torch.", "fastrl."))
        return value.__name__ if is_known else f"(your class {value.__name__})"
    if isinstance(value, Mapping):
        return {key: _as_in_a_file(entry) for key, entry in value.items()}
    return value


def as_setting(name: str, value: Any) -> Any:
    """Rewrites the values that Stable-Baselines3 takes and a setting of that name would refuse."""
    if name == "max_grad_norm" and isinstance(value, float) and value == math.inf:
        return None
    if name in ("learning_rate", "clip_range") and isinstance(value, int | float) and value == 0:
        return Constant(0.0)
    return value


class Constant:
    """A schedule that keeps its value."""

    def __init__(self, value: float) -> None:
        self.value = value

    def __call__(self, progress_remaining: float) -> float:
        return self.value


def as_schedule(value: Any) -> Any:
    """A function of the remaining progress, which Stable-Baselines3 makes of every coefficient."""
    if isinstance(value, str) and value.startswith("lin_"):  # A setting has come from a file.
        value = Function(NOT_NEGATIVE_COEF.convert(value))  # It reverses the progress.
    return value if value is None or callable(value) else Constant(value)


def translate(
    algo: str,
    arguments: Mapping[str, Any],
    extractor: ExtractorChoice,
    n_envs: int,
    *,
    is_recurrent: bool,
) -> dict[str, Any]:
    """Returns the settings, with Stable-Baselines3's defaults, or lists what is not supported."""
    entry = {
        name: _as_in_a_file(as_setting(name, value))
        for name, value in arguments.items()
        if name not in _NOT_SETTINGS
    }
    # The default hidden layers depend on the extractor, and not on the policy's name.
    entry["policy"] = "Cnn" if extractor.kind is NatureCNN else "Mlp"
    entry["policy"] += "LstmPolicy" if is_recurrent else "Policy"
    entry["n_envs"] = n_envs
    for table, keys in (
        ("policy_kwargs", EXTRACTOR_KEYS),
        ("replay_buffer_kwargs", [TIME_LIMIT_KEY]),
    ):
        options = as_table(table, entry.get(table))
        entry[table] = {key: value for key, value in options.items() if key not in keys}
    if "share_features_extractor" in entry["policy_kwargs"] and extractor.has_weights:
        is_shared = not hasattr(ALGORITHM_SETTINGS[algo], "n_critics")
        if bool(entry["policy_kwargs"]["share_features_extractor"]) != is_shared:
            raise FastRLError("unsupported: policy_kwargs' share_features_extractor")
    if algo == "a2c" and "optimizer_class" in entry["policy_kwargs"]:
        del entry["use_rms_prop"], entry["rms_prop_eps"]  # That class takes their place.
    settings = rl_zoo.defaults(algo, entry)
    settings |= rl_zoo.translate(entry, names_of(ALGORITHM_SETTINGS[algo]), algo)
    if algo in rl_zoo.LIKE_SAC:
        settings["target_update_interval"] = rl_zoo.target_update_interval(entry)
    return settings


def noise_settings(noise: Any, size: int) -> dict[str, Any] | None:
    """The settings for an `action_noise`, or None if only calling the object can give it."""
    if noise is None:
        return {"noise_type": None}
    if not callable(noise):
        raise FastRLError(f"action_noise must be an ActionNoise or None, not {noise!r}")
    name = type(noise).__name__ if is_theirs(type(noise)) else None
    if name not in ("NormalActionNoise", "OrnsteinUhlenbeckActionNoise"):
        return None
    sigma = np.ravel(noise._sigma)
    if np.size(noise._mu) != size or np.any(noise._mu) or (sigma != sigma[0]).any():
        return None
    if name == "NormalActionNoise":
        return {"noise_type": "normal", "noise_std": float(sigma[0])}
    if noise.initial_noise is not None:
        return None
    return {
        "noise_type": "ornstein-uhlenbeck",
        "noise_std": float(sigma[0]),
        "noise_theta": noise._theta,
        "noise_dt": noise._dt,
    }
