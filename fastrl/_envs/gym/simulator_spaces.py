"""Works out the spaces of one instance of a batched simulator.

Simulators declare theirs loosely: for the whole batch, for one group only, in classes of their own,
or not at all. So the observation's structure is read from a real observation.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from fastrl._envs.spaces import Space, as_array
from fastrl._envs.spaces.trees import Path, branches, label
from fastrl._utils.errors import FastRLError


def observation_space_of(batch: Any, declared: Any, count: int, path: Path = ()) -> Space:
    """Describes one row of `batch`. A leaf keeps its `declared` space, if it fits that."""
    if isinstance(batch, dict):
        children = branches(declared) or {}
        return spaces.Dict(
            {
                key: observation_space_of(child, children.get(key), count, (*path, key))
                for key, child in batch.items()
            }
        )
    shape = tuple(getattr(batch, "shape", ()))
    if shape[:1] != (count,):
        found = f"has shape {shape}" if hasattr(batch, "shape") else f"is a {type(batch).__name__}"
        raise FastRLError(
            f"{label('the observation', path)} {found}, but must be an array with a row for each of"
            f" the {count} instances (num_envs)"
        )
    # Isaac Lab declares its cameras as unbounded floats.
    is_image = len(shape) > 2 and as_array(batch[:1]).dtype == np.uint8
    if is_image:
        return spaces.Box(0, 255, shape[1:], np.uint8)
    if isinstance(declared, spaces.Space) and declared.shape == shape[1:]:
        return declared
    return spaces.Box(-np.inf, np.inf, shape[1:])


def _as_gymnasium_space(space: Any) -> Space | None:
    """mjlab and the old `gym` have their own classes of spaces."""
    if isinstance(space, spaces.Space):
        return space
    if all(hasattr(space, name) for name in ("low", "high", "shape")):
        dtype = np.dtype(getattr(space, "dtype", np.float32))
        low, high = (np.broadcast_to(x, space.shape).astype(dtype) for x in (space.low, space.high))
        return spaces.Box(low, high, dtype=dtype.type)
    return None


def has_batch_axis(space: Any, single: Any, count: int) -> bool:
    """Whether an action space is that of all `count` instances, where `single` may be None."""
    shape = tuple(getattr(space, "shape", None) or ())
    if single is not None:
        return shape == (count, *(getattr(single, "shape", None) or ()))
    is_batch_of_classes = isinstance(space, spaces.MultiDiscrete) and len(shape) == 1
    return shape[:1] == (count,) and (len(shape) > 1 or is_batch_of_classes)


def action_space_of(whole: Any, own: Any, size: Any, count: int) -> Space:
    """Takes the attributes `action_space`, `single_action_space` and `num_actions`, or Nones."""
    batched, single = _as_gymnasium_space(whole), _as_gymnasium_space(own)
    is_batched = has_batch_axis(batched, single, count)
    # This comes first, since a wrapper that changes the bounds leaves `single` as it was.
    if is_batched and isinstance(batched, spaces.Box):
        low, high = batched.low[0, ...], batched.high[0, ...]
        return spaces.Box(low, high, dtype=batched.low.dtype.type)
    if single is not None:
        return single
    if is_batched and isinstance(batched, spaces.MultiDiscrete):
        if batched.nvec.ndim == 1:
            return spaces.Discrete(batched.nvec[0], start=batched.start[0])
        return spaces.MultiDiscrete(batched.nvec[0], start=batched.start[0])
    if batched is not None:
        return batched
    if isinstance(size, int | np.integer):
        return spaces.Box(-np.inf, np.inf, (int(size),))
    raise FastRLError("it has no single_action_space, action_space or num_actions")
