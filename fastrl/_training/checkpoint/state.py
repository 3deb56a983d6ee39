"""The training state beyond the policy, for checkpoints and for the other ranks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastrl._algos.base import Algorithm
from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._collect.base import Collector, RolloutCounters
from fastrl._config.fields import NATURAL
from fastrl._distributed.base import Communicator
from fastrl._envs.spaces import Array
from fastrl._training.opponent_pool import OpponentPool
from fastrl._training.ranks import RankStates
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.resources import require_memory

REPLAY_PREFIX = "replay."
Content = Callable[[], dict[str, Tensor]]
_Buffer = dict[str, Array]


def _named(buffers: list[_Buffer]) -> dict[str, Tensor]:
    return {
        f"{REPLAY_PREFIX}rank{rank}.{name}": torch.from_numpy(array)
        for rank, buffer in enumerate(buffers)
        for name, array in buffer.items()
    }


class ReplayState:
    """The ranks' replay buffers. They are large, so they are copied only when they are written."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.is_used = self.is_saved = False
        self.memory: ReplaySampler | None = None
        self._of_all_ranks: list[_Buffer] | None = []
        """From a checkpoint, or on rank 0 from `gather`, until training moves on."""
        self._is_gathered = True
        self._is_from_a_file = False
        self._waiting: _Buffer | None = None
        """This rank's, until its memory takes it. Empty if the checkpoint had none."""

    def restore(self, tensors: dict[str, Tensor], timesteps: int) -> None:
        """Takes what `frozen` gave out of `tensors`."""
        buffers: list[_Buffer] = []
        while self.is_used:
            prefix = f"{REPLAY_PREFIX}rank{len(buffers)}."
            if not (names := [name for name in tensors if name.startswith(prefix)]):
                break
            buffers.append({name.removeprefix(prefix): tensors.pop(name).numpy() for name in names})
        self._of_all_ranks, self._is_from_a_file = buffers, self.is_used and timesteps > 0

    def broadcast_from_root(self) -> None:
        """With another number of ranks, the stored buffers are dealt out in turn."""
        if not self.is_used:
            return
        comm = self._comm
        buffers = comm.broadcast(self._of_all_ranks if self._is_from_a_file else None)
        self._is_from_a_file = False
        self._is_gathered = comm.broadcast(self._is_gathered)
        if buffers is not None:
            self._waiting = buffers[comm.rank % len(buffers)] if buffers else {}
            if len(buffers) > comm.size:
                log.warning(
                    "%d of the %d ranks' replay buffers are dropped",
                    len(buffers) - comm.size,
                    len(buffers),
                )

    def move_on(self) -> None:
        if self.memory is not None and self._waiting is not None:
            if self._waiting:
                self.memory.restore({n: torch.from_numpy(a) for n, a in self._waiting.items()})
            else:
                log.warning(
                    "the checkpoint has no replay buffer, so learning_starts steps refill it"
                )
        self._of_all_ranks, self._is_gathered, self._waiting = None, False, None

    def gather(self) -> None:
        """Brings every rank's buffer to rank 0."""
        comm = self._comm
        if comm.size > 1 and self.is_saved and not self._is_gathered:
            buffers = comm.reduce_to_root([self._own()()], list.__add__)
            self._of_all_ranks = (buffers if all(buffers) else []) if comm.rank == 0 else None
            self._is_gathered = True

    def frozen(self, *, wanted: bool | None = None) -> Content | None:
        """A function that gives the buffers as they are now, until the next report has been made.

        None if some are on other ranks.
        """
        if not (self.is_used and (self.is_saved if wanted is None else wanted)):
            return dict
        if (buffers := self._of_all_ranks) is not None:
            return lambda: _named(buffers)
        if self._comm.size > 1:
            return None
        own = self._own()
        return lambda: _named([own()])

    def _own(self) -> Callable[[], _Buffer]:
        memory = self.memory
        assert memory is not None
        content = memory.frozen()

        def arrays() -> _Buffer:
            ring = memory.ring
            filled = ring.nbytes * len(ring) // (ring.envs * ring.slots)
            try:
                # Its copy, and the file's bytes. Rank 0 holds every rank's besides.
                require_memory(2 * self._comm.size * filled, "saving the replay buffer")
            except FastRLError as error:
                log.warning("%s, so it is left out; save_replay=false asks for that", error)
                return {}
            return {name: tensor.numpy() for name, tensor in content().items()}

        return arrays


ALGORITHM_PREFIX = "algorithm."
# What these hold depends on the settings, the environment and the rank, so it may be absent.
_CARRIED_PREFIX, _EPISODES_PREFIX = "carried.", "episodes."
TRAINING_PREFIXES = (ALGORITHM_PREFIX, _CARRIED_PREFIX, _EPISODES_PREFIX, REPLAY_PREFIX)
_NOT_KEPT = "the environments' state was not kept"


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


