"""The large CNN's layout on a CPU changes nothing that its plain layers compute."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from fastrl._models.modules.cnn import _channels_first, _tower

pytestmark = pytest.mark.usefixtures("one_thread")


def derivatives(forward, tower, pixels):
    """The features, the gradients of a loss, and a second derivative, which TRPO needs."""
    weights = list(tower.parameters())
    features = forward(pixels)
    first = torch.autograd.grad(features.square().sum(), weights, create_graph=True)
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), weights)
    return [features, *first, *second]


@pytest.mark.parametrize(
    "shape", [(3, 4, 44, 40), (1, 1, 36, 36), (2, 2, 37, 42), (2, 1, 40, 36, 3), (2, 2, 36, 40, 3)]
)
def test_the_large_tower_matches_its_plain_layers_in_float64(shape):
    # As in an input vector, other numbers follow each sample's pixels.
    flat = torch.randint(256, (shape[0], np.prod(shape[1:]) + 3)).float()
    pixels = _channels_first(flat[:, :-3].unflatten(1, shape[1:]))
    before = pixels.clone()
    tower = _tower(pixels.shape[1:], None, np.random.default_rng(0))
    plain = nn.Sequential(*copy.deepcopy(tower)).double()
    expected = derivatives(lambda x: plain(x / 255), plain, pixels.double())
    for found, wanted in zip(derivatives(tower, tower, pixels), expected, strict=True):
        assert (found - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    assert pixels.equal(before)
    assert tower.state_dict().keys() == plain.state_dict().keys()
    assert tower(pixels[:0]).shape == (0, 512)
