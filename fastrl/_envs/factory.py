"""Whatever a caller passes as `env`, as something that can be opened."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.vector import VectorEnv

from fastrl._envs.gym.subproc import SubprocVecEnv
from fastrl._envs.multi_agent.self_play import Opponents
from fastrl._envs.probe import Probe
from fastrl._envs.spaces import ObservationCodec, Space
from fastrl._envs.spaces.step_codec import StepCodec
from fastrl._envs.vec_env import StepBuffers, VecEnv
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import require_memory

Join = Callable[..., VecEnv]
"""From a list of environments, and SyncVecEnv's keywords."""
# Roughly what the smallest Gymnasium environment takes, with its wrappers, spaces and generator.
_BYTES_PER_ENV = 4096
_BYTES_PER_WORKER = 32 << 20


class EnvRequest(NamedTuple):
    codec: StepCodec
    workers: int = 0
    threads: int = 1
    opponents: Opponents | None = None
    """For a game: they take all seats but one."""


class EnvFactory(ABC):
    id: str | None
    name: str
    spaces: tuple[Space, Space]
    has_time_limit: bool
    backend: str
    reason: str
    """Why it runs on that backend."""
    instance: Any = None
    """The caller's own object, if that is what was passed. It cannot be copied."""
    n_agents = 1
    """How many agents each environment has."""
    is_turn_based = False
    unwrapped: Any = None

    @property
    def gpu(self) -> str | None:
        """The CUDA device that a caller's VectorEnv says it is on."""
        is_vector = isinstance(self.instance, VectorEnv)
        holders = (self.instance, self.unwrapped) if is_vector else ()
        devices = (str(getattr(holder, "device", None)) for holder in holders)
        return next((device for device in devices if device.startswith("cuda")), None)

    @abstractmethod
    def bytes_needed(self, count: int, workers: int) -> int: ...

    @abstractmethod
    def make(self, count: int, request: EnvRequest) -> VecEnv: ...

    def probe(self, seed: int) -> Probe | None:
        """None if it is known to offer nothing beyond its spaces. Training begins from `seed`."""
        return None

    def _require_plain(self, codec: StepCodec) -> None:
        if codec.size > codec.observations.size:
            raise FastRLError(
                f"the agent takes action masks, a privileged state or vector rewards, and"
                f" {self.name} on {self.backend} gives none"
            )

    @property
    def original(self) -> "EnvFactory":
        """The environment's own implementation, which evaluation uses."""
        return self

    @property
    def fixed_count(self) -> int | None:
        """How many environments it has, if that is not for the opener to choose."""
        if self.instance is None:
            return None
        return int(self.instance.num_envs) if isinstance(self.instance, VectorEnv) else 1

    def shares_object_with(self, other: "EnvFactory") -> bool:
        """Whether stepping this one's environments would disturb the other's."""
        if self is other:
            return self.instance is not None
        return self.unwrapped is not None and self.unwrapped is other.unwrapped

    def count_setting(self, asked: int | None) -> dict[str, int]:
        """The n_envs that it dictates, if any. It must agree with one that was asked for."""
        count = self.fixed_count
        if count is not None and asked not in (None, count):
            raise FastRLError(
                f"n_envs is {asked}, but the {self.name} that was passed holds {count}: for more"
                " or fewer, pass an id or a function that makes one"
            )
        return {} if count is None else {"n_envs": count}


class PythonEnvFactory(EnvFactory):
    """Python environments. `sample` is the caller's own, or the first that `make_one` has made."""

    def __init__(self, sample: Any, make_one: Callable[[], Any] | None) -> None:
        self._make_one, self.unwrapped = make_one, getattr(sample, "unwrapped", sample)
        self.instance = sample if make_one is None else None
        self._spare = [] if make_one is None else [sample]
        """It becomes the first of those that are opened."""

    @abstractmethod
    def _joining(self, codec: StepCodec, opponents: Opponents | None, workers: int) -> Join: ...

    def bytes_needed(self, count: int, workers: int) -> int:
        buffers = StepBuffers.nbytes(count * self.n_agents, ObservationCodec(self.spaces[0]).size)
        return (
            buffers
            + workers * _BYTES_PER_WORKER
            + (count * _BYTES_PER_ENV if self._make_one else 0)
        )

    def make(self, count: int, request: EnvRequest) -> VecEnv:
        codec, workers, _, opponents = request
        join = self._joining(codec, opponents, workers)
        if self._make_one is None:
            if workers:
                raise FastRLError(
                    "env_workers needs an id or a function, to make environments from"
                )
            return join([self.instance], owned=False)
        require_memory(self.bytes_needed(count, workers), f"{count:,} environments (n_envs)")
        envs, self._spare = self._spare, []
        if not workers:
            return join(envs + [self._make_one() for _ in range(count - len(envs))])
        for env in envs:
            env.close()
        shape = (count * self.n_agents, codec.size)
        return SubprocVecEnv(self.name, self._make_one, join, shape, self.n_agents, workers)
