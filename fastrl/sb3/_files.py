"""A model's `.zip`: an ordinary checkpoint, and JSON for what an agent does not know of.

Stable-Baselines3 pickles the rest, which runs code on loading. Here a schedule is stored as a table
of its values, and a class as its name.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import platform
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, BinaryIO

from torch import Tensor

from fastrl._config.changes import python_values
from fastrl._config.fields import NATURAL
from fastrl._config.schedules import Function
from fastrl._training.agent import internals_of
from fastrl._training.checkpoint.archive import CHECKPOINT_MEMBER, Archive, is_archive
from fastrl._training.checkpoint.load import load as load_agent
from fastrl._training.checkpoint.load import reading
from fastrl._training.checkpoint.sb3.model import read_model
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.files import replacing
from fastrl._version import __version__
from fastrl.sb3 import _arguments, _stored_values
from fastrl.sb3._bridge import Bridge
from fastrl.sb3._extractors import EXTRACTOR_KEYS, ExtractorChoice, find_extractor
from fastrl.sb3._rebuilding import rebuild

if TYPE_CHECKING:
    from fastrl.sb3._model import Model

_DESCRIPTION = "arguments.json"
_COUNTS = ("_n_updates", "_episode_num", "_total_timesteps")
_OF_THE_AGENT = (
    "agent",
    "rollout_buffer",
    "device",
    "n_envs",
    "observation_space",
    "action_space",
    "lr_schedule",
)
_CONSTRUCTION_ONLY = ("policy", "env", "_init_setup_model")


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FastRLError(f"path must be a path or a binary file, not {path!r}")
    return Path(path)


@contextlib.contextmanager
def writing(path: Any, suffix: str) -> Iterator[BinaryIO]:
    """`path` may be a binary file. As in Stable-Baselines3, a path without a suffix gets one."""
    if isinstance(path, io.BufferedIOBase):
        yield path  # type: ignore[misc]
        return
    path = _as_path(path)
    with replacing(path if path.suffix else Path(f"{path}{suffix}")) as file:
        yield file


@contextlib.contextmanager
def found(path: Any, suffix: str) -> Iterator[Path]:
    """Yields the file that `writing` has written for `path`."""
    if isinstance(path, io.BufferedIOBase):
        with TemporaryDirectory() as folder:
            with open(copy := Path(folder, f"given{suffix}"), "wb") as file:
                shutil.copyfileobj(path, file)
            yield copy
        return
    path = _as_path(path)
    for candidate in (path, Path(f"{path}{suffix}")):
        if candidate.is_file():
            yield candidate
            return
    raise MissingFile(f"there is no file {path} or {path}{suffix}")


class MissingFile(FastRLError, FileNotFoundError):
    """Scripts catch `FileNotFoundError` to start afresh."""


def _describe(model: Model, exclude: list[str]) -> dict[str, Any]:
    settings, attributes, lost = vars(model._internals.settings), {}, list(model._lost)
    for name, value in vars(model).items():
        is_setting = name in model._defaults() and name in settings and name != "seed"
        is_private = name.startswith("_") and name not in _COUNTS
        if is_setting or is_private or name in (*exclude, *_OF_THE_AGENT):
            continue
        try:
            attributes[name] = _stored_values.to_json(value)
        except TypeError:
            if name == "action_noise":
                lost.append(name)
            elif name != "policy_kwargs":
                log.warning("the attribute %s is not saved, since JSON cannot hold it", name)
    options = model.policy_kwargs
    attributes["policy_kwargs"], missing = _stored_values.storable_entries(options)
    schedules = {
        name: _stored_values.tabulate(value.function)
        for name, value in settings.items()
        if isinstance(value, Function) and value.function is not None
    }
    return {
        "policy_kind": model._policy_kind,
        "is_maskable": model._is_maskable,
        "attributes": attributes,
        "schedules": {name: table for name, table in schedules.items() if table is not None},
        "lost": lost,
        "lost_policy_kwargs": [key for key in missing if key in EXTRACTOR_KEYS],
    }


def save(model: Model, path: Any, exclude: list[str], include: list[str]) -> None:
    if refused := {"env", "policy", "rollout_buffer", "_logger", "device"}.intersection(include):
        raise FastRLError(f"include cannot have {min(refused)}, since the file holds no pickle")
    internals, bridge = model._internals, model._bridge
    if internals.trainer.is_running and bridge is not None and bridge.raw_steps is not None:
        bridge.raw_steps.copy_statistics()
    snapshot = internals.snapshot()
    # A callback saves in the middle of a rollout, which the agent has not yet counted.
    snapshot.record["counters"]["timesteps"] = model.num_timesteps
    snapshot.record["settings"] = snapshot.record["settings"] | {"total_timesteps": None}
    checkpoint = snapshot.to_bytes(internals.replay_tensors(wanted="replay_buffer" in include))
    description = json.dumps(_describe(model, exclude))
    with writing(path, ".zip") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(CHECKPOINT_MEMBER, checkpoint)
        archive.writestr(_DESCRIPTION, description)


def _read_description(file: Path) -> tuple[dict[str, Any], Any]:
    """Returns what `_describe` gives, with live values, and the observation space."""
    with Archive(file) as archive:
        if _DESCRIPTION in archive:
            text, record = archive.read(_DESCRIPTION), archive.read_checkpoint().record
            with reading(file):
                return _stored_values.read_description(text, record)
    saved = read_model(file)
    with reading(file):
        return _stored_values.describe_saved(saved), saved.spaces[0]


def _encoder(description: Mapping[str, Any], options: dict[str, Any], space: Any) -> Any:
    """Makes the features extractor again. It replaces a class's name in `options` by the class."""
    kind = options.get("features_extractor_class")
    missing = [key for key in description["lost_policy_kwargs"] if key not in options]
    if isinstance(kind, str):
        options["features_extractor_class"] = find_extractor(kind)
        if options["features_extractor_class"] is None:
            missing.append(f"features_extractor_class ({kind})")
    if missing:
        raise FastRLError(
            f"loading runs no code from a file, so it cannot recover {' and '.join(missing)}:"
            " define or import the class first, or pass the model's policy_kwargs= to load"
        )
    return ExtractorChoice.of(description["policy_kind"], options).make(space)


