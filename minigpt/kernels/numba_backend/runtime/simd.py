"""A SIMD vector of LANES floats. It supports + - * / with other vectors and with scalars."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_cast, models, register_model

from minigpt.kernels.numba_backend.runtime.cpu_features import IS_AMD, IS_ARM64, LANES
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    INT32,
    IRBuilder,
    IRInt,
    Value,
    intrinsic,
    register_lowering,
)
from minigpt.kernels.numba_backend.runtime.numba_internals import SAFE_CONVERSION
from minigpt.kernels.numba_backend.runtime.pointer import FLOAT32_PTR, IRPointer

FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)
TYPE_SUFFIX = f"v{LANES}f32"  # of the names of LLVM's intrinsics
ZEROS = FLOAT_VECTOR(None)


class VectorType(types.Type):  # type: ignore[misc]
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return SAFE_CONVERSION if isinstance(other, types.Number) else None


VECTOR = VectorType("vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, FLOAT_VECTOR)


# For code that emits LLVM IR


def emit_shuffle(builder: IRBuilder, first: Value, second: Value, lanes: list[int]) -> Value:
    """Select `lanes` from the concatenation of `first` and `second`."""
    return builder.llvm.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def emit_broadcast(builder: IRBuilder, scalar: Value) -> Value:
    vector = builder.llvm.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * LANES)


def make_prefix_mask(builder: IRBuilder, count: IRInt) -> Value:
    """Return a mask of the first `count` lanes. `count` may be negative or exceed LANES."""
    limit = emit_broadcast(builder, builder.llvm.trunc(count.minimum(LANES).value, INT32))
    return builder.llvm.icmp_signed("<", INT_VECTOR(list(range(LANES))), limit)


def emit_load(pointer: IRPointer, count: IRInt | None = None) -> Value:
    """Load LANES elements. With `count`, load only that many and zero the other lanes."""
    builder, vector_type = pointer.builder, ir.VectorType(pointer.element_type, LANES)
    if count is None:
        return builder.llvm.load(pointer.cast_for_access(vector_type, LANES), align=1)
    # NEON has no masked load, so LLVM branches for each lane. `load` skips that for a full vector.
    return load(builder, pointer, count) if IS_ARM64 else _emit_masked_load(pointer, count)


def _emit_masked_load(pointer: IRPointer, count: IRInt) -> Value:
    address = pointer.cast_for_access(FLOAT_VECTOR, count.minimum(LANES))
    operands = address, INT32(1), make_prefix_mask(pointer.builder, count), ZEROS
    return pointer.builder.call(f"llvm.masked.load.{TYPE_SUFFIX}.p0", FLOAT_VECTOR, *operands)


def emit_store(pointer: IRPointer, vector: Value, count: IRInt | None = None) -> None:
    builder = pointer.builder
    if count is None:
        builder.llvm.store(vector, pointer.cast_for_access(FLOAT_VECTOR, LANES), align=1)
        return
    with builder.llvm.if_else(count < LANES, likely=False) as (partial, full):
        with partial:  # a masked store is many times slower on some processors
            address = pointer.cast_for_access(FLOAT_VECTOR, count)
            operands = vector, address, INT32(1), make_prefix_mask(builder, count)
            builder.call(f"llvm.masked.store.{TYPE_SUFFIX}.p0", None, *operands)
        with full:
            emit_store(pointer, vector)


def emit_prefetch(pointer: IRPointer) -> None:
    """Prefetch a cache line. An invalid address is harmless."""
    locality = 3 if IS_AMD else 2  # into L1 or L2, whichever is faster on that vendor's processors
    operands = pointer.address, INT32(0), INT32(locality), INT32(1)
    pointer.builder.call("llvm.prefetch.p0", None, *operands)


# For kernels


@intrinsic(VECTOR(FLOAT32_PTR, types.int64))
def load(builder: IRBuilder, pointer: IRPointer, count: IRInt) -> Value:
    """Load min(count, LANES) floats. The remaining lanes are zero."""
    result = builder.alloca(ZEROS)
    with builder.llvm.if_else(count < LANES, likely=False) as (partial, full):
        with partial:
            builder.llvm.store(_emit_masked_load(pointer, count), result)
        with full:
            builder.llvm.store(emit_load(pointer), result)
    return builder.llvm.load(result)


@intrinsic(types.none(FLOAT32_PTR, VECTOR, types.int64))
def store(builder: IRBuilder, pointer: IRPointer, vector: Value, count: IRInt) -> None:
    """Store the first min(count, LANES) lanes."""
    emit_store(pointer, vector, count)


@intrinsic(types.none(FLOAT32_PTR))
def prefetch(builder: IRBuilder, pointer: IRPointer) -> None:
    emit_prefetch(pointer)


@intrinsic(VECTOR(VECTOR))
def splat(builder: IRBuilder, scalar: Value) -> Value:
    """Broadcast a scalar to every lane."""
    return scalar


@intrinsic(VECTOR(types.int64, VECTOR, VECTOR))
def blend_prefix(builder: IRBuilder, count: IRInt, prefix: Value, rest: Value) -> Value:
    """Take the first `count` lanes from `prefix`, and the others from `rest`."""
    result = builder.alloca(prefix)
    with builder.llvm.if_then(count < LANES, likely=False):
        blended = builder.llvm.select(make_prefix_mask(builder, count), prefix, rest)
        builder.llvm.store(blended, result)
    return builder.llvm.load(result)


@intrinsic(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def select_lt(builder: IRBuilder, a: Value, b: Value, if_true: Value, if_false: Value) -> Value:
    """In each lane, `if_true` where a < b, and `if_false` otherwise or for NaN."""
    return builder.llvm.select(builder.llvm.fcmp_ordered("<", a, b), if_true, if_false)


@intrinsic(VECTOR(VECTOR, VECTOR))
def maximum(builder: IRBuilder, a: Value, b: Value) -> Value:
    return select_lt(builder, a, b, b, a)


def _emit_reduction(builder: IRBuilder, vector: Value, combine: Any) -> Value:
    """Combine the two halves of the vector until one lane is left."""
    for half in (LANES >> shift for shift in range(1, LANES.bit_length())):
        halves = ([*range(start, start + half)] for start in (0, half))
        vector = combine(*(emit_shuffle(builder, vector, vector, lanes) for lanes in halves))
    return builder.llvm.extract_element(vector, INT32(0))


@intrinsic(types.float32(VECTOR))
def reduce_sum(builder: IRBuilder, vector: Value) -> Value:
    return _emit_reduction(builder, vector, builder.llvm.fadd)


@intrinsic(types.float32(VECTOR))
def reduce_max(builder: IRBuilder, vector: Value) -> Value:
    return _emit_reduction(builder, vector, lambda a, b: maximum(builder, a, b))


@lower_cast(types.Number, VectorType)  # type: ignore[untyped-decorator]
def _cast_scalar(context: Any, llvm: Any, scalar_type: Any, _: Any, scalar: Value) -> Value:
    scalar = context.cast(llvm, scalar, scalar_type, types.float32)
    return emit_broadcast(IRBuilder(context, llvm), scalar)


def _register_operator(instruction: str, *functions: Any) -> None:
    def typer(*argument_types: Any) -> Any:
        return VECTOR(VECTOR, VECTOR) if VECTOR in argument_types else None

    def emit(builder: IRBuilder, a: Value, b: Value) -> Value:
        # A multiply and an add may fuse. The other fast-math flags could lose a NaN.
        return getattr(builder.llvm, instruction)(a, b, flags=["contract"])

    for function in functions:
        register_lowering(function, typer, emit, VECTOR, VECTOR)


_register_operator("fadd", operator.add, operator.iadd)
_register_operator("fsub", operator.sub, operator.isub)
_register_operator("fmul", operator.mul, operator.imul)
_register_operator("fdiv", operator.truediv)
