"""Rewrites a function of the user's into one that Numba can compile.

It works on Numba's intermediate representation, which is made from bytecode, so it needs no source
file. A field becomes a load or a store, a method or a helper becomes a compiled function, and any
other attribute or global becomes a constant.
"""

import enum
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, Protocol

import numpy as np
from numba.core import ir
from numba.core.ir_utils import build_definitions
from numba.np.unsafe.ndarray import to_fixed_tuple

from fastrl._envs.compiled.fields import fields_of
from fastrl._envs.compiled.fingerprint import is_jitted, is_library
from fastrl._envs.compiled.jit import memory, substitutes
from fastrl._envs.compiled.jit.choices import CHOICES
from fastrl._envs.compiled.jit.draws import DISTRIBUTIONS, IN_FLOAT32, sampler
from fastrl._envs.compiled.jit.memory import Refusal
from fastrl._envs.compiled.jit.names import (
    Constant,
    Draw,
    FieldOf,
    Generator,
    Instance,
    Meaning,
    Method,
    Names,
    is_data,
    is_in_global_generator,
)
from fastrl._envs.compiled.jit.substitutes import frozen
from fastrl._envs.compiled.layout import Layout


class Program(Protocol):
    env: Any
    layout: Layout
    getters: Mapping[str, Any]
    setters: Mapping[str, Any]
    dict_keys: Sequence[Sequence[Any]]
    """The keys of each `Dict` in the observation space."""

    def compiled(self, function: Any) -> Any: ...


def _is_users_function(value: Any) -> bool:
    return is_jitted(value) or (
        isinstance(value, FunctionType) and not is_library(value.__module__)
    )


def _is_numbas_to_judge(value: Any) -> bool:
    """Whether it is a module, a function or a class that Numba may have an implementation of."""
    if inspect.ismodule(value):
        return True
    if isinstance(value, type):
        # A class that `exec` has made may claim to be in `builtins`.
        is_exported = hasattr(sys.modules.get(value.__module__), value.__name__)
        return (is_exported and is_library(value.__module__)) or issubclass(
            value, BaseException | tuple | enum.Enum
        )
    is_bound = not inspect.ismodule(getattr(value, "__self__", inspect))
    return (
        callable(value)
        and not is_bound
        and (_is_users_function(value) or is_library(str(type(value).__module__)))
    )


def _exists_only_here(meaning: Meaning) -> bool:
    """Whether compiled code cannot hold it. It can only be called, or have its attributes read."""
    if isinstance(meaning, Constant):
        value = meaning.value
        if _among(value, substitutes.FUNCTIONS) is not None:
            return True
        return value is super or not (is_data(value) or _is_numbas_to_judge(value))
    return isinstance(meaning, Method | Draw) or (
        isinstance(meaning, Instance) and meaning.after is not None
    )


