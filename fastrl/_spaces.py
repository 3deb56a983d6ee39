"""Between Gymnasium's spaces and the flat float32 rows that networks read and write."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from fastrl._errors import FastRLError
from fastrl._machine import require_memory

Array = NDArray[Any]
Space = spaces.Space[Any]
_LARGEST_BOUND = 1e30


def as_array(values: Any) -> Array:
    """Also of a torch tensor on any device. Environment workers do not import torch."""
    return np.asarray(values.detach().cpu() if hasattr(values, "is_cuda") else values)


def _as_numbers(observation: Any) -> Array:
    try:
        array = as_array(observation)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FastRLError(f"the observation is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise FastRLError(
            f"the observation must be an array of numbers, not {type(observation).__name__}"
            f" of {array.dtype}"
        )
    return array


class ObservationCodec:
    """Flattens Box observations, and makes Discrete ones one-hot."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._first_class: int | None = None
        if isinstance(space, spaces.Discrete):
            self.input_shape: tuple[int, ...] = (int(space.n),)
            self._first_class = int(space.start)
        elif isinstance(space, spaces.Box) and math.prod(space.shape) > 0:
            self.input_shape = space.shape or (1,)
        else:
            raise FastRLError(
                f"the observation space {space} is not supported: it must be Discrete or a"
                " non-empty Box (gymnasium.wrappers.FlattenObservation makes most spaces a Box)"
            )
        self.size = math.prod(self.input_shape)
        self._shape: tuple[int, ...] = space.shape or ()

    def encode(self, observations: Any) -> tuple[Array, bool]:
        """New rows for one observation or a batch, and whether it was a batch."""
        array = _as_numbers(observations)
        batched = array.shape != self._shape
        if batched and (array.ndim == 0 or array.shape[1:] != self._shape):
            raise FastRLError(
                f"the observation has shape {array.shape}, but the space's is {self._shape}"
            )
        if self._first_class is None:
            with np.errstate(over="ignore"):  # Callers report what is not finite.
                return np.array(array, np.float32, order="C").reshape(-1, self.size), batched
        classes = array.reshape(-1, 1).astype(np.float64) - self._first_class
        rows = classes == np.arange(self.size)
        if not (known := rows.any(axis=1)).all():
            stranger = array.reshape(-1)[known.argmin()]
            raise FastRLError(f"the observation {stranger} is not in {self.space}")
        return rows.astype(np.float32), batched

    def writer(self, rows: Array) -> Callable[[int, Any], None]:
        """A function that copies one observation into one of `rows`."""
        shape = self._shape

        def write_any(index: int, observation: Any) -> None:
            row, batched = self.encode(observation)
            if batched:
                raise FastRLError(
                    f"the observation has shape {np.shape(observation)}, but the space's is {shape}"
                )
            rows[index] = row

        if (first := self._first_class) is not None:

            def write_class(index: int, observation: Any) -> None:
                is_integer = isinstance(observation, int | np.integer)
                if is_integer and 0 <= (column := int(observation) - first) < self.size:
                    rows[index] = 0
                    rows[index, column] = 1
                else:
                    write_any(index, observation)

            return write_class
        shaped = rows.reshape(len(rows), *shape)

        def write_box(index: int, observation: Any) -> None:
            # NumPy would broadcast a wrong shape without a word.
            if type(observation) is np.ndarray and observation.shape == shape:
                shaped[index] = observation
            else:
                write_any(index, observation)

        return write_box

    def accepts(self, space: Space) -> bool:
        """Whether observations of `space` have the same layout. Bounds may differ."""
        if isinstance(self.space, spaces.Box):
            return isinstance(space, spaces.Box) and space.shape == self._shape
        return bool(space == self.space)


class ActionCodec:
    """Turns class numbers or unbounded vectors into actions that lie in the space."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.continuous = isinstance(space, spaces.Box)
        if isinstance(space, spaces.Discrete):
            self.size = int(space.n)
            self._first_class = int(space.start)
        elif isinstance(space, spaces.Box) and space.low.dtype.kind == "f" and space.low.size > 0:
            self.size = space.low.size
            finite = np.finfo(space.low.dtype)
            self.low = np.maximum(space.low, finite.min).reshape(-1)
            self.high = np.minimum(space.high, finite.max).reshape(-1)
            self._batch_shape = (-1, *space.shape)
        else:
            raise FastRLError(
                f"the action space {space} is not supported: it must be Discrete or a non-empty"
                " Box of floats"
            )
        self._dtype = space.dtype

    @property
    def is_bounded(self) -> Array:
        """For each dimension. Some environments declare float32's extremes for no bounds."""
        bounds = np.array([self.space.low, self.space.high], np.float64)  # type: ignore[attr-defined]
        return np.asarray((np.abs(bounds) < _LARGEST_BOUND).all(0)).reshape(-1)

    def decode(self, actions: Array) -> Array:
        """A new batch, which the environments may keep or change."""
        if not self.continuous:
            return (actions + self._first_class).astype(self._dtype, copy=False)
        clipped: Array = np.minimum(np.maximum(actions, self.low), self.high)
        return clipped.astype(self._dtype, copy=False).reshape(self._batch_shape)


class ScaledActionCodec(ActionCodec):
    """Takes -1 and 1 for each dimension's bounds."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        low, high = (bound.astype(np.float64) / 2 for bound in (self.low, self.high))
        self.centre, self.half_range = low + high, high - low

    def decode(self, actions: Array) -> Array:
        return super().decode(actions * self.half_range + self.centre)


def require_same_spaces(
    observations: ObservationCodec, actions: ActionCodec, env_name: str, found: tuple[Space, Space]
) -> None:
    """Refuses an environment with the spaces `found` if a policy for these codecs cannot run it."""
    for kind, fits, own, other in (
        ("observation", observations.accepts(found[0]), observations.space, found[0]),
        ("action", actions.space == found[1], actions.space, found[1]),
    ):
        if not fits:
            raise FastRLError(f"{env_name} has the {kind} space {other}, but the agent's is {own}")


def _bound_to_json(bound: Array) -> list[Any]:
    """One entry if all are equal. JSON has no infinity, so that becomes a string."""
    flat = bound.reshape(-1)
    values = (flat[:1] if (flat == flat[0]).all() else flat).tolist()
    return [value if math.isfinite(value) else str(float(value)) for value in values]


def _bound_from_json(values: list[Any], shape: list[int], dtype: str) -> Array:
    flat = np.array([float(value) if isinstance(value, str) else value for value in values], dtype)
    return np.full(shape, flat[0]) if len(flat) == 1 else flat.reshape(shape)


def space_to_json(space: Space) -> dict[str, Any]:
    dtype = str(space.dtype)
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    assert isinstance(space, spaces.Box)
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "shape": list(space.shape), "dtype": dtype, "low": low, "high": high}


def space_from_json(record: dict[str, Any]) -> Space:
    dtype = record["dtype"]
    if record["type"] == "Discrete":
        # Older Gymnasium releases have no dtype argument.
        typed = {} if dtype == "int64" else {"dtype": dtype}
        discrete: Space = spaces.Discrete(record["n"], start=record["start"], **typed)
        return discrete
    if record["type"] != "Box":
        raise FastRLError(f"unknown kind of space {record['type']!r}")
    require_memory(32 * math.prod(record["shape"]), f"a space of shape {record['shape']}")
    low, high = (_bound_from_json(record[end], record["shape"], dtype) for end in ("low", "high"))
    return spaces.Box(low, high, dtype=dtype)
