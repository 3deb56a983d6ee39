"""An LSTM or a GRU, on single steps or on samples that form sequences."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._models.modules.init import initialized, make_layer


def hidden_state_size(kind: str, size: int) -> int:
    return size * (2 if kind == "lstm" else 1)


class Recurrent(nn.Module):
    """A recurrent layer, after an optional `encoder`. The last `passing` inputs bypass it."""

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
        cell: nn.Module = make_layer(nn.LSTMCell if kind == "lstm" else nn.GRUCell, inputs, size)
        self.cell = initialized(cell, 1.0 if orthogonal else None, rng)

    def forward(
        self, x: Tensor, hidden_state: Tensor, sequence_mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the outputs, and the hidden state after each sample. With a `sequence_mask` it
        runs over sequences, and returns the hidden states that it was given.
        """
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
        """Pads the sequences to [length, sequences]. Each starts from its first stored hidden
        state.
        """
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

    def _fused(self, sequences: Tensor, hidden_state: Tensor) -> Tensor:
        state = [part.contiguous()[None] for part in hidden_state.split(self.size, 1)]
        # The arguments say: biases, one layer, no dropout, training, one direction, and time first.
        rest: Any = (list(self.cell.parameters()), True, 1, 0.0, True, False, False)
        if self.kind == "lstm":
            return torch.lstm(sequences, state, *rest)[0]
        return torch.gru(sequences, state[0], *rest)[0]

    def _looped(self, sequences: Tensor, hidden_state: Tensor) -> Tensor:
        outputs = []
        for x in sequences:
            hidden, hidden_state = self._step(x, hidden_state)
            outputs.append(hidden)
        return torch.stack(outputs)
