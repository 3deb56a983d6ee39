"""How compiled code reads and writes fields, actions and observations.

These are intrinsics, which emit their instructions in place and so add little to the time that
compiling takes. They follow the rules of ../conversion.py. The messages of their run-time errors
are short, because the interpreter repeats a failed call to explain it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.imputils import for_iter
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

from fastrl._envs.compiled.conversion import DType, Shape, whole_range
from fastrl._envs.compiled.layout import WORD, Cell, Layout

Value = Any
"""A value in LLVM's intermediate representation."""
_I64 = ir.IntType(64)
_NUMBERS = (types.Boolean, types.Integer, types.Float)
# An instance is a pointer to a frame on the stack. It holds three addresses, and then the owner and
# the address of each array field's current array.
_STATE, _SHARED, _GENERATOR, _FIRST_ARRAY = range(4)


class InstanceType(types.Type):
    """The type of `self`."""

    def __init__(self, digest: str) -> None:
        super().__init__(f"CompiledEnv_{digest[:16]}")


class GeneratorType(types.Type):
    """The type of `rng`: the address of one of NumPy's `bitgen_t`."""


GENERATOR = GeneratorType("Generator")


@register_model(InstanceType)
@register_model(GeneratorType)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _I64)


class Emitter:
    """Emits instructions, at the place where an intrinsic is called."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder = context, builder

    def require(self, condition: Value, message: str) -> None:
        with cgutils.if_unlikely(self.builder, self.builder.not_(condition)):
            self.context.call_conv.return_user_exc(self.builder, ValueError, (message,))

    def cast(self, value: Value, source: Any, target: Any) -> Value:
        return self.context.cast(self.builder, value, source, target)

    def pointer(self, address: Value, kind: Any, index: Value | int = 0) -> Value:
        first = self.builder.inttoptr(address, self.context.get_data_type(kind).as_pointer())
        return self.builder.gep(first, [_I64(index) if isinstance(index, int) else index])

    def load(self, address: Value, kind: Any, index: Value | int = 0) -> Value:
        return self.context.unpack_value(self.builder, kind, self.pointer(address, kind, index))

    def store(self, value: Value, address: Value, kind: Any, index: Value | int = 0) -> None:
        self.context.pack_value(self.builder, kind, value, self.pointer(address, kind, index))

    def word(self, address: Value, index: int) -> Value:
        return self.load(address, types.int64, index)

    def on_stack(self, words: int) -> Value:
        return self.builder.ptrtoint(cgutils.alloca_once(self.builder, _I64, size=words), _I64)

    def address_of(self, frame: Value, cell: Cell, block: int = _STATE) -> Value:
        return self.builder.add(self.word(frame, block), _I64(cell.offset))

    def array(self, kind: Any, shape: Shape, address: Value, owner: Value | None = None) -> Value:
        """An array over memory. `owner` is the address of Numba's count of its references."""
        array = self.context.make_array(kind)(self.context, self.builder)
        size = kind.dtype.bitwidth // 8 if kind.dtype != types.boolean else 1
        strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        populate_array(
            array,
            data=self.pointer(address, kind.dtype),
            shape=[_I64(length) for length in shape],
            strides=[_I64(stride) for stride in strides],
            itemsize=size,
            meminfo=None if owner is None else self.builder.inttoptr(owner, cgutils.voidptr_t),
        )
        return array._getvalue()

    def for_each_number(self, kind: Any, value: Value, body: Callable[[Any, Value], None]) -> None:
        if isinstance(kind, types.Optional):
            self.for_each_number(kind.type, self.cast(value, kind, kind.type), body)
        elif isinstance(kind, _NUMBERS):
            body(kind, value)
        elif isinstance(kind, types.BaseTuple):
            for index, item in enumerate(kind):
                self.for_each_number(item, self.builder.extract_value(value, index), body)
        elif isinstance(kind, types.Array):
            array = self.context.make_array(kind)(self.context, self.builder, value)
            shape = cgutils.unpack_tuple(self.builder, array.shape, kind.ndim)
            with cgutils.loop_nest(self.builder, shape, _I64) as indices:
                at = cgutils.get_item_pointer(self.context, self.builder, kind, array, indices)
                body(kind.dtype, self.context.unpack_value(self.builder, kind.dtype, at))
        else:
            with for_iter(self.context, self.builder, kind, value) as loop:
                self.for_each_number(kind.dtype, loop.value, body)

    def convert(self, kind: Any, number: Value, dtype: DType, *, wraps: bool) -> Value:
        """Rounds a number to `dtype`. An integer that is too large `wraps`, or is an error."""
        builder = self.builder
        if dtype.kind not in "iu":
            return self.cast(number, kind, numba.from_dtype(dtype))
        if isinstance(kind, types.Float):
            real = self.cast(number, kind, types.float64)
            fits = builder.and_(
                builder.fcmp_ordered("<", real, real.type(2.0**63)),
                builder.fcmp_ordered(">", real, real.type(-(2.0**63))),
            )
            self.require(fits, "a float is too large for an integer")
            whole = builder.fptosi(real, _I64)
            is_same = builder.fcmp_ordered("==", builder.sitofp(whole, real.type), real)
            self.require(is_same, "a field or an observation of integers was given a fraction")
        else:
            whole = self.cast(number, kind, types.int64)
        if not wraps:
            low, high = whole_range(dtype)
            fits = builder.and_(
                builder.icmp_signed(">=", whole, _I64(low)),
                builder.icmp_signed("<=", whole, _I64(high)),
            )
            self.require(fits, f"an integer is not a {dtype}")
        return self.cast(whole, types.int64, numba.from_dtype(dtype))

    def write(self, kind: Any, value: Value, address: Value, cell: Cell, *, wraps: bool) -> None:
        """Writes the numbers in `value`, which must be as many as the cell holds."""
        builder, size = self.builder, _I64(math.prod(cell.shape))
        narrow, stored = numba.from_dtype(cell.dtype), numba.from_dtype(cell.stored)
        misshapen = f"a value does not have the shape {cell.shape}"
        if isinstance(kind, types.Array) and kind.ndim == len(cell.shape):
            array = self.context.make_array(kind)(self.context, builder, value)
            lengths = cgutils.unpack_tuple(builder, array.shape, kind.ndim)
            for found, wanted in zip(lengths, cell.shape, strict=True):
                self.require(builder.icmp_signed("==", found, _I64(wanted)), misshapen)
        written = cgutils.alloca_once(builder, _I64)
        builder.store(_I64(0), written)

        def write_next(number_kind: Any, number: Value) -> None:
            index = builder.load(written)
            self.require(builder.icmp_signed("<", index, size), misshapen)
            converted = self.convert(number_kind, number, cell.dtype, wraps=wraps)
            self.store(self.cast(converted, narrow, stored), address, stored, index)
            builder.store(builder.add(index, _I64(1)), written)

        self.for_each_number(kind, value, write_next)
        self.require(builder.icmp_signed("==", builder.load(written), size), misshapen)


