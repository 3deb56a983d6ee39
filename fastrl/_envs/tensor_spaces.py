"""The codecs of `_spaces`, for tensors. They read no value, and copy nothing that already fits."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from fastrl._errors import FastRLError
from fastrl._spaces import ActionCodec, Space
from fastrl.ops._library import dense


def encode_observations(space: Space, observations: Tensor, count: int) -> Tensor:
    """A class that is not in the space becomes a row of NaN, for the recorder to report."""
    shape = (count, *(space.shape or ()))
    if observations.shape != shape or observations.is_complex():
        raise FastRLError(
            f"it is {observations.dtype} of shape {tuple(observations.shape)}, but the space asks"
            f" for numbers of shape {shape}"
        )
    if not isinstance(space, spaces.Discrete):
        return dense(observations.reshape(count, -1).float())
    classes = torch.arange(int(space.start), int(space.start + space.n), device=observations.device)
    rows = observations[:, None] == classes
    return rows.float().where(rows.any(1, keepdim=True), torch.nan)


def action_bounds(codec: ActionCodec, device: torch.device) -> Tensor:
    """The lowest and the highest of continuous actions, in the space's dtype."""
    return torch.tensor(np.stack([codec.low, codec.high]), device=device)


def action_decoder(codec: ActionCodec, device: torch.device) -> Callable[[Tensor], Tensor]:
    space = codec.space
    if isinstance(space, spaces.Discrete):
        first = int(space.start)
        dtype = torch.from_numpy(np.zeros(0, space.dtype)).dtype
        return lambda classes: (classes + first).to(dtype)
    low, high = action_bounds(codec, device)
    return lambda actions: actions.clamp(low, high).to(low.dtype).view(-1, *(space.shape or ()))
