"""What `pickle` and `copy.deepcopy` do with an agent.

An agent holds compiled objects, threads and perhaps processes, none of which can be copied. So a
copy is built anew, as a checkpoint is loaded. Unlike a checkpoint, it also gets the Python objects
that the agent was made from, and its Gymnasium environments in the middle of their episodes.
"""

import copy
import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from types import FunctionType
from typing import Any, NamedTuple
from weakref import ReferenceType

import cloudpickle
import gymnasium
import safetensors.torch
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv
from torch import Tensor, nn

from fastrl._config.changes import python_values
from fastrl._config.registry import parse_for
from fastrl._envs.factory import EnvFactory
from fastrl._envs.global_generators import GlobalGenerators
from fastrl._envs.gym.vector import GymVectorAdapter
from fastrl._envs.make import choose_env_factory
from fastrl._envs.registry import resolve
from fastrl._envs.spaces import Space
from fastrl._envs.spaces.task_spec import TaskSpec
from fastrl._envs.vec_env import CopyableVecEnv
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
    running_envs: CopyableVecEnv | bytes | None = None
    """The training environments, if they can be copied. `pack` may have pickled them apart."""

    @classmethod
    def of(cls, agent: AgentInternals, public: Any) -> "UserObjects":
        settings = python_values(agent.settings)
        own = {name: value for name, value in vars(public).items() if value is not agent}
        return cls(
            agent.env_source,
            settings,
            agent.custom_modules.present(),
            own,
            _running_envs(agent, public),
        )


class StoredState(NamedTuple):
    """The rest of an agent, as plain data."""

    spaces: tuple[Space, Space]
    task_spec: TaskSpec
    env_id: str | None
    counters: dict[str, Any]
    tensors: bytes
    """In the safetensors format, with any replay buffer."""
    generators: GlobalGenerators | None = None

    @classmethod
    def of(cls, agent: AgentInternals, objects: UserObjects) -> "StoredState":
        with _in_transit(objects.running_envs):
            counters, tensors = agent.state_copy()
        stored = Snapshot({}, tensors).to_bytes(agent.replay_tensors(wanted=True))
        return cls(
            agent.spaces,
            agent.policy.task_spec,
            agent.env_id,
            counters,
            stored,
            copy.copy(agent.trainer.generators),
        )


def _needs_no_copy(obj: Any, agent: Any) -> bool:
    return obj is agent or isinstance(obj, type | FunctionType | ReferenceType)


def _running_envs(agent: AgentInternals, public: Any) -> CopyableVecEnv | None:
    """Returns None unless a copy of the environments is sure to go on where they are."""
    envs, factory = agent.trainer.opened_envs, agent.env_factory
    if not isinstance(envs, CopyableVecEnv) or factory is None or agent.backend.comm.size > 1:
        return None
    if isinstance(envs, GymVectorAdapter):
        # The copy's factory would make a second batch. And a GPU may hold the latest observations.
        is_users_object = factory.instance is agent.env_source
        if not is_users_object or factory.is_simulator or agent.backend.gpu is not None:
            return None

    def is_left_out(obj: Any) -> bool:
        # Such an environment is made anew from its arguments, as Box2D's and MuJoCo's are.
        is_rebuilt = isinstance(obj, gymnasium.Env | VectorEnv) and hasattr(
            type(obj), "__setstate__"
        )
        if is_rebuilt or isinstance(obj, EzPickle) or hasattr(type(obj), "__del__"):
            raise TypeError("it would lose its episode, or close what the original still uses")
        return _needs_no_copy(obj, public)

    try:
        _dumps(pickle.Pickler, envs, is_left_out)
    except Exception:
        return None  # The copy's training then warns that its episodes restart.
    return envs


@contextmanager
def _in_transit(envs: CopyableVecEnv | bytes | None) -> Iterator[None]:
    if not isinstance(envs, CopyableVecEnv):
        yield
        return
    envs.is_in_transit = True
    try:
        yield
    finally:
        envs.is_in_transit = False


def rebuild(spec: AgentSpec, state: StoredState, objects: UserObjects) -> AgentInternals:
    values = parse_for(spec.algo, objects.settings)
    custom = CustomModules(**objects.modules)
    with GlobalGenerators(values["seed"], "loading").swapped_in():
        env_factory = _env_factory(objects.env, values)
    with placeholder_weights():
        agent = AgentInternals(spec, state.spaces, state.task_spec, custom, values, env_factory)
    agent.env_id, agent.env_source = state.env_id, objects.env
    agent.load_state(state.counters, safetensors.torch.load(state.tensors))
    envs, trainer = objects.running_envs, agent.trainer
    if isinstance(envs, CopyableVecEnv) and env_factory is not None:
        trainer.opened_envs, trainer.generators = envs, state.generators
        with _in_transit(envs), agent.backend.on_device():
            trainer.open(env_factory)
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
    try:
        # Pickling is a safe trial. A failed deepcopy leaves half-made objects, and their
        # destructors may close what the original still uses.
        _dumps(pickle.Pickler, objects.env, lambda obj: _needs_no_copy(obj, agent))
    except Exception as error:
        _warn_of_missing_env(error)
        objects = objects._replace(env=None, running_envs=None)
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

    def pickled(value: Any) -> tuple[bytes, bool]:
        """Also returns whether `pickle` was enough."""
        try:
            return _dumps(pickle.Pickler, value, lambda obj: obj is agent), True
        except (pickle.PicklingError, AttributeError, TypeError):
            return _dumps(cloudpickle.Pickler, value, lambda obj: obj is agent), False

    def packed(objects: UserObjects) -> UserObjects | bytes:
        data, is_plain = pickled(objects)
        return objects if is_plain else data

    if (envs := objects.running_envs) is not None:
        try:
            data, _ = pickled(envs)
        except Exception:
            objects = objects._replace(running_envs=None)
        else:
            # An id needs no import, so the pickle must also open where the environment is missing.
            objects = objects._replace(running_envs=data if isinstance(objects.env, str) else envs)
    try:
        return packed(objects)
    except Exception as error:
        # This raises if something else is to blame.
        rest = packed(objects._replace(env=None, running_envs=None))
        _warn_of_missing_env(error)
        return rest


def unpack(packed: UserObjects | bytes, agent: Any) -> UserObjects:
    """The inverse of `pack`, where `agent` is the copy that is being made."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return agent

    objects = Unpickler(io.BytesIO(packed)).load() if isinstance(packed, bytes) else packed
    if not isinstance(objects.running_envs, bytes):
        return objects
    try:
        envs = Unpickler(io.BytesIO(objects.running_envs)).load()
    except (ImportError, AttributeError):
        envs = None
    return objects._replace(running_envs=envs)