def _require_numbers(kind: Any, what: str) -> None:
    if isinstance(kind, types.Optional):
        _require_numbers(kind.type, what)
    elif isinstance(kind, types.Array | types.List):
        _require_numbers(kind.dtype, what)
    elif isinstance(kind, types.BaseTuple):
        for item in kind:
            _require_numbers(item, what)
    elif not isinstance(kind, _NUMBERS):
        raise Refusal(f"{what} must be numeric, not {kind}")


class Refusal(errors.TypingError):
    """A reason why code cannot be compiled, which is in fastrl's words."""

    MARK = "fastrl: "

    def __init__(self, reason: str, loc: Any = None) -> None:
        super().__init__(self.MARK + reason, loc=loc)


def _array_type(cell: Cell, *, readonly: bool = False) -> Any:
    return types.Array(numba.from_dtype(cell.stored), len(cell.shape), "C", readonly=readonly)


def _array_words(layout: Layout, name: str) -> tuple[int, int]:
    owner = _FIRST_ARRAY + 2 * layout.arrays.index(name)
    return owner, owner + 1


def instance_opener(layout: Layout, instance: InstanceType) -> Any:
    """Returns `open_instance(state, shared, generator)`, which makes `self` from addresses."""

    def generate(context: Any, builder: Any, _: Any, addresses: Sequence[Value]) -> Value:
        emit = Emitter(context, builder)
        frame = emit.on_stack(_FIRST_ARRAY + 2 * len(layout.arrays))
        for index, address in enumerate(addresses):
            emit.store(address, frame, types.int64, index)
        for name in layout.arrays:
            _point_at_record(emit, frame, layout, name)
        return frame

    return intrinsic(lambda _, a, b, c: (instance(a, b, c), generate))


