"""Devices other than the CPU: copies to and from them, and the first-use check of each kernel."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastrl._utils.errors import FastRLError, fall_back
from fastrl._utils.resources import format_bytes, require_memory
from fastrl.ops._graph import CudaGraphs, GraphApi

NOT_BUILT = "this fastrl was built without CUDA kernels (they need nvcc 12 or later)"
# torch's own compiler calls this too. It avoids making a `Stream`, which is as slow as a launch.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


@cache
def cuda_module() -> Any:
    """Returns the module of CUDA kernels, or None if fastrl was built without it."""
    try:
        return import_module("fastrl._cuda")
    except ModuleNotFoundError:
        return None


class Gpu:
    """A device and its `module` of kernels. Without a module, the reference implementations run."""

    def __init__(self, device: torch.device, module: Any) -> None:
        self.device, self.module = device, module
        self._is_cuda = device.type == "cuda"
        self._problems: dict[str, str | None] = {}
        self.graph_api: GraphApi | None = CudaGraphs(device) if self._is_cuda else None

    def stream(self) -> int:
        if not self._is_cuda:
            return 0
        if _raw_stream is not None:
            return _raw_stream(self.device.index)  # type: ignore[no-any-return]
        return torch.cuda.current_stream(self.device).cuda_stream

    def as_current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self._is_cuda else contextlib.nullcontext()

    def read(self, tensor: Tensor) -> NDArray[Any]:
        return self.read_later(tensor)()

    def read_later(self, tensor: Tensor) -> Callable[[], NDArray[Any]]:
        """Starts a copy to the host, and returns a function that waits for it and gives the values.

        Several copies that all start before the first is read cost a single wait. Training waits
        for the device only here and in `download`.
        """
        copy = tensor.detach().to("cpu", non_blocking=self._is_cuda, copy=True)
        stream = torch.cuda.current_stream(self.device) if self._is_cuda else None

        def values() -> NDArray[Any]:
            if stream is not None:
                stream.synchronize()
            return copy.numpy()

        return values

    def upload(self, target: Tensor, values: Sequence[float]) -> None:
        """Writes `values` to a vector on the device, without waiting for it."""
        # torch keeps pinned memory from reuse until the copy from it has finished.
        staged = torch.tensor(values, dtype=target.dtype, device="cpu", pin_memory=self._is_cuda)
        target.copy_(staged, non_blocking=True)

    def download(self, tensor: Tensor, pinned: Tensor) -> None:
        """Copies to the host, and waits. Only environments on the host need that at every step."""
        pinned.copy_(tensor)

    def host_memory(self, size: int) -> Tensor:
        """Allocates pinned bytes, which the device can copy to and from directly."""
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)

    def free_memory(self) -> int:
        """The bytes that are free, or that torch holds unused. Only CUDA has a known limit."""
        if not self._is_cuda:
            return sys.maxsize
        idle = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + idle

    def require_memory(self, size: int, what: str) -> None:
        if size > (free := self.free_memory()):
            raise FastRLError(
                f"{what} would need {format_bytes(size)} on {self.device}, and"
                f" {format_bytes(free)} is free"
            )

    def passes_check(
        self,
        name: str,
        check: Callable[["Gpu"], None],
        fallback: str = "torch's reference op",
        *,
        strict: bool = False,
    ) -> bool:
        """Whether a kernel may be used. The first call runs its check, and warns if that fails."""
        if self.module is None:
            if not self._is_cuda:  # Only CUDA has kernels, so there is nothing to warn about.
                return False
            name, fallback = "", "torch's reference ops and the CPU's environments"
        if is_new := name not in self._problems:
            if self.module and self._is_cuda and torch.cuda.is_current_stream_capturing():
                return True  # The check would break the capture, so a later call runs it.
            self._problems[name] = self._find_problem(name, check) if name else NOT_BUILT
        if (problem := self._problems[name]) is not None and (is_new or strict):
            fall_back(problem, fallback, strict=strict)
        return problem is None

    def _find_problem(self, name: str, check: Callable[["Gpu"], None]) -> str | None:
        def on_the_device() -> None:
            with self.as_current():
                check(self)

        # A new thread has none of this one's autograd, autocast or compiler modes.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(on_the_device).exception()
        if error is None:
            return None
        cause = " ".join(str(error).split())
        return (
            f"WARNING: the CUDA kernel for {name} FAILED its check on {self.device} ({cause})."
            f" {self._how_to_rebuild()}"
        )

    def _how_to_rebuild(self) -> str:
        """A check usually fails because the build has no code for the GPU, or the driver is old."""
        architecture = "native"
        if self._is_cuda:
            architecture = "{}{}".format(*torch.cuda.get_device_capability(self.device))
        return (
            f"It was built with {self.module.build}. To rebuild it for this GPU, with an nvcc no"
            " newer than the driver, run `pip install --force-reinstall --no-deps"
            f" -C cmake.define.CMAKE_CUDA_ARCHITECTURES={architecture} .` in the checkout"
        )


_GPUS: dict[torch.device, Gpu] = {}


def gpu_of(device: torch.device) -> Gpu | None:
    """Returns the `Gpu` for a device, or None for the CPU."""
    gpu = _GPUS.get(device)
    if gpu is None and device.type != "cpu":
        if device.type == "cuda" and device.index is None:
            return gpu_of(torch.device("cuda", torch.cuda.current_device()))
        gpu = _GPUS[device] = Gpu(device, cuda_module() if device.type == "cuda" else None)
    return gpu


def require_memory_on(device: torch.device, size: int, what: str) -> None:
    if (gpu := gpu_of(device)) is None:
        require_memory(size, what)
    else:
        gpu.require_memory(size, what)


def gpu_holding(tensor: Tensor) -> Gpu | None:
    """`gpu_of(tensor.device)`, but it avoids `tensor.device`, which is slow beside a small op."""
    return None if tensor.is_cpu and not _GPUS else gpu_of(tensor.device)


def read(tensor: Tensor) -> NDArray[Any]:
    gpu = gpu_holding(tensor)
    return tensor.numpy() if gpu is None else gpu.read(tensor)


def read_later(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Returns a function that gives the tensor's present values. Only that function waits."""
    if (gpu := gpu_holding(tensor)) is not None:
        return gpu.read_later(tensor)
    return tensor.detach().numpy().copy().view


