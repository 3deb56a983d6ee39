"""The ranks' replay buffers, on their way into and out of checkpoints.

They are large, so unlike the rest of training's state they are not copied until they are written.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fastrl._comm.base import Communicator
from fastrl._errors import FastRLError, log
from fastrl._machine import require_memory
from fastrl._replay.memory import ReplayMemory
from fastrl._spaces import Array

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
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.is_used = self.is_saved = False
        self.memory: ReplayMemory | None = None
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

    def follow_root(self) -> None:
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
