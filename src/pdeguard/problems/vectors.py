"""Short float32 vectors for Numba, which by itself keeps none in registers from one iteration to the next.

They add, subtract and multiply with each other and with float32 numbers. No index is checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"float32x{width}")


@register_model(Vector)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.width))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, vector: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    first = builder.gep(data, [builder.mul(index, index.type(vector.width))])
    return builder.bitcast(first, context.get_value_type(vector).as_pointer())


def loader(width: int) -> Callable[..., Any]:
    """`load(array, index)`, which reads a contiguous float32 array as a row of vectors of this width."""
    vector = Vector(width)

    @intrinsic
    def load(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_address(context, builder, signature, arguments, vector), align=4)

        return vector(array, index), emit

    return load


def _store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """`store(array, index, vector)` is the reverse of `load`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, vector), align=4)

    return types.void(array, index, vector), emit


store: Callable[..., None] = intrinsic(_store)


def _define(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def compute(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            blank = context.get_value_type(vector)(ir.Undefined)
            first = ir.VectorType(ir.IntType(32), vector.width)(None)
            operands = [
                value
                if kind == vector
                else builder.shuffle_vector(
                    builder.insert_element(blank, value, ir.IntType(32)(0)), blank, first
                )
                for value, kind in zip(arguments, signature.args, strict=True)
            ]
            return getattr(builder, instruction)(*operands, flags=["contract"])

        return vector(left, right), emit

    @overload(operation)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba wants the lambda's very signature
        kinds = {left, right} - {types.float32}
        if len(kinds) == 1 and isinstance(kinds.pop(), Vector):
            return lambda left, right: compute(left, right)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
