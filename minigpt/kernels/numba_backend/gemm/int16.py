"""The int16 GEMM. `kernels/rounding.py` defines how it rounds its operands.

One instruction multiplies pairs of int16 and adds each pair's products, which is twice the work of
a float32 FMA. Without VNNI a second instruction must accumulate, and the multipliers are the
bottleneck. Winograd's inner product (1968) then replaces half of the products by additions:

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

That is exact in integers, and the last two terms are summed once for each row and column.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from numba import types

from minigpt.kernels.numba_backend.gemm.int16_packing import (
    count_pairs,
    quantize_columns,
    quantize_rows,
)
from minigpt.kernels.numba_backend.gemm.macrokernel import GemmOperands, make_gemm_kernel
from minigpt.kernels.numba_backend.gemm.microkernel import MR, PanelView, emit_store_tile
from minigpt.kernels.numba_backend.gemm.packing import pack_block_transposed
from minigpt.kernels.numba_backend.gemm.partition import A_PANEL_ROWS, Blocking, GemmShape
from minigpt.kernels.numba_backend.gemm.prefetch import open_prefetch_queue
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    RowMajorView,
    StridedView,
    jitable,
)
from minigpt.kernels.numba_backend.runtime.cpu_features import HAS_VNNI
from minigpt.kernels.numba_backend.runtime.ir_builder import IRBuilder, IRInt, Value, intrinsic
from minigpt.kernels.numba_backend.runtime.jit import get_numba_type
from minigpt.kernels.numba_backend.runtime.pointer import INT64_PTR, IRPointer
from minigpt.kernels.numba_backend.runtime.simd import (
    FLOAT_VECTOR,
    INT_VECTOR,
    emit_broadcast,
    emit_load,
)
from minigpt.kernels.numba_backend.runtime.simd_int import (
    INT16_VECTOR,
    emit_pair_products,
)
from minigpt.kernels.rounding import INT16_MAX_BLOCK_SIZE

USE_WINOGRAD = not HAS_VNNI
VECTOR_COUNT = 2 if USE_WINOGRAD else 3  # in a row of the tile; Winograd's operands need registers
PAIRS_PER_STEP = 2 if USE_WINOGRAD else 1
PANEL_WIDTH = VECTOR_COUNT * LANES
A_ROW_STRIDE = INT16_MAX_BLOCK_SIZE // 2 + LANES
A_GROUP_STRIDE = LANES * A_ROW_STRIDE  # packed A is groups of LANES rows, each contiguous
TILE_INDICES = list(product(range(MR), range(VECTOR_COUNT)))

BLOCKING = Blocking(INT16_MAX_BLOCK_SIZE, 384 * 384, has_fixed_k_blocks=True)


def _make_microkernels(name: str, row_stride: int, k_stride: int) -> Callable[..., None]:
    """Return the loop over a block's tiles. A's strides are constants, which saves instructions."""

    def emit_tiles(builder: IRBuilder, shape: Any, operands: Any, queue: IRPointer) -> None:
        (m, n, pair_count), (a, b, c, c_in) = shape, operands
        with (
            open_prefetch_queue(queue) as emit_prefetch_slots,
            builder.for_range((n + (PANEL_WIDTH - 1)) // PANEL_WIDTH) as panel,
            builder.for_range((m + (MR - 1)) // MR) as row_tile,
        ):
            row, col = row_tile * MR, panel * PANEL_WIDTH
            group = row // LANES
            offset = group * A_GROUP_STRIDE + (row - group * LANES) * row_stride
            a_tile = StridedView(a.pointer + offset, row_stride, k_stride)
            b_panel = b.pointer + panel * b.panel_stride
            tile = _emit_tile(builder, a_tile, b_panel, pair_count, emit_prefetch_slots)
            emit_store_tile(builder, tile, c, c_in, row, col, m, n)

    emit_tiles.__qualname__ = name
    signature = types.none(get_numba_type(GemmShape), get_numba_type(GemmOperands), INT64_PTR)
    return intrinsic(signature, outline_name=name)(emit_tiles)


def _emit_tile(
    builder: IRBuilder,
    a: StridedView,
    b: IRPointer,
    pair_count: IRInt,
    emit_prefetch_slots: Callable[[int], None],
) -> list[list[Value]]:
    """Return the float32 product of MR rows of A and one panel of B."""
    llvm = builder.llvm

    def load_a(row: int, p: IRInt, vector_type: Any = INT16_VECTOR) -> Value:
        scalar = (a.pointer + p * a.col_stride + row * a.row_stride).load()
        return llvm.bitcast(emit_broadcast(builder, scalar), vector_type)

    def load_b(vector: int, p: IRInt, vector_type: Any = INT16_VECTOR) -> Value:
        return llvm.bitcast(emit_load(b + p * PANEL_WIDTH + vector * LANES), vector_type)

    sums = {index: builder.alloca(INT_VECTOR(None)) for index in TILE_INDICES}
    if USE_WINOGRAD:
        for i, j in TILE_INDICES:
            negated = llvm.neg(load_b(j, pair_count + 1, INT_VECTOR))
            llvm.store(llvm.sub(negated, load_a(i, pair_count + 1, INT_VECTOR)), sums[i, j])
    with builder.for_range(pair_count // LANES) as group:
        emit_prefetch_slots(1)
        for offset in range(0, LANES, PAIRS_PER_STEP):
            indices = [group * LANES + (offset + i) for i in range(PAIRS_PER_STEP)]
            b_vectors = [[load_b(j, p) for p in indices] for j in range(VECTOR_COUNT)]
            for i in range(MR):
                a_pairs = [load_a(i, p) for p in indices]
                for j, b_pairs in enumerate(b_vectors):
                    factors = a_pairs + b_pairs
                    if USE_WINOGRAD:
                        factors = list(map(llvm.add, a_pairs, reversed(b_pairs), strict=True))
                    llvm.store(
                        emit_pair_products(builder, llvm.load(sums[i, j]), *factors), sums[i, j]
                    )

    def scale_sum(i: int, j: int) -> Value:
        total = llvm.sitofp(llvm.load(sums[i, j]), FLOAT_VECTOR)
        total = llvm.fmul(total, load_a(i, pair_count, FLOAT_VECTOR))
        return llvm.fmul(total, load_b(j, pair_count, FLOAT_VECTOR), flags=["contract"])

    return [[scale_sum(i, j) for j in range(VECTOR_COUNT)] for i in range(MR)]


_multiply_row_major = _make_microkernels("int16_row_major", A_ROW_STRIDE, 1)
_multiply_col_major = _make_microkernels("int16_col_major", 1, LANES)


@jitable
def _pack_b(shape: GemmShape, b: StridedView, buffer: Float32Ptr, scratch: Float32Ptr) -> PanelView:
    n, k, column_length = shape.n, shape.k, count_pairs(shape.k) + LANES
    panels = PanelView(buffer, PANEL_WIDTH, column_length * PANEL_WIDTH)
    if b.col_stride == 1:
        quantize_columns(RowMajorView(b.pointer, b.row_stride), k, n, panels, scratch)
        return panels
    transposed = RowMajorView(scratch, A_ROW_STRIDE)
    for col in range(0, n, PANEL_WIDTH):
        columns = RowMajorView(b.pointer + col * b.col_stride, b.col_stride)
        col_count = min(PANEL_WIDTH, n - col)
        quantize_rows(columns, col_count, k, transposed)
        panel = RowMajorView(buffer + col * column_length, PANEL_WIDTH)
        pack_block_transposed(transposed, col_count, column_length, panel)
    return panels


@jitable
def _multiply_block(
    shape: GemmShape, operands: GemmOperands, queue: Int64Ptr, scratch: Float32Ptr
) -> None:
    (m, n, k), (a, b, c, c_in) = shape, operands
    packed_shape, packed_a = GemmShape(m, n, count_pairs(k)), scratch + A_PANEL_ROWS
    packed = GemmOperands(StridedView(packed_a, 0, 0), b, c, c_in)
    if a.col_stride == 1:
        source = RowMajorView(a.pointer, a.row_stride)
        quantize_rows(source, m, k, RowMajorView(packed_a, A_ROW_STRIDE))
        _multiply_row_major(packed_shape, packed, queue)
    else:
        source = RowMajorView(a.pointer, a.col_stride)
        quantize_columns(source, k, m, PanelView(packed_a, LANES, A_GROUP_STRIDE), scratch)
        _multiply_col_major(packed_shape, packed, queue)


gemm = make_gemm_kernel(BLOCKING, _pack_b, _multiply_block, MR * PANEL_WIDTH * 2 * LANES)