def load(model: Model, path: Any, device: Any, given: dict[str, Any]) -> None:
    """Fills a new, empty `model`. The `given` values replace the stored ones."""
    defaults = {n: v for n, v in model._defaults().items() if n not in _CONSTRUCTION_ONLY}
    with found(path, ".zip") as file:
        if not is_archive(file):
            raise FastRLError(
                f"{file} is not a model's .zip. fastrl.load opens the checkpoint of an agent"
            )
        description, space = _read_description(file)
        attributes = description["attributes"]
        options = attributes.get("policy_kwargs", {}) | _arguments.as_table(
            "policy_kwargs", given.pop("policy_kwargs", None)
        )
        encoder = _encoder(description, options, space)
        # It is the script's own `VecNormalize` that normalises.
        settings = {"device": device, **description["schedules"]}
        agent = load_agent(file, encoder=encoder, vec_normalize=False, **settings)
    internals = internals_of(agent)
    kind = (internals.algo, internals.policy.layout.is_stateful, description["is_maskable"])
    if kind != (model._algo, model._is_recurrent, model._is_maskable):
        name = "RecurrentPPO" if kind[1] else "MaskablePPO" if kind[2] else kind[0].upper()
        raise FastRLError(f"{path} holds a {name}, which {type(model).__name__} cannot load")
    rebuild(agent, Bridge(internals.spaces, internals.settings.n_envs, None), {})

    settings = python_values(internals_of(agent).settings)
    arguments = {name: settings.get(name, default) for name, default in defaults.items()}
    arguments |= {name: attributes.pop(name) for name in defaults if name in attributes}
    arguments["stats_window_size"] = given.pop("stats_window_size", None) or getattr(
        attributes.get("ep_info_buffer"), "maxlen", 100
    )
    with reading(file):
        model._set_attributes(arguments | {"policy_kwargs": options}, description["policy_kind"])
        for name in ("ep_info_buffer", "ep_success_buffer"):
            getattr(model, name).extend(attributes.pop(name, ()))
        for name, value in attributes.items():
            if name in _COUNTS:
                vars(model)[name] = NATURAL.parse(name, value)
            # What a file names must not take the place of a method, or of the model's own state.
            elif not (name.startswith("_") or name in _OF_THE_AGENT or hasattr(type(model), name)):
                vars(model)[name] = value
    model.num_timesteps, model._lost = agent.num_timesteps, list(description["lost"])
    model._take_agent(agent)
    _replace_arguments(model, given)


def _replace_arguments(model: Model, given: dict[str, Any]) -> None:
    # Scripts pass these only because a pickle from another version may fail to load.
    for name in ("observation_space", "action_space", "_last_obs", "_last_episode_starts"):
        given.pop(name, None)
    # Stable-Baselines3 makes these again from other arguments, whatever it is given.
    for name in ("lr_schedule", "exploration_schedule"):
        given.pop(name, None)
    if "seed" in given:
        model.set_random_seed(given["seed"])
    for name, value in given.items():
        setattr(model, name, value)


def read_weights(model: Model, path: Any) -> Mapping[str, Tensor]:
    """The `state_dict` of the policy in a file, which must be of a model like this one."""
    other = type(model).load(path, device="cpu", policy_kwargs=model.policy_kwargs)
    return other.policy.state_dict()


def print_versions() -> None:
    print(f"- OS: {platform.platform()}\n- Python: {platform.python_version()}")
    print(f"- fastrl: {__version__}")
    for package in ("torch", "numpy", "gymnasium"):
        print(f"- {package}: {metadata.version(package)}")