def bind_read_later(tensor: Tensor) -> Callable[[], Callable[[], NDArray[Any]]]:
    """Returns `read_later` for one tensor. On the CPU, a call then costs no work in torch."""
    if gpu_holding(tensor) is not None:
        return partial(read_later, tensor)
    array = tensor.detach().numpy()
    return lambda: array.copy().view


def bind_upload(target: Tensor) -> Callable[[Sequence[float]], None]:
    """Returns a function that writes numbers to the vector `target`, and never waits."""
    if (gpu := gpu_holding(target)) is not None:
        return partial(gpu.upload, target)
    return partial(target.numpy().__setitem__, slice(None))


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(entry, device) for entry in value]
    if isinstance(value, np.ndarray):
        return torch.tensor(value, device=device)
    return value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for entry in value:
            yield from _tensors(entry)
    elif isinstance(value, Tensor):
        yield value.detach().cpu()


def require_close(actual: Any, expected: Any) -> None:
    """Raises unless the tensors, in lists nested to any depth, are close."""
    for found, wanted in zip(_tensors(actual), _tensors(expected), strict=True):
        close = np.isclose(found.numpy(), wanted.numpy(), rtol=1e-3, atol=1e-4, equal_nan=True)
        if found.shape != wanted.shape or not close.all():
            raise AssertionError(f"{(~close).sum()} of {close.size} results differ from the CPU's")


class Kernel(NamedTuple):
    """A CUDA kernel. Calling it runs `reference` instead if the kernel fails its check."""

    name: str
    launch: Callable[..., Any]
    """Takes the CUDA module and the stream, followed by the kernel's arguments."""
    reference: Callable[..., Any]
    """The same computation in torch. It runs on any device, without waiting for it."""
    examples: Callable[[np.random.Generator], Iterable[Sequence[Any]]]
    """Yields the arguments for the first-use check, with NumPy arrays in place of tensors."""

    def __call__(self, gpu: Gpu, *arguments: Any) -> Any:
        if self.is_available(gpu):
            return self.launch(gpu.module, gpu.stream(), *arguments)
        return self.reference(*arguments)

    def is_available(self, gpu: Gpu, *, strict: bool = False) -> bool:
        return gpu.passes_check(self.name, self.check, strict=strict)

    def check(self, gpu: Gpu) -> None:
        for example in self.examples(np.random.default_rng(0)):
            on_gpu, on_cpu = _copied(example, gpu.device), _copied(example, torch.device("cpu"))
            results = self.launch(gpu.module, gpu.stream(), *on_gpu), self.reference(*on_cpu)
            require_close([on_gpu, results[0]], [on_cpu, results[1]])
