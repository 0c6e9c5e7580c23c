"""Products with a `QuantizedMatrix`. It is already packed, so they serve any number of rows.

float16 weights are widened in registers. int8 weights multiply activations rounded to int16, in
integers, and each group's sum is then scaled in float32.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from minigpt.kernels.allocator import CACHE_LINE
from minigpt.kernels.numba_backend.gemm.int16_packing import compute_scales, find_magnitude
from minigpt.kernels.numba_backend.gemm.microkernel import (
    MR,
    NR,
    PanelView,
    emit_fma,
    emit_for_each_height,
    emit_load_float16,
    emit_store_tile,
    make_microkernel,
)
from minigpt.kernels.numba_backend.gemm.partition import GemmShape
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float16Ptr,
    Float32Ptr,
    Int8Ptr,
    ParallelKernel,
    RowMajorView,
    StridedView,
    ceil_div,
    jitable,
    load,
    offset_rows,
    parallel_for,
    round_up,
    store,
)
from minigpt.kernels.numba_backend.runtime.cpu_features import IS_ARM64, REGISTER_COUNT
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    INT8,
    IRBuilder,
    IRInt,
    Value,
    intrinsic,
)
from minigpt.kernels.numba_backend.runtime.jit import get_numba_type
from minigpt.kernels.numba_backend.runtime.pointer import (
    FLOAT16_PTR,
    FLOAT32_PTR,
    INT8_PTR,
    IRPointer,
)
from minigpt.kernels.numba_backend.runtime.simd import (
    FLOAT_VECTOR,
    emit_broadcast,
    emit_load,
    emit_prefetch,
    emit_store,
)
from minigpt.kernels.numba_backend.runtime.simd_int import (
    INT16_VECTOR,
    ZERO_SUMS,
    emit_finish_sums,
    emit_pair_products,
    round_and_concatenate,
)
from minigpt.kernels.quantization import ACTIVATION_LIMIT, GROUP_SIZE, PANEL_WIDTH

MC = 64  # rows of A that stay in cache while the panels stream past
MIN_TASK_WEIGHTS = 1 << 15
PREFETCH_DISTANCE_BYTES = 4096
TILE_WIDTH = LANES * (3 if REGISTER_COUNT == 32 else 2)  # a product may need a register of its own
SINGLE_ROW_TILE_WIDTH = PANEL_WIDTH // 2 if IS_ARM64 else PANEL_WIDTH
GROUP_BYTES = GROUP_SIZE * PANEL_WIDTH

_VIEW = get_numba_type(RowMajorView)
_multiply_float16 = make_microkernel("stream_float16", FLOAT16_PTR, streaming=True)


@ParallelKernel
def gemm_float16(
    thread_id: int,
    a: Float32Ptr,
    b: Float16Ptr,
    bias: Float32Ptr,
    out: Float32Ptr,
    shape: GemmShape,
) -> None:
    m, n, k = shape
    for task in parallel_for(thread_id, _count_tasks(shape)):
        first_row, columns = _get_task_bounds(task, shape)
        for col in columns:
            panel, c_in = (
                b + col * round_up(k, GROUP_SIZE),
                offset_rows(RowMajorView(bias, 0), 0, col),
            )
            lookahead = PanelView(panel + PREFETCH_DISTANCE_BYTES // 2, PANEL_WIDTH, 0)
            for row in range(first_row, min(first_row + MC, m), MR):
                tile = GemmShape(min(m - row, MR), min(n - col, PANEL_WIDTH), k)
                a_rows, c = StridedView(a + row * k, k, 1), RowMajorView(out + (row * n + col), n)
                _multiply_float16(
                    tile, a_rows, PanelView(panel, PANEL_WIDTH, NR), c, c_in, lookahead
                )


@ParallelKernel
def gemm_int8(
    thread_id: int,
    a: Float32Ptr,
    b: Int8Ptr,
    scales: Float16Ptr,
    bias: Float32Ptr,
    out: Float32Ptr,
    shape: GemmShape,
    workspaces: RowMajorView,
) -> None:
    m, n, k = shape
    padded_k, packed_row = round_up(k, GROUP_SIZE), -1
    packed = RowMajorView(offset_rows(workspaces, thread_id, 0).pointer, get_packed_row_size(k))
    for task in parallel_for(thread_id, _count_tasks(shape)):
        first_row, columns = _get_task_bounds(task, shape)
        row_count = min(MC, m - first_row)
        if packed_row != first_row:
            packed_row = first_row
            for row in range(row_count):
                _quantize_row(a + (first_row + row) * k, k, offset_rows(packed, row, 0).pointer)
        for col in columns:
            panel, panel_scales = b + col * padded_k, scales + col * padded_k // GROUP_SIZE
            c_in = offset_rows(RowMajorView(bias, 0), 0, col)
            for row in range(0, row_count, MR):
                tile = GemmShape(min(row_count - row, MR), min(n - col, PANEL_WIDTH), padded_k)
                c = RowMajorView(out + ((first_row + row) * n + col), n)
                _multiply_int8(tile, offset_rows(packed, row, 0), panel, panel_scales, c, c_in)


@jitable
def _count_panels_per_task(shape: GemmShape) -> int:
    return MIN_TASK_WEIGHTS // (shape.k * PANEL_WIDTH) + 1


@jitable
def _count_tasks(shape: GemmShape) -> int:
    return ceil_div(shape.m, MC) * ceil_div(shape.n, _count_panels_per_task(shape) * PANEL_WIDTH)


@jitable
def _get_task_bounds(task: int, shape: GemmShape) -> tuple[int, range]:
    """Return the first row, and the first column of each panel."""
    width = _count_panels_per_task(shape) * PANEL_WIDTH
    row_block, col_block = divmod(task, ceil_div(shape.n, width))
    return row_block * MC, range(
        col_block * width, min((col_block + 1) * width, shape.n), PANEL_WIDTH
    )


@jitable
def get_packed_row_size(k: int) -> int:
    """In floats: k as int16, padded to whole groups, then the scale."""
    return round_up(k, GROUP_SIZE) // 2 + 16


@jitable
def _quantize_row(x: Float32Ptr, k: int, out: Float32Ptr) -> None:
    scale, inv_scale = compute_scales(find_magnitude(x, k), ACTIVATION_LIMIT)
    for p in range(0, round_up(k, GROUP_SIZE), 2 * LANES):
        first, second = load(x + p, k - p), load(x + (p + LANES), k - p - LANES)
        store(out + (p >> 1), round_and_concatenate(first * inv_scale, second * inv_scale), LANES)
    store(out + round_up(k, GROUP_SIZE) // 2, scale, LANES)


@intrinsic(
    types.none(get_numba_type(GemmShape), _VIEW, INT8_PTR, FLOAT16_PTR, _VIEW, _VIEW),
    outline_name="stream_int8",
)
def _multiply_int8(
    builder: IRBuilder, shape: Any, a: Any, b: IRPointer, scales: IRPointer, c: Any, c_in: Any
) -> None:
    """c = c_in + a @ b, for up to MR rows and one panel."""
    llvm, (m, n, k), zero = builder.llvm, shape, builder.as_int(0)

    def emit_tile(height: int) -> None:
        # Rows past the edge repeat the last one, and are not stored.
        a_rows = [a.pointer + (m - 1).minimum(row) * a.row_stride for row in range(height)]
        buffer = builder.alloca(ir.ArrayType(ir.FloatType(), height * PANEL_WIDTH)(None))
        totals = IRPointer.from_address(builder, FLOAT32_PTR, buffer)  # [height, PANEL_WIDTH]
        width = SINGLE_ROW_TILE_WIDTH if height == 1 else TILE_WIDTH
        with (
            builder.for_range(k // GROUP_SIZE) as group,
            builder.for_range(builder.as_int(PANEL_WIDTH // width)) as index,
        ):
            col, weights = index * width, b + group * GROUP_BYTES
            a_groups = [row + group * (GROUP_SIZE // 2) for row in a_rows]
            sums = _emit_group_sums(builder, a_groups, weights, col, width)
            for offset in range(0, width, LANES):
                scale_pointer = scales + (group * PANEL_WIDTH + col) + offset
                if offset % (CACHE_LINE // 2) == 0:
                    emit_prefetch(scale_pointer + 4 * PANEL_WIDTH)
                scale = emit_load_float16(scale_pointer)
                for row in range(height):
                    total = totals + col + (row * PANEL_WIDTH + offset)
                    value = llvm.sitofp(sums[row, offset], FLOAT_VECTOR)
                    emit_store(total, emit_fma(builder, value, scale, emit_load(total)))
        tile = []
        for row, a_row in enumerate(a_rows):
            scale = emit_broadcast(builder, (a_row + k // 2).load())
            offsets = range(row * PANEL_WIDTH, (row + 1) * PANEL_WIDTH, LANES)
            tile.append([llvm.fmul(emit_load(totals + offset), scale) for offset in offsets])
        emit_store_tile(builder, tile, c, c_in, zero, zero, m, n)

    emit_for_each_height(builder, m, emit_tile)


def _emit_group_sums(
    builder: IRBuilder, a_rows: list[IRPointer], group: IRPointer, col: IRInt, width: int
) -> dict[tuple[int, int], Value]:
    """Return one group's int32 sums for `width` columns, by row and by offset from `col`."""
    llvm, offsets = builder.llvm, range(0, width, LANES)
    sums = {key: builder.alloca(ZERO_SUMS) for key in product(range(len(a_rows)), offsets)}
    lookahead = group + col * GROUP_SIZE + PREFETCH_DISTANCE_BYTES
    for p in range(GROUP_SIZE // 2):
        for line in range(
            ceil_div(2 * width * p, CACHE_LINE), ceil_div(2 * width * (p + 1), CACHE_LINE)
        ):
            emit_prefetch(lookahead + line * CACHE_LINE)
        weights = [_load_pairs(group + col * 2 + 2 * (p * PANEL_WIDTH + i)) for i in offsets]
        for row, a_row in enumerate(a_rows):
            pair = emit_broadcast(builder, (a_row + p).load())
            for offset, vector in zip(offsets, weights, strict=True):
                total = emit_pair_products(builder, llvm.load(sums[row, offset]), pair, vector)
                llvm.store(total, sums[row, offset])
    return {key: emit_finish_sums(builder, llvm.load(total)) for key, total in sums.items()}


def _load_pairs(pointer: IRPointer) -> Value:
    llvm, vector_type = pointer.builder.llvm, ir.VectorType(INT8, 2 * LANES)
    return llvm.sext(
        llvm.load(pointer.cast_for_access(vector_type, 2 * LANES), align=1), INT16_VECTOR
    )
