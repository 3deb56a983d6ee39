"""Replays torch's layers as CUDA graphs, so that a pass costs one launch from Python.

A graph repeats the kernels that it captured, on the same memory, and runs no Python. So a graphed
function must read and write fixed tensors only, and a module that keeps state in Python must not
be graphed. Wherever that is in doubt, everything runs eagerly, with a warning.
"""

import gc
import os
import random
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._utils.errors import log

SWITCH = "FASTRL_CUDA_GRAPHS"
Step = Callable[[], None]

# The first call starts torch's libraries. The second warms up the stream that captures.
_CALLS_BEFORE_CAPTURE = 2
# A module that changes more often than this would spend its time being captured.
_MOST_RECAPTURES = 3


class GraphApi(Protocol):
    def warm_up(self, step: Step) -> None:
        """Runs `step` on the stream that captures."""

    def capture(self, steps: Sequence[Step]) -> list[Step]:
        """Records `steps` without running them, and returns a replay of each.

        Later steps may use tensors that earlier ones made, so they must be replayed in order.
        """


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        """CUDA cannot capture the default stream."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)

    def warm_up(self, step: Step) -> None:
        with self._on_capture_stream():
            step()

    def capture(self, steps: Sequence[Step]) -> list[Step]:
        # torch.cuda.graph would also wait for the device and empty the allocator's cache.
        pool, replays = torch.cuda.graph_pool_handle(), []
        with self._on_capture_stream(), _fresh_cublas_workspace(), _without_garbage_collection():
            for step in steps:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    with _forbidding_syncs():
                        step()
                finally:
                    graph.capture_end()
                replays.append(graph.replay)
        return replays


@contextmanager
def _fresh_cublas_workspace() -> Iterator[None]:
    """A graph must not point at a cached workspace, which other code may free."""
    clear = torch._C._cuda_clearCublasWorkspaces
    clear()
    try:
        yield
    finally:
        clear()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying an old graph would invalidate the capture of a new one."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _forbidding_syncs() -> Iterator[None]:
    """Makes torch raise on a sync before CUDA sees it, so that the capture can end cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _fingerprint(value: Any, device: torch.device) -> Any:
    """Returns a value that stays equal for as long as a graph that has read `value` is valid."""
    if isinstance(value, Tensor):
        # A graph reads the device's memory afresh, but holds a number from the host as a constant.
        return id(value) if value.device == device else (id(value), value._version)
    if isinstance(value, Mapping):
        return [(key, _fingerprint(entry, device)) for key, entry in value.items()]
    if isinstance(value, list | tuple | deque):
        return [_fingerprint(entry, device) for entry in value]
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return value if isinstance(value, int | float | str | np.generic) else id(value)


def _host_generators() -> Any:
    numpy_state: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch_state


class _GraphedSteps:
    """Steps that are always called in turn, such as a forward pass and its backward pass."""

    def __init__(
        self, recorder: "GraphRecorder", steps: Sequence[Step], module: nn.Module | None
    ) -> None:
        self._recorder, self._steps = recorder, steps
        self._modules = [] if module is None else list(module.modules())
        self._calls = self._recaptures = 0
        self._running = steps
        self._captured_state: Any = None

    def run(self, index: int) -> None:
        if index == 0:
            self._choose_how_to_run()
        self._running[index]()

    def _choose_how_to_run(self) -> None:
        api = self._recorder.api
        if api is None:
            self._running = self._steps
        elif self._calls == _CALLS_BEFORE_CAPTURE:
            self._running = self._capture(api)
        elif self._calls == _CALLS_BEFORE_CAPTURE - 1:
            self._running = [partial(api.warm_up, step) for step in self._steps]
        self._calls += 1

    def _capture(self, api: GraphApi) -> Sequence[Step]:
        state, generators = self._state(), _host_generators()
        try:
            if any(_has_hooks(module) for module in self._modules):
                raise RuntimeError("a module has hooks, which a graph would not call")
            replays = api.capture(self._steps)
            if self._state() != state:
                raise RuntimeError("a module changes its own attributes as it runs")
            if _host_generators() != generators:
                raise RuntimeError("a module draws random numbers on the CPU")
        except Exception as error:
            self._recorder.give_up(" ".join(str(error).split()))
            return self._steps
        self._captured_state = state
        return replays

    def _state(self) -> Any:
        backends = torch.backends
        precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
        # The network sets `training` itself before each pass.
        attributes = [vars(module) | {"training": None} for module in self._modules]
        return precisions, _fingerprint(attributes, self._recorder.device)

    def discard_if_stale(self) -> None:
        if self._captured_state is None or self._state() == self._captured_state:
            return
        self._calls, self._running, self._captured_state = 0, self._steps, None
        self._recaptures += 1
        if self._recaptures > _MOST_RECAPTURES:
            self._recorder.give_up("a module's attributes keep changing between updates")


def _has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


class GraphRecorder:
    """One agent's CUDA graphs. Without an `api`, as on the CPU, the functions run eagerly."""

    def __init__(self, api: GraphApi | None, device: torch.device) -> None:
        self.api, self.device = api, device
        self.fallback: str | None = None
        """A sentence that says why graphs are turned off on a device that supports them."""
        self._graphed: weakref.WeakSet[_GraphedSteps] = weakref.WeakSet()
        if api is not None and os.environ.get(SWITCH) == "0":
            self.api, self.fallback = None, f"{SWITCH}=0 rules out CUDA graphs."

    def graphed(self, *steps: Step, module: nn.Module | None = None) -> Sequence[Step]:
        """Wraps the functions, so that they are captured once they have run a few times.

        They must always be called in this order. `module` is the module that they run, if any.
        """
        if self.api is None:
            return steps
        self._graphed.add(graphed := _GraphedSteps(self, steps, module))
        return [partial(graphed.run, index) for index in range(len(steps))]

    def discard_stale_graphs(self) -> None:
        """Call it whenever the user's code may have changed a module, or torch's TF32 flags."""
        if self.api is not None:
            for graphed in self._graphed:
                graphed.discard_if_stale()

    def give_up(self, cause: str) -> None:
        if self.api is not None:
            self.api = None
            self.fallback = f"CUDA graph capture failed ({cause}), so torch's layers run eagerly."
            log.warning("%s That gives the same results, more slowly.", self.fallback)
