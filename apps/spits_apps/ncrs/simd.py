"""A SIMD vector of float32 for Numba, in portable LLVM.

Numba's vectoriser neither keeps a short window in registers across a loop nor guarantees an order
of summation. Each operation here is one IEEE operation per lane, never fused or reordered, so every
processor of an architecture computes the same bits, whatever its register width.

No function here checks bounds. The body of an intrinsic receives the Numba types of its arguments;
its `generate_code` receives their values.
"""

# Numba has no type hints.
# mypy: allow-subclassing-any, allow-untyped-decorators

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_BIT, _INT = ir.IntType(1), ir.IntType(32)


class SimdVectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        self.llvm_type = ir.VectorType(ir.FloatType(), width)
        super().__init__(f"SimdVector({width})")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def _shuffle_lanes(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    return builder.shuffle_vector(
        vector, vector, ir.VectorType(_INT, len(lane_indices))(lane_indices)
    )


def _broadcast_scalar(builder: Any, value: Any, vector_type: SimdVectorType) -> Any:
    """Return a vector with the float `value` in every lane, or `value` if it is a vector."""
    if value.type == vector_type.llvm_type:
        return value
    first_lane_only = builder.insert_element(vector_type.llvm_type(ir.Undefined), value, _INT(0))
    return _shuffle_lanes(builder, first_lane_only, [0] * vector_type.width)


def _get_vector_pointer(
    context: Any, builder: Any, signature: Any, args: Any, llvm_type: Any
) -> Any:
    """Return a vector pointer to array[index], where `args` starts with the array and the index."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(array.data, [index]), llvm_type.as_pointer())


@intrinsic(prefer_literal=True)
def make_zeros(_: Any, width: Any) -> Any:
    """Return a vector of zeros. `width` must be a compile-time constant."""
    vector_type = SimdVectorType(width.literal_value)
    return vector_type(width), lambda *_: vector_type.llvm_type(None)


@intrinsic
def load_vector(_: Any, array: Any, index: Any, vector_type: SimdVectorType) -> Any:
    """Load a vector of the same width as the third argument, starting at array[index]."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(
            _get_vector_pointer(context, builder, signature, args, vector_type.llvm_type), align=4
        )

    return vector_type(array, index, vector_type), generate_code


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector_type: SimdVectorType) -> Any:
    """Store a vector starting at array[index]. For an int32 array, the lanes are truncated."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = args[2]
        if array.dtype == types.int32:
            value = builder.fptosi(value, ir.VectorType(_INT, vector_type.width))
        builder.store(
            value, _get_vector_pointer(context, builder, signature, args, value.type), align=4
        )

    return types.void(array, index, vector_type), generate_code


@intrinsic
def compute_sqrt(_: Any, vector_type: SimdVectorType) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(vector_type.llvm_type, [vector_type.llvm_type])
        name = f"llvm.sqrt.v{vector_type.width}f32"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, name), args
        )

    return vector_type(vector_type), generate_code


@intrinsic
def truncate_lanes(_: Any, vector_type: SimdVectorType) -> Any:
    """Return the integer part of each lane, which must fit in an int32."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers = builder.fptosi(args[0], ir.VectorType(_INT, vector_type.width))
        return builder.sitofp(integers, vector_type.llvm_type)

    return vector_type(vector_type), generate_code


@intrinsic
def zero_out_of_range(_: Any, vector_type: SimdVectorType, end: Any) -> Any:
    """Replace NaN and the lanes outside [0, `end`) with zero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, zero = args[0], vector_type.llvm_type(None)
        is_below_end = builder.fcmp_ordered(
            "<", value, _broadcast_scalar(builder, args[1], vector_type)
        )
        is_in_range = builder.and_(builder.fcmp_ordered(">=", value, zero), is_below_end)
        return builder.select(is_in_range, value, zero)

    return vector_type(vector_type, types.float32), generate_code


@intrinsic
def select_if_less(
    _: Any,
    left: SimdVectorType,
    right: SimdVectorType,
    if_true: SimdVectorType,
    if_false: SimdVectorType,
) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return if_true(left, right, if_true, if_false), generate_code


@intrinsic
def select_by_bits(_: Any, bits: Any, if_true: SimdVectorType, if_false: SimdVectorType) -> Any:
    """Take lane i from `if_true` if bit i of `bits` is set, and otherwise from `if_false`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.trunc(args[0], ir.IntType(if_true.width))
        return builder.select(builder.bitcast(mask, ir.VectorType(_BIT, if_true.width)), *args[1:])

    return if_true(types.int64, if_true, if_false), generate_code


@intrinsic
def sum_lanes(_: Any, vector_type: SimdVectorType) -> Any:
    """Return the sum of the lanes, by repeatedly adding the upper half to the lower half."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0]
        while half := vector.type.count // 2:
            low, high = list(range(half)), list(range(half, 2 * half))
            vector = builder.fadd(
                _shuffle_lanes(builder, vector, low), _shuffle_lanes(builder, vector, high)
            )
        return builder.extract_element(vector, _INT(0))

    return types.float32(vector_type), generate_code


def _register_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Implement `operation` for two vectors, and for a vector and a float."""

    @type_callable(operation)
    def build_type_resolver(context: Any) -> Callable[[Any, Any], SimdVectorType | None]:
        return lambda left, right: next(
            (t for t in (left, right) if isinstance(t, SimdVectorType)), None
        )

    @lower_builtin(operation, SimdVectorType, SimdVectorType)
    @lower_builtin(operation, SimdVectorType, types.Float)
    @lower_builtin(operation, types.Float, SimdVectorType)
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = signature.return_type
        operands = [
            value
            if operand_type == vector_type
            else context.cast(builder, value, operand_type, types.float32)
            for value, operand_type in zip(args, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(
            *(_broadcast_scalar(builder, operand, vector_type) for operand in operands)
        )


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
