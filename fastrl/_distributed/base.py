"""The collective operations between ranks, and their trivial versions for a single process."""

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
    """The single-process communicator, whose methods `MpiCommunicator` overrides.

    All ranks must call the same collectives in the same order, inside `together`.
    """

    rank, size = 0, 1
    local_rank, local_size = 0, 1
    seconds = 0.0
    """The time spent in collectives, including the wait for other ranks."""
    all_on_gpus = False
    """Whether every rank is on a GPU. All must make the same call, so only then may MPI be given
    device memory.
    """

    @property
    def failures(self) -> int:
        """The number of times that an exception has left `together`."""
        return 0

    def join(self) -> None:
        """Starts MPI, which the first collective would otherwise do."""

    def describe(self) -> str:
        return "one process"

    def sum(self, array: "NDArray[Any]") -> None:
        """Replaces `array` with its sum over all ranks, in place."""

    def largest(self, value: int) -> int:
        """Returns the maximum of `value` over all ranks."""
        return value

    def sum_gradient(self, values: "NDArray[Any] | Tensor") -> None:
        """Like `sum`, but it also takes a tensor on a GPU."""

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        return value

    def reduce_to_root(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Combines all ranks' values in rank order. Only rank 0 gets the complete result."""
        return value

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        return self.broadcast(self.reduce_to_root(value, combine))

    def gather(self, value: T) -> list[T]:
        return self.reduce([value], list.__add__)

    def from_root(self, compute: Callable[[], T]) -> T:
        """Calls `compute` on rank 0 alone, say to read a file, and broadcasts the result."""
        result: Any = compute() if self.rank == 0 else None
        return self.broadcast(result)  # type: ignore[no-any-return]

    def vote(self, go_on: bool) -> bool:
        """Returns whether every rank has voted to go on."""
        return go_on

    def withdraw(self) -> None:
        """Votes to stop, and does not wait for the result."""

    def pass_on_warnings(self) -> None:
        """Makes rank 0 log the other ranks' warnings, except those that it has logged itself."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception that leaves this block on one rank is raised on the others too."""
        yield


SINGLE_PROCESS = Communicator()


def require_agreement(comm: Communicator, facts: Mapping[str, Any]) -> None:
    """Raises on a rank whose `facts`, such as its settings, differ from rank 0's."""
    root_facts = comm.broadcast(facts)
    if comm.rank == 0:
        return
    for name in {**facts, **root_facts}:
        local, root = (side.get(name, "not given") for side in (facts, root_facts))
        if local != root:
            raise FastRLError(
                f"{name} is {local} here and {root} on rank 0, but the ranks train one agent. To"
                f" train one each, set {SWITCH}=0"
            )
