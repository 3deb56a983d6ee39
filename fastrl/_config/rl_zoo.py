"""Translates the RL Zoo's hyperparameter files to fastrl's settings, without executing any code."""

import ast
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fastrl._config import sb3_defaults, zoo_wrappers
from fastrl._config.base import AgentSettings
from fastrl._config.fields import BOOLEAN, POSITIVE, names_of
from fastrl._config.files import check_limits
from fastrl._config.hints import hint_for, missing_feature_hint
from fastrl._config.off_policy import SACSettings
from fastrl._config.registry import ANY_ALGORITHM, parse_for
from fastrl._config.sb3_defaults import Unsupported
from fastrl._utils.errors import FastRLError, counted, log, suggest

_LONGEST_EXPRESSION = 4096
_MOST_KEYS_LISTED = 12
_ACTIVATIONS = {
    "Tanh": "tanh",
    "ReLU": "relu",
    "ELU": "elu",
    "GELU": "gelu",
    "SiLU": "silu",
    "LeakyReLU": "leaky_relu",
}
# These keys of `policy_kwargs` are settings of the same name, for the algorithms that have them.
_POLICY_SETTINGS = ("log_std_init", "ortho_init", "n_critics", "n_quantiles")
LIKE_SAC = ("sac", "tqc")
_VEC_NORMALIZE = {"norm_obs": True, "norm_reward": True, "clip_reward": 10}

Settings = dict[str, Any]


def defaults(algo: str | None, values: Settings) -> Settings:
    """The defaults of the Zoo and Stable-Baselines3, wherever fastrl's might differ from them.

    `values` is an entry as the Zoo writes it.
    """
    settings: Settings = {"preset": False, "n_envs": 1}
    policy = str(values.get("policy")).lower()
    if algo in ("ppo", "ppg", "trpo", "npg"):
        settings["n_steps"] = 2048
    if algo == "ppo" and policy.endswith("lstmpolicy"):
        settings |= {"n_steps": 128, "batch_size": 128}  # The defaults of `RecurrentPPO`.
    if algo in ("ddpg", "td3"):
        settings["noise_type"] = None
        if policy == "cnnpolicy":
            settings["net_arch"] = [256, 256]
    return settings


def target_update_interval(values: Settings) -> int:
    """The interval that updates SAC's target networks as often as the Zoo would with `values`.

    Stable-Baselines3 restarts its count of gradient steps whenever it trains, and updates the
    targets at the first step. So it updates them at least once in every round of training.
    """
    names = ("target_update_interval", "gradient_steps", "train_freq", "n_envs")
    s = SACSettings(**parse_for("sac", {name: values[name] for name in names if name in values}))
    asked, steps = s.target_update_interval, s.gradient_steps
    if steps == -1 and s.train_episodes:
        return asked  # The rounds differ in length, and are usually much longer than the interval.
    if steps == -1:
        steps = s.rollout_steps * s.n_envs
    updates = math.ceil(steps / asked)
    interval = round(steps / updates)
    if steps % asked:
        log.warning(
            f"with the config's target_update_interval of {asked}, Stable-Baselines3 makes"
            f" {counted(updates, 'update')} of the targets in each round of"
            f" {counted(steps, 'gradient step')}, so fastrl uses the closest interval, {interval}"
        )
    return interval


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
            check_limits(value)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = None
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise FastRLError(
            f"{name} must be a table, or a dict(...) of literals and names: it is parsed, never run"
        )
    return value


def _policy(value: Any) -> Settings:
    if not (match := re.fullmatch("(mlp|cnn|multiinput)(lstm)?policy", str(value).lower())):
        raise Unsupported(f"policy {value}")
    images = {} if match[1] == "multiinput" else {"cnn": match[1] == "cnn"}
    return images | ({"rnn": "lstm"} if match[2] else {})


def _implied_by_policy(settings: Settings, known: list[str]) -> Settings:
    """Stable-Baselines3's default sizes for a CNN policy or an LSTM policy."""
    has_q_critics = "noise_type" in known and "rnn" not in known  # They keep their hidden layers.
    implied: Settings = {"net_arch": []} if settings.get("cnn") and not has_q_critics else {}
    return implied | ({"rnn_size": 256, "sequence_length": 2**31} if "rnn" in settings else {})


