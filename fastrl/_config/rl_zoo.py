"""Translates the RL Zoo's hyperparameter files to fastrl's settings, without executing any code."""

import ast
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fastrl._config.fields import BOOLEAN, names_of
from fastrl._config.registry import ANY_ALGORITHM
from fastrl._utils.errors import FastRLError, log, suggest

_LONGEST_EXPRESSION = 4096
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu"}
_VEC_NORMALIZE = {"norm_obs": True, "norm_reward": True, "clip_obs": 10, "clip_reward": 10}
# Options that fastrl lacks, each with the value that turns it off and so can be ignored.
_DISABLED_OPTIONS = {"use_sde": False, "sde_sample_freq": -1, "env_wrapper": None, "callback": None}

Settings = dict[str, Any]


class _Unsupported(ValueError):
    """The message names the Zoo option that fastrl does not support."""


def defaults(algo: str | None) -> Settings:
    """The defaults of the Zoo and Stable-Baselines3, wherever fastrl's might differ from them."""
    settings: Settings = {"preset": False, "n_envs": 1}
    if algo in ("ppo", "ppg", "trpo", "npg"):
        settings["n_steps"] = 2048
    if algo in ("ddpg", "td3"):
        settings["noise_type"] = None
    return settings


def is_keyed_by_env(table: Mapping[Any, Any]) -> bool:
    """Whether a file has one entry for each environment id, as the Zoo's files do."""
    keys = {str(key).lower().replace("-", "_") for key in table}
    has_tables = bool(table) and all(isinstance(entry, dict) for entry in table.values())
    return has_tables and not keys & {"env_kwargs", "policy_kwargs", "normalize"}


def pick_entry(table: Mapping[Any, Any], ids: Iterable[str]) -> Mapping[Any, Any]:
    """Returns the entry of the first of `ids` that has one, or else the `default` entry."""
    ids = list(ids)
    if ids[0].startswith("ALE/") or "NoFrameskip" in ids[0]:
        ids.append("atari")
    for name in ids:
        if name in table:
            entry: Mapping[Any, Any] = table[name]
            return entry
    hint = suggest(ids[0], map(str, table))
    if "default" not in table:
        raise FastRLError(f"it has no entry for {ids[0]}{hint}")
    log.warning("the config has no entry for %s, so its default entry is used", ids[0])
    return dict(table["default"])


def _value_of(node: ast.expr) -> Any:
    """The value of an expression made of literals, names and `dict(...)`, without running it."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        return {keyword.arg: _value_of(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        pairs = zip(node.keys, node.values, strict=True)
        return {ast.literal_eval(key or "None"): _value_of(value) for key, value in pairs}
    if isinstance(node, ast.List | ast.Tuple):
        return [_value_of(entry) for entry in node.elts]
    if isinstance(node, ast.Attribute | ast.Name):
        return ast.unparse(node)  # A name such as `nn.ReLU` stays a string.
    return ast.literal_eval(node)


def _as_table(name: str, value: Any) -> Settings:
    """Returns `value` as a dict. It may be a string of Python, such as `"dict(g=3.5)"`."""
    if isinstance(value, str) and len(value) <= _LONGEST_EXPRESSION:
        try:
            value = _value_of(ast.parse(value.strip(), mode="eval").body)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = None
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise FastRLError(
            f"{name} must be a table, or a dict(...) of literals and names: it is parsed, never run"
        )
    return value


def _policy(value: Any) -> Settings:
    if not (match := re.fullmatch("(mlp|cnn|multiinput)(lstm)?policy", str(value).lower())):
        raise _Unsupported(f"policy {value}")
    images = {} if match[1] == "multiinput" else {"cnn": match[1] == "cnn"}
    return images | ({"rnn": "lstm"} if match[2] else {})


def _implied_by_policy(settings: Settings) -> Settings:
    """Stable-Baselines3's default sizes for a CNN policy or an LSTM policy."""
    implied: Settings = {"net_arch": []} if settings.get("cnn") else {}
    return implied | ({"rnn_size": 256, "sequence_length": 2**31} if "rnn" in settings else {})


