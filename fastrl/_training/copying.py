"""What `pickle` and `copy.deepcopy` do with an agent.

An agent holds compiled objects, threads and perhaps processes, none of which can be copied. So a
copy is built anew, as a checkpoint is loaded. Unlike a checkpoint, it also gets the Python objects
that the agent was made from.
"""

import copy
import io
import pickle
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any, NamedTuple
from weakref import ReferenceType

import cloudpickle
import safetensors.torch
from torch import Tensor, nn

from fastrl._config.changes import python_values
from fastrl._config.registry import parse_for
from fastrl._envs.factory import EnvFactory
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import resolve
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._models.modules.actor_critic import CustomModules
from fastrl._models.modules.init import placeholder_weights
from fastrl._training.checkpoint.format import Snapshot
from fastrl._training.internals import AgentInternals, AgentSpec
from fastrl._utils.errors import FastRLError, log


class UserObjects(NamedTuple):
    """The parts of an agent that came from the user, which may be anything at all."""

    env: Any
    settings: dict[str, Any]
    modules: dict[str, nn.Module]
    attributes: dict[str, Any]
    """The agent's own attributes, such as those that a subclass sets."""

    @classmethod
    def of(cls, agent: AgentInternals, attributes: dict[str, Any]) -> "UserObjects":
        settings = python_values(agent.settings)
        own = {name: value for name, value in attributes.items() if value is not agent}
        return cls(agent.env_source, settings, agent.custom_modules.present(), own)


class StoredState(NamedTuple):
    """The rest of an agent, as plain data."""

    spaces: tuple[Space, Space]
    task_spec: TaskSpec
    env_id: str | None
    counters: dict[str, Any]
    tensors: bytes
    """In the safetensors format, with any replay buffer."""

    @classmethod
    def of(cls, agent: AgentInternals) -> "StoredState":
        counters, tensors = agent.state_copy()
        stored = Snapshot({}, tensors).to_bytes(agent.replay_tensors(wanted=True))
        return cls(agent.spaces, agent.policy.task_spec, agent.env_id, counters, stored)


def rebuild(spec: AgentSpec, state: StoredState, objects: UserObjects) -> AgentInternals:
    values = parse_for(spec.algo, objects.settings)
    custom, env_factory = CustomModules(**objects.modules), _env_factory(objects.env, values)
    with placeholder_weights():
        agent = AgentInternals(spec, state.spaces, state.task_spec, custom, values, env_factory)
    agent.env_id, agent.env_source = state.env_id, objects.env
    agent.load_state(state.counters, safetensors.torch.load(state.tensors))
    return agent


def _env_factory(env: Any, settings: dict[str, Any]) -> EnvFactory | None:
    if not isinstance(env, str):
        return None if env is None else choose_env_factory(env, settings)
    try:
        return choose_env_factory(resolve(env, settings), settings)
    except FastRLError:
        # This process may lack the environment. The copy can still act, and training looks again.
        return None


def _warn_of_missing_env(error: Exception) -> None:
    log.warning(
        "the agent's environment cannot be copied (%s), so the copy has none. It can act, and to"
        " train it, save it and pass env= to fastrl.load",
        error,
    )


def _dumps(pickler_class: Any, value: Any, is_left_out: Callable[[Any], bool]) -> bytes:
    """Pickles `value`, with a placeholder for each object in it that `is_left_out`."""

    class Pickler(pickler_class):  # type: ignore[misc]
        def persistent_id(self, obj: Any) -> str | None:
            # A copy would have the same file descriptor, and would close it for the original too.
            if isinstance(obj, Connection):
                raise TypeError("it holds a pipe to another process")
            return "left out" if is_left_out(obj) else None

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def copy_modules(modules: dict[str, nn.Module], memo: dict[int, Any]) -> dict[str, nn.Module]:
    """A tensor that a module has kept from a forward pass must be detached, or torch refuses."""
    for layer in nn.ModuleList(modules.values()).modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(modules, memo)


def deep_copy(objects: UserObjects, agent: Any, memo: dict[int, Any]) -> UserObjects:
    def needs_no_copy(obj: Any) -> bool:
        return obj is agent or isinstance(obj, type | FunctionType | ReferenceType)

    try:
        # Pickling is a safe trial. A failed deepcopy leaves half-made objects, and their
        # destructors may close what the original still uses.
        _dumps(pickle.Pickler, objects.env, needs_no_copy)
    except Exception as error:
        _warn_of_missing_env(error)
        objects = objects._replace(env=None)
    copy_modules(objects.modules, memo)  # This puts the copies in `memo`, for the next line.
    return copy.deepcopy(objects, memo)


def pack(objects: UserObjects, agent: Any) -> UserObjects | bytes:
    """Returns what to pickle. The objects may refer back to `agent`.

    cloudpickle handles lambdas and local classes, but it also redefines a script's own classes when
    they are loaded again. So it is used only for what `pickle` cannot do.
    """
    # Each parameter is a view of the network's flat buffer, and pickle would store all of that
    # buffer for each one. Copies have only their own memory.
    copies: dict[int, Any] = {id(agent): agent}
    modules = copy_modules(objects.modules, copies)
    attributes = {name: copies.get(id(value), value) for name, value in objects.attributes.items()}
    objects = objects._replace(modules=modules, attributes=attributes)

    def packed(objects: UserObjects) -> UserObjects | bytes:
        try:
            _dumps(pickle.Pickler, objects, lambda obj: obj is agent)
        except (pickle.PicklingError, AttributeError, TypeError):
            return _dumps(cloudpickle.Pickler, objects, lambda obj: obj is agent)
        return objects

    try:
        return packed(objects)
    except Exception as error:
        rest = packed(objects._replace(env=None))  # It raises if something else is to blame.
        _warn_of_missing_env(error)
        return rest


def unpack(packed: UserObjects | bytes, agent: Any) -> UserObjects:
    """The inverse of `pack`, where `agent` is the copy that is being made."""
    if not isinstance(packed, bytes):
        return packed

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return agent

    objects: UserObjects = Unpickler(io.BytesIO(packed)).load()
    return objects
