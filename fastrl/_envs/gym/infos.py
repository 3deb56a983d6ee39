"""Reads the infos and the end flags of a vector environment, in the forms that libraries use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl._envs.spaces import Array, as_array
from fastrl._envs.step_writer import end_flag
from fastrl._envs.vec_env import Info
from fastrl._utils.errors import FastRLError

# The second is the name in ManiSkill, and in Gymnasium before 1.0.
_FINAL_KEYS = ("final_obs", "final_observation")


def as_batch(info: Any) -> Any:
    """Turns a list with an info for each instance, as `DictInfoToList` gives, into one dict.

    Each key of the result has a value for each instance, and `_key` flags those that have one.
    """
    if not isinstance(info, list | tuple):
        return {} if info is None else info
    infos = [own or {} for own in info]
    batch: Info = {}
    for key in dict.fromkeys(key for own in infos for key in own):
        values = [own.get(key) for own in infos]
        is_nested = all(value is None or isinstance(value, Mapping) for value in values)
        if is_nested and any(values) and key not in (*_FINAL_KEYS, "action_mask"):
            batch[key] = as_batch(values)
        elif key in _FINAL_KEYS:
            batch[key] = values
        else:
            batch[key] = _padded(values)
        batch[f"_{key}"] = np.array([key in own for own in infos])
    return batch


def _padded(values: list[Any]) -> list[Any]:
    """As in Gymnasium's own batches, an instance without an array has zeros in its place."""
    example = next((value for value in values if value is not None), None)
    if not isinstance(example, np.ndarray | np.number):
        return values
    return [np.zeros_like(example) if value is None else value for value in values]


def info_of(index: int, batch: Any) -> Info:
    """One instance's part of a batched info, where `_key` flags the instances that have `key`."""
    if not isinstance(batch, Mapping):
        return dict(batch[index] or {})
    info = {}
    for key, values in batch.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in batch
        if is_mask or (f"_{key}" in batch and not batch[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            info[key] = info_of(index, values)
        else:
            is_batched = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
            info[key] = values[index] if is_batched and index < len(values) else values
    return info


def final_observations_in(info: Mapping[str, Any]) -> Any:
    """Returns a batch of observations, a sequence with an entry for each instance, or None."""
    return next((info[key] for key in _FINAL_KEYS if info.get(key) is not None), None)


def with_leaves(tree: Any, convert: Any) -> Any:
    """Copies nested mappings, such as `TensorDict`s, as plain dicts of converted leaves."""
    if hasattr(tree, "keys"):
        # Iterating over a TensorDict itself would give its rows.
        return {key: with_leaves(tree[key], convert) for key in tree.keys()}  # noqa: SIM118
    return convert(tree)


def end_flags(name: str, values: Any, count: int) -> Array:
    """Reads `terminated` or `truncated` as `count` booleans, and refuses anything but flags."""
    try:
        flags = as_array(values)
    except ValueError:  # Its entries differ in shape.
        flags = np.array(values, object)
    if flags.size != count:
        if flags.ndim == 0:
            end_flag(name, values)
        raise FastRLError(f"{name} must be {count} flags, not {flags.dtype} of shape {flags.shape}")
    flags = flags.reshape(count)
    if flags.dtype.kind == "b":
        return flags
    if flags.dtype.kind in "iuf" and ((flags == 0) | (flags == 1)).all():
        return flags.astype(bool)
    # NumPy turns a whole list into text for the sake of one entry, so the list itself is read.
    entries = (
        values if isinstance(values, list | tuple) and len(values) == count else flags.tolist()
    )
    read = np.zeros(count, bool)
    for index, entry in enumerate(entries):
        try:
            read[index] = end_flag(name, entry)
        except FastRLError as error:
            raise FastRLError(f"environment {index}: {error}") from None
    return read