class TrainingState:
    def __init__(
        self,
        algorithm: Algorithm,
        comm: Communicator,
        pool: OpponentPool | None,
        *,
        continues: bool,
    ) -> None:
        """`continues` says that episodes run on from one rollout into the next."""
        self._algorithm, self._comm, self._continues = algorithm, comm, continues
        self._pool = pool
        """It is the same on every rank, so rank 0's stands for all."""
        self.experience, self.replay = RolloutCounters(), ReplayState(comm)
        self.updates = 0
        self.seconds = self.collect_seconds = self.communication_seconds = 0.0
        self.collector: Collector | None = None
        self._stored_episodes: dict[str, Tensor] = {}
        """This rank's, while it has no environments."""
        self._why_restart = _NOT_KEPT
        self._of_all_ranks: RankStates | None = None
        """From a checkpoint or from `gather`, until training moves on."""
        self._gathered_for = 0
        """How many ranks have got that from `gather`."""

    def attach(self, collector: Collector) -> None:
        self.collector = collector
        self._resume_episodes()

    def detach(self) -> None:
        self._stored_episodes, self.collector = self._episodes(), None

    def move_on(self) -> None:
        self.replay.move_on()
        self._of_all_ranks, self._gathered_for = None, 0

    def counters(self) -> dict[str, Any]:
        experience = self.experience
        return {
            "timesteps": experience.timesteps,
            "vector_steps": experience.vector_steps,
            "episodes": experience.episodes,
            "recent_episodes": list(experience.recent),
            "updates": self.updates,
            "seconds": self.seconds,
            "collect_seconds": self.collect_seconds,
            "communication_seconds": self.communication_seconds,
            "ranks": self._ranks_held(),
        }

    def own_tensors(self) -> dict[str, Tensor]:
        """Of every rank, where that is known. One rank's episodes alone would be of no use."""
        if self._of_all_ranks is not None:
            return self._of_all_ranks.tensors()
        return self._of_this_rank(episodes=self._comm.size == 1)

    def gather(self, *, for_all: bool) -> None:
        """Collects every rank's own tensors, on rank 0 or on all."""
        comm = self._comm
        wanted = comm.size if for_all else 1
        if comm.size == 1 or self._gathered_for >= wanted:
            return
        own = RankStates.of_one(self._of_this_rank(episodes=True), comm.rank)
        states = (comm.reduce if for_all else comm.reduce_to_root)(own, RankStates.merged)
        self._of_all_ranks, self._gathered_for = states if comm.rank < wanted else None, wanted

    def restore(
        self, counters: Mapping[str, Any], tensors: dict[str, Tensor], *, episodes: bool
    ) -> None:
        """Takes what `own_tensors` gave out of `tensors`."""
        names = [name for name in tensors if name.startswith((_CARRIED_PREFIX, _EPISODES_PREFIX))]
        own = {name: tensors.pop(name) for name in names}
        arrays = {n: t.numpy() for n, t in own.items() if episodes or n.startswith(_CARRIED_PREFIX)}
        self._restore_counters(counters)
        self.replay.restore(tensors, self.experience.timesteps)
        self._of_all_ranks = RankStates(NATURAL.parse("ranks", counters.get("ranks", 1)), arrays)
        self._resume(self._of_all_ranks, 0)
        if self._of_all_ranks.ranks == self._comm.size:
            self._stored_episodes = self._of_all_ranks.of_rank(self._comm.rank, _EPISODES_PREFIX)

    def broadcast_from_root(self) -> None:
        """Takes rank 0's counters, and this rank's part of what it holds."""
        comm = self._comm
        self.replay.broadcast_from_root()
        if comm.size == 1 and self._of_all_ranks is None:
            return

        def of_root() -> tuple[dict[str, Any], RankStates]:
            states = self._of_all_ranks or RankStates.of_one(self.own_tensors())._replace(ranks=0)
            return self.counters(), states

        counters, states = comm.from_root(of_root)
        is_running = self.collector is not None and self.collector.has_episodes
        in_step = is_running and counters["vector_steps"] == self.experience.vector_steps
        self._restore_counters(counters)
        fits = states.ranks == comm.size
        self._resume(states, comm.rank if fits else 0)
        self._of_all_ranks, self._gathered_for = states, 0
        if fits and in_step:
            return
        self._stored_episodes = states.of_rank(comm.rank, _EPISODES_PREFIX) if fits else {}
        if not fits and states.ranks:
            self._why_restart = (
                f"the number of ranks goes from {states.ranks} to {comm.size}, with the same n_envs"
                " and batch_size on each"
            )
        if self.collector is not None:
            self.collector.restart_episodes()
            self._resume_episodes()

    def _resume(self, states: RankStates, rank: int) -> None:
        self._algorithm.resume(states.of_rank(rank, _CARRIED_PREFIX))
        if self._pool is not None:
            self._pool.resume(states.of_rank(0, _CARRIED_PREFIX))

    def _resume_episodes(self) -> None:
        assert self.collector is not None
        stored, self._stored_episodes = self._stored_episodes, {}
        reason, self._why_restart = self._why_restart, _NOT_KEPT
        if not self._continues:
            return
        if stored:
            try:
                self.collector.restore(stored)
            except FastRLError as error:
                log.warning("the stored state does not fit, so episodes restart: %s", error)
        elif self.experience.timesteps:
            log.warning("%s, so episodes restart", reason)

    def _ranks_held(self) -> int:
        """How many ranks' episodes `own_tensors` has."""
        return int(self._comm.size == 1) if self._of_all_ranks is None else self._of_all_ranks.ranks

    def _episodes(self) -> dict[str, Tensor]:
        return self._stored_episodes if self.collector is None else self.collector.state()

    def _of_this_rank(self, *, episodes: bool) -> dict[str, Tensor]:
        pool = self._pool.carried() if self._pool and not self._comm.rank else {}
        carried = prefixed(_CARRIED_PREFIX, self._algorithm.carried() | pool)
        return carried | prefixed(_EPISODES_PREFIX, self._episodes() if episodes else {})

    def _restore_counters(self, counters: Mapping[str, Any]) -> None:
        experience = self.experience
        experience.timesteps, experience.vector_steps, experience.episodes, self.updates = (
            NATURAL.parse(name, counters[name])
            for name in ("timesteps", "vector_steps", "episodes", "updates")
        )
        experience.recent.clear()
        experience.recent.extend((float(r), int(n)) for r, n in counters["recent_episodes"])
        self.seconds = float(counters["seconds"])
        self.collect_seconds = float(counters.get("collect_seconds", 0))
        self.communication_seconds = float(counters.get("communication_seconds", 0))
