"""Makes compiled arithmetic either do what Python does, or raise."""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_machinery import register_pass
from numba.core.lowering import Lower
from numba.core.typed_passes import NativeLowering

from fastrl._envs.compiled.jit.memory import Value

_WITH_OVERFLOW = {
    operator.add: "sadd_with_overflow",
    operator.sub: "ssub_with_overflow",
    operator.mul: "smul_with_overflow",
}
_DOUBLE = ir.DoubleType()


class _CheckedLower(Lower):
    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Value:
        signature, builder = self.fndesc.calltypes[expr], self.builder
        kinds = tuple(types.unliteral(kind) for kind in signature.args)
        if op is operator.pow and kinds[0] == types.float64 == signature.return_type:
            if isinstance(kinds[1], types.Integer | types.Float):
                power = self._pow(*self._operands(expr, types.float64))
                return self.context.cast(builder, power, types.float64, resty)
        elif kinds == (types.int64, types.int64):
            self._check_integers(expr, op)
        elif expr.op == "inplace_binop" and self._are_arrays(expr.lhs, expr.rhs):
            self._check_broadcast(expr)
        return super().lower_binop(resty, expr, op)

    def _are_arrays(self, *variables: Any) -> bool:
        return all(isinstance(self.typeof(x.name), types.Array) for x in variables)

    def _operands(self, expr: Any, kind: Any) -> list[Value]:
        return [
            self.context.cast(self.builder, self.loadvar(x.name), self.typeof(x.name), kind)
            for x in (expr.lhs, expr.rhs)
        ]

    def _pow(self, base: Value, exponent: Value) -> Value:
        """Calls the C library, as Python does. Multiplying instead would change the last bit."""
        signature = ir.FunctionType(_DOUBLE, [_DOUBLE, _DOUBLE])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "pow")
        function.attributes.add("nobuiltin")
        return self.builder.call(function, [base, exponent])

    def _check_integers(self, expr: Any, op: Any) -> None:
        builder, (left, right) = self.builder, self._operands(expr, types.int64)
        if op in _WITH_OVERFLOW:
            overflows = builder.extract_value(getattr(builder, _WITH_OVERFLOW[op])(left, right), 1)
        elif op is operator.lshift:
            is_far = builder.icmp_unsigned(">", right, right.type(63))
            distance = builder.select(is_far, right.type(0), right)
            back = builder.ashr(builder.shl(left, distance), distance)
            overflows = builder.or_(is_far, builder.icmp_signed("!=", back, left))
        elif op is operator.pow:
            message = "an integer has a negative power, so make it a float"
            self._raise_if(builder.icmp_signed("<", right, right.type(0)), ValueError, message)
            power = self._pow(*self._operands(expr, types.float64))
            overflows = builder.fcmp_ordered(">=", builder.fmul(power, power), _DOUBLE(2.0**126))
        else:
            return
        self._raise_if(overflows, OverflowError, "an integer does not fit in 64 bits")

    def _check_broadcast(self, expr: Any) -> None:
        """Numba does not compare the shapes in `a += b`."""
        builder, shapes = self.builder, []
        for variable in (expr.lhs, expr.rhs):
            kind = self.typeof(variable.name)
            array = self.context.make_array(kind)(
                self.context, builder, self.loadvar(variable.name)
            )
            shapes.append(cgutils.unpack_tuple(builder, array.shape, kind.ndim)[::-1])
        for wanted, found in zip(*shapes, strict=False):
            differs = builder.and_(
                builder.icmp_signed("!=", found, wanted),
                builder.icmp_signed("!=", found, found.type(1)),
            )
            self._raise_if(differs, ValueError, "the shapes of two arrays do not fit")

    def _raise_if(self, condition: Value, error: type, reason: str) -> None:
        with cgutils.if_unlikely(self.builder, condition):
            message = f"{reason}, at {self.loc.filename}, line {self.loc.line}"
            self.return_exception(error, (message,), self.loc)


@register_pass(mutates_CFG=True, analysis_only=False)
class CheckedLowering(NativeLowering):
    _name = "fastrl_checked_lowering"

    @property
    def lowering_class(self) -> type:
        return _CheckedLower
