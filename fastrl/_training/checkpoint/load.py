"""Loads an agent, or only its weights, from a checkpoint."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fastrl._config.base import MACHINE_SETTINGS, AgentSettings
from fastrl._config.registry import parse_for
from fastrl._envs.compiled.task import is_compiled_class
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
from fastrl._training.checkpoint.format import Snapshot, cpu_copies, read_checkpoint
from fastrl._training.checkpoint.state import TRAINING_PREFIXES
from fastrl._training.infer_task import require_fit
from fastrl._training.internals import AgentInternals, parse_given
from fastrl._training.runs.run_dir import find_checkpoint
from fastrl._utils.errors import FastRLError, log

_AUXILIARY = "aux_critic."
FIXED_BY_TASK_SPEC = ("use_masks", "central_critic", "state_key", "self_play", "cnn")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns any error from a damaged record into a `FastRLError` that names the file."""
    try:
        yield
    except FastRLError as error:
        raise FastRLError(f"cannot load {path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError) as e:
        raise FastRLError(f"{path} has damaged metadata: {e!r}") from None


def _recorded_spaces(record: Mapping[str, Any]) -> tuple[Space, Space]:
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


def load(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    encoder: nn.Module | None = None,
    actor: nn.Module | None = None,
    critic: nn.Module | None = None,
    **settings: Any,
) -> Agent:
    """Returns the agent in a checkpoint file, or in a run folder's last checkpoint.

    Loading imports and runs nothing that the file names, and `predict` needs no environment.

    Args:
        path: a checkpoint file or a run folder.
        env: the environment to train on. By default, the recorded id is made when it is needed.
        encoder, actor, critic: modules like those that the agent was built with, if it had any.
            They receive the stored weights.
        settings: these override the stored settings.
    """
    file = find_checkpoint(Path(path))
    return from_snapshot(
        file, read_checkpoint(file), env, CustomModules(encoder, actor, critic), settings
    )


def from_snapshot(
    file: Path, snapshot: Snapshot, env: Any, custom: CustomModules, settings: Mapping[str, Any]
) -> Agent:
    record = snapshot.record
    with reading(file):
        if record["algo"] not in AGENTS:
            raise FastRLError(f"this release has no algorithm {record['algo']!r}")
        if list(custom.present()) != record["own_modules"]:
            wanted = ", ".join(f"{name}=" for name in record["own_modules"]) or "no modules"
            raise FastRLError(f"a checkpoint holds weights and no code; this one needs {wanted}")
        agent_class = AGENTS[record["algo"]]
        stored = recorded_settings(record)
        spaces, task_spec = _recorded_spaces(record), TaskSpec.from_json(record.get("traits", {}))
        recorded_id = record["env"]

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
        with GlobalGenerators(values.get("seed", 0), "loading").swapped_in():
            env_factory = choose_env_factory(env, values)
        env_factory.warn_if_unwrapped(left_out)
        values |= env_factory.count_setting(given.get("n_envs"))

    with placeholder_weights():
        internals = AgentInternals(spec, spaces, task_spec, custom, values, env_factory)
    internals.env_source = env
    require_fit(task_spec, internals.settings, "its environment")
    with reading(file):
        internals.load_snapshot(snapshot)
    if env_factory is not None:
        internals.policy.layout.codec.require_spaces(env_factory.name, env_factory.spaces)
    return agent_around(agent_class, internals)


def load_weights(agent: AgentInternals, source: Path) -> None:
    """Gives a new agent the weights and normalisers of a checkpoint, and none of its training."""
    file = find_checkpoint(source)
    record, tensors = read_checkpoint(file)
    own = cpu_copies(agent.policy.state_dict().shared)
    with reading(file):
        observations, actions = _recorded_spaces(record)
        own_observations, own_actions = agent.spaces
        # Bounds may differ: a stronger motor is a fair thing to fine-tune for.
        alike = type(actions) is type(own_actions) and actions.shape == own_actions.shape
        if not (alike and agent.policy.layout.codec.observations.accepts(observations)):
            raise FastRLError(
                f"its spaces are {observations} and {actions}, but the environment's are"
                f" {own_observations} and {own_actions}"
            )
        theirs, codec = TaskSpec.from_json(record.get("traits", {})), agent.policy.layout.codec
        own_key = codec.task_spec.state_key
        is_another_key = theirs.state_space is not None and theirs.state_key != own_key
        if codec.has_state_key and is_another_key:
            raise FastRLError(
                f"its critic's privileged state is {theirs.state_key}, but this agent's is"
                f" {own_key}, so their actors read different observations"
            )
        stored = {n: t for n, t in tensors.items() if not n.startswith(TRAINING_PREFIXES)}
        # The actions do not depend on these normalisers, so only one of the runs may have them.
        for scaler in ("reward_normalizer.", "value_normalizer."):
            if (f"{scaler}mean" in own) != (f"{scaler}mean" in stored):
                log.warning(
                    "%s is on in only one of the runs, so the critic must adapt", scaler[:-1]
                )
                stored = {n: t for n, t in stored.items() if not n.startswith(scaler)}
                stored |= {n: t for n, t in own.items() if n.startswith(scaler)}
        # Only training reads the auxiliary value head, so only one of the runs may have it.
        stored = {n: t for n, t in stored.items() if n in own or not n.startswith(_AUXILIARY)}
        stored = {n: t for n, t in own.items() if n.startswith(_AUXILIARY)} | stored
        agent.load_weights(stored)