def _normalize(value: Any, gamma: Any) -> Settings:
    if isinstance(value, dict) or (
        isinstance(value, str) and value.lstrip().startswith(("{", "d"))
    ):
        options = _VEC_NORMALIZE | _as_table("normalize", value)
    else:
        both = BOOLEAN.parse("normalize", value)
        options = _VEC_NORMALIZE | {"norm_obs": both, "norm_reward": both}
    keys = options.pop("norm_obs_keys", None)
    clip_obs = options.pop("clip_obs", sb3_defaults.CLIP_OBS)
    # The Zoo copies the entry's gamma into this table before it saves the entry.
    if "gamma" in options and str(options["gamma"]) == str(gamma):
        del options["gamma"]
    unknown = [
        f"normalize's {key}"
        for key, option in options.items()
        if key not in _VEC_NORMALIZE and not sb3_defaults.is_default_normalize_option(key, option)
    ]
    if unknown:
        raise Unsupported(*unknown)
    rewards = BOOLEAN.parse("norm_reward", options["norm_reward"])
    settings = {"normalize_obs": options["norm_obs"], "normalize_reward": rewards}
    if rewards:
        settings["reward_clip"] = options["clip_reward"]
    if keys is not None:
        settings["norm_obs_keys"] = keys
    clips_obs = not sb3_defaults.means(options["norm_obs"], False)
    if clips_obs and not sb3_defaults.means(clip_obs, sb3_defaults.CLIP_OBS):
        settings["clip_obs"] = clip_obs
    return settings


def _net_arch(value: Any) -> Settings:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    if not isinstance(value, dict):
        return {"net_arch": value}
    critic = "qf" if "qf" in value else "vf"
    if unknown := [str(key) for key in value if key not in ("pi", critic)]:
        raise Unsupported(*(f"net_arch's {key}" for key in unknown))
    return {"net_arch": value.get("pi", []), "critic_net_arch": value.get(critic, [])}


def _take_rms_prop(options: Settings) -> Settings:
    """Removes the optimiser from `policy_kwargs`, if it is an RMSprop with at most an epsilon."""
    name, kwargs = (
        sb3_defaults.class_name(options.get("optimizer_class")),
        options.get("optimizer_kwargs") or {},
    )
    if name not in ("RMSprop", "RMSpropTFLike") or not isinstance(kwargs, dict):
        return {}
    usual = {"alpha": 0.99, "weight_decay": 0, "momentum": 0, "centered": False}
    if not all(
        k == "eps" or (k in usual and sb3_defaults.means(v, usual[k])) for k, v in kwargs.items()
    ):
        return {}
    del options["optimizer_class"]
    options.pop("optimizer_kwargs", None)
    epsilon = POSITIVE.parse("optimizer_kwargs' eps", kwargs.get("eps", 1e-8))
    if name == "RMSpropTFLike":
        # sqrt(v) + sqrt(eps) is within a factor of sqrt(2) of TensorFlow's sqrt(v + eps).
        epsilon = math.sqrt(epsilon)
        log.warning(
            "RMSpropTFLike adds its epsilon under the square root and starts its averages at 1, so"
            f" fastrl uses the closest RMSprop, with rms_prop_eps {epsilon:.3g}"
        )
    return {"use_rms_prop": True, "rms_prop_eps": epsilon}


def _policy_kwargs(values: Settings, algo: str | None) -> Settings:
    options = dict(_as_table("policy_kwargs", values["policy_kwargs"]))
    settings = _take_rms_prop(options) if algo == "a2c" else {}
    rejected = []
    for key, option in options.items():
        if sb3_defaults.is_default_policy_kwarg(key, option, algo, values):
            continue
        if key == "log_std_init" and algo in LIKE_SAC and not sb3_defaults.uses_sde(values):
            log.warning(
                "policy_kwargs' log_std_init is left out, because Stable-Baselines3's SAC uses it"
                " only with gSDE. To apply it, pass --log-std-init"
            )
        elif key in _POLICY_SETTINGS or key in sb3_defaults.SDE_OPTIONS:
            settings[key] = option
        elif key == "lstm_hidden_size":
            settings["rnn_size"] = option
        elif key == "enable_critic_lstm":
            settings["rnn_for"] = "both" if BOOLEAN.parse(key, option) else "actor"
        elif key == "net_arch":
            settings |= _net_arch(option)
        elif key == "activation_fn" and (name := sb3_defaults.class_name(option)) in _ACTIVATIONS:
            settings["activation"] = _ACTIVATIONS[name]
        elif key == "optimizer_class" and sb3_defaults.class_name(option) == "Adam":
            settings["use_rms_prop"] = False  # Adam is not the default of this algorithm.
        elif key == "activation_fn":
            rejected.append(f"policy_kwargs' {key} {option}")
        else:
            rejected.append(f"policy_kwargs' {key}")
    if rejected:
        raise Unsupported(*rejected)
    return settings


