"""The built-in encoder of images."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastrl._models.inputs import ObsStructure
from fastrl._models.modules.init import HIDDEN_GAIN, initialized, make_layer
from fastrl._utils.resources import require_memory

# Each plan has the (channels, kernel, stride, padding) of its layers, and its number of features.
# The large one is that of Mnih et al. 2015, whose layers would leave nothing of a small image.
_LARGE = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)), 512
_SMALL = ((16, 3, 2, 1), (32, 3, 2, 1)), 128
_SMALLEST_LARGE_SIDE = 36
_SMALLEST_LEADING_SIDE = 8
_BYTES_PER_WEIGHT = 48


def _channels_first(frames: Tensor) -> Tensor:
    """Turns [samples, frames, *image] into [samples, channels, height, width]. Of an image's first
    and last axes, the shorter one is taken for its channels.
    """
    if frames.ndim == 4:
        return frames
    if frames.ndim > 5:  # The environment has stacked colour frames itself.
        if max(frames.shape[4:]) < _SMALLEST_LEADING_SIDE <= min(frames.shape[2:4]):
            # The height and the width come first, and the stack and the colours follow.
            return frames.flatten(4).permute(0, 1, 4, 2, 3).flatten(1, 2)
        frames = frames.flatten(1, -4)
    is_first = frames.shape[2] < frames.shape[4]
    return (frames if is_first else frames.permute(0, 1, 4, 2, 3)).flatten(1, 2)


class _Tower(nn.Sequential):
    """Takes pixels from 0 to 255, as [samples, channels, height, width]."""

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels / 255
        for layer in self:
            x = layer(x)
        return x


class _LargeTower(_Tower):
    """On a CPU, it keeps the channels last in memory, where oneDNN needs no copies of them."""

    def forward(self, pixels: Tensor) -> Tensor:
        # An exported model gets the plain layers, which every runtime is tuned for.
        if not pixels.is_cpu or torch.compiler.is_compiling():
            return super().forward(pixels)
        first, _, *others = self
        assert isinstance(first, nn.Conv2d)
        x = _first_activations(pixels, first)
        for layer in others:
            x = layer(x)
        return x


def _first_activations(pixels: Tensor, layer: nn.Conv2d) -> Tensor:
    """Computes `relu(layer(pixels / 255))`, with the channels of the result last in memory."""
    weight, (down, across) = layer.weight / 255, layer.stride
    if pixels.stride(3) != 1 or pixels.shape[3] % across:
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        return functional.conv2d(pixels, weight, layer.bias, layer.stride).relu_()

    # Stacked frames lie one after another, and interleaving them would take a slow copy. But if
    # each stride's neighbouring pixels count as channels, and the frames as a third dimension,
    # then the channels are last already, and a 3D convolution adds up the same products.
    def regrouped(x: Tensor) -> Tensor:
        return torch.unflatten(x, 3, (-1, across)).permute(0, 4, 1, 2, 3)

    volume = functional.conv3d(regrouped(pixels), regrouped(weight), layer.bias, (1, down, 1))
    return volume.relu_().squeeze(2)


def _tower(shape: torch.Size, gain: float | None, rng: np.random.Generator) -> nn.Sequential:
    channels, *sides = shape
    is_large = min(sides) >= _SMALLEST_LARGE_SIDE
    plan, features = _LARGE if is_large else _SMALL
    layers: list[nn.Module] = []
    for outputs, kernel, stride, padding in plan:
        convolution = make_layer(nn.Conv2d, channels, outputs, kernel, stride, padding)
        layers += [initialized(convolution, gain, rng), nn.ReLU(inplace=True)]
        channels, sides = outputs, [(n + 2 * padding - kernel) // stride + 1 for n in sides]
    size = channels * sides[0] * sides[1]
    require_memory(_BYTES_PER_WEIGHT * size * features, f"a CNN for images of {list(shape)}")
    dense = initialized(make_layer(nn.Linear, size, features), gain, rng)
    return (_LargeTower if is_large else _Tower)(
        *layers, nn.Flatten(), dense, nn.ReLU(inplace=True)
    )


class Cnn(nn.Module):
    """Each image goes through its own convolutions. The other inputs follow their features."""

    def __init__(self, inputs: ObsStructure, rng: np.random.Generator, *, orthogonal: bool) -> None:
        super().__init__()
        self._inputs, gain = inputs, HIDDEN_GAIN if orthogonal else None
        images = self._images(torch.zeros(1, inputs.size, device="cpu"))
        self.towers = nn.ModuleList(_tower(image.shape[1:], gain, rng) for image in images)

    def _images(self, flat: Tensor) -> list[Tensor]:
        inputs = self._inputs
        return [_channels_first(inputs.frames(flat, leaf)) for leaf in inputs.codec.images]

    def forward(self, x: Tensor) -> Tensor:
        flat = x.flatten(1)
        found = [tower(x) for tower, x in zip(self.towers, self._images(flat), strict=True)]
        if self._inputs.pixels < self._inputs.size:
            found.append(flat[:, self._inputs.pixels :])
        return torch.cat(found, 1)


def has_large_cnn(module: nn.Module) -> bool:
    return any(isinstance(part, _LargeTower) for part in module.modules())
