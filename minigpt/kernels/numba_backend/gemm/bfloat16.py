"""The bfloat16 GEMM, for AVX-512 BF16 and AMX, which multiply pairs and accumulate in float32.

Two values adjacent along k fill the 32 bits of one float. So once the operands are packed as
pairs, the blocks, panels and microkernel are those of float32, with half the k.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types

from minigpt.kernels.numba_backend.gemm import amx
from minigpt.kernels.numba_backend.gemm.macrokernel import (
    Gemm,
    GemmOperands,
    make_gemm_kernel,
    make_macrokernel,
)
from minigpt.kernels.numba_backend.gemm.microkernel import (
    MR,
    NR,
    PREFETCH_INTERVAL,
    PanelView,
    make_microkernel,
)
from minigpt.kernels.numba_backend.gemm.packing import pack_block_transposed
from minigpt.kernels.numba_backend.gemm.partition import A_PANEL_ROWS, FLOAT_BLOCKING, GemmShape
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    RowMajorView,
    StridedView,
    jitable,
    load,
    round_up,
    store,
)
from minigpt.kernels.numba_backend.runtime.ir_builder import IRBuilder, Value, intrinsic
from minigpt.kernels.numba_backend.runtime.simd import FLOAT_VECTOR, VECTOR, emit_shuffle


class _BFloat16Type(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT16_VECTOR = ir.VectorType(_BFloat16Type(), 2 * LANES)


def _emit_dot_product(builder: IRBuilder, a: Value, b: Value, accumulator: Value) -> Value:
    pairs = (builder.llvm.bitcast(operand, BFLOAT16_VECTOR) for operand in (a, b))
    return builder.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_VECTOR, accumulator, *pairs)


@intrinsic(VECTOR(VECTOR, VECTOR, types.boolean))
def _convert_to_bf16(builder: IRBuilder, first: Value, second: Value, interleave: Value) -> Value:
    """Round two vectors into one, concatenated or interleaved."""
    joined = builder.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", BFLOAT16_VECTOR, second, first)
    lanes = [lane + side * LANES for lane in range(LANES) for side in (0, 1)]
    result = builder.llvm.select(interleave, emit_shuffle(builder, joined, joined, lanes), joined)
    return builder.llvm.bitcast(result, FLOAT_VECTOR)


@jitable
def _count_k_pairs(k: int) -> int:
    """Return the number of pairs after zero-padding k to whole vectors."""
    return round_up(k, 2 * LANES) // 2


@jitable
def _pack_pairs_row_major(source: RowMajorView, row_count: int, k: int, target: Float32Ptr) -> None:
    """[row_count, k] -> [row_count, pairs]."""
    for row in range(row_count):
        for p in range(0, k, 2 * LANES):
            pointer = source.pointer + (row * source.row_stride + p)
            first, second = load(pointer, k - p), load(pointer + LANES, k - p - LANES)
            pairs = _convert_to_bf16(first, second, False)
            store(target + (row * _count_k_pairs(k) + p // 2), pairs, LANES)


@jitable
def _pack_pairs_vnni(source: RowMajorView, k: int, n: int, target: Float32Ptr, width: int) -> None:
    """[k, n] -> panels [n / width, pairs, width]."""
    pair_count = _count_k_pairs(k)
    for p in range(0, 2 * pair_count, 2):
        even_count, odd_count = (n if p < k else 0), (n if p + 1 < k else 0)
        for panel_col in range(0, n, width):
            target_row = target + (panel_col * pair_count + p // 2 * width)
            for col in range(panel_col, min(panel_col + width, n), LANES):
                pointer = source.pointer + (p * source.row_stride + col)
                even = load(pointer, even_count - col)
                odd = load(pointer + source.row_stride, odd_count - col)
                store(target_row + (col - panel_col), _convert_to_bf16(even, odd, True), LANES)


def _make_gemm(run_microkernels: Callable[..., None], width: int, fmas_per_prefetch: int) -> Gemm:
    """`width` is the number of columns in a panel of B."""

    @jitable
    def pack_b(
        shape: GemmShape, b: StridedView, buffer: Float32Ptr, scratch: Float32Ptr
    ) -> PanelView:
        n, k, pair_count = shape.n, shape.k, _count_k_pairs(shape.k)
        if b.col_stride == 1:
            _pack_pairs_vnni(RowMajorView(b.pointer, b.row_stride), k, n, buffer, width)
        else:
            for col in range(0, n, width):
                columns = RowMajorView(b.pointer + col * b.col_stride, b.col_stride)
                col_count, panel = (
                    min(width, n - col),
                    RowMajorView(buffer + col * pair_count, width),
                )
                _pack_pairs_row_major(columns, col_count, k, scratch)
                pack_block_transposed(
                    RowMajorView(scratch, pair_count), col_count, pair_count, panel
                )
        return PanelView(buffer, width, pair_count * width)

    @jitable
    def multiply_block(
        shape: GemmShape, operands: GemmOperands, queue: Int64Ptr, scratch: Float32Ptr
    ) -> None:
        (m, n, k), (a, b, c, c_in) = shape, operands
        pair_count = _count_k_pairs(k)
        temporary = scratch + A_PANEL_ROWS * pair_count
        if a.col_stride == 1:
            _pack_pairs_row_major(RowMajorView(a.pointer, a.row_stride), m, k, scratch)
        else:
            _pack_pairs_vnni(RowMajorView(a.pointer, a.col_stride), k, m, temporary, A_PANEL_ROWS)
            source, target = (
                RowMajorView(temporary, A_PANEL_ROWS),
                RowMajorView(scratch, pair_count),
            )
            pack_block_transposed(source, pair_count, m, target)
        packed = GemmOperands(StridedView(scratch, pair_count, 1), b, c, c_in)
        run_microkernels(GemmShape(m, n, pair_count), packed, queue, temporary)

    return make_gemm_kernel(FLOAT_BLOCKING, pack_b, multiply_block, fmas_per_prefetch)


if amx.is_available():
    gemm = _make_gemm(amx.run_microkernels, amx.BLOCK_DIM, amx.FMAS_PER_PREFETCH)
else:
    _microkernel = make_microkernel("bfloat16_microkernel", multiply_add=_emit_dot_product)
    gemm = _make_gemm(make_macrokernel(_microkernel), NR, 2 * MR * NR * PREFETCH_INTERVAL)
