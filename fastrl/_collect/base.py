"""What collecting has in common, on the host and on a device."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, Rollout, RolloutBuffer, allocate
from fastrl._collect.device_envs import HostToDeviceEnvs
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import Info, VecEnv
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError
from fastrl._utils.seeding import RngStream, first_env_seed, stream_key

RECENT_EPISODES = 100
Totals = tuple[float, int]
"""An episode's return and length."""


@dataclass(frozen=True)
class Episode:
    env_index: int
    total_reward: float
    """Raw and undiscounted."""
    length: int
    terminated: bool
    """Otherwise a time limit ended it."""
    info: dict[str, Any]
    """What its last step returned."""


def collected_fields(policy: Policy) -> Fields:
    return {
        "observations": ((policy.input_size,), torch.float32),
        "rewards": ((), torch.float32),
        **dict.fromkeys(("terminated", "truncated", "valid"), ((), torch.bool)),
        **policy.distribution.fields,
        **({"reward_parts": (policy.value_shape, torch.float32)} if policy.value_shape else {}),
    }


class RolloutCounters:
    """What all ranks have collected, and how the latest episodes went. It outlives a collector."""

    def __init__(self) -> None:
        self.timesteps = 0
        self.vector_steps = 0
        self.episodes = 0
        self.recent: deque[Totals] = deque(maxlen=RECENT_EPISODES)

    @property
    def counts(self) -> tuple[int, int]:
        """What a budget goes by."""
        return self.timesteps, self.episodes

    def report(self) -> dict[str, float | None]:
        means = [sum(column) / len(column) for column in zip(*self.recent, strict=True)]
        total, length = means or (None, None)
        return {"episode_return": total, "episode_length": length, "episodes": self.episodes}


class FinishedEpisodes(NamedTuple):
    """The episodes that ended in a rollout, or the latest of them, in the order of their rows."""

    of_all: int
    totals: list[Totals]
    places: Callable[[], tuple[Array, Array]]
    """Their rows, and whether each terminated."""


class _RankEpisodes(NamedTuple):
    rows: int
    episodes: int
    latest: list[tuple[int, int, Totals]]
    """The step, the environment and the totals of the last episodes to end."""

    def merged(self, other: "_RankEpisodes") -> "_RankEpisodes":
        latest = sorted(self.latest + other.latest)[-RECENT_EPISODES:]
        return _RankEpisodes(self.rows + other.rows, self.episodes + other.episodes, latest)


class Collector(ABC):
    def __init__(
        self,
        policy: Policy,
        envs: VecEnv | HostToDeviceEnvs,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        seed: int,
    ) -> None:
        self._source, self._buffer, self.counters = envs, buffer, counters
        self.n_envs = envs.count
        self._seed, self._noise_key = seed, stream_key(seed, RngStream.TRAINING_ACTIONS)
        self._comm, self._first_env = policy.comm, 0
        self._reward_columns = policy.layout.rewards if policy.value_shape else None
        device = buffer["rewards"].device
        self._running = {
            "returns": allocate((envs.count,), torch.float64, device),
            "lengths": allocate((envs.count,), torch.int64, device),
        }
        """Of the episodes in progress. A reset zeroes it, and a checkpoint holds it."""
        self.has_episodes = False

    def follow(self, envs_before: int) -> None:
        """Takes the seeds and the noise that come after those of the lower ranks' environments."""
        self._first_env = envs_before

    def restart_episodes(self) -> None:
        """The next rollout begins with a reset."""
        self.has_episodes = False

    def state(self) -> dict[str, Tensor]:
        """The episodes in progress, or nothing if they cannot be stored."""
        state = self._source.state() if self.has_episodes else None
        if state is None:
            return {}
        return {name: torch.from_numpy(array) for name, array in state.items()} | self._running

    def restore(self, state: Mapping[str, Tensor]) -> None:
        try:
            self._source.restore({name: tensor.cpu().numpy() for name, tensor in state.items()})
            for name, tensor in self._running.items():
                tensor.copy_(state[name])
        except FastRLError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FastRLError(f"it is damaged: {error!r}") from None
        self._begin(None)
        self.has_episodes = True

    def collect(self, ended: list[Episode] | None = None) -> Rollout:
        """Adds the episodes that end to `ended`, if that is given."""
        rollout, endings = self.advance(self.counters.vector_steps, ended)
        self.count(len(rollout.indices), endings)
        self.counters.vector_steps += self._buffer.n_steps
        return rollout

    def advance(
        self, first_step: int, ended: list[Episode] | None, *, one_episode: bool = False
    ) -> tuple[Rollout, FinishedEpisodes]:
        """Fills the buffer and counts nothing. `first_step` decides the noise, and any reset."""
        continues = self._start(first_step, ended, one_episode=one_episode)
        earlier_lengths = self._running["lengths"].clone() if continues else None
        rollout, endings = self._fill(first_step, earlier_lengths, every_ending=ended is not None)
        if (columns := self._reward_columns) is not None:  # They come with the next observation.
            parts = self._buffer["reward_parts"]
            parts[:-1] = self._buffer["observations"][1:, :, columns]
            parts[-1] = rollout.last_observations[:, columns]
            parts *= self._buffer["valid"][..., None]
        self._finish(endings, ended)
        return rollout, endings

    def _start(
        self, first_step: int, ended: list[Episode] | None, *, one_episode: bool = False
    ) -> bool:
        """Returns whether the episodes carry on."""
        # If what follows fails, the environments are in no known state, and the next start resets.
        continues, self.has_episodes = self.has_episodes, False
        if not continues:
            seed = first_env_seed(self._seed, RngStream.TRAINING_ENVS, first_step)
            for tensor in self._running.values():
                tensor.zero_()
            self._begin(seed + self._first_env, one_episode=one_episode)
        self._infos: list[Info] = []
        self._source.keep_final_infos(None if ended is None else self._infos)
        return continues

    def _finish(self, endings: FinishedEpisodes, ended: list[Episode] | None) -> None:
        self.has_episodes = True
        if ended is not None:
            infos = self._infos or [{} for _ in endings.totals]
            for totals, row, terminated, info in zip(
                endings.totals, *endings.places(), infos, strict=True
            ):
                ended.append(Episode(int(row % self.n_envs), *totals, bool(terminated), info))

    @abstractmethod
    def _begin(self, seed: int | None, *, one_episode: bool = False) -> None:
        """Resets the environments, or without a seed, takes them as they have been restored."""

    @abstractmethod
    def _fill(
        self, first_step: int, earlier_lengths: Tensor | None, *, every_ending: bool
    ) -> tuple[Rollout, FinishedEpisodes]: ...

    def count(self, rows: int, endings: FinishedEpisodes) -> None:
        """As one process would, that had the environments of all ranks."""
        episodes, totals = endings.of_all, endings.totals[-RECENT_EPISODES:]
        if self._comm.size > 1:
            steps, envs = divmod(endings.places()[0][-RECENT_EPISODES:], self.n_envs)
            own = list(zip(steps.tolist(), (envs + self._first_env).tolist(), totals, strict=True))
            rows, episodes, latest = self._comm.reduce(
                _RankEpisodes(rows, episodes, own), _RankEpisodes.merged
            )
            totals = [entry[-1] for entry in latest]
        counters = self.counters
        counters.timesteps += rows
        counters.episodes += episodes
        counters.recent.extend(totals)
