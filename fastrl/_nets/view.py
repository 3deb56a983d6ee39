"""What a network reads of a policy's rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fastrl._normalize import Scaling
from fastrl._spaces.signals import width


class Past(NamedTuple):
    """What recurrent layers take besides their inputs."""

    memories: Mapping[str, Tensor]
    """Each one's state before each row."""
    links: Tensor | None = None
    """Which rows go on from the row before. Without them, each starts from its own memory."""


@dataclass(frozen=True)
class View:
    """The inputs are a row's `pixels` first bytes, and then its `numbers`, scaled."""

    row_size: int
    numbers: slice
    scaler: Scaling | None = None
    pixels: int = 0
    mask: slice = field(default_factory=lambda: slice(0, 0))
    memories: Mapping[str, slice] = field(default_factory=dict)
    link: int | None = None

    @property
    def size(self) -> int:
        return self.pixels + width(self.numbers)

    def inputs(self, rows: Tensor) -> Tensor:
        """Always a copy: a module that works in place must not reach the stored observations."""
        numbers = rows if width(self.numbers) == self.row_size else rows[:, self.numbers]
        if self.scaler is not None:
            numbers = self.scaler.apply(numbers)
        if not self.pixels:
            is_new = self.scaler is not None
            return numbers if is_new else numbers.clone(memory_format=torch.contiguous_format)
        inputs = rows.new_empty((len(rows), self.size))
        inputs[:, : self.pixels] = rows.view(torch.uint8)[:, : self.pixels]
        inputs[:, self.pixels :] = numbers
        return inputs

    def links(self, rows: Tensor) -> Tensor | None:
        return None if self.link is None else rows[:, self.link] != 0

    def past(self, rows: Tensor, *, in_order: bool) -> Past:
        memories = {name: rows[:, columns] for name, columns in self.memories.items()}
        return Past(memories, self.links(rows) if in_order else None)
