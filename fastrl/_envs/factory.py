"""Environment factories, which turn whatever the user passes as `env` into a `VecEnv`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from fastrl._config.wrappers import Wrappers
from fastrl._envs.gym.subproc import SubprocVecEnv
from fastrl._envs.multi_agent.self_play import Opponents
from fastrl._envs.probe import Probe
from fastrl._envs.spaces import ObservationCodec, Space
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import require_memory

Vectorize = Callable[..., VecEnv]
"""Makes a `VecEnv` from a list of environments and the keyword arguments of `SyncVecEnv`."""
# Roughly what the smallest Gymnasium environment takes, with its wrappers, spaces and generator.
_BYTES_PER_ENV = 4096
_BYTES_PER_WORKER = 32 << 20


class EnvRequest(NamedTuple):
    codec: StepCodec
    workers: int = 0
    threads: int = 1
    opponents: Opponents | None = None
    """For self-play: the opponents that control every agent but one."""


class EnvFactory(ABC):
    id: str | None
    name: str
    spaces: tuple[Space, Space]
    has_time_limit: bool
    backend: str
    reason: str
    """Why the environment runs on that backend, for the log."""
    instance: Any = None
    """The object that all of the factory's users share: the user's own, or a whole batch."""
    fixed_count: int | None = None
    """The number of environment instances, if that object fixes it."""
    is_simulator = False
    """Whether it is a batched simulator, such as Isaac Lab."""
    device: str | None = None
    """The device on which a batch of environments keeps its tensors, if it names one."""
    n_agents = 1
    """How many agents each environment has."""
    is_turn_based = False
    unwrapped: Any = None

    @property
    def gpu(self) -> str | None:
        return self.device if self.device and self.device.startswith("cuda") else None

    @abstractmethod
    def bytes_needed(self, count: int, workers: int) -> int: ...

    @abstractmethod
    def make(self, count: int, request: EnvRequest) -> VecEnv: ...

    def probe(self, seed: int) -> Probe | None:
        """Returns a probe for masks, a privileged state and vector rewards, or None if there can be
        none. `seed` is the seed of training's first reset.
        """
        return None

    def wrap(self, wrappers: Wrappers) -> None:
        """Puts the wrappers around each environment instance that the factory gives."""
        kind = "a multi-agent environment" if self.backend == "pettingzoo" else "a batch"
        raise FastRLError(
            f"env_wrapper wraps single Gymnasium environments, and {self.name} is {kind}: wrap it"
            " yourself in Python, and pass the result as env"
        )

    def warn_if_unwrapped(self, wrappers: Wrappers) -> None:  # noqa: B027
        """For an environment that is used as the user made it, without the agent's `wrappers`."""

    def bound_actions(self, *, strict: bool) -> None:  # noqa: B027
        """Narrows the action space for an algorithm that needs bounds, if it has a usual range."""

    def _require_observations_only(self, codec: StepCodec) -> None:
        if codec.size > codec.observations.size:
            raise FastRLError(
                f"the agent takes action masks, a privileged state or vector rewards, and"
                f" {self.name} on {self.backend} gives none"
            )

    @property
    def original(self) -> "EnvFactory":
        """The factory that evaluation uses: Gymnasium's implementation, if there is one."""
        return self

    def shares_object_with(self, other: "EnvFactory") -> bool:
        """Whether stepping this factory's environments would disturb the other factory's."""
        if self is other:
            return self.instance is not None
        return self.unwrapped is not None and self.unwrapped is other.unwrapped

    def count_setting(self, asked: int | None) -> dict[str, int]:
        """The `n_envs` setting that `fixed_count` implies. Raises if the user `asked` otherwise."""
        count = self.fixed_count
        if count is not None and asked not in (None, count):
            remedy = "pass an id or a function that makes a single environment"
            if self.is_simulator:
                remedy = "set the simulator's own num_envs"
            raise FastRLError(
                f"n_envs is {asked}, but the {self.name} that was passed holds {count}: for more"
                f" or fewer, {remedy}"
            )
        return {} if count is None else {"n_envs": count}


class PythonEnvFactory(EnvFactory):
    """A factory of environments that are written in Python.

    `sample` is the first environment that `make_one` made or, without `make_one`, the user's
    object.
    """

    def __init__(self, sample: Any, make_one: Callable[[], Any] | None) -> None:
        self._make_one, self.unwrapped = make_one, getattr(sample, "unwrapped", sample)
        self.instance = sample if make_one is None else None
        self.fixed_count = 1 if make_one is None else None
        self._spare = [] if make_one is None else [sample]
        """The sample, which `make` reuses as the first environment instance."""

    @abstractmethod
    def _vectorizer(
        self, codec: StepCodec, opponents: Opponents | None, workers: int
    ) -> Vectorize: ...

    def bytes_needed(self, count: int, workers: int) -> int:
        buffers = StepBuffers.nbytes(count * self.n_agents, ObservationCodec(self.spaces[0]).size)
        return (
            buffers
            + workers * _BYTES_PER_WORKER
            + (count * _BYTES_PER_ENV if self._make_one else 0)
        )

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        codec, workers, _, opponents = request
        vectorize = self._vectorizer(codec, opponents, workers)
        if self._make_one is None:
            if workers:
                raise FastRLError(
                    "env_workers needs an id or a function, to make environments from"
                )
            return vectorize([self.instance], owned=False)
        require_memory(self.bytes_needed(count, workers), f"{count:,} environments (n_envs)")
        envs, self._spare = self._spare, []
        if not workers:
            return vectorize(envs + [self._make_one() for _ in range(count - len(envs))])
        for env in envs:
            env.close()
        shape = (count * self.n_agents, codec.size)
        return SubprocVecEnv(self.name, self._make_one, vectorize, shape, self.n_agents, workers)
