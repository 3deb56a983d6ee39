"""Converts between Gymnasium's spaces and the flat float32 vectors that networks use."""

from fastrl._envs.spaces.actions import ActionCodec, ScaledActionCodec
from fastrl._envs.spaces.observations import ObservationCodec
from fastrl._envs.spaces.trees import Array, Space, as_array

__all__ = ["ActionCodec", "Array", "ObservationCodec", "ScaledActionCodec", "Space", "as_array"]
