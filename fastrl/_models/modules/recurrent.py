"""An LSTM or a GRU, on single steps or on rows that link up into sequences."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._models.modules.init import blank, drawn


def hidden_state_size(kind: str, size: int) -> int:
    return size * (2 if kind == "lstm" else 1)


class Recurrent(nn.Module):
    """An `encoder` of its own goes first. The last `passing` inputs go around it."""

    def __init__(
        self,
        kind: str,
        inputs: int,
        size: int,
        rng: np.random.Generator,
        *,
        orthogonal: bool,
        encoder: nn.Module | None = None,
        passing: int = 0,
    ) -> None:
        super().__init__()
        self.kind, self.size, self._inputs, self._passing = kind, size, inputs, passing
        self.encoder = encoder
        cell: nn.Module = blank(nn.LSTMCell if kind == "lstm" else nn.GRUCell, inputs, size)
        self.cell = drawn(cell, 1.0 if orthogonal else None, rng)

    def forward(
        self, x: Tensor, hidden_state: Tensor, sequence_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and without links, the memory after each row."""
        x = (x if self.encoder is None else self.encoder(x)).reshape(
            -1, self._inputs + self._passing
        )
        own = x[:, : self._inputs] if self._passing else x
        outputs, hidden_state = (
            self._step(own, hidden_state)
            if sequence_mask is None
            else (self._unroll(own, hidden_state, sequence_mask), hidden_state)
        )
        return torch.cat(
            [outputs, x[:, self._inputs :]], 1
        ) if self._passing else outputs, hidden_state

    def _step(self, x: Tensor, hidden_state: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind == "gru":
            hidden = self.cell(x, hidden_state)
            return hidden, hidden
        state = self.cell(x, hidden_state.split(self.size, 1))
        return state[0], torch.cat(state, 1)

    def _unroll(self, x: Tensor, hidden_state: Tensor, sequence_mask: Tensor) -> Tensor:
        """Each sequence is a column of a padded table, and starts from its first row's memory."""
        rows = torch.arange(len(x), device=x.device)
        starts = ~sequence_mask | (rows == 0)
        firsts, columns = starts.nonzero()[:, 0], starts.cumsum(0) - 1
        steps, count = rows - firsts[columns], len(firsts)
        length, places = int(steps.max()) + 1, steps * count + columns
        padded = x.new_zeros((length * count, self._inputs)).index_copy(0, places, x)
        # cuDNN would want the weights in a buffer of its own, and has no second derivative.
        run = self._fused if x.is_cpu else self._looped
        outputs = run(padded.view(length, count, -1), hidden_state[firsts])
        return outputs.reshape(length * count, -1).index_select(0, places)

    def _fused(self, table: Tensor, hidden_state: Tensor) -> Tensor:
        state = [part.contiguous()[None] for part in hidden_state.split(self.size, 1)]
        # With biases, one layer, no dropout, for training, one direction, and time first.
        rest: Any = (list(self.cell.parameters()), True, 1, 0.0, True, False, False)
        if self.kind == "lstm":
            return torch.lstm(table, state, *rest)[0]
        return torch.gru(table, state[0], *rest)[0]

    def _looped(self, table: Tensor, hidden_state: Tensor) -> Tensor:
        outputs = []
        for x in table:
            hidden, hidden_state = self._step(x, hidden_state)
            outputs.append(hidden)
        return torch.stack(outputs)
