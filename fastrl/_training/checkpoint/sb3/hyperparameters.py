"""Translates a saved model's hyperparameters, which only training needs, to fastrl's settings."""

import math
from typing import Any

import numpy as np

from fastrl._config import rl_zoo
from fastrl._config.fields import names_of
from fastrl._config.registry import ALGORITHM_SETTINGS
from fastrl._config.replay import GOAL_STRATEGIES
from fastrl._config.schedules import FUNCTION, Linear
from fastrl._training.checkpoint.sb3.model import SavedModel
from fastrl._training.checkpoint.sb3.pickles import (
    StandIn,
    fields_in,
    name_of,
    origin_of,
    to_array,
    to_plain,
)
from fastrl._utils.errors import FastRLError, log

Settings = dict[str, Any]
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
_NOISE_TYPES = {"NormalActionNoise": "normal", "OrnsteinUhlenbeckActionNoise": "ornstein-uhlenbeck"}
_USUAL_OPTIMIZER_KWARGS = {"weight_decay": 0, "betas": [0.9, 0.999], "amsgrad": False}


def warn_of_difference(difference: str) -> None:
    log.warning("the agent acts as the saved model does, but if it trains on, %s", difference)


def _closure(function: StandIn) -> tuple[str, list[Any]]:
    """The full name of a function that cloudpickle has stored, and the values that it captured."""
    if name_of(function) != "_make_function" or not isinstance(function.state, tuple):
        return "", []
    slots = function.state[1]
    cells = [cell.arguments[0] for cell in slots["__closure__"] or () if cell.arguments]
    return f"{slots['__module__']}.{slots['__qualname__']}", cells


def _coefficient(value: Any, depth: int = 0) -> Any:
    """A number, a linear schedule, or else `FUNCTION`, for which training will ask by name."""
    if not isinstance(value, StandIn | type):
        return value
    if isinstance(value, type) or depth > 4:
        return FUNCTION
    fields, (function, captured) = to_plain(fields_in(value)), _closure(value)
    match (function or origin_of(value)).removeprefix("stable_baselines3.common.utils."):
        case "FloatSchedule":
            return _coefficient(fields["value_schedule"], depth + 1)
        case "ConstantSchedule":
            return fields["val"]
        case "LinearSchedule" if fields["end_fraction"] == 1:
            return str(Linear(float(fields["start"]), float(fields["end"])))
        case "rl_zoo3.utils.SimpleLinearSchedule":
            return str(Linear(float(fields["initial_value"]), 0.0))
        # Before version 2.7, Stable-Baselines3 wrapped even a constant in these functions.
        case "constant_fn.<locals>.func" | "get_schedule_fn.<locals>.<lambda>":
            return _coefficient(to_plain(captured[0]), depth + 1)
    return FUNCTION


def _member(value: Any) -> Any:
    """The value or the name of an enum's member, whichever this Python has pickled."""
    if isinstance(value, StandIn):
        value = value.arguments[-1]
    return value.lower() if isinstance(value, str) else value


def _action_noise(noise: Any) -> Settings:
    if name_of(noise) == "VectorizedActionNoise":
        noise = fields_in(noise)["_base_noise"]
    if name_of(noise) not in _NOISE_TYPES:
        if noise is not None:
            warn_of_difference(f"it goes without the action_noise {name_of(noise)}: set noise_type")
        return {"noise_type": None}
    fields = fields_in(noise)
    mean, sigma = (
        np.array(to_plain(x), float) if isinstance(x, list | tuple) else to_array(x)
        for x in (fields["_mu"], fields["_sigma"])
    )
    settings = {"noise_type": _NOISE_TYPES[name_of(noise)], "noise_std": float(sigma.mean())}
    if mean.any() or sigma.min() != sigma.max():
        warn_of_difference(f"its action_noise has a mean of 0 and one sigma, {sigma.mean():g}")
    if "_theta" in fields:
        settings |= to_plain({"noise_theta": fields["_theta"], "noise_dt": fields["_dt"]})
    return settings


def _buffer(model: SavedModel) -> Settings:
    kind = "rollout_buffer" if "gae_lambda" in model.data else "replay_buffer"
    buffer, options = model.value(f"{kind}_class"), dict(model.value(f"{kind}_kwargs") or {})
    settings = {}
    if name_of(buffer) == "HerReplayBuffer":
        strategy = _member(options.pop("goal_selection_strategy", "future"))
        settings["her"] = GOAL_STRATEGIES[strategy] if isinstance(strategy, int) else strategy
        settings["n_sampled_goal"] = options.pop("n_sampled_goal", 4)
    elif buffer is not None and not origin_of(buffer).startswith(("stable_b", "sb3_contrib.")):
        warn_of_difference(f"it goes without the {kind}_class {name_of(buffer)}")
    if options.get("copy_info_dict"):
        warn_of_difference("it goes without copy_info_dict, so compute_reward gets empty infos")
    if not options.get("handle_timeout_termination", True):
        warn_of_difference("it bootstraps at a time limit, despite handle_timeout_termination")
    return settings


def _optimizer(model: SavedModel, adam_epsilon: float) -> Settings:
    kwargs = model.policy_kwargs
    name = name_of(kwargs["optimizer_class"]) if "optimizer_class" in kwargs else "Adam"
    options = dict(kwargs.get("optimizer_kwargs") or {})
    known = names_of(ALGORITHM_SETTINGS[model.algo])
    if model.algo == "a2c" and name.startswith("RMSprop"):
        entry = {"policy_kwargs": {"optimizer_class": name, "optimizer_kwargs": options}}
        try:
            return rl_zoo.translate(entry, known, "a2c")
        except FastRLError:
            warn_of_difference("its RMSprop goes without the model's optimizer_kwargs")
            return {}
    settings: Settings = {"use_rms_prop": False} if model.algo == "a2c" else {}
    if name == "AdamW" and "weight_decay" in known:
        name, settings["weight_decay"] = "Adam", options.pop("weight_decay", 0.01)
    usual = _USUAL_OPTIMIZER_KWARGS | {"eps": adam_epsilon}
    if name != "Adam":
        warn_of_difference(f"it uses Adam in place of the optimizer_class {name}")
    elif unusual := [str(key) for key, option in options.items() if option != usual.get(key)]:
        warn_of_difference(f"its Adam goes without {', '.join(unusual)} of the optimizer_kwargs")
    return settings


def training_settings(model: SavedModel) -> Settings:
    """fastrl's settings have Stable-Baselines3's names, so most attributes simply carry over."""
    schema = ALGORITHM_SETTINGS[model.algo]
    known = names_of(schema)
    settings = {name: model.value(name) for name in known if name in model.data}
    settings |= {name: _coefficient(settings[name]) for name in _SCHEDULES if name in settings}
    settings |= {"preset": False, "seed": settings.get("seed") or 0}
    if settings.get("max_grad_norm") == math.inf:
        settings["max_grad_norm"] = None
    if isinstance(frequency := settings.get("train_freq"), StandIn):
        settings["train_freq"] = [to_plain(frequency.arguments[0]), _member(frequency.arguments[1])]
    if model.algo in rl_zoo.LIKE_SAC:
        settings["target_update_interval"] = rl_zoo.target_update_interval(settings)
    if "noise_type" in known:
        settings |= _action_noise(model.value("action_noise"))
    if model.is_recurrent:
        settings["sequence_length"] = settings["n_steps"]
    epsilon = 0.01 / settings["batch_size"] if model.algo == "qrdqn" else schema.adam_epsilon
    return settings | _buffer(model) | _optimizer(model, epsilon)
