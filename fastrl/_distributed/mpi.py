"""The collective operations over MPI.

None of them blocks inside MPI. A rank polls instead, so that it still handles signals, and notices
when the rank that it waits for has failed.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastrl._distributed.base import Communicator, T
from fastrl._distributed.failures import FAILURE_TAG, FailurePropagator
from fastrl._distributed.launch import Launch
from fastrl._distributed.log_filter import RankLogFilter
from fastrl._distributed.mpi_loader import describe, is_cuda_aware, start_mpi
from fastrl._distributed.shared_memory import shared_sum
from fastrl._utils.extension import core
from fastrl._utils.resources import usable_cpus

_SECONDS_BETWEEN_FAILURE_CHECKS = 1e-3
_SECONDS_TO_SPIN = 3e-4
_BARRIER_TAGS = 256


class MpiCommunicator(Communicator):
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._private: Any = None
        self._shared: core.SharedSum | None = None
        # Abandoned requests, each with the buffer that MPI may still write to.
        self._unfinished: list[tuple[Any, Any]] = []
        if launch.size is None or launch.local_size is None:
            world = self._mpi.COMM_WORLD
            node = world.Split_type(self._mpi.COMM_TYPE_SHARED)
            launch = Launch(launch.variable, world.size, world.rank, node.size, node.rank)
            node.Free()
        self.size, self.local_size = launch.size or 1, launch.local_size or 1
        self.rank, self.local_rank = launch.rank, launch.local_rank
        # With more ranks than cores, spinning would keep the awaited rank from running.
        has_a_core = self.local_size <= usable_cpus(os.getppid())
        self._seconds_to_spin = _SECONDS_TO_SPIN if has_a_core else 0.0

    @cached_property
    def _mpi(self) -> Any:
        return start_mpi(self._launch)

    @cached_property
    def propagator(self) -> FailurePropagator:
        return FailurePropagator(self._mpi, self._log_filter)

    @cached_property
    def _log_filter(self) -> RankLogFilter:
        return RankLogFilter(self.rank)

    @cached_property
    def _cuda_aware(self) -> bool:
        return is_cuda_aware(self._mpi)

    @property
    def failures(self) -> int:
        return self.propagator.failures

    def join(self) -> None:
        _ = self.propagator

    def describe(self) -> str:
        return f"{self.size} ranks, {self.local_size} on this node, over {describe(self._mpi)}"

    def sum(self, array: NDArray[Any]) -> None:
        _, started = self._begin()
        if self._shared is not None and self._shared.post(array):
            self._wait(self._shared.poll)
            self._end(started)
        else:
            self._all_reduce(array, self._mpi.SUM)

    def largest(self, value: int) -> int:
        self._all_reduce(held := np.array([value], np.int64), self._mpi.MAX)
        return int(held.item())

    def _all_reduce(self, array: NDArray[Any], operation: Any) -> None:
        comm, started = self._begin()
        self._finish(comm.Iallreduce(self._mpi.IN_PLACE, array, operation), array)
        self._end(started)

    def sum_gradient(self, values: Any) -> None:
        if isinstance(values, np.ndarray):
            self.sum(values)
        else:
            self._sum_on_gpu(values)

    def _sum_on_gpu(self, tensor: Any) -> None:
        import torch

        if self.all_on_gpus and self._cuda_aware:
            torch.cuda.current_stream(tensor.device).synchronize()
            # Open MPI reduces device memory only in a blocking call, so wait for all ranks first.
            self.vote(True)
            comm, started = self._begin()
            comm.Allreduce(self._mpi.IN_PLACE, tensor)
            self._end(started)
        else:
            staged = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)
            self.sum(staged.numpy())
            tensor.copy_(staged, non_blocking=True)

    def broadcast(self, value: T) -> T:
        comm, started = self._begin()
        value = self._tree_broadcast(comm, 0, value)
        self._end(started)
        return value

    def reduce_to_root(self, value: T, combine: Callable[[T, T], T]) -> T:
        comm, started = self._begin()
        value = self._tree_reduce(comm, 0, value, combine)
        self._end(started)
        return value

    def vote(self, go_on: bool) -> bool:
        stop_votes = np.array([not go_on], np.int32)
        self._all_reduce(stop_votes, self._mpi.SUM)  # The same collective as in `withdraw`.
        return not stop_votes[0]

    def withdraw(self) -> None:
        if self._private is not None and not self.propagator.has_left:
            stop_votes = np.ones(1, np.int32)
            self._unfinished = [pair for pair in self._unfinished if not pair[0].Test()]
            request = self._private.Iallreduce(self._mpi.IN_PLACE, stop_votes)
            self._unfinished.append((request, stop_votes))
            self.propagator.exchanges += 1

    def pass_on_warnings(self) -> None:
        warnings = self.reduce_to_root(
            self._log_filter.take(), lambda first, second: second | first
        )
        if self.rank == 0:
            self._log_filter.repeat(warnings)

    @contextmanager
    def together(self) -> Iterator[None]:
        propagator, failures = self.propagator, self.failures
        try:
            yield
        except BaseException as error:
            if self.failures == failures and not propagator.has_left:
                # The collectives are out of step, so the next one needs a new MPI communicator.
                self._private = None
                propagator.announce(error)
            raise

    def _begin(self) -> tuple[Any, float]:
        """Starts a collective, and returns the MPI communicator for it and the time.

        The communicator is a private duplicate, which keeps the user's messages apart from ours.
        """
        if self._private is None:
            # Wait for all ranks first: MPI complains at exit about an unfinished duplication.
            world, tag = self._mpi.COMM_WORLD, FAILURE_TAG - 1 - self.failures % _BARRIER_TAGS
            self._tree_all_reduce(world, tag, 0, max)
            self.propagator.all_have_joined = True
            private, request = world.Idup()
            self._finish(request, private)
            if self.local_size == self.size:
                all_reduce = partial(self._tree_all_reduce, private, 0)
                self._shared = shared_sum(self.rank, self.size, all_reduce)
            self._private = private
        return self._private, time.perf_counter()

    def _end(self, started: float) -> None:
        self.propagator.exchanges += 1
        self.seconds += time.perf_counter() - started

    def _children(self) -> Iterator[int]:
        """This rank's children in a binomial tree, whose subtrees are runs of consecutive ranks."""
        distance = 1
        while not self.rank & distance and self.rank + distance < self.size:
            yield self.rank + distance
            distance *= 2

    @property
    def _parent(self) -> int:
        return self.rank & (self.rank - 1)

    def _tree_all_reduce(self, comm: Any, tag: int, value: T, combine: Callable[[T, T], T]) -> T:
        return self._tree_broadcast(comm, tag, self._tree_reduce(comm, tag, value, combine))

    def _tree_reduce(self, comm: Any, tag: int, value: T, combine: Callable[[T, T], T]) -> T:
        for child in self._children():
            value = combine(value, self._receive(comm, child, tag))
        if self.rank:
            self._send(comm, value, self._parent, tag)
        return value

    def _tree_broadcast(self, comm: Any, tag: int, value: T) -> T:
        if self.rank:
            value = self._receive(comm, self._parent, tag)
        for child in reversed(list(self._children())):
            self._send(comm, value, child, tag)
        return value

    @cached_property
    def _for_objects(self) -> Callable[[Any], Any]:
        """Wraps an MPI communicator so that it sends objects of any size, and copies no arrays.

        mpi4py's plain methods stop at 2 GiB unless the library has MPI 4's large counts.
        """
        from mpi4py.util import pkl5  # Importing it at the top would start MPI.

        return pkl5.Intracomm

    def _send(self, comm: Any, value: Any, destination: int, tag: int) -> None:
        requests = self._for_objects(comm).isend(value, destination, tag)
        for request in requests:
            self._finish(request, requests)

    def _receive(self, comm: Any, source: int, tag: int) -> Any:
        return self._wait(partial(self._for_objects(comm).improbe, source, tag)).recv()

    def _finish(self, request: Any, memory: Any = None) -> None:
        try:
            self._wait(request.Test)
        except BaseException:
            self._unfinished.append((request, memory))
            raise

    def _wait(self, poll: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        spin_until = started + self._seconds_to_spin
        next_check = started + _SECONDS_BETWEEN_FAILURE_CHECKS
        while not (result := poll()):
            if (now := time.perf_counter()) > spin_until:
                os.sched_yield()
            if now > next_check:
                self.propagator.check()
                next_check = now + _SECONDS_BETWEEN_FAILURE_CHECKS
        return result
