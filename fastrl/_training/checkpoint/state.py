"""All of a trainer's state, under the names that a checkpoint has, and across the ranks.

The policy's tensors have no prefix. The algorithm's shared tensors are stored under `algorithm.`,
and its per-rank ones under `carried.`. The episodes in progress are under `episodes.`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from fastrl._algos.base import Algorithm
from fastrl._collect.base import Collector, RolloutCounters
from fastrl._config.fields import NATURAL
from fastrl._distributed.base import Communicator
from fastrl._models.policy import Policy
from fastrl._training.checkpoint.replay import REPLAY_PREFIX, StoredReplay
from fastrl._training.opponent_pool import OpponentPool
from fastrl._training.ranks import RankStates
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.state_dict import (
    StateDict,
    Stateful,
    require_matching,
    under_prefix,
    with_prefix,
)

_SHARED, _PER_RANK, _EPISODES = "algorithm.", "carried.", "episodes."
TRAINING_PREFIXES = (_SHARED, _PER_RANK, _EPISODES, REPLAY_PREFIX)
_NOT_KEPT = "the environments' state was not kept"


def split_stored(tensors: Mapping[str, Tensor], counters: Mapping[str, Any]) -> StateDict:
    """Sorts a checkpoint's tensors into the shared and the per-rank ones."""
    state = StateDict(counters=dict(counters))
    for name, tensor in tensors.items():
        is_per_rank = name.startswith((_PER_RANK, _EPISODES, REPLAY_PREFIX))
        (state.per_rank if is_per_rank else state.shared)[name] = tensor
    return state


def without_episodes(state: StateDict) -> StateDict:
    kept = {name: t for name, t in state.per_rank.items() if not name.startswith(_EPISODES)}
    return replace(state, per_rank=kept)