def _normalize(value: Any) -> Settings:
    if isinstance(value, dict) or (
        isinstance(value, str) and value.lstrip().startswith(("{", "d"))
    ):
        options = _VEC_NORMALIZE | _as_table("normalize", value)
    else:
        both = BOOLEAN.parse("normalize", value)
        options = _VEC_NORMALIZE | {"norm_obs": both, "norm_reward": both}
    unknown = [key for key in options if key not in _VEC_NORMALIZE]
    if options["clip_obs"] != _VEC_NORMALIZE["clip_obs"]:
        unknown.append("clip_obs")
    if unknown:
        raise _Unsupported(", ".join(f"normalize's {key}" for key in unknown))
    rewards = BOOLEAN.parse("norm_reward", options["norm_reward"])
    clip = {"reward_clip": options["clip_reward"]} if rewards else {}
    return {"normalize_obs": options["norm_obs"], "normalize_reward": rewards, **clip}


def _net_arch(value: Any) -> Settings:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if not isinstance(value, dict):
        return {"net_arch": value}
    critic = "qf" if "qf" in value else "vf"
    if unknown := [str(key) for key in value if key not in ("pi", critic)]:
        raise _Unsupported(f"net_arch's {', '.join(unknown)}")
    return {"net_arch": value.get("pi", []), "critic_net_arch": value.get(critic, [])}


def _policy_kwargs(value: Any) -> Settings:
    settings: Settings = {}
    rejected = []
    for key, option in _as_table("policy_kwargs", value).items():
        if key in ("log_std_init", "ortho_init", "n_critics"):
            settings[key] = option
        elif key == "lstm_hidden_size":
            settings["rnn_size"] = option
        elif key == "enable_critic_lstm":
            settings["rnn_for"] = "both" if BOOLEAN.parse(key, option) else "actor"
        elif key == "net_arch":
            settings |= _net_arch(option)
        elif key == "activation_fn" and (name := str(option).rpartition(".")[2]) in _ACTIVATIONS:
            settings["activation"] = _ACTIVATIONS[name]
        elif key == "activation_fn":
            rejected.append(f"policy_kwargs' {key} {option}")
        else:
            rejected.append(f"policy_kwargs' {key}")
    if rejected:
        raise _Unsupported(", ".join(rejected))
    return settings


def _env_kwargs(value: Any) -> Settings:
    is_python = isinstance(value, str) and value.lstrip().startswith(("dict(", "{'"))
    return {"env_kwargs": _as_table("env_kwargs", value) if is_python else value}


_TRANSLATIONS: dict[str, Callable[[Any], Settings]] = {
    "n_timesteps": lambda value: {"total_timesteps": value},
    "policy": _policy,
    "normalize": _normalize,
    "policy_kwargs": _policy_kwargs,
    "net_arch": _net_arch,
    "env_kwargs": _env_kwargs,
}


def translate(values: Settings, known: Iterable[str], algo: str | None = None) -> Settings:
    """Returns `values` under fastrl's names, which must be among `known`.

    A single error lists every key that is unknown or unsupported.
    """
    known = list(known)
    settings: Settings = {}
    rejected, hints = [], []
    for key, value in values.items():
        if key in _DISABLED_OPTIONS and value == _DISABLED_OPTIONS[key]:
            continue
        try:
            translated = _TRANSLATIONS[key](value) if key in _TRANSLATIONS else {key: value}
        except _Unsupported as unsupported:
            rejected.append(str(unsupported))
            continue
        for name in translated:
            if name in settings:
                raise FastRLError(f"it sets {name} twice, once through {key} or another name")
            if name not in known:
                rejected.append(name)
                hints.append("" if name in _DISABLED_OPTIONS else suggest(name, known))
        settings |= translated
    if rejected:
        hint = hints[0] if len(rejected) == len(hints) == 1 else ""
        if algo and set(rejected) & set(names_of(ANY_ALGORITHM)):
            hint = f"; the algorithm is {algo}, so pass --algo if the file is for another"
        raise FastRLError(f"unknown or unsupported: {', '.join(rejected)}{hint}")
    is_on_policy = "policy" in values and "rnn" in known
    return _implied_by_policy(settings) | settings if is_on_policy else settings
