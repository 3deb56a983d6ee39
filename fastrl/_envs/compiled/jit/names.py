"""Works out what the variables of a function stand for, as far as that is known before it runs."""

import dis
import enum
import inspect
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core import ir
from numba.core.ir_utils import build_definitions

from fastrl._envs.compiled.fingerprint import attribute_of
from fastrl._envs.compiled.jit.memory import GENERATOR, InstanceType, Refusal
from fastrl._envs.compiled.layout import Layout

_DATA = (type(None), int, float, complex, str, bytes, range, slice, np.generic, np.ndarray, tuple)
_COMPARISONS = (operator.eq, operator.ne, operator.is_, operator.is_not, operator.contains)


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any


@dataclass(frozen=True)
class Instance:
    """It is `self`, or `super()` in a method of the class `after`."""

    variable: ir.Var
    after: type | None = None


@dataclass(frozen=True)
class Generator:
    pass


@dataclass(frozen=True)
class FieldOf:
    """The value of a field, or of a property if there is a `getter`."""

    variable: ir.Var
    name: str
    getter: FunctionType | None = None


@dataclass(frozen=True)
class Method:
    function: FunctionType
    receiver: ir.Var


@dataclass(frozen=True)
class Draw:
    generator: ir.Var
    method: str


@dataclass(frozen=True)
class Inherited:
    """The global that `without_super_opcode` puts in place of `super().name`."""

    after: type
    name: str


Meaning = Constant | Instance | Generator | FieldOf | Method | Draw | None


def is_data(value: Any) -> bool:
    """Whether compiled code can hold the value, once it is frozen."""
    return isinstance(value, (*_DATA, list, set, frozenset, enum.Enum, np.dtype))


class Names:
    def __init__(
        self,
        function: Any,
        func_ir: Any,
        argument_types: Sequence[Any],
        env: Any,
        layout: Layout,
    ) -> None:
        self._function, self._argument_types = function, argument_types
        self._env, self._layout = env, layout
        self._definitions = build_definitions(func_ir.blocks)
        self._meanings: dict[int, Meaning] = {}
        first_block = func_ir.blocks[min(func_ir.blocks)]
        self._arguments = {
            statement.value.index: statement.target
            for statement in first_block.find_insts(ir.Assign)
            if isinstance(statement.value, ir.Arg)
        }

    def definitions(self, variable: ir.Var) -> list[Any]:
        """The expressions that the variable may get its value from, through any copies."""
        found, seen, pending = [], {variable.name}, [variable.name]
        while pending:
            for definition in self._definitions.get(pending.pop(), ()):
                if not isinstance(definition, ir.Var):
                    found.append(definition)
                elif definition.name not in seen:
                    seen.add(definition.name)
                    pending.append(definition.name)
        return found

    def expression(self, variable: ir.Var, *ops: str) -> Any:
        """Returns the variable's only definition if that is one of `ops`, and otherwise None."""
        found = self.definitions(variable)
        return found[0] if len(found) == 1 and getattr(found[0], "op", None) in ops else None

    def of(self, variable: ir.Var) -> Meaning:
        found = self.definitions(variable)
        return self.of_expression(found[0]) if len(found) == 1 else None

    def constant(self, variable: ir.Var, default: Any = None) -> Any:
        meaning = self.of(variable)
        return meaning.value if isinstance(meaning, Constant) else default

    def is_numpy_number(self, variable: ir.Var, seen: frozenset[str] = frozenset()) -> bool:
        """Whether the interpreter would hold a NumPy scalar there, as far as the function shows."""
        if variable.name in seen:
            return False
        for definition in self.definitions(variable):
            meaning, op = self.of_expression(definition), getattr(definition, "op", None)
            if isinstance(meaning, Constant):
                found = isinstance(meaning.value, np.generic)
            elif op in ("binop", "inplace_binop", "unary"):
                operands = definition.list_vars()
                found = any(self.is_numpy_number(x, seen | {variable.name}) for x in operands)
            elif op == "getitem":
                found = not self._is_python_container(self.of(definition.value))
            else:
                found = op == "call" and isinstance(self.constant(definition.func), np.ufunc)
            if found:
                return True
        return False

    def _is_python_container(self, meaning: Meaning) -> bool:
        if isinstance(meaning, FieldOf):
            return meaning.getter is None and self._layout.slots[meaning.name].kind == "tuple"
        return isinstance(meaning, Constant) and not isinstance(meaning.value, np.ndarray)

    def of_expression(self, expression: Any) -> Meaning:
        if id(expression) not in self._meanings:
            self._meanings[id(expression)] = None  # A definition in a loop may refer to itself.
            self._meanings[id(expression)] = self._work_out(expression)
        return self._meanings[id(expression)]

    def _work_out(self, expression: Any) -> Meaning:
        if isinstance(expression, ir.Arg):
            if expression.index == 0 and inspect.ismethod(self._function):
                return Constant(self._function.__self__)
            kind = self._argument_types[expression.index]
            if isinstance(kind, InstanceType):
                return Instance(self._arguments[expression.index])
            return Generator() if kind == GENERATOR else None
        if isinstance(expression, ir.Const | ir.Global | ir.FreeVar):
            if isinstance(value := expression.value, Inherited):
                owner = Instance(self._arguments[0], value.after)
                return self._of_instance(owner, value.name, expression.loc)
            return None if value is ir.UNDEFINED else Constant(value)
        op = getattr(expression, "op", None)
        if op == "getattr":
            return self._attribute(expression)
        if op == "call":
            return self._call(expression)
        if op == "getitem" and isinstance(items := self.constant(expression.value), Mapping):
            key = self.of(expression.index)
            if isinstance(key, Constant) and key.value in items:
                return Constant(items[key.value])
        if op == "binop" and expression.fn in _COMPARISONS:
            return self._comparison(expression)
        return None

    def _attribute(self, expression: Any) -> Meaning:
        owner, name = self.of(expression.value), expression.attr
        if isinstance(owner, Instance):
            return self._of_instance(owner, name, expression.loc)
        if isinstance(owner, Generator):
            return Draw(expression.value, name)
        if not isinstance(owner, Constant):
            return None
        value = owner.value
        if is_data(value) and not (isinstance(value, enum.Enum) or name in _fields(value)):
            return None
        try:
            return Constant(getattr(value, name))
        except AttributeError as error:
            raise Refusal(str(error), expression.loc) from None

    def _of_instance(self, owner: Instance, name: str, loc: Any) -> Meaning:
        if name == "np_random":
            return Generator()
        if name in self._layout.slots:
            return FieldOf(owner.variable, name)
        try:
            value = attribute_of(self._env, name, owner.after)
        except AttributeError:
            raise Refusal(
                f"self.{name} has no value after reset_state, which must set every array field", loc
            ) from None
        if isinstance(value, FunctionType):
            return Method(value, owner.variable)
        if isinstance(value, property) and isinstance(value.fget, FunctionType):
            return FieldOf(owner.variable, name, value.fget)
        if isinstance(value, staticmethod | classmethod):
            return Constant(value.__get__(None, type(self._env)))
        return Constant(value)

    def _call(self, call: Any) -> Meaning:
        function = self.constant(call.func)
        if function is super:
            if call.args:
                return Instance(call.args[1], self.constant(call.args[0]))
            return Instance(self._arguments[0], defining_class(self._function))
        if inspect.isbuiltin(function) and isinstance(function.__self__, dict) and not call.args:
            if function.__name__ in ("keys", "values", "items"):
                return Constant(tuple(function()))
        elif function is len and isinstance(items := self.constant(call.args[0]), Mapping):
            return Constant(len(items))
        return None

    def _comparison(self, expression: Any) -> Meaning:
        """Settles a test of an option that is text or None, so that its other branch is dropped."""
        left, right = self.of(expression.lhs), self.of(expression.rhs)
        if isinstance(left, Constant) and isinstance(right, Constant):
            values = left.value, right.value
            is_identity = expression.fn in (operator.is_, operator.is_not)
            if is_identity or any(isinstance(value, str) for value in values):
                return Constant(bool(expression.fn(*values)))
        return None


