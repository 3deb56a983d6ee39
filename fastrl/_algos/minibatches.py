"""The order in which an update visits a rollout's rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastrl._seeds import Purpose, stream_key
from fastrl._storage import shuffle


class Minibatches:
    def __init__(self, seed: int, batch_size: int) -> None:
        self._key = stream_key(seed, Purpose.SHUFFLING)
        self._batch_size = batch_size
        self.shuffles = torch.zeros((), dtype=torch.int64, device="cpu")

    def ranges(self, order: Tensor, epochs: int) -> Iterator[tuple[int, int]]:
        """The (start, stop) of each minibatch in `order`, which every epoch shuffles in place."""
        rows = len(order)
        for _ in range(epochs):
            if self._batch_size < rows:
                shuffle(order, self._key, int(self.shuffles.add_(1)))
            for start in range(0, rows, self._batch_size):
                yield start, min(start + self._batch_size, rows)