def _env_kwargs(value: Any) -> Settings:
    is_python = isinstance(value, str) and value.lstrip().startswith(("dict(", "{'"))
    return {"env_kwargs": _as_table("env_kwargs", value) if is_python else value}


def _is_her(values: Settings) -> bool:
    return sb3_defaults.class_name(values.get("replay_buffer_class")) == "HerReplayBuffer"


def _replay_buffer(values: Settings) -> Settings:
    """The settings for `replay_buffer_class` and `replay_buffer_kwargs` together."""
    given = values.get("replay_buffer_kwargs")
    options = (
        {} if sb3_defaults.means(given, None) else dict(_as_table("replay_buffer_kwargs", given))
    )
    settings: Settings = {}
    if _is_her(values):
        # The strategy may be written as a member of an enum, such as `GoalSelectionStrategy.FINAL`.
        settings["her"] = sb3_defaults.class_name(options.pop("goal_selection_strategy", "future"))
        if "n_sampled_goal" in options:
            settings["n_sampled_goal"] = options.pop("n_sampled_goal")
    if rejected := [
        f"replay_buffer_kwargs' {key}"
        for key, option in options.items()
        if not sb3_defaults.is_default_replay_buffer_kwarg(key, option)
    ]:
        raise Unsupported(*rejected)
    return settings


def _translate_key(key: str, values: Settings, algo: str | None) -> Settings:
    value = values[key]
    match key:
        case "n_timesteps":
            return {"total_timesteps": value}
        case "policy":
            return _policy(value)
        case "normalize":
            return _normalize(value, values.get("gamma", AgentSettings.gamma))
        case "policy_kwargs":
            return _policy_kwargs(values, algo)
        case "net_arch":
            return _net_arch(value)
        case "env_kwargs":
            return _env_kwargs(value)
        case "env_wrapper":
            return zoo_wrappers.env_wrapper(value, values)
        case "vec_env_wrapper":
            return zoo_wrappers.vec_env_wrapper(value)
        case "replay_buffer_class" if _is_her(values):
            return _replay_buffer(values)
        case "replay_buffer_kwargs":
            return {} if _is_her(values) else _replay_buffer(values)
        case "normalize_input":
            return {"normalize_obs": value}
        # Isaac Lab's files have these two keys for `VecNormalize`, where the second one is about
        # rewards. In any other file, `normalize_value` is fastrl's setting of that name.
        case "normalize_value" if "normalize_input" in values:
            return {"normalize_reward": value}
        case _:
            return {key: value}


def _refusal(rejected: list[str], known: list[str], algo: str | None) -> FastRLError:
    """Lists the rejected options, each with any hint that there is for it."""
    of_any_algorithm, listed = names_of(ANY_ALGORITHM), []
    for option in rejected[:_MOST_KEYS_LISTED]:
        owner, _, key = option.rpartition(" ")
        if option in of_any_algorithm:
            hint = ""
        elif owner:
            hint = missing_feature_hint(key)
        else:
            hint = hint_for(key, known)
        if hint and len(rejected) > 1:
            hint = f" ({hint.removeprefix('; ')})"
        listed.append(option + hint)
    message = f"unknown or unsupported: {', '.join(listed)}"
    if len(rejected) > len(listed):
        message += f" and {len(rejected) - len(listed):,} more"
    if algo and set(rejected) & set(of_any_algorithm):
        message += f"; the algorithm is {algo}, so pass --algo if the file is for another"
    return FastRLError(message)


def translate(values: Settings, known: Iterable[str], algo: str | None = None) -> Settings:
    """Returns `values` under fastrl's names, which must be among `known`.

    A single error lists every key that is unknown or unsupported.
    """
    known = list(known)
    settings: Settings = {}
    rejected: list[str] = []
    for key, value in values.items():
        # A setting may be off in order to override a preset's value, or an inherited one.
        is_setting = key in known and key in sb3_defaults.SDE_OPTIONS
        if not is_setting and sb3_defaults.is_default_option(key, value, values):
            continue
        try:
            translated = _translate_key(key, values, algo)
        except Unsupported as unsupported:
            rejected += unsupported.args
            continue
        for name in translated:
            if name in settings:
                raise FastRLError(f"it sets {name} twice, once through {key} or another name")
            if name not in known:
                rejected.append(name)
        settings |= translated
    if rejected:
        raise _refusal(rejected, known, algo)
    implied = _implied_by_policy(settings, known) if "policy" in values else {}
    if settings.get("atari_preprocessing") and "atari_preprocessing" not in values:
        implied["frame_stack"] = 1  # It stands for `AtariWrapper`, which stacks no frames.
    return implied | settings
