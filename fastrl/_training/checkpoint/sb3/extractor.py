"""Lets a features extractor that was written for Stable-Baselines3 serve as an `encoder`."""

from typing import Any

import torch
from torch import Tensor, nn

from fastrl._envs.spaces import Space
from fastrl._envs.spaces.observations import is_image
from fastrl._envs.spaces.trees import leaves
from fastrl._training.checkpoint.sb3.inputs import has_channels_last, is_sb3_image

WRAPPED = "sb3_extractor."
"""What the stored names of a wrapped extractor's tensors have after `encoder.`."""


class WrappedExtractor(nn.Module):
    """Gives the extractor joined frames, and images from 0 to 1 with their channels first."""

    pixel_range: Tensor

    def __init__(
        self, extractor: nn.Module, space: Space, frames: int, normalize_images: bool = True
    ) -> None:
        super().__init__()
        self.sb3_extractor, self._spaces, self._frames = extractor, dict(leaves(space)), frames
        self.register_buffer("pixel_range", torch.tensor(255.0 if normalize_images else 1.0))

    def _prepared(self, x: Tensor, space: Space) -> Tensor:
        axes = len(space.shape or ())
        if is_sb3_image(space):
            frames = x.reshape(-1, self._frames, *space.shape or ())
            if has_channels_last(space):
                frames = frames.permute(0, 1, 4, 2, 3)
            return frames.flatten(1, 2) / self.pixel_range
        if self._frames == 1 or axes < 2:
            return x
        if is_image(space):  # These are fastrl's grey Atari frames, which the stack makes an image.
            return x / self.pixel_range
        return torch.cat(x.unbind(1), -1)

    def forward(self, observations: Any) -> Any:
        if isinstance(observations, Tensor):
            return self.sb3_extractor(self._prepared(observations, self._spaces[()]))
        parts = {key: self._prepared(x, self._spaces[(key,)]) for key, x in observations.items()}
        return self.sb3_extractor(parts)


def as_encoder(
    extractor: nn.Module, space: Space, frames: int = 1, normalize_images: bool = True
) -> nn.Module:
    """`space` is the environment's, of which the agent stacks that many `frames`."""
    differs = any(
        is_sb3_image(leaf) or (frames > 1 and len(leaf.shape or ()) > 1)
        for _, leaf in leaves(space)
    )
    if not differs or isinstance(extractor, WrappedExtractor):
        return extractor
    return WrappedExtractor(extractor, space, frames, normalize_images)