def _among(value: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
    return next((substitute for known, substitute in pairs if value is known), None)


class Rewriter:
    def __init__(
        self, program: Program, function: Any, func_ir: Any, argument_types: Sequence[Any]
    ) -> None:
        self._program, self._func_ir = program, func_ir
        self._names = Names(function, func_ir, argument_types, program.env, program.layout)
        self._is_users = not is_library(function.__module__)
        self._statements = [s for block in func_ir.blocks.values() for s in block.body]
        self._may_meet_float32 = any(map(substitutes.is_float32, argument_types))
        self._dropped: set[int] = set()
        """The ids of the expressions whose values the rewritten code no longer needs."""
        self._body: list[Any] = []
        self._loc: Any = func_ir.loc

    def run(self) -> None:
        for statement in self._statements:
            self._survey(statement)
        for block in self._func_ir.blocks.values():
            self._scope, self._body = block.scope, []
            for statement in block.body:
                self._loc = statement.loc
                rewritten = self._statement(statement)
                self._require_values(rewritten)
                self._body.append(rewritten)
            block.body = self._body
        self._func_ir._definitions = build_definitions(self._func_ir.blocks)

    def _survey(self, statement: Any) -> None:
        """Finds what must be known of a statement before those that precede it are rewritten."""
        names = self._names
        value = statement.value if isinstance(statement, ir.Assign) else None
        if isinstance(meaning := names.of_expression(value), Constant):
            dtype = getattr(meaning.value, "dtype", None)
            is_array = isinstance(meaning.value, np.ndarray | np.generic)
            self._may_meet_float32 |= meaning.value is np.float32 or (is_array and dtype == "f4")
        if (call := self._tuple_as_index(statement)) is not None:
            self._dropped.add(id(call))
        if (items := self._list_to_join(value)) is not None:
            self._dropped.add(id(items))

    def _require_values(self, statement: Any) -> None:
        if isinstance(statement, ir.Assign):
            if _exists_only_here(self._names.of(statement.target)):
                return
            value = statement.value
            used = (
                [value]
                if isinstance(value, ir.Var)
                else value.list_vars()
                if isinstance(value, ir.Expr)
                else []
            )
        else:
            used = statement.list_vars()
        for variable in used:
            if _exists_only_here(meaning := self._names.of(variable)):
                what = type(meaning.value).__name__ if isinstance(meaning, Constant) else "method"
                raise Refusal(f"compiled code cannot use a {what} in this way", self._loc)

    def _assigned(self, value: Any) -> ir.Var:
        variable = self._scope.redefine("$fastrl", self._loc)
        self._body.append(ir.Assign(value, variable, self._loc))
        return variable

    def _literal(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return ir.Const(value, self._loc)
        return ir.Global(getattr(value, "__name__", "constant"), value, self._loc)

    def _variable(self, value: Any) -> ir.Var:
        return value if isinstance(value, ir.Var) else self._assigned(self._literal(value))

    def _call_of(self, function: Any, *arguments: Any) -> Any:
        variables = [self._variable(argument) for argument in arguments]
        return ir.Expr.call(self._variable(function), variables, (), self._loc)

    def _statement(self, statement: Any) -> Any:
        names = self._names
        if isinstance(statement, ir.Assign):
            return ir.Assign(self._expression(statement.value), statement.target, statement.loc)
        if isinstance(statement, ir.SetAttr) and isinstance(names.of(statement.target), Instance):
            return ir.Assign(self._store(statement), self._variable(None), statement.loc)
        if isinstance(statement, ir.SetItem):
            index = self._index(statement, statement.target)
            return ir.SetItem(statement.target, index, statement.value, statement.loc)
        return statement

    def _store(self, statement: Any) -> Any:
        name, program = statement.attr, self._program
        if name not in program.setters:
            if name in program.layout.slots and name in fields_of(type(program.env)):
                reason = "is a large keyword argument, which is read-only: state has no default"
            elif name in fields_of(type(program.env)):
                reason = (
                    "is not a number, or a tuple or an array of numbers, after reset_state, so it"
                    " cannot be state"
                )
            else:
                reason = f"is not a field: annotate it in the class, as in `{name}: float`"
            raise Refusal(f"self.{name} {reason}", statement.loc)
        update = self._names.expression(statement.value, "inplace_binop")
        old = self._names.of(update.lhs) if update is not None else None
        if name in program.layout.arrays and isinstance(old, FieldOf) and old.name == name:
            return self._literal(None)  # `self.position += step` has already changed the array.
        return self._call_of(program.setters[name], statement.target, statement.value)

    def _expression(self, value: Any) -> Any:
        if isinstance(value, ir.Var | ir.Arg | ir.Const):
            return value
        meaning, op = self._names.of_expression(value), getattr(value, "op", None)
        if isinstance(meaning, Constant) and is_in_global_generator(meaning.value):
            raise Refusal("a seed decides only what `rng` draws, so use that", self._loc)
        if id(value) in self._dropped or _exists_only_here(meaning):
            return self._literal(None)
        if isinstance(meaning, Constant):
            return self._constant(meaning.value, value)
        if isinstance(meaning, Generator):
            return self._call_of(memory.generator_of, value.value)
        if isinstance(meaning, FieldOf):
            if meaning.getter is not None:
                return self._call_of(self._program.compiled(meaning.getter), meaning.variable)
            return self._call_of(self._program.getters[meaning.name], meaning.variable)
        rewrite: Callable[[Any], Any] | None = {
            "call": self._call,
            "getitem": self._getitem,
            "getiter": self._getiter,
            "binop": self._binop,
            "inplace_binop": self._binop,
            "build_map": self._build_map,
        }.get(op or "")
        return value if rewrite is None else rewrite(value)

    def _constant(self, value: Any, expression: Any) -> Any:
        if _is_users_function(value):
            return self._literal(self._program.compiled(getattr(value, "py_func", value)))
        if is_data(value):
            return self._literal(frozen(value))
        # Some of Numba's own passes look for a function as the attribute of its module.
        is_attribute = getattr(expression, "op", None) == "getattr"
        if is_attribute and inspect.ismodule(module := self._names.constant(expression.value)):
            return expression if is_library(module.__name__) else self._literal(value)
        return self._literal(value)

    def _call(self, call: Any) -> Any:
        meaning, names = self._names.of(call.func), self._names
        if isinstance(meaning, Draw):
            return self._draw(meaning, call)
        function, arguments = call.func, list(call.args)
        called = meaning.value if isinstance(meaning, Constant) else None
        if (reduction := self._reduction(call, meaning)) is not None:
            return reduction
        if isinstance(meaning, Method):
            function = self._program.compiled(meaning.function)
            arguments.insert(0, meaning.receiver)
        elif inspect.ismethod(called) and _is_users_function(called.__func__):
            function = self._program.compiled(called)
            arguments.insert(0, self._variable(None))  # The function knows its receiver.
        elif (substitute := _among(called, substitutes.FUNCTIONS)) is not None:
            function = self._program.compiled(substitute)
        elif isinstance(called, type) and issubclass(called, enum.IntEnum):
            function = int
        elif called is tuple and (length := self._length_of_field(arguments)) is not None:
            return self._call_of(to_fixed_tuple, arguments[0], length)
        elif (items := self._list_to_join(call)) is not None:
            parts = [
                self._assigned(self._call_of(np.array, item))
                if names.expression(item, "build_list", "build_tuple")
                else item
                for item in items.items
            ]
            arguments[0] = self._assigned(ir.Expr.build_tuple(parts, self._loc))

        def as_dtype(argument: ir.Var) -> ir.Var:
            dtype = _among(names.constant(argument), substitutes.DTYPES)
            return argument if dtype is None or called is isinstance else self._variable(dtype)

        arguments = [as_dtype(argument) for argument in arguments]
        keywords = [(key, as_dtype(argument)) for key, argument in call.kws]
        return ir.Expr.call(
            self._variable(function), arguments, keywords, self._loc, call.vararg, call.varkwarg
        )

    def _reduction(self, call: Any, meaning: Meaning) -> Any:
        """Rewrites a call such as `np.sum(x)` or `x.sum()`, and returns None for any other."""
        function, arrays = getattr(meaning, "value", None), list(call.args)
        if meaning is None and (method := self._names.expression(call.func, "getattr")):
            function, arrays = substitutes.METHODS.get(method.attr), [method.value, *arrays]
        substitute = _among(function, substitutes.OF_ARRAYS_ALONE)
        if substitute is None or call.kws or len(arrays) != substitute.__code__.co_argcount:
            return None
        is_overloaded = substitute in (substitutes.total, substitutes.dot)
        return self._call_of(
            substitute if is_overloaded else self._program.compiled(substitute), *arrays
        )

    def _length_of_field(self, arguments: Sequence[ir.Var]) -> int | None:
        field = self._names.of(arguments[0]) if arguments else None
        if isinstance(field, FieldOf) and field.getter is None:
            shape = self._program.layout.slots[field.name].cells[0].shape
            return shape[0] if len(shape) == 1 else None
        return None

    def _list_to_join(self, call: Any) -> Any:
        if getattr(call, "op", None) != "call" or not call.args or not call.args[0].is_temp:
            return None
        if not any(self._names.constant(call.func) is join for join in substitutes.JOINS):
            return None
        return self._names.expression(call.args[0], "build_list", "build_tuple")

    def _tuple_as_index(self, statement: Any) -> Any:
        """Returns the call of `tuple` in `grid[tuple(position)]`, or None."""
        access = statement.value if isinstance(statement, ir.Assign) else statement
        if isinstance(access, ir.SetItem) or getattr(access, "op", None) == "getitem":
            call = self._names.expression(access.index, "call") if access.index.is_temp else None
            if call is not None and self._names.constant(call.func) is tuple and call.args:
                return call
        return None

    def _index(self, access: Any, container: ir.Var) -> ir.Var:
        owner = self._names.expression(container, "getattr")
        if owner is not None and owner.attr == "flat":
            checked = self._program.compiled(substitutes.flat_index)
            return self._assigned(self._call_of(checked, owner.value, access.index))
        if (call := self._tuple_as_index(access)) is None:
            return access.index
        return self._assigned(self._call_of(substitutes.as_index, container, call.args[0]))

    def _getitem(self, access: Any) -> Any:
        if isinstance(items := self._names.constant(access.value), Mapping):
            look_up = self._program.compiled(substitutes.look_up)
            keys, values = frozen(list(items)), frozen(list(items.values()))
            return self._call_of(look_up, keys, values, self._index(access, self._variable(None)))
        return ir.Expr.getitem(access.value, self._index(access, access.value), self._loc)

    def _keys_if_mapping(self, variable: ir.Var) -> ir.Var:
        items = self._names.constant(variable)
        return self._variable(frozen(list(items))) if isinstance(items, Mapping) else variable

    def _getiter(self, expression: Any) -> Any:
        return ir.Expr.getiter(self._keys_if_mapping(expression.value), self._loc)

    def _operand(self, variable: ir.Var, other: ir.Var) -> ir.Var:
        if self._names.is_numpy_number(variable):
            return variable
        return self._assigned(self._call_of(substitutes.as_operand, variable, other))

    def _binop(self, operation: Any) -> Any:
        left, right = operation.lhs, operation.rhs
        if operation.fn is operator.matmul:
            return self._call_of(substitutes.dot, left, right)
        if operation.fn is operator.contains:
            left = self._keys_if_mapping(left)
        elif self._may_meet_float32 and operation.fn not in (operator.is_, operator.is_not):
            left, right = self._operand(left, right), self._operand(right, left)
        if operation.op == "binop":
            return ir.Expr.binop(operation.fn, left, right, self._loc)
        field = self._names.of(operation.lhs)
        slot = self._program.layout.slots.get(field.name) if isinstance(field, FieldOf) else None
        if slot is not None and slot.kind == "number":
            # Numba cannot add an array of one entry, such as an action, to a number in place.
            return ir.Expr.binop(operation.immutable_fn, left, right, self._loc)
        return ir.Expr.inplace_binop(operation.fn, operation.immutable_fn, left, right, self._loc)

    def _build_map(self, display: Any) -> Any:
        """An observation that is a dictionary becomes a tuple, in the order of its space."""
        given = {self._names.constant(key): value for key, value in display.items}
        for keys in self._program.dict_keys if self._is_users else ():
            if set(keys) == set(given):
                return ir.Expr.build_tuple([given[key] for key in keys], self._loc)
        return display

    def _draw(self, draw: Draw, call: Any) -> Any:
        name = draw.method
        if name in CHOICES:
            given = self._bind(name, inspect.signature(CHOICES[name]), call, draw.generator)
            return self._call_of(CHOICES[name], *given.values())
        if name not in DISTRIBUTIONS:
            known = ", ".join(sorted([*DISTRIBUTIONS, *CHOICES]))
            raise Refusal(f"compiled code has no rng.{name}; it has {known}", self._loc)
        distribution = DISTRIBUTIONS[name]
        given = self._bind(name, distribution.signature, call)
        if (dtype := given.pop("dtype", None)) is not None:
            dtype = np.dtype(self._names.constant(dtype, object))
            if dtype == np.float32 and name in IN_FLOAT32:
                distribution = IN_FLOAT32[name]
            elif dtype != distribution.dtype and (name, dtype) != ("integers", np.int32):
                raise Refusal(f"rng.{name} cannot draw {dtype}: convert what it draws", self._loc)
        if name == "integers" and given["high"] is None:
            given["low"], given["high"] = 0, given["low"]
        size = given.pop("size")
        return self._call_of(sampler(distribution), draw.generator, size, *given.values())

    def _bind(
        self, name: str, signature: inspect.Signature, call: Any, *first: ir.Var
    ) -> dict[str, Any]:
        """Maps each parameter to its variable, or to its default."""
        if call.vararg is not None:
            raise Refusal(f"rng.{name} needs its arguments one by one, without a star", self._loc)
        try:
            bound = signature.bind(*first, *call.args, **dict(call.kws))
        except TypeError as error:
            raise Refusal(f"rng.{name} in compiled code: {error}", self._loc) from None
        bound.apply_defaults()
        return dict(bound.arguments)
