"""Converts a model's arguments and attributes to JSON and back, without any pickle."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict

from fastrl._envs.spaces import Space
from fastrl._envs.spaces.serialization import space_from_json
from fastrl._training.checkpoint.sb3.model import SavedModel
from fastrl._training.checkpoint.sb3.pickles import origin_of
from fastrl._utils.errors import FastRLError
from fastrl.sb3._extractors import EXTRACTOR_KEYS
from fastrl.sb3._library import imported, is_theirs

_TYPE = ":type:"
_TABLE_STEPS = 1000
_NOISE_ARGUMENTS = {
    "NormalActionNoise": ("_mu", "_sigma"),
    "OrnsteinUhlenbeckActionNoise": ("_mu", "_sigma", "_theta", "_dt", "initial_noise"),
}
_PLAIN_ATTRIBUTES = ("verbose", "seed", "tensorboard_log", "_n_updates", "_episode_num")


class Table:
    """A schedule that has been through a file. It is linear between its evenly spaced values."""

    def __init__(self, values: Any) -> None:
        self._values = np.array(values, float).reshape(_TABLE_STEPS + 1)
        self._points = np.linspace(0, 1, _TABLE_STEPS + 1)

    def __call__(self, progress_remaining: float) -> float:
        return float(np.interp(progress_remaining, self._points, self._values))


def tabulate(schedule: Callable[[float], Any]) -> list[float] | None:
    """Returns None for a function that has no finite value at some point, such as at the end."""
    try:
        values = [float(schedule(step / _TABLE_STEPS)) for step in range(_TABLE_STEPS + 1)]
    except (ArithmeticError, TypeError, ValueError):
        return None
    return values if all(map(math.isfinite, values)) else None


def to_json(value: Any) -> Any:
    """Raises a `TypeError` for a value that `_from_json` could not give back."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Enum):
        return value.name.lower()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [to_json(entry) for entry in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_json(entry) for key, entry in value.items()}
    if isinstance(value, deque):
        # An episode's summary may carry anything that the environment has put in its info.
        entries = [storable_entries(x)[0] if isinstance(x, dict) else to_json(x) for x in value]
        return {_TYPE: "deque", "entries": entries, "maxlen": value.maxlen}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {_TYPE: "array", "entries": value.tolist()}
    if isinstance(value, type):
        return {_TYPE: "class", "name": f"{value.__module__}:{value.__qualname__}"}
    if is_theirs(type(value)) and hasattr(value, "base_noise"):  # Training vectorises it again.
        return to_json(value.base_noise)
    if is_theirs(type(value)) and (name := type(value).__name__) in _NOISE_ARGUMENTS:
        arguments = [to_json(getattr(value, field)) for field in _NOISE_ARGUMENTS[name]]
        return {_TYPE: "noise", "name": name, "arguments": arguments}
    raise TypeError


def storable_entries(table: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the entries that JSON can hold, and the keys of the others."""
    stored, lost = {}, []
    for key, value in table.items():
        try:
            stored[key] = to_json(value)
        except TypeError:
            lost.append(key)
    return stored, lost


def _known_class(name: str) -> Any:
    """One of torch's layers or optimisers is given back as the class, and any other as its name."""
    module, _, class_name = name.partition(":")
    for package in (torch.nn, torch.optim):
        kind = vars(package).get(class_name)
        if module.startswith(package.__name__) and isinstance(kind, type):
            return kind
    return name


def _from_json(table: dict[str, Any]) -> Any:
    """For `json.loads`, which calls it for each object, the innermost first."""
    match table.get(_TYPE):
        case "deque":
            return deque(table["entries"], table["maxlen"])
        case "array":
            return np.array(table["entries"])
        case "class":
            return _known_class(table["name"])
        case "noise" if (library := imported("noise")) and table["name"] in _NOISE_ARGUMENTS:
            return getattr(library, table["name"])(*table["arguments"])
        case "noise":
            return None
    return table


def _has_named_class(value: Any) -> bool:
    if isinstance(value, dict) and value.get(_TYPE) == "class":
        return isinstance(_known_class(value["name"]), str)
    entries = value.values() if isinstance(value, dict) else value
    return isinstance(value, dict | list) and any(map(_has_named_class, entries))


def read_description(text: bytes, record: Mapping[str, Any]) -> tuple[dict[str, Any], Space]:
    """Parses the JSON in a model's `.zip`. `record` is that of the checkpoint beside it."""
    try:
        plain, description = json.loads(text), json.loads(text, object_hook=_from_json)
    except RecursionError:
        raise FastRLError("its arguments are nested too deeply") from None
    attributes, options = dict(description["attributes"]), plain["attributes"]["policy_kwargs"]
    lost, lost_options = list(description["lost"]), list(description["lost_policy_kwargs"])
    if _has_named_class(options.get("features_extractor_kwargs")):
        lost_options.append("features_extractor_kwargs")
        del attributes["policy_kwargs"]["features_extractor_kwargs"]
    # Without Stable-Baselines3, there is only such noise as the agent's settings can describe.
    lacks_noise = plain["attributes"].get("action_noise") and attributes["action_noise"] is None
    if lacks_noise and record["settings"]["noise_type"] is None:
        lost.append("action_noise")
    if description["policy_kind"] not in ("Mlp", "Cnn", "MultiInput"):
        raise FastRLError(f"it has the unknown policy {description['policy_kind']!r}")
    known = set(record["settings"])
    return {
        "policy_kind": description["policy_kind"],
        "is_maskable": bool(description["is_maskable"]),
        "attributes": attributes,
        "schedules": {n: Table(v) for n, v in description["schedules"].items() if n in known},
        "lost": list(map(str, lost)),
        "lost_policy_kwargs": list(map(str, lost_options)),
    }, space_from_json(record["observation_space"])


def _from_pickle(value: Any) -> Any:
    """A class becomes what `_known_class` gives. Any other object raises a `TypeError`."""
    if isinstance(value, type):
        module, _, name = origin_of(value).rpartition(".")
        return _known_class(f"{module}:{name}")
    if isinstance(value, dict):
        return {key: _from_pickle(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_from_pickle(entry) for entry in value]
    return to_json(value)


def describe_saved(saved: SavedModel) -> dict[str, Any]:
    """Returns the same for a model that Stable-Baselines3 has saved."""
    options, lost = {}, []
    for key, value in saved.policy_kwargs.items():
        try:
            options[key] = _from_pickle(value)
        except TypeError:
            lost += [key] if key in EXTRACTOR_KEYS else []
    kind = "Cnn" if "Cnn" in saved.policy_class else "Mlp"
    attributes = {name: saved.data[name] for name in _PLAIN_ATTRIBUTES if name in saved.data}
    if not isinstance(attributes.get("tensorboard_log"), str):
        attributes.pop("tensorboard_log", None)
    return {
        "policy_kind": "MultiInput" if isinstance(saved.spaces[0], Dict) else kind,
        "is_maskable": saved.is_maskable,
        "attributes": attributes | {"policy_kwargs": options},
        "schedules": {},
        "lost": [],
        "lost_policy_kwargs": lost,
    }
