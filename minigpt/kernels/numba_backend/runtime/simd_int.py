"""Integer instructions. A kernel has one vector type, so they reinterpret the bits of its lanes."""

from llvmlite import binding, ir

from minigpt.kernels.numba_backend.runtime.cpu_features import (
    HAS_PAIR_PRODUCTS,
    HAS_VNNI,
    IS_ARM64,
    LANES,
)
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    INT16,
    INT32,
    IRBuilder,
    Value,
    intrinsic,
)
from minigpt.kernels.numba_backend.runtime.simd import (
    FLOAT_VECTOR,
    INT_VECTOR,
    VECTOR,
    emit_shuffle,
)

INT16_VECTOR = ir.VectorType(INT16, 2 * LANES)  # a pair in each lane
ROUNDING_MAGIC = 1.5 * 2**23  # adding it leaves round(x), in two's complement, in the low bits

# x86 adds the two products of a pair. NEON does not, so its sums have twice the lanes.
ZERO_SUMS = ir.VectorType(INT32, 2 * LANES if IS_ARM64 else LANES)(None)


def emit_pair_products(builder: IRBuilder, sums: Value, a: Value, b: Value) -> Value:
    """Add a[0] * b[0] + a[1] * b[1] to `sums`, for the int16 pair in each 32-bit lane."""
    llvm = builder.llvm
    a, b = (llvm.bitcast(operand, INT16_VECTOR) for operand in (a, b))
    if IS_ARM64:
        return _emit_widening_products(builder, sums, a, b)
    if HAS_VNNI:  # as assembly, since LLVM splits its intrinsic into the two instructions below
        binding.initialize_native_asmparser()
        instruction = ("" if LANES == 16 else "{vex} ") + "vpdpwssd $3, $2, $0"
        signature = ir.FunctionType(INT_VECTOR, [INT_VECTOR, INT16_VECTOR, INT16_VECTOR])
        return llvm.asm(signature, instruction, "=v,0,v,v", [sums, a, b], False)
    if not HAS_PAIR_PRODUCTS:  # LLVM finds the instructions
        products = llvm.mul(*(llvm.sext(x, ir.VectorType(INT32, 2 * LANES)) for x in (a, b)))
        return llvm.add(sums, _add_adjacent_lanes(builder, products))
    name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
    sums = llvm.add(sums, builder.call(f"llvm.x86.{name}", INT_VECTOR, a, b))
    # An empty statement, or LLVM would reassociate an unrolled loop's sums and spill registers.
    return llvm.asm(ir.FunctionType(INT_VECTOR, [INT_VECTOR]), "", "=v,0", [sums], True)


def _emit_widening_products(builder: IRBuilder, sums: Value, a: Value, b: Value) -> Value:
    """sums += a * b on NEON. As assembly, or LLVM would reorder an unrolled loop and spill."""
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(INT_VECTOR, [INT_VECTOR, INT16_VECTOR, INT16_VECTOR])
    lanes, halves = [*range(2 * LANES)], []
    for start, instruction in (0, "smlal $0.4s, $2.4h, $3.4h"), (4, "smlal2 $0.4s, $2.8h, $3.8h"):
        half = emit_shuffle(builder, sums, sums, lanes[start : start + LANES])
        halves.append(builder.llvm.asm(signature, instruction, "=w,0,w,w", [half, a, b], True))
    return emit_shuffle(builder, halves[0], halves[1], lanes)


def emit_finish_sums(builder: IRBuilder, sums: Value) -> Value:
    """Return one int32 for each pair."""
    return _add_adjacent_lanes(builder, sums) if IS_ARM64 else sums


def _add_adjacent_lanes(builder: IRBuilder, x: Value) -> Value:
    halves = (emit_shuffle(builder, x, x, [*range(i, 2 * LANES, 2)]) for i in (0, 1))
    return builder.llvm.add(*halves)


@intrinsic(VECTOR(VECTOR, VECTOR, VECTOR))
def add_pair_products(builder: IRBuilder, total: Value, a: Value, b: Value) -> Value:
    total = emit_pair_products(builder, builder.llvm.bitcast(total, INT_VECTOR), a, b)
    return builder.llvm.bitcast(total, FLOAT_VECTOR)


@intrinsic(VECTOR(VECTOR, VECTOR))
def round_and_interleave(builder: IRBuilder, first: Value, second: Value) -> Value:
    """Round to int16, and pair each lane of `first` with that of `second`."""
    llvm = builder.llvm
    high = llvm.shl(_emit_round(builder, second), INT_VECTOR([16] * LANES))
    first, second = (llvm.bitcast(x, INT16_VECTOR) for x in (_emit_round(builder, first), high))
    lanes = [lane + lane % 2 * 2 * LANES for lane in range(2 * LANES)]
    return llvm.bitcast(emit_shuffle(builder, first, second, lanes), FLOAT_VECTOR)


@intrinsic(VECTOR(VECTOR, VECTOR))
def round_and_concatenate(builder: IRBuilder, first: Value, second: Value) -> Value:
    """Round to int16, in order."""
    llvm = builder.llvm
    first, second = (llvm.bitcast(_emit_round(builder, x), INT16_VECTOR) for x in (first, second))
    return llvm.bitcast(
        emit_shuffle(builder, first, second, [*range(0, 4 * LANES, 2)]), FLOAT_VECTOR
    )


def _emit_round(builder: IRBuilder, x: Value) -> Value:
    """The addition must not fuse with a product, or the result would depend on the processor."""
    rounded = builder.llvm.fadd(x, FLOAT_VECTOR([ROUNDING_MAGIC] * LANES))
    return builder.llvm.bitcast(rounded, INT_VECTOR)


@intrinsic(VECTOR(VECTOR))
def swap_adjacent_lanes(builder: IRBuilder, x: Value) -> Value:
    return _emit_butterfly(builder, x, 1)


@intrinsic(VECTOR(VECTOR))
def sum_alternate_lanes(builder: IRBuilder, x: Value) -> Value:
    """Return the int32 sum of the even lanes in each even lane, and likewise for the odd ones."""
    total = builder.llvm.bitcast(x, INT_VECTOR)
    for shift in range(1, LANES.bit_length() - 1):
        total = builder.llvm.add(total, _emit_butterfly(builder, total, 1 << shift))
    return builder.llvm.bitcast(total, FLOAT_VECTOR)


@intrinsic(VECTOR(VECTOR, VECTOR))
def max_magnitude(builder: IRBuilder, magnitude: Value, x: Value) -> Value:
    """max(magnitude, abs(x)), compared as integers so that a NaN is the largest."""
    llvm = builder.llvm
    bits = llvm.and_(llvm.bitcast(x, INT_VECTOR), INT_VECTOR([0x7FFFFFFF] * LANES))
    operands = llvm.bitcast(magnitude, INT_VECTOR), bits
    return llvm.bitcast(builder.call(f"llvm.smax.v{LANES}i32", INT_VECTOR, *operands), FLOAT_VECTOR)


@intrinsic(VECTOR(VECTOR))
def reduce_max_magnitude(builder: IRBuilder, magnitudes: Value) -> Value:
    """Return the largest lane in every lane."""
    for shift in range(LANES.bit_length() - 1):
        swapped = _emit_butterfly(builder, magnitudes, 1 << shift)
        magnitudes = max_magnitude(builder, magnitudes, swapped)
    return magnitudes


def _emit_butterfly(builder: IRBuilder, x: Value, distance: int) -> Value:
    return emit_shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)])