def _fields(value: Any) -> Sequence[str]:
    return getattr(value, "_fields", ())


def is_in_global_generator(value: Any) -> bool:
    """Whether it is a function of `random` or `numpy.random`, or a generator that one has made."""
    owner = getattr(value, "__self__", None)
    home = type(owner) if owner is not None and not isinstance(owner, ModuleType) else value
    module = getattr(home, "__module__", None) or ""
    return callable(value) and module.startswith(("numpy.random.", "random", "_random"))


def defining_class(function: FunctionType) -> type:
    """The class that `super()` starts after."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found: type = cells["__class__"].cell_contents
    return found


def without_super_opcode(function: FunctionType) -> tuple[CodeType, dict[str, Inherited]]:
    """Returns the code with a global in place of each `super().name`, and those globals.

    Python 3.12 and later have an opcode for that expression, which Numba does not know.
    """
    code, inherited = function.__code__, {}
    content, names = bytearray(code.co_code), list(code.co_names)
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname != "LOAD_SUPER_ATTR":
            continue
        # The three instructions before it load `super`, the class and `self`.
        first, load_class = instructions[index - 3 : index - 1]
        after = function.__globals__.get(load_class.argval) or defining_class(function)
        names.append(name := f"super({after.__name__}).{instruction.argval}")
        inherited[name] = Inherited(after, instruction.argval)
        assert instruction.arg is not None and first.arg is not None
        # In both opcodes, the lowest bit says that a call follows.
        high, low = divmod((len(names) - 1) << 1 | instruction.arg & 1, 256)
        start = first.offset - (2 if first.arg > 255 else 0)
        stop = instruction.offset + 4  # The opcode has one entry of cache, and LOAD_GLOBAL four.
        load = bytes([dis.opmap["EXTENDED_ARG"], high, dis.opmap["LOAD_GLOBAL"], low]) + bytes(8)
        content[start:stop] = load + bytes([dis.opmap["NOP"], 0]) * (
            (stop - start - len(load)) // 2
        )
    return code.replace(co_code=bytes(content), co_names=tuple(names)), inherited
