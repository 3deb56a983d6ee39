"""The ranks' replay buffers in a checkpoint. They are large, so copies are avoided."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrl._algos.common.replay_sampler import ReplaySampler
from fastrl._distributed.base import Communicator
from fastrl._envs.spaces import Array
from fastrl._utils.chunked_tensor import ChunkedTensor
from fastrl._utils.errors import FastRLError, log
from fastrl._utils.resources import require_memory
from fastrl._utils.state_dict import StateDict

REPLAY_PREFIX = "replay."
ReplaySnapshot = Callable[[], dict[str, ChunkedTensor]]
"""Gives all ranks' buffers under their stored names. It is valid for one more logging interval."""
_Buffer = dict[str, Array]


def _prefix(rank: int) -> str:
    return f"{REPLAY_PREFIX}rank{rank}."


def _with_stored_names(buffers: list[_Buffer]) -> dict[str, ChunkedTensor]:
    return {
        _prefix(rank) + name: ChunkedTensor.of(torch.from_numpy(array))
        for rank, buffer in enumerate(buffers)
        for name, array in buffer.items()
    }


class StoredReplay:
    """Moves replay buffers between a checkpoint, rank 0 and the ranks that train on them."""

    def __init__(self, comm: Communicator, *, is_used: bool, is_saved: bool) -> None:
        self._comm, self._is_used, self.is_saved = comm, is_used, is_saved
        self.sampler: ReplaySampler | None = None
        """This rank's replay buffer, once training has needed one."""
        self._of_all_ranks: list[_Buffer] | None = []
        """All ranks' buffers, from a checkpoint or from `gather`, until the next update."""
        self._is_gathered = True
        self._is_from_a_file = False
        self._waiting: _Buffer | None = None
        """This rank's saved buffer, held until `sampler` exists. It is empty if none was saved."""

    def take_stored(self, tensors: dict[str, Tensor], timesteps: int) -> None:
        """Removes the replay buffers from a checkpoint's `tensors`, and keeps them for training."""
        buffers: list[_Buffer] = []
        while self._is_used:
            prefix = _prefix(len(buffers))
            if not (names := [name for name in tensors if name.startswith(prefix)]):
                break
            buffers.append({name.removeprefix(prefix): tensors.pop(name).numpy() for name in names})
        self._of_all_ranks = buffers
        # An agent that has taken no step has a buffer only if its user has added to it.
        self._is_from_a_file = self._is_used and (timesteps > 0 or bool(buffers))

    def broadcast_from_root(self) -> None:
        """Gives each rank its stored buffer. If there are more ranks now, buffers are reused."""
        if not self._is_used:
            return
        comm, buffers = self._comm, self._of_all_ranks or []
        count = comm.broadcast(len(buffers) if self._is_from_a_file else None)
        self._is_from_a_file = False
        self._is_gathered = comm.broadcast(self._is_gathered)
        if count is None:
            return
        self._waiting = {}
        # They are sent one at a time, so that no rank has to hold them all.
        for index in range(min(count, comm.size)):
            buffer = comm.broadcast(buffers[index] if comm.rank == 0 else {})
            if index == comm.rank % count:
                self._waiting = buffer
        if count > comm.size:
            log.warning("%d of the %d ranks' replay buffers are dropped", count - comm.size, count)

    def fill_now(self) -> None:
        """Gives the replay buffer its saved content before training would, for the user to read."""
        if self._is_from_a_file and self._comm.size > 1:
            raise FastRLError(
                "with several MPI ranks, a loaded agent hands out its replay buffers when training"
                " begins: use replay_buffer in a callback, or after learn"
            )
        if self._is_from_a_file:
            self.broadcast_from_root()
        if self._waiting is not None:
            self.before_change()

    def before_change(self) -> None:
        """Fills the replay buffer with any saved one. What was gathered is about to be stale."""
        if self.sampler is not None and self._waiting is not None:
            if self._waiting:
                tensors = {name: torch.from_numpy(array) for name, array in self._waiting.items()}
                self.sampler.load_state_dict(StateDict(per_rank=tensors))
            else:
                log.warning(
                    "the checkpoint has no replay buffer, so learning_starts steps refill it"
                )
        self._of_all_ranks, self._is_gathered, self._waiting = None, False, None

    def gather(self) -> None:
        """Brings every rank's buffer to rank 0."""
        comm = self._comm
        if comm.size > 1 and self.is_saved and not self._is_gathered:
            buffers = comm.reduce_to_root([self._copy_of_this_rank()], list.__add__)
            self._of_all_ranks = (buffers if all(buffers) else []) if comm.rank == 0 else None
            self._is_gathered = True

    def snapshot(self, *, wanted: bool | None = None) -> ReplaySnapshot | None:
        """Returns None if some buffers are on other ranks. `wanted` overrides `is_saved`."""
        if not (self._is_used and (self.is_saved if wanted is None else wanted)):
            return dict  # Calling it gives no tensors.
        if (buffers := self._of_all_ranks) is not None:
            return lambda: _with_stored_names(buffers)
        if self._comm.size > 1:
            return None
        assert self.sampler is not None
        own = self.sampler.snapshot()
        return lambda: {_prefix(0) + name: tensor for name, tensor in own().items()}

    def _copy_of_this_rank(self) -> _Buffer:
        """Returns the buffer as arrays to send to rank 0, or nothing if memory is short."""
        assert self.sampler is not None
        comm, tensors = self._comm, self.sampler.snapshot()()
        # Each rank on this machine makes a copy, and rank 0 receives those of all the others.
        copies = comm.local_size + comm.size - 1
        try:
            size = sum(tensor.nbytes for tensor in tensors.values())
            require_memory(copies * size, "saving the replay buffer")
        except FastRLError as error:
            log.warning("%s, so it is left out; save_replay=false asks for that", error)
            return {}
        return {name: tensor.whole().numpy() for name, tensor in tensors.items()}
