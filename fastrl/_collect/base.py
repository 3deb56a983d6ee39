"""What the CPU's and the GPU's collectors share: resets, the episodes in progress, and counting."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastrl._buffers.rollout import Fields, Rollout, RolloutBuffer, allocate
from fastrl._collect.device_envs import HostToDeviceEnvs
from fastrl._collect.exploration import Exploration
from fastrl._collect.games import Games
from fastrl._collect.sde import SdeNoise
from fastrl._config.fields import NATURAL
from fastrl._envs.scores import Score, Totals
from fastrl._envs.spaces import Array
from fastrl._envs.vec_env import Info, VecEnv
from fastrl._envs.wrapper_statistics import warn_that_files_lack
from fastrl._models.backend import Backend
from fastrl._models.policy import Policy
from fastrl._utils.errors import FastRLError
from fastrl._utils.seeding import RngStream, first_env_seed, stream_key
from fastrl._utils.state_dict import StateDict, Stateful

RECENT_EPISODES = 100


@dataclass(frozen=True)
class Episode:
    """A finished episode, as `Callback.on_episode_end` receives it."""

    env_index: int
    """Which of this rank's environments played it."""
    total_reward: float
    """The undiscounted sum of the rewards that its steps returned, before fastrl's shaping."""
    length: int
    """The number of steps."""
    terminated: bool
    """True if the task ended the episode, and false if a time limit truncated it."""
    info: dict[str, Any]
    """The `info` that its last step returned."""


def collected_fields(policy: Policy) -> Fields:
    fields = {
        "observations": ((policy.layout.size,), torch.float32),
        "rewards": ((), torch.float32),
        **dict.fromkeys(("terminated", "truncated", "valid"), ((), torch.bool)),
        **policy.distribution.fields,
    }
    if policy.task_spec.value_shape:
        fields["reward_parts"] = (policy.task_spec.value_shape, torch.float32)
    return fields


class RolloutCounters(Stateful):
    """How much all ranks have collected, and the latest episodes. They outlive a collector."""

    def __init__(self) -> None:
        self.timesteps = self.episodes = 0
        self.vector_steps = 0
        """How often the environments have been stepped together. It seeds the actions' noise."""
        self.recent: deque[Totals] = deque(maxlen=RECENT_EPISODES)
        """The latest totals. They are those of whole games, if the environments give scores."""
        self.games = Games()
        self._averaged = self.recent.copy()
        self._means: tuple[float | None, ...] = (None, None)

    @property
    def counts(self) -> tuple[int, int]:
        """The timesteps and the episodes, in the order of a `Budget`."""
        return self.timesteps, self.episodes

    def metrics(self) -> dict[str, float | None]:
        # Many short rollouts end no episode, and comparing takes far less time than adding up.
        if self.recent != self._averaged:
            self._averaged, self._means = self.recent.copy(), (None, None)
            if count := len(self.recent):
                self._means = tuple(sum(map(itemgetter(i), self.recent)) / count for i in (0, 1))
        total, length = self._means
        return {"episode_return": total, "episode_length": length, "episodes": self.episodes}

    def state_dict(self) -> StateDict:
        return StateDict(
            counters={
                "timesteps": self.timesteps,
                "vector_steps": self.vector_steps,
                "episodes": self.episodes,
                "recent_episodes": list(self.recent),
            }
        )

    def load_state_dict(self, state: StateDict) -> None:
        self.timesteps, self.vector_steps, self.episodes = (
            NATURAL.parse(name, state.counters[name])
            for name in ("timesteps", "vector_steps", "episodes")
        )
        self.recent.clear()
        self.recent.extend((float(r), int(n)) for r, n in state.counters["recent_episodes"])


class FinishedEpisodes(NamedTuple):
    """The episodes that ended while collecting, in order of step and then of environment."""

    number: int
    totals: list[Totals]
    """A GPU lists only the latest ones, unless there are scores or a callback wants them."""
    details: Callable[[], tuple[Array, Array]]
    """Gives the index of each one's last sample, and whether it terminated. Few callers ask."""
    scores: Sequence[Score | None] = ()
    """What each one's end meant for its game. It is empty if the backend has no scores."""


