"""Encodes observations with torch's operations, so that they can be traced and differentiated."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.spaces.observations import Leaf


def _frames(leaf: Leaf, values: Tensor, depth: int, dtype: torch.dtype) -> Tensor:
    """Encodes one leaf of the observation as [samples, stacked frames, the leaf's size]."""
    if leaf.classes is None:
        return values.to(dtype).reshape(-1, depth, leaf.size)
    firsts, counts = (x.tolist() for x in leaf.classes)
    entries = values.reshape(-1, depth, len(counts))
    ranges = (
        torch.arange(first, first + n, device=values.device)
        for first, n in zip(firsts, counts, strict=True)
    )
    return torch.cat([(entries[:, :, i, None] == x).to(dtype) for i, x in enumerate(ranges)], 2)


def actor_inputs(
    layout: InputLayout, observations: Sequence[Tensor], dtype: torch.dtype = torch.float32
) -> Tensor:
    """Returns what the actor reads, before any normaliser: the pixels, and then the numbers.

    There is a tensor for each leaf of the observation, as [samples, stacked frames, ...].
    """
    codec, frame_stack = layout.codec.observations, layout.frame_stack
    leaves = zip(codec.leaves, observations, strict=True)
    orders = [torch.cat([_frames(*leaf, frame_stack.depth, dtype) for leaf in leaves], 2)]
    for _ in range(frame_stack.differences):
        orders.append(orders[-1][:, 1:] - orders[-1][:, :-1])
    seen = torch.stack([order[:, -frame_stack.frames :] for order in orders], dim=2).flatten(1, 2)
    if codec.pixels in (0, codec.size):
        return seen.flatten(1)
    pixels, numbers = seen[:, :, : codec.pixels], seen[:, :, codec.pixels :]
    return torch.cat([pixels.flatten(1), numbers.flatten(1)], 1)
