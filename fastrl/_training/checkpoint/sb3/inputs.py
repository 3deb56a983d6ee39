"""Relates the observations that a saved model saw to those that an environment gives.

Between the two, Stable-Baselines3 may have had a `VecFrameStack`, which joins frames along the last
axis or an image's channels, and a `VecTransposeImage`, which moves the channels to the front.
"""

import math
from collections.abc import Collection

import numpy as np
from gymnasium import spaces

from fastrl._envs.spaces import Array, Space
from fastrl._envs.spaces.input_layout import InputLayout
from fastrl._envs.spaces.observations import Leaf, TransposableImage, is_image
from fastrl._envs.spaces.trees import Path, leaves


def is_sb3_image(space: Space) -> bool:
    return is_image(space) and len(space.shape or ()) == 3


def has_channels_last(space: Space) -> bool:
    return is_sb3_image(space) and np.argmin(space.shape or ()) != 0


def with_transposable_images(space: Space) -> Space:
    """As in Stable-Baselines3, `predict` then takes an image with its channels first or last."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, with_transposable_images(s)) for key, s in space.spaces.items()])
    return TransposableImage(0, 255, space.shape, np.uint8) if is_sb3_image(space) else space


def as_the_model_sees(frames: Array, space: Space, seen_shape: tuple[int, ...]) -> Array:
    """Joins frames of `space`, `[frames, *shape]`, as for a model that saw `seen_shape`."""
    if is_image(space) and frames.ndim == len(seen_shape):
        return frames  # fastrl's grey Atari frames have no axis for their one channel.
    is_first = is_sb3_image(space) and not has_channels_last(space)
    joined = np.concatenate(list(frames), 0 if is_first else -1)
    is_transposed = has_channels_last(space) and joined.shape != seen_shape
    return joined.transpose(2, 0, 1) if is_transposed else joined


def _stacked_frames(seen: Space, given: Space) -> int | None:
    if not (isinstance(seen, spaces.Box) and isinstance(given, spaces.Box) and given.shape):
        return 1 if seen == given else None
    count = math.prod(seen.shape) // math.prod(given.shape)
    if not count:
        return None
    joined = as_the_model_sees(np.stack([given.high] * count), given, seen.shape)
    # A stack has its frames' bounds, unlike another environment's observation of the same size.
    has_its_bounds = count == 1 or np.array_equal(np.unique(seen.high), np.unique(given.high))
    return count if joined.shape == seen.shape and has_its_bounds else None


def count_frames(seen: Space, given: Space) -> int | None:
    """How many observations of `given` make one of `seen`. None if no number of them does."""
    theirs, ours = dict(leaves(seen)), dict(leaves(given))
    if theirs.keys() != ours.keys():
        return None
    counts = {_stacked_frames(theirs[path], ours[path]) for path in theirs}
    return counts.pop() if len(counts) == 1 else None


def columns_of(layout: InputLayout, leaf: Leaf, seen_shape: tuple[int, ...]) -> Array:
    """Where each entry of a leaf lies among fastrl's numbers, in the model's arrangement."""
    codec = layout.codec.observations
    frames = np.arange(layout.frame_stack.parts)[:, None] * (codec.size - codec.pixels)
    columns = frames + np.arange(leaf.columns.start, leaf.columns.stop) - codec.pixels
    return as_the_model_sees(columns.reshape(-1, *leaf.input_shape), leaf.space, seen_shape)


def feature_columns(
    layout: InputLayout, seen: Space, towers: Collection[Path], widths: tuple[int, int]
) -> dict[Path, Array]:
    """For each part of the model's features, in its order, the places among fastrl's features.

    `towers` are the images that a CNN reads, and `widths` are the numbers of features that it gives
    each one in the model and in fastrl. The model's features follow the observation's keys, and
    fastrl's have those of all the images first.
    """
    codec, (their_width, our_width) = layout.codec.observations, widths
    ours, images = {leaf.path: leaf for leaf in codec.leaves}, [x.path for x in codec.images]
    columns = {}
    for path, space in leaves(seen):
        if path in towers:
            columns[path] = images.index(path) * our_width + np.arange(their_width)
        else:
            numbers = columns_of(layout, ours[path], space.shape or ())
            columns[path] = len(images) * our_width + numbers.ravel()
    return columns
