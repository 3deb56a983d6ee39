"""Loads an agent from a checkpoint or from a Stable-Baselines3 model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from torch import nn

from fastrl._config.base import MACHINE_SETTINGS, AgentSettings
from fastrl._config.registry import parse_for
from fastrl._envs.compiled.task import is_compiled_class
from fastrl._envs.factory import EnvFactory
from fastrl._envs.global_generators import GlobalGenerators
from fastrl._envs.gym.atari import is_atari_id
from fastrl._envs.make import choose_env_factory, is_env_maker, why_kwargs_do_not_fit
from fastrl._envs.registry import resolve
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.serialization import space_from_json
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.modules.init import placeholder_weights
from fastrl._training.agent import Agent, agent_around, spec_of
from fastrl._training.agents import AGENTS
from fastrl._training.checkpoint.archive import CHECKPOINT_MEMBER, Archive, is_archive
from fastrl._training.checkpoint.format import Snapshot, read_checkpoint
from fastrl._training.checkpoint.sb3 import convert
from fastrl._training.checkpoint.sb3.extractor import WRAPPED, as_encoder
from fastrl._training.checkpoint.sb3.model import read_model
from fastrl._training.checkpoint.sb3.networks import Networks
from fastrl._training.checkpoint.sb3.vec_normalize import VecNormalizeFile, read_vec_normalize
from fastrl._training.infer_task import require_fit
from fastrl._training.internals import AgentInternals, parse_given
from fastrl._training.runs.run_dir import find_checkpoint
from fastrl._utils.errors import FastRLError

FIXED_BY_TASK_SPEC = ("use_masks", "central_critic", "state_key", "self_play", "cnn")
VecNormalizePath = str | os.PathLike[str] | Literal[False] | None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any error from a damaged record into a `FastRLError` that names the file."""
    try:
        yield
    except FastRLError as error:
        raise FastRLError(f"cannot load {path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError) as e:
        raise FastRLError(f"{path} has damaged metadata: {e!r}") from None


def recorded_spaces(record: Mapping[str, Any]) -> tuple[Space, Space]:
    return space_from_json(record["observation_space"]), space_from_json(record["action_space"])


def recorded_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record without a task spec is from an agent that had no CNN and no action masks."""
    earlier = {} if "traits" in record else {"cnn": False, "use_masks": False}
    if "atari_preprocessing" not in record["settings"]:  # Such an agent saw a game's raw frames.
        earlier["atari_preprocessing"] = False
    return earlier | parse_for(record["algo"], record["settings"])


def without_module(env: Any) -> Any:
    """`module:Id` and `Id` are the same environment. Anything but a string is left as it is."""
    return env.rpartition(":")[2] if isinstance(env, str) else env


def portable_settings(stored: Mapping[str, Any], other_env: Any = None) -> dict[str, Any]:
    """The stored settings that still apply on another machine, and in any `other_env`."""
    values = {name: value for name, value in stored.items() if name not in MACHINE_SETTINGS}
    if other_env is not None:
        values["env_kwargs"] = {}
        if values.get("atari_preprocessing") and not is_atari_id(other_env):
            values["atari_preprocessing"] = None
        if values.get("env_backend") != "envpool" or not isinstance(other_env, str):
            values["env_backend"] = "auto"
    return values


def _takes_stored_kwargs(env: Any, stored: Mapping[str, Any]) -> bool:
    """A class or a function that takes them is presumably the one that the agent trained on."""
    kwargs = stored.get("env_kwargs")
    if not kwargs or not is_env_maker(env):
        return False
    return why_kwargs_do_not_fit(env, kwargs) is None


def is_sb3_model(file: Path) -> bool:
    """Whether it is any `.zip` but one that `fastrl.sb3` has saved."""
    if not is_archive(file):
        return False
    with Archive(file) as archive:
        return CHECKPOINT_MEMBER not in archive


def read_saved(file: Path) -> Snapshot:
    """Reads a checkpoint, which may be inside a `.zip` that `fastrl.sb3` has saved."""
    if not is_archive(file):
        return read_checkpoint(file)
    with Archive(file) as archive:
        return archive.read_checkpoint()


def read_statistics(file: Path, vec_normalize: VecNormalizePath) -> VecNormalizeFile | None:
    """Reads the `VecNormalize` file that goes with the model in `file`, if there is one."""
    if vec_normalize is None or vec_normalize is False:
        return None
    if not isinstance(vec_normalize, str | os.PathLike):
        raise FastRLError(
            "vec_normalize must be the path of a file that VecNormalize.save has written, not"
            f" {type(vec_normalize).__name__}"
        )
    if file.is_file() and not is_archive(file):
        raise FastRLError(
            f"vec_normalize is for a .zip model, and {file} is not one: a checkpoint holds its own"
            " normalisers"
        )
    return read_vec_normalize(Path(vec_normalize).expanduser())


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    encoder: nn.Module | None = None,
    actor: nn.Module | None = None,
    critic: nn.Module | None = None,
    vec_normalize: VecNormalizePath = None,
    **settings: Any,
) -> Agent:
    """Returns the agent in a checkpoint, a run folder or a Stable-Baselines3 `.zip`.

    Loading imports and runs nothing that the file names, and `predict` needs no environment.

    Args:
        path: a checkpoint file, a run folder (for its last checkpoint) or a `.zip` model.
        env: the environment to train on. By default, the recorded id is made when it is needed.
        encoder, actor, critic: modules like those that the agent was built with, if it had any.
            They receive the stored weights. A `.zip` model's own features extractor is `encoder`.
        vec_normalize: for a `.zip` model, the file that `VecNormalize.save` wrote. False says that
            you normalise the observations yourself.
        settings: these override the stored settings.
    """
    file = find_checkpoint(Path(path))
    custom = CustomModules(encoder, actor, critic)
    if is_sb3_model(file):
        return from_sb3_model(file, env, custom, settings, vec_normalize)
    return from_snapshot(file, read_saved(file), env, custom, settings, vec_normalize)


def _make_env_factory(env: Any, values: dict[str, Any], given: Mapping[str, Any]) -> EnvFactory:
    """It also puts the number of instances in `values`, if the environment fixes that."""
    with GlobalGenerators(values.get("seed", 0), "loading").swapped_in():
        env_factory = choose_env_factory(env, values)
    values |= env_factory.count_setting(given.get("n_envs"))
    return env_factory


class Sb3Source:
    """A Stable-Baselines3 model, with the settings that make an agent act like it in `env`."""

    def __init__(
        self,
        file: Path,
        env: Any,
        custom: CustomModules,
        settings: Mapping[str, Any],
        vec_normalize: VecNormalizePath,
    ) -> None:
        model, self.statistics = read_model(file), read_statistics(file, vec_normalize)
        with reading(file):
            self.networks, seen = Networks(model), model.spaces[0]
        given = parse_given(model.algo, settings)
        self.env = resolve(env, given)
        with reading(file):
            values = convert.stored_settings(self.networks, self.env, custom, given)
            if self.statistics is not None:
                values |= parse_for(model.algo, self.statistics.settings)
            elif vec_normalize is None:
                convert.warn_if_normalized(model)
        self.values = values | given
        self.env_factory = None if env is None else _make_env_factory(self.env, self.values, given)
        self.space, frames = convert.observation_space(seen, self.env_factory)
        self.values["frame_stack"] = given.get("frame_stack", frames)


def from_sb3_model(
    file: Path,
    env: Any,
    custom: CustomModules,
    settings: Mapping[str, Any],
    vec_normalize: VecNormalizePath,
) -> Agent:
    source = Sb3Source(file, env, custom, settings, vec_normalize)
    agent_class, env_factory = AGENTS[source.networks.model.algo], source.env_factory
    with reading(file), placeholder_weights():
        design = convert.design_of(
            source.networks, source.space, env_factory, custom, source.values
        )
        internals = AgentInternals(spec_of(agent_class), *design, source.values, env_factory)
        convert.give_everything(source.networks, internals, source.statistics)
    internals.env_source = source.env
    if env_factory is not None:
        internals.policy.layout.codec.require_spaces(env_factory.name, env_factory.spaces)
    return agent_around(agent_class, internals)


def from_snapshot(
    file: Path,
    snapshot: Snapshot,
    env: Any,
    custom: CustomModules,
    settings: Mapping[str, Any],
    vec_normalize: VecNormalizePath = None,
) -> Agent:
    statistics = read_statistics(file, vec_normalize)
    record = snapshot.record
    with reading(file):
        if record["algo"] not in AGENTS:
            raise FastRLError(f"this release has no algorithm {record['algo']!r}")
        if list(custom.present()) != record["own_modules"]:
            wanted = ", ".join(f"{name}=" for name in record["own_modules"]) or "no modules"
            raise FastRLError(f"a checkpoint holds weights and no code; this one needs {wanted}")
        agent_class = AGENTS[record["algo"]]
        stored = recorded_settings(record)
        spaces, task_spec = recorded_spaces(record), TaskSpec.from_json(record.get("traits", {}))
        recorded_id = record["env"]
        stored |= parse_for(record["algo"], statistics.settings if statistics else {})
    is_wrapped = any(name.startswith(f"encoder.{WRAPPED}") for name in snapshot.tensors)
    if is_wrapped and custom.encoder is not None:
        encoder = as_encoder(custom.encoder, spaces[0], stored["frame_stack"])
        custom = replace(custom, encoder=encoder)

    spec = spec_of(agent_class)
    given = parse_given(spec.algo, settings)
    for name in FIXED_BY_TASK_SPEC:
        if name in given and given[name] != stored.get(name, getattr(AgentSettings, name)):
            raise FastRLError(
                f"{name} is settled when an agent is made: make a new one, and give it this one's"
                " weights with load_state_dict"
            )
    env = resolve(env, {**portable_settings(stored), **given})
    is_same_env = without_module(env) == without_module(recorded_id)
    # A class has no id to recognise it by, and its stored keyword arguments must not be lost.
    is_same_env |= recorded_id is None and is_compiled_class(env)
    values = portable_settings(stored, other_env=None if is_same_env else env) | given
    if recorded_id is None and "env_kwargs" not in given and _takes_stored_kwargs(env, stored):
        values["env_kwargs"] = stored["env_kwargs"]
    # An id stood for the environment without its wrappers, but what the user makes may have them.
    is_made_by_user = recorded_id is not None and not (env is None or isinstance(env, str))
    left_out = (
        values.pop("env_wrapper", ()) if is_made_by_user and "env_wrapper" not in given else ()
    )
    env_factory = None
    if env is not None:
        env_factory = _make_env_factory(env, values, given)
        env_factory.warn_if_unwrapped(left_out)

    with placeholder_weights():
        internals = AgentInternals(spec, spaces, task_spec, custom, values, env_factory)
    internals.env_source = env
    require_fit(task_spec, internals.settings, "its environment")
    with reading(file):
        normalizers = statistics.tensors_for(internals, spaces[0]) if statistics else {}
        internals.load_snapshot(Snapshot(record, snapshot.tensors | normalizers))
    if env_factory is not None:
        internals.policy.layout.codec.require_spaces(env_factory.name, env_factory.spaces)
    return agent_around(agent_class, internals)