def _point_at_record(emit: Emitter, frame: Value, layout: Layout, name: str) -> None:
    owner, data = _array_words(layout, name)
    emit.store(_I64(0), frame, types.int64, owner)
    emit.store(emit.address_of(frame, layout.slots[name].cells[0]), frame, types.int64, data)


def _current_array(emit: Emitter, frame: Value, layout: Layout, name: str) -> tuple[Any, Value]:
    (cell,), (owner, data) = layout.slots[name].cells, _array_words(layout, name)
    kind = _array_type(cell)
    return kind, emit.array(kind, cell.shape, emit.word(frame, data), emit.word(frame, owner))


@intrinsic
def generator_of(_: Any, env: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Sequence[Value]) -> Value:
        return Emitter(context, builder).word(arguments[0], _GENERATOR)

    return GENERATOR(env), generate


@intrinsic
def word_at(_: Any, address: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Sequence[Value]) -> Value:
        return Emitter(context, builder).load(arguments[0], types.int64, arguments[1])

    return types.int64(types.int64, types.int64), generate


def field_getter(layout: Layout, name: str) -> Any:
    """Returns `get(self)`."""
    kind, cells = layout.slots[name]
    numbers = [numba.from_dtype(cell.stored) for cell in cells]
    result = {
        "number": numbers[0],
        "tuple": types.BaseTuple.from_types(numbers),
        "array": _array_type(cells[0]),
        "shared array": _array_type(cells[0], readonly=True),
    }[kind]

    def generate(context: Any, builder: Any, _: Any, arguments: Sequence[Value]) -> Value:
        emit, frame = Emitter(context, builder), arguments[0]
        if kind == "shared array":
            return emit.array(result, cells[0].shape, emit.address_of(frame, cells[0], _SHARED))
        if kind == "array":
            _, array = _current_array(emit, frame, layout, name)
            context.nrt.incref(builder, result, array)
            return array
        addresses = [emit.address_of(frame, cell) for cell in cells]
        values = [emit.load(*pair) for pair in zip(addresses, numbers, strict=True)]
        return context.make_tuple(builder, result, values) if kind == "tuple" else values[0]

    return intrinsic(lambda _, env: (result(env), generate))


