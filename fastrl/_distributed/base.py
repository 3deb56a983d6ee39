"""The exchanges between ranks, and how a single process answers them without MPI."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from fastrl._distributed.launch import SWITCH
from fastrl._utils.errors import FastRLError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

T = TypeVar("T")


class Communicator:
    """All ranks must make the same exchanges in the same order, inside `together`."""

    rank, size = 0, 1
    local_rank, local_size = 0, 1
    seconds = 0.0
    """Spent in exchanges, waiting included."""
    all_on_gpus = False
    """Only then may MPI be given device memory, since all ranks must make the same call."""

    @property
    def failures(self) -> int:
        """How often an exception has left `together`."""
        return 0

    def join(self) -> None:
        """Starts MPI, which the first exchange would do otherwise."""

    def describe(self) -> str:
        return "one process"

    def sum(self, array: "NDArray[Any]") -> None:
        """In place."""

    def largest(self, value: int) -> int:
        return value

    def sum_gradient(self, values: "NDArray[Any] | Tensor") -> None:
        """In place: an array, or a tensor on a GPU."""

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def reduce_to_root(self, value: T, combine: Callable[[T, T], T]) -> T:
        """All values, combined in rank order. On the other ranks the result is partial."""
        return value

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        return self.broadcast(self.reduce_to_root(value, combine))

    def gather(self, value: T) -> list[T]:
        return self.reduce([value], list.__add__)

    def from_root(self, compute: Callable[[], T]) -> T:
        """What rank 0 alone computes, such as a file's content."""
        result: Any = compute() if self.rank == 0 else None
        return self.broadcast(result)  # type: ignore[no-any-return]

    def vote(self, go_on: bool) -> bool:
        """Whether every rank goes on."""
        return go_on

    def withdraw(self) -> None:
        """Votes to stop, and does not wait for the result."""

    def pass_on_warnings(self) -> None:
        """Has rank 0 log the other ranks' warnings, unless it has said the same."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception that leaves this block on one rank is raised on the others too."""
        yield


SINGLE_PROCESS = Communicator()


def require_agreement(comm: Communicator, facts: Mapping[str, Any]) -> None:
    roots = comm.broadcast(facts)
    for name in {**facts, **roots} if comm.rank else ():
        own, root = (side.get(name, "not given") for side in (facts, roots))
        if own != root:
            raise FastRLError(
                f"{name} is {own} here and {root} on rank 0, but the ranks train one agent. To"
                f" train one each, set {SWITCH}=0"
            )
