"""Spaces as JSON values."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._envs.spaces.observations import FlattenedFrames, TransposableImage, is_stack_of_images
from fastrl._envs.spaces.trees import Array, Space
from fastrl._utils.errors import FastRLError
from fastrl._utils.resources import require_memory


def _bound_to_json(bound: Array) -> list[Any]:
    """Equal entries are stored as one. JSON has no infinity, so that becomes a string."""
    flat = bound.reshape(-1)
    values = (flat[:1] if (flat == flat[0]).all() else flat).tolist()
    return [value if math.isfinite(value) else str(float(value)) for value in values]


def _bound_from_json(values: list[Any], shape: list[int], dtype: str) -> Array:
    flat = np.array([float(value) if isinstance(value, str) else value for value in values], dtype)
    return np.full(shape, flat[0]) if len(flat) == 1 else flat.reshape(shape)


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[k, space_to_json(s)] for k, s in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(s) for s in space.spaces]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = str(space.dtype)
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, spaces.MultiDiscrete):
        counts, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": counts, "start": start, "dtype": dtype}
    assert isinstance(space, spaces.Box)
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    record = {"type": "Box", "shape": list(space.shape), "dtype": dtype, "low": low, "high": high}
    if is_stack_of_images(space):
        return {**record, "stack_of_images": True}
    if isinstance(space, TransposableImage):
        return {**record, "transposable": True}
    return record


def _box_from_json(record: dict[str, Any]) -> spaces.Box:
    shape, dtype = record["shape"], record["dtype"]
    require_memory(32 * math.prod(shape), f"a space of shape {shape}")
    low, high = (_bound_from_json(record[end], shape, dtype) for end in ("low", "high"))
    box = (TransposableImage if record.get("transposable") else spaces.Box)(low, high, dtype=dtype)
    # Older checkpoints lack this mark. Their networks read such frames as plain numbers, even if
    # they have a CNN for another part of the observation.
    if is_stack_of_images(box) and not record.get("stack_of_images"):
        return FlattenedFrames(low, high, dtype=dtype)
    return box


def space_from_json(record: dict[str, Any]) -> Space:
    match record["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(part)) for key, part in record["spaces"]])
        case "Tuple":
            return spaces.Tuple(map(space_from_json, record["spaces"]))
        case "MultiBinary":
            return spaces.MultiBinary(record["n"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(record["nvec"], record["dtype"], start=record["start"])
        case "Discrete":
            # Older Gymnasium releases have no dtype argument.
            typed = {} if record["dtype"] == "int64" else {"dtype": record["dtype"]}
            discrete: Space = spaces.Discrete(record["n"], start=record["start"], **typed)
            return discrete
        case "Box":
            return _box_from_json(record)
    raise FastRLError(f"unknown kind of space {record['type']!r}")