def field_setter(layout: Layout, name: str) -> Any:
    """Returns `set(self, value)`.

    An array field gets a new array, so that a variable which holds the old one keeps its values, as
    it would in Python. The function of `instance_settler` moves the new one into the record.
    """
    kind, cells = layout.slots[name]

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> Value:
        emit, (frame, value), given = Emitter(context, builder), arguments, signature.args[1]
        if kind == "array":
            size = math.prod(cells[0].shape) * cells[0].stored.itemsize
            owner = context.nrt.meminfo_alloc(builder, _I64(max(size, WORD)))
            data = builder.ptrtoint(context.nrt.meminfo_data(builder, owner), _I64)
            emit.write(given, value, data, cells[0], wraps=True)
            context.nrt.decref(builder, *_current_array(emit, frame, layout, name))
            words = builder.ptrtoint(owner, _I64), data
            for word, index in zip(words, _array_words(layout, name), strict=True):
                emit.store(word, frame, types.int64, index)
        elif kind == "tuple":
            for index, cell in enumerate(cells):
                item = builder.extract_value(value, index)
                emit.write(given[index], item, emit.address_of(frame, cell), cell, wraps=True)
        else:
            emit.write(given, value, emit.address_of(frame, cells[0]), cells[0], wraps=True)
        return context.get_dummy_value()

    def typer(_: Any, env: Any, value: Any) -> Any:
        _require_numbers(value, name)
        if kind == "tuple" and not (
            isinstance(value, types.BaseTuple) and len(value) == len(cells)
        ):
            raise Refusal(f"{name} must be a tuple of {len(cells)} numbers, not {value}")
        return types.none(env, value), generate

    return intrinsic(typer)


def instance_settler(layout: Layout) -> Any:
    """Returns `settle(self)`, which rounds the array fields and moves them into the record."""

    def generate(context: Any, builder: Any, _: Any, arguments: Sequence[Value]) -> Value:
        emit, frame = Emitter(context, builder), arguments[0]
        for name in layout.arrays:
            (cell,) = layout.slots[name].cells
            owner = emit.word(frame, _array_words(layout, name)[0])
            needs_writing = builder.icmp_unsigned("!=", owner, _I64(0))
            with builder.if_then(cgutils.true_bit if cell.dtype != cell.stored else needs_writing):
                kind, array = _current_array(emit, frame, layout, name)
                emit.write(kind, array, emit.address_of(frame, cell), cell, wraps=True)
                context.nrt.decref(builder, kind, array)
                _point_at_record(emit, frame, layout, name)
        return context.get_dummy_value()

    return intrinsic(lambda _, env: (types.none(env), generate))


def writer(cell: Cell, what: str) -> Any:
    """Returns `write(address, value)`, for a part of an observation or for a step's outcome."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Value]) -> Value:
        address = builder.add(arguments[0], _I64(cell.offset))
        Emitter(context, builder).write(signature.args[1], arguments[1], address, cell, wraps=False)
        return context.get_dummy_value()

    def typer(_: Any, address: Any, value: Any) -> Any:
        _require_numbers(value, what)
        return types.none(types.int64, value), generate

    return intrinsic(typer)


def viewer(cell: Cell) -> Any:
    """Returns `view(address)`, which gives the cell as an array."""
    result = _array_type(cell)

    def generate(context: Any, builder: Any, _: Any, arguments: Sequence[Value]) -> Value:
        address = builder.add(arguments[0], _I64(cell.offset))
        return Emitter(context, builder).array(result, cell.shape, address)

    return intrinsic(lambda _, address: (result(types.int64), generate))


def action_reader(first_entry: int, shape: Shape, offsets: Sequence[int] | None) -> Any:
    """Returns `read(address)`, which gives a part of the action in a row of the table of actions.

    With `offsets`, the entries are rounded to integers, and those are added to them.
    """
    number = types.float64 if offsets is None else types.int64
    result = types.Array(number, len(shape), "C") if shape else number

    def generate(context: Any, builder: Any, _: Any, arguments: Sequence[Value]) -> Value:
        emit = Emitter(context, builder)
        copy = emit.on_stack(math.prod(shape))
        rint = context.get_function(np.rint, types.float64(types.float64))
        for index in range(math.prod(shape)):
            value = emit.load(arguments[0], types.float64, first_entry + index)
            if offsets is not None:
                whole = builder.fptosi(rint(builder, [value]), _I64)
                value = builder.add(whole, _I64(offsets[index]))
            emit.store(value, copy, number, index)
        return emit.array(result, shape, copy) if shape else emit.load(copy, number)

    return intrinsic(lambda _, address: (result(types.int64), generate))
