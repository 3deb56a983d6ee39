"""Lays out a `CompiledEnv`'s fields in memory, for compiled code to read and write."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from fastrl._envs.compiled.conversion import DType, Shape, widened
from fastrl._envs.compiled.env import CompiledEnv
from fastrl._envs.compiled.fields import Field, fields_of
from fastrl._envs.spaces import Array

WORD = 8
# A record begins with the `RecordHeader` of csrc/envs/kind.h: a PCG64's five words, the number of
# steps in the episode, and whether it is running.
STEPS_WORD, HEADER_WORDS = 5, 7
LIMIT_WORD = 0
"""The shared memory begins with the time limit."""
# A keyword argument with more entries is data, of which the instances share one copy.
_MOST_ENTRIES_TO_COPY = 1024
_LONGEST_TUPLE = 64


class Cell(NamedTuple):
    """The place of a number or of an array. It is rounded to `dtype`, but is kept widened."""

    offset: int
    shape: Shape
    dtype: DType
    stored: DType

    def view(self, words: Array) -> Array:
        return np.ndarray(self.shape, self.stored, words, self.offset)


class Slot(NamedTuple):
    kind: Literal["number", "tuple", "array", "shared array"]
    cells: tuple[Cell, ...]
    """A tuple has a cell for each entry, and anything else has one."""


def _is_supported(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)


def _dtype_of_number(value: Any) -> DType | None:
    if isinstance(value, int | float | np.bool_ | np.integer | np.floating):
        dtype = np.asarray(value).dtype
        return dtype if _is_supported(dtype) else None
    return None


def _tuple_dtypes(field: Field, value: Any) -> list[DType]:
    """It is empty unless `value` is a short, plain tuple of numbers."""
    if type(value) is not tuple or len(value) > _LONGEST_TUPLE:
        return []
    dtypes = [dtype for item in value if (dtype := _dtype_of_number(item)) is not None]
    if len(dtypes) < len(value) or not value:
        return []
    return list(field.items) or [field.dtype or np.result_type(*dtypes)] * len(value)


class Layout:
    """A record for each instance holds its fields, and one shared block holds the large arrays.

    `trial` is an instance that has been reset, so that its arrays have their shapes. Any attribute
    that gets no slot, such as a string, is a constant to the compiled code.
    """

    def __init__(self, trial: CompiledEnv, constructed: Mapping[str, Any]) -> None:
        self.slots: dict[str, Slot] = {}
        self.state_words, self.shared_words = 0, LIMIT_WORD + 1
        fields = fields_of(type(trial))
        for name, value in vars(trial).items():
            field = fields.get(name)
            if isinstance(value, np.ndarray) and _is_supported(value.dtype):
                is_argument = hasattr(type(trial), name)
                if field is not None and not (is_argument and value.size > _MOST_ENTRIES_TO_COPY):
                    dtype = np.dtype(trial._array_dtypes.get(name, value.dtype))
                    self._add(name, "array", value.shape, [dtype])
                elif name in constructed:
                    self._share(name, value)
            elif field is not None and _dtype_of_number(value) is not None:
                self._add(name, "number", (), [field.dtype or np.asarray(value).dtype])
            elif field is not None and (dtypes := _tuple_dtypes(field, value)):
                self._add(name, "tuple", (), dtypes)
        self.arrays = [name for name, slot in self.slots.items() if slot.kind == "array"]

    def _add(self, name: str, kind: Any, shape: Shape, dtypes: list[DType]) -> None:
        cells = []
        for dtype in dtypes:
            cells.append(Cell(WORD * self.state_words, shape, dtype, widened(dtype)))
            self.state_words += math.ceil(math.prod(shape) * widened(dtype).itemsize / WORD)
        if all(map(_is_supported, dtypes)):
            self.slots[name] = Slot(kind, tuple(cells))

    def _share(self, name: str, array: Array) -> None:
        cell = Cell(WORD * self.shared_words, array.shape, array.dtype, array.dtype)
        self.slots[name] = Slot("shared array", (cell,))
        self.shared_words += math.ceil(array.nbytes / WORD)

    def describe(self) -> str:
        return "; ".join(
            f"{name}: {slot.kind} {slot.cells[0].shape} of"
            f" {', '.join(str(cell.dtype) for cell in slot.cells)}"
            for name, slot in self.slots.items()
        )

    def pack(self, attributes: Mapping[str, Any]) -> tuple[Array, Array]:
        """Returns the state and the shared words for an instance's attributes."""
        state, shared = np.zeros(self.state_words, np.int64), np.zeros(self.shared_words, np.int64)
        for name, (kind, cells) in self.slots.items():
            if (value := attributes.get(name)) is not None:
                for cell, part in zip(cells, value if kind == "tuple" else [value], strict=True):
                    cell.view(shared if kind == "shared array" else state)[...] = part
        return state, shared

    def unpack(self, record: Array, env: CompiledEnv) -> None:
        """Puts an interpreted instance into the state of a record."""
        for name, (kind, cells) in self.slots.items():
            if kind == "array":
                vars(env)[name] = cells[0].view(record[HEADER_WORDS:]).copy()
                env._array_dtypes[name] = cells[0].dtype
            elif kind != "shared array":
                numbers = tuple(cell.view(record[HEADER_WORDS:]).item() for cell in cells)
                vars(env)[name] = numbers if kind == "tuple" else numbers[0]
        env._episode_step = int(record[STEPS_WORD])
        env.np_random = generator_of(record)


def generator_of(record: Array) -> np.random.Generator:
    """Returns a generator that will draw what the record's own will."""
    state_high, state_low, increment_high, increment_low = record[:4].view(np.uint64).tolist()
    spare, has_spare = record[4:5].view(np.uint32).tolist()
    bits = np.random.PCG64(0)
    bits.state = {
        "bit_generator": "PCG64",
        "state": {
            "state": state_high << 64 | state_low,
            "inc": increment_high << 64 | increment_low,
        },
        "has_uint32": has_spare,
        "uinteger": spare,
    }
    return np.random.Generator(bits)
