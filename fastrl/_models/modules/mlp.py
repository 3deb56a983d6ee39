"""The built-in MLP, with its optional layer normalisation and residual blocks."""

from collections.abc import Sequence
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from fastrl._models.modules.init import HIDDEN_GAIN, initialized, make_layer

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
}
BLOCK_EXPANSION = 4
"""A residual block's hidden layer is this many times as wide as its input."""


def _layer_norm(size: int) -> nn.LayerNorm:
    return nn.LayerNorm(size, device="cpu", dtype=torch.float32)


class ResidualBlock(nn.Module):
    """SimBa's block (Lee et al. 2024): x + Linear(activation(Linear(LayerNorm(x))))."""

    def __init__(
        self, size: int, activation: str, rng: np.random.Generator, *, orthogonal: bool
    ) -> None:
        super().__init__()
        wide, gains = BLOCK_EXPANSION * size, (HIDDEN_GAIN, 1.0) if orthogonal else (None, None)
        self.norm, self.nonlinearity = _layer_norm(size), ACTIVATIONS[activation]()
        self.widen = initialized(make_layer(nn.Linear, size, wide), gains[0], rng)
        self.narrow = initialized(make_layer(nn.Linear, wide, size), gains[1], rng)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.narrow(self.nonlinearity(self.widen(self.norm(x))))
        return x + change


class Mlp(nn.Module):
    """Dense layers on flattened inputs. With a `head_gain`, the last layer is a linear head.

    With `layer_norm`, each hidden layer is normalised before its activation. With
    `residual_blocks`, the last hidden layer is instead followed by those blocks and a layer norm.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        head_gain: float | None,
        rng: np.random.Generator,
        *,
        orthogonal: bool = True,
        layer_norm: bool = False,
        residual_blocks: int = 0,
    ) -> None:
        super().__init__()
        gains = [HIDDEN_GAIN] * (len(sizes) - 1)
        self.activations = [activation] * len(gains)
        self._has_head = head_gain is not None
        if head_gain is not None:
            gains[-1], self.activations[-1] = head_gain, "none"
        self.nonlinearity = ACTIVATIONS[activation]()
        self.layers = nn.ModuleList(
            initialized(make_layer(nn.Linear, *shape), gain if orthogonal else None, rng)
            for shape, gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.sizes = tuple(sizes)

        activated = list(sizes[1:-1] if self._has_head else sizes[1:])
        self.blocks = None
        if residual_blocks and activated:
            size = activated.pop()
            blocks = [
                ResidualBlock(size, activation, rng, orthogonal=orthogonal)
                for _ in range(residual_blocks)
            ]
            self.blocks = nn.Sequential(*blocks, _layer_norm(size))
        self._activated_layers = len(activated)
        self.norms = nn.ModuleList(map(_layer_norm, activated)) if layer_norm else None

    def hidden(self, x: Tensor) -> Tensor:
        """Runs everything but the head."""
        x = x.reshape(-1, self.sizes[0])
        for index, layer in enumerate(islice(self.layers, self._activated_layers)):
            x = layer(x) if self.norms is None else self.norms[index](layer(x))
            x = self.nonlinearity(x)
        if self.blocks is not None:
            x = self.blocks(self.layers[self._activated_layers](x))
        return x

    def forward(self, x: Tensor) -> Tensor:
        features = self.hidden(x)
        return self.layers[-1](features) if self._has_head else features
