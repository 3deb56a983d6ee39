"""Initial weights, drawn without torch's global generator."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from fastrl._envs.spaces import Array

HIDDEN_GAIN = math.sqrt(2)
LayerT = TypeVar("LayerT", bound=nn.Module)
_weights_are_placeholders = ContextVar("weights_are_placeholders", default=False)


@contextmanager
def placeholder_weights() -> Iterator[None]:
    """For building an agent whose weights will all be overwritten.

    Layers made inside the block skip orthogonal initialisation, which takes seconds for wide ones.
    """
    token = _weights_are_placeholders.set(True)
    try:
        yield
    finally:
        _weights_are_placeholders.reset(token)


def make_layer(make: Callable[..., LayerT], *arguments: int) -> LayerT:
    """Makes a layer without advancing torch's generator. Its weights are still to be drawn."""
    with torch.random.fork_rng(devices=[]):
        return make(*arguments, device="cpu", dtype=torch.float32)


def orthogonal(inputs: int, outputs: int, gain: float, rng: np.random.Generator) -> Array:
    q, r = np.linalg.qr(rng.standard_normal((max(inputs, outputs), min(inputs, outputs))))
    q *= gain * np.sign(np.diag(r))
    return q if outputs >= inputs else q.T


def initial_values(
    layer: nn.Module, gain: float | None, rng: np.random.Generator
) -> Iterator[tuple[str, Array]]:
    """Yields orthogonal weights of that gain and zero biases, each with its name. If `gain` is
    None, the weights and biases have torch's default distribution.
    """
    for name, parameter in layer.named_parameters():
        if is_weight := name.startswith("weight"):
            inputs = math.prod(parameter.shape[1:])
        if gain is None or _weights_are_placeholders.get():
            bound = 1 / math.sqrt(getattr(layer, "hidden_size", inputs))
            values = rng.uniform(-bound, bound, parameter.shape)
        else:
            outputs = len(parameter)
            values = orthogonal(inputs, outputs, gain, rng) if is_weight else np.zeros(outputs)
        yield name, values.reshape(parameter.shape)


def initialized(layer: LayerT, gain: float | None, rng: np.random.Generator) -> LayerT:
    for name, values in initial_values(layer, gain, rng):
        layer.get_parameter(name).detach().copy_(torch.from_numpy(values))
    return layer