class TrainerState(Stateful):
    def __init__(
        self,
        policy: Policy,
        algorithm: Algorithm,
        pool: OpponentPool | None,
        replay: StoredReplay,
        comm: Communicator,
        *,
        continues_episodes: bool,
    ) -> None:
        """`continues_episodes` says that episodes run on from one rollout into the next."""
        self._policy, self._algorithm, self._pool, self.replay = policy, algorithm, pool, replay
        self._comm, self._continues_episodes = comm, continues_episodes
        self.counters = RolloutCounters()
        self.updates = 0
        self.seconds = self.collect_seconds = self.communication_seconds = 0.0
        self.collector: Collector | None = None
        self._stored_episodes: dict[str, Tensor] = {}
        """This rank's episodes in progress, while it has no collector."""
        self._why_episodes_restart = _NOT_KEPT
        self._of_all_ranks: RankStates | None = None
        """Every rank's per-rank tensors, from a checkpoint or `gather`, until the next update."""
        self._gathered_for = 0
        """How many ranks have received those tensors from `gather`."""

    def attach(self, collector: Collector) -> None:
        self.collector = collector
        self._resume_episodes()

    def detach(self) -> None:
        self._stored_episodes, self.collector = self._episodes(), None

    def replace_algorithm(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def before_update(self) -> None:
        self.replay.before_change()
        self._of_all_ranks, self._gathered_for = None, 0

    def state_dict(self) -> StateDict:
        """It has every rank's per-rank tensors if they have been gathered, and no replay buffer."""
        algorithm = self._algorithm.state_dict()
        shared = self._policy.state_dict().shared | with_prefix(_SHARED, algorithm.shared)
        if self._of_all_ranks is not None:
            per_rank, ranks = self._of_all_ranks.tensors(), self._of_all_ranks.ranks
        elif self._comm.size == 1:
            per_rank, ranks = self._of_this_rank(algorithm, with_episodes=True), 1
        else:  # The episodes of one rank among several would be of no use.
            per_rank, ranks = self._of_this_rank(algorithm, with_episodes=False), 0
        counters = self.counters.state_dict().counters | {
            "updates": self.updates,
            "seconds": self.seconds,
            "collect_seconds": self.collect_seconds,
            "communication_seconds": self.communication_seconds,
            "ranks": ranks,  # How many ranks' episodes there are.
        }
        return StateDict(shared, per_rank, counters)

    def load_state_dict(self, state: StateDict) -> None:
        """Loads a checkpoint. Each rank gets its own part when training begins."""
        self._load_counters(state.counters)
        per_rank = dict(state.per_rank)
        self.replay.take_stored(per_rank, self.counters.timesteps)
        unexpected = {name: t for name, t in per_rank.items() if name.startswith(REPLAY_PREFIX)}
        require_matching(self.state_dict().shared, state.shared | unexpected)
        self._policy.load_state_dict(state)

        ranks = NATURAL.parse("ranks", state.counters.get("ranks", 1))
        stored = RankStates(ranks, {name: tensor.numpy() for name, tensor in per_rank.items()})
        self._load_algorithm(under_prefix(_SHARED, state.shared), stored, 0)
        self._of_all_ranks = stored
        if ranks == self._comm.size:
            self._stored_episodes = stored.of_rank(self._comm.rank, _EPISODES)

    def gather(self, *, for_all: bool) -> None:
        """Collects every rank's per-rank tensors, on rank 0 or on all ranks."""
        comm = self._comm
        wanted = comm.size if for_all else 1
        if comm.size == 1 or self._gathered_for >= wanted:
            return
        tensors = self._of_this_rank(self._algorithm.state_dict(), with_episodes=True)
        reduce = comm.reduce if for_all else comm.reduce_to_root
        states = reduce(RankStates.of_one(tensors, comm.rank), RankStates.merged)
        self._of_all_ranks, self._gathered_for = states if comm.rank < wanted else None, wanted

    def broadcast_from_root(self) -> None:
        """Gives every rank the counters of rank 0, and its own part of the per-rank tensors."""
        comm = self._comm
        self.replay.broadcast_from_root()
        if comm.size == 1 and self._of_all_ranks is None:
            return

        def of_root() -> tuple[dict[str, Any], RankStates]:
            state = self.state_dict()
            states = self._of_all_ranks or RankStates.of_one(state.per_rank)._replace(ranks=0)
            return state.counters, states

        counters, states = comm.from_root(of_root)
        is_running = self.collector is not None and self.collector.has_episodes
        is_up_to_date = is_running and counters["vector_steps"] == self.counters.vector_steps
        self._load_counters(counters)
        same_ranks = states.ranks == comm.size
        self._load_algorithm({}, states, comm.rank if same_ranks else 0)
        self._of_all_ranks, self._gathered_for = states, 0
        if same_ranks and is_up_to_date:
            return
        self._stored_episodes = states.of_rank(comm.rank, _EPISODES) if same_ranks else {}
        if not same_ranks and states.ranks:
            self._why_episodes_restart = (
                f"the number of ranks goes from {states.ranks} to {comm.size}, with the same n_envs"
                " and batch_size on each"
            )
        if self.collector is not None:
            self.collector.restart_episodes()
            self._resume_episodes()

    def _load_algorithm(self, shared: dict[str, Tensor], states: RankStates, rank: int) -> None:
        self._algorithm.load_state_dict(StateDict(shared, states.of_rank(rank, _PER_RANK)))
        if self._pool is not None:  # It is the same on every rank, so only rank 0's is stored.
            self._pool.load_state_dict(StateDict(per_rank=states.of_rank(0, _PER_RANK)))

    def _load_counters(self, counters: dict[str, Any]) -> None:
        self.counters.load_state_dict(StateDict(counters=counters))
        self.updates = NATURAL.parse("updates", counters["updates"])
        self.seconds = float(counters["seconds"])
        self.collect_seconds = float(counters.get("collect_seconds", 0))
        self.communication_seconds = float(counters.get("communication_seconds", 0))

    def _resume_episodes(self) -> None:
        assert self.collector is not None
        stored, self._stored_episodes = self._stored_episodes, {}
        reason, self._why_episodes_restart = self._why_episodes_restart, _NOT_KEPT
        if not self._continues_episodes:
            return
        if stored:
            try:
                self.collector.load_state_dict(StateDict(per_rank=stored))
            except FastRLError as error:
                log.warning("the stored state does not fit, so episodes restart: %s", error)
        elif self.counters.timesteps:
            log.warning("%s, so episodes restart", reason)

    def _episodes(self) -> dict[str, Tensor]:
        if self.collector is None:
            return self._stored_episodes
        return self.collector.state_dict().per_rank

    def _of_this_rank(self, algorithm: StateDict, *, with_episodes: bool) -> dict[str, Tensor]:
        tensors = with_prefix(_PER_RANK, algorithm.per_rank)
        if self._pool is not None and self._comm.rank == 0:
            tensors |= with_prefix(_PER_RANK, self._pool.state_dict().per_rank)
        if with_episodes:
            tensors |= with_prefix(_EPISODES, self._episodes())
        return tensors
