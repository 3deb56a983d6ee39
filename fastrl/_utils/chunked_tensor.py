"""A tensor that is produced a few rows at a time, so that saving it needs no copy of the whole."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Chunks are small, and on a busy machine torch's threads would mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class ChunkedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Callable[[], Iterable[Tensor]]
    """Yields the consecutive parts of the tensor along its first axis, on any device."""

    @classmethod
    def of(cls, tensor: Tensor) -> "ChunkedTensor":
        return cls(tuple(tensor.shape), tensor.dtype, lambda: [tensor])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @on_one_thread()
    def whole(self) -> Tensor:
        """Returns a new tensor on the CPU."""
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        flat, filled = result.view(-1), 0
        for chunk in self.chunks():
            flat[filled : filled + chunk.numel()] = chunk.reshape(-1)
            filled += chunk.numel()
        return result