class _RankEpisodes(NamedTuple):
    samples: int
    episodes: int
    latest: list[tuple[int, int, Totals]]
    """The step, the environment and the totals of the last games to end."""
    voids_earlier: bool

    def merged(self, other: "_RankEpisodes") -> "_RankEpisodes":
        latest = sorted(self.latest + other.latest)[-RECENT_EPISODES:]
        counts = self.samples + other.samples, self.episodes + other.episodes
        return _RankEpisodes(*counts, latest, self.voids_earlier or other.voids_earlier)


class ReplayOptions(NamedTuple):
    """A collector that is given these fills a replay buffer, and records `next_observations`."""

    interval_steps: int
    """The most steps that each environment takes between `begin` and `finish`."""
    exploration: Exploration | None
    """Without one, the actions are samples of the policy."""


class Collector(Stateful):
    """Runs the policy in the environments, and writes the steps to `buffer`.

    An on-policy trainer calls `collect`, which fills the buffer once. An off-policy trainer calls
    `begin`, then `step` many times, and then `take_episodes` and `finish`. The collector's state
    is that of the episodes in progress.
    """

    def __init__(
        self,
        policy: Policy,
        envs: VecEnv | HostToDeviceEnvs,
        buffer: RolloutBuffer,
        counters: RolloutCounters,
        backend: Backend,
        seed: int,
        replay: ReplayOptions | None = None,
    ) -> None:
        self._envs, self.buffer, self.counters = envs, buffer, counters
        self.host_envs = envs if isinstance(envs, VecEnv) else envs.checked.envs
        """The environments as the host sees them, whichever device takes their steps."""
        warn_that_files_lack(self.host_envs.name, self.host_envs.wrapper_statistics())
        self.n_envs, self._fills_replay = envs.count, replay is not None
        self.exploration = replay.exploration if replay else None
        self._seed, self._noise_key = seed, stream_key(seed, RngStream.TRAINING_ACTIONS)
        self._comm, self._first_env = backend.comm, 0
        self._reward_columns = policy.layout.rewards if policy.task_spec.value_shape else None
        self.has_episodes = False
        """Whether there are episodes in progress, which the next steps continue."""

        device = buffer["rewards"].device
        self.running = {
            "returns": allocate((envs.count,), torch.float64, device),
            "lengths": allocate((envs.count,), torch.int64, device),
        }
        """What is kept for each episode in progress. A reset sets all of it to zero."""
        self._sde = SdeNoise(policy, seed, self.running["lengths"]) if policy.sde else None
        if self.exploration:
            self.running |= self.exploration.running
        if replay:  # The trainer keeps these up to date, for normalising rewards.
            self.running["discounted_returns"] = allocate((envs.count,), torch.float64, device)

    def set_first_env(self, index: int) -> None:
        """Numbers this rank's environments from `index`, which decides their seeds and noise."""
        self._first_env = index

    def restart_episodes(self) -> None:
        """Makes the next steps begin with a reset."""
        self.has_episodes = False

    def collect(self, ended: list[Episode] | None = None) -> Rollout:
        """Returns the next rollout. If `ended` is given, it gains the episodes that end."""
        rollout, finished = self.fill_rollout(self.counters.vector_steps, ended)
        self.count(rollout.indices.numel(), finished)
        self.counters.vector_steps += self.buffer.n_steps
        return rollout

    def fill_rollout(
        self, first_step: int, ended: list[Episode] | None, *, one_episode: bool = False
    ) -> tuple[Rollout, FinishedEpisodes]:
        """Collects a rollout without counting it. `first_step` seeds its noise, and any reset."""
        continues = self.begin(first_step, ended, one_episode=one_episode)
        earlier_lengths = self.running["lengths"].clone() if continues else None
        self._take_steps(first_step)
        rollout, finished = self._take_rollout(earlier_lengths)
        if (columns := self._reward_columns) is not None:
            # A reward's components arrive as a part of the next input vector.
            parts = self.buffer["reward_parts"]
            parts[:-1] = self.buffer["observations"][1:, :, columns]
            parts[-1] = rollout.last_observations[:, columns]
            parts *= self.buffer["valid"][..., None]
        self.finish(finished, ended)
        return rollout, finished

    def begin(
        self, first_step: int, ended: list[Episode] | None, *, one_episode: bool = False
    ) -> bool:
        """Resets the environments if needed. Returns whether their episodes continue instead."""
        # If a step fails, the environments are in no known state, so the next call resets them.
        continues, self.has_episodes = self.has_episodes, False
        if not continues:
            seed = first_env_seed(self._seed, RngStream.TRAINING_ENVS, first_step)
            for tensor in self.running.values():
                tensor.zero_()
            self._start_episodes(seed + self._first_env, one_episode=one_episode)
        self._take_scores()  # Any that are left belong to steps that failed.
        self._infos: list[Info] = []
        self._envs.keep_final_infos(None if ended is None else self._infos)
        return continues

    def _take_scores(self) -> list[Score | None]:
        scorekeeper = self.host_envs.scorekeeper
        return [] if scorekeeper is None else scorekeeper.take()

    def step(self) -> None:
        """Overwrites the buffer with the next steps."""
        self._take_steps(self.counters.vector_steps)
        self.counters.vector_steps += self.buffer.n_steps

    def finish(self, finished: FinishedEpisodes, ended: list[Episode] | None) -> None:
        self.has_episodes = True
        if self.exploration:
            self.exploration.clear_ended()
        if ended is not None and finished.totals:
            infos = self._infos or [{} for _ in finished.totals]
            for totals, index, terminated, info in zip(
                finished.totals, *finished.details(), infos, strict=True
            ):
                ended.append(Episode(int(index % self.n_envs), *totals, bool(terminated), info))

    def count(self, samples: int, finished: FinishedEpisodes) -> None:
        """Updates the counters as a single process would that had all ranks' environments."""
        episodes, games = finished.number, self.counters.games
        voids_earlier = games.notice(finished.scores, episodes)
        reported = self._finished_games(finished) if games.has_scores else finished
        totals = reported.totals[-RECENT_EPISODES:]
        if self._comm.size > 1:
            steps, envs = divmod(reported.details()[0][-RECENT_EPISODES:], self.n_envs)
            own = list(zip(steps.tolist(), (envs + self._first_env).tolist(), totals, strict=True))
            samples, episodes, latest, voids_earlier = self._comm.reduce(
                _RankEpisodes(samples, episodes, own, voids_earlier), _RankEpisodes.merged
            )
            totals = [entry[-1] for entry in latest]
        if voids_earlier:
            self.counters.recent.clear()
        self.counters.timesteps += samples
        self.counters.episodes += episodes
        self.counters.recent.extend(totals)

    def _finished_games(self, finished: FinishedEpisodes) -> FinishedEpisodes:
        """Returns the episodes that ended a game, each with the totals of that game."""
        indices, terminated = finished.details()
        kept, totals = [], []
        for number, score in enumerate(finished.scores):
            env, own = int(indices[number] % self.n_envs), finished.totals[number]
            game = self.counters.games.end_episode(env, own, bool(terminated[number]), score)
            if game is not None:
                kept.append(number)
                totals.append(game)
        return FinishedEpisodes(len(kept), totals, lambda: (indices[kept], terminated[kept]))

    def state_dict(self) -> StateDict:
        """It is empty unless there are episodes in progress whose environments can be stored."""
        arrays = self._envs.state_dict() if self.has_episodes else None
        if arrays is None:
            return StateDict()
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return StateDict(per_rank=tensors | self.running)

    def load_state_dict(self, state: StateDict) -> None:
        try:
            self._envs.load_state_dict({n: t.cpu().numpy() for n, t in state.per_rank.items()})
            for name, tensor in self.running.items():
                tensor.copy_(state.per_rank[name])
        except FastRLError:
            raise
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise FastRLError(f"it is damaged: {error!r}") from None
        self._start_episodes(None)
        self.has_episodes = True

    @abstractmethod
    def _start_episodes(self, seed: int | None, *, one_episode: bool = False) -> None:
        """Resets the environments. Without a seed, it takes them as they have been loaded."""

    @abstractmethod
    def _take_steps(self, first_step: int) -> None:
        """Fills the buffer."""

    @abstractmethod
    def _take_rollout(self, earlier_lengths: Tensor | None) -> tuple[Rollout, FinishedEpisodes]:
        """Returns the steps in the buffer as a rollout, with the episodes that ended in them."""

    @abstractmethod
    def valid_indices(self) -> Tensor:
        """The indices of the samples in the buffer that are transitions."""

    @abstractmethod
    def count_episodes(self) -> int:
        """How many episodes have ended since `begin`."""

    @abstractmethod
    def take_episodes(self) -> FinishedEpisodes:
        """Returns those episodes. A GPU raises only here if a step was not finite."""
