"""Action masks: a flag for each logit, which is zero where that class may not be chosen."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastrl._envs.spaces.actions import ActionCodec
from fastrl._envs.spaces.trees import Array, as_array, label
from fastrl._utils.errors import FastRLError

MASK_KEY = "action_mask"


class MaskCodec:
    def __init__(self, actions: ActionCodec) -> None:
        self._actions, self.size = actions, actions.logits
        counts = np.array(actions.segments, np.int64)
        self._starts = counts.cumsum() - counts

    def wrong_length(self, length: int, name: str = "the action mask") -> FastRLError:
        return FastRLError(
            f"{name} has {length} entries, but {self._actions.space} needs {self.size}: one for"
            " each class of each discrete part"
        )

    def _flat(self, mask: Any) -> Array:
        if isinstance(mask, Mapping):
            keys = dict.fromkeys(path[0] for path in self._actions.leaves if path)
            mask = [mask[key] for key in keys if key in mask]
        try:
            array = as_array(mask)
        except ValueError:  # Its parts differ in length.
            array = None
        if array is not None and array.dtype.kind in "biuf":
            return array.ravel()
        if isinstance(mask, tuple | list) or (
            isinstance(mask, np.ndarray) and mask.dtype == object and mask.ndim
        ):
            return np.concatenate(
                [self._flat(part) for part in mask if part is not None] or [np.zeros(0)]
            )
        raise FastRLError(f"the action mask must be flags, not {type(mask).__name__}")

    def row(self, mask: Any) -> Array:
        """Flattens one mask, which may be flat or have a part for each part of the action."""
        if len(flat := self._flat(mask)) != self.size:
            raise self.wrong_length(len(flat))
        return flat

    def rows(self, masks: Any, count: int) -> Array:
        if count == 1:
            return self.row(masks)[None]
        flat = self._flat(masks)
        if not hasattr(masks, "__len__") or len(masks) != count or isinstance(masks, Mapping):
            raise FastRLError(f"there must be an action mask for each of the {count} observations")
        if len(flat) != count * self.size:
            raise self.wrong_length(
                next(n for m in masks if (n := len(self._flat(m))) != self.size)
            )
        return flat.reshape(count, self.size)

    def allows_action(self, rows: Array) -> Array:
        """For each mask and each discrete entry of the action, whether any class is allowed."""
        allowed: Array = np.logical_or.reduceat(rows, self._starts, axis=-1)
        return allowed

    def first_without_legal_action(self, rows: Array) -> tuple[int, str] | None:
        """Returns the index of the first mask that allows no action and a message, or None."""
        if np.count_nonzero(allowed := self.allows_action(rows)) == allowed.size:
            return None
        row, segment = np.argwhere(~allowed)[0].tolist()
        if len(self._starts) == 1:
            return row, "the action mask allows no action"
        leaves = self._actions.leaves.items()
        path, leaf = next((p, x) for p, x in leaves if x.is_discrete and segment < x.entries.stop)
        entry = f"entry {segment - leaf.entries.start} of " if leaf.space.shape else ""
        return row, f"the action mask allows no action for {entry}{label('the action', path)}"
