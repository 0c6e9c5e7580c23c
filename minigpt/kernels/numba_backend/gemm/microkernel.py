"""The microkernel: an MR x NR tile of C held in registers (Goto and van de Geijn, 2008).

For each k it loads a few vectors from a row of B and one scalar from each of MR rows of A, and
multiplies every pair. With AVX-512 that is 11 loads for 24 fused multiply-adds. This module emits
those instructions, and its Python loops unroll them.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from minigpt.kernels.allocator import CACHE_LINE
from minigpt.kernels.numba_backend.gemm.partition import GemmShape
from minigpt.kernels.numba_backend.gemm.prefetch import open_prefetch_queue
from minigpt.kernels.numba_backend.runtime import Float32Ptr, RowMajorView, StridedView
from minigpt.kernels.numba_backend.runtime.cpu_features import HAS_FLOAT16, LANES, REGISTER_COUNT
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    INT32,
    INT64,
    IRBuilder,
    IRInt,
    Value,
    intrinsic,
)
from minigpt.kernels.numba_backend.runtime.jit import get_numba_type
from minigpt.kernels.numba_backend.runtime.pointer import (
    FLOAT32_PTR,
    INT64_PTR,
    IRPointer,
    PointerType,
)
from minigpt.kernels.numba_backend.runtime.simd import (
    FLOAT_VECTOR,
    INT_VECTOR,
    TYPE_SUFFIX,
    ZEROS,
    emit_broadcast,
    emit_load,
    emit_prefetch,
    emit_store,
)
from minigpt.kernels.quantization import PANEL_WIDTH

# The tile takes three quarters of the registers, and the rest hold operands.
# Attention masks whole vectors of queries, so MR must not exceed LANES.
MR = min(REGISTER_COUNT // 4, LANES)
NR = 3 * REGISTER_COUNT // 4 // MR * LANES
PREFETCH_INTERVAL = 32 // MR  # iterations of k for each prefetch slot

type MultiplyAdd = Callable[[IRBuilder, Value, Value, Value], Value]


class PanelView(NamedTuple):
    """B as panels of NR columns. The pointer may also be to float16."""

    pointer: Float32Ptr
    k_stride: int
    panel_stride: int


def emit_fma(builder: IRBuilder, a: Value, b: Value, accumulator: Value) -> Value:
    return builder.call(f"llvm.fmuladd.{TYPE_SUFFIX}", FLOAT_VECTOR, a, b, accumulator)


def make_microkernel(
    name: str,
    b_pointer_type: PointerType = FLOAT32_PTR,
    streaming: bool = False,
    multiply_add: MultiplyAdd = emit_fma,
) -> Callable[..., None]:
    """Return the intrinsic `(shape, a, b, c, c_in, prefetch)`, which computes c = c_in + a @ b.

    It takes up to MR rows and any number of columns. `c_in` may be null, a bias (with row stride
    0), or `c` itself. `prefetch` is a prefetch queue.

    A `streaming` microkernel expects few rows, and b in main memory. It has a tile for each height,
    and its `prefetch` is a `PanelView` that it prefetches in step with b.
    """
    b_type = types.BaseTuple.from_types([b_pointer_type, types.int64, types.int64], PanelView)
    shape_type, a_type, c_type = map(get_numba_type, (GemmShape, StridedView, RowMajorView))
    argument_types = [
        shape_type,
        a_type,
        b_type,
        c_type,
        c_type,
        b_type if streaming else INT64_PTR,
    ]

    def microkernel(builder: IRBuilder, shape: Any, *operands: Any) -> None:
        def emit_tiles(height: int) -> None:
            emitter = _MicrokernelEmitter(builder, multiply_add, height, *shape, *operands)
            emitter.emit_tiles() if b_pointer_type == FLOAT32_PTR else emitter.emit_padded_tiles()

        emit_for_each_height(builder, shape.m, emit_tiles) if streaming else emit_tiles(MR)

    microkernel.__qualname__ = name
    return intrinsic(types.none(*argument_types), outline_name=name)(microkernel)


def emit_for_each_height(builder: IRBuilder, m: IRInt, emit: Callable[[int], None]) -> None:
    """Emit a few tile heights up to MR, and run the smallest that covers `m` rows."""
    for lower, height in pairwise(sorted({0, 1, 2, 4, MR})):
        with builder.if_then(builder.llvm.and_(m > lower, m < height + 1)):
            emit(height)


@dataclass
class _MicrokernelEmitter:
    """The fields of its views are `IRPointer` and `IRInt`."""

    builder: IRBuilder
    multiply_add: MultiplyAdd
    height: int
    m: IRInt
    n: IRInt
    k: IRInt
    a: Any  # StridedView
    b: Any  # PanelView
    c: Any  # RowMajorView
    c_in: Any  # RowMajorView
    prefetch: Any  # a queue or a PanelView

    def emit_tiles(self) -> None:
        """Emit full tiles, then narrower ones for the remaining columns."""
        builder = self.builder
        panel_count = self.n // NR
        with builder.for_range(panel_count) as panel:
            self.emit_tile(panel, builder.as_int(0), [None] * (NR // LANES))
        remainder, offset = self.n - panel_count * NR, builder.as_int(0)
        # One tile for each set bit in the number of remaining vectors.
        for bit in reversed(range((NR // LANES).bit_length())):
            vector_count = 1 << bit
            last_vector = offset + (vector_count - 1) * LANES
            with builder.if_then(remainder > last_vector):
                lane_counts = [*[None] * (vector_count - 1), remainder - last_vector]
                self.emit_tile(panel_count, offset, lane_counts)
            offset = (remainder + LANES - 1) // LANES // vector_count * vector_count * LANES

    def emit_padded_tiles(self) -> None:
        """Cover one padded panel. A single row leaves enough registers to do it in one tile."""
        width = PANEL_WIDTH if self.height == 1 else NR
        with self.builder.for_range((self.n + width - 1) // width) as index:
            remainder = self.n - index * width
            lane_counts: list[IRInt | None] = [remainder - i for i in range(0, width, LANES)]
            self.emit_tile(index, self.builder.as_int(0), lane_counts)

    def emit_tile(self, panel: IRInt, offset: IRInt, lane_counts: list[IRInt | None]) -> None:
        """`lane_counts` has the number of valid columns in each vector, or None for all."""
        builder, llvm, a, b = self.builder, self.builder.llvm, self.a, self.b
        # Rows past the edge repeat the last one, and are not stored.
        a_rows = [
            a.pointer + (self.m - 1).minimum(row) * a.row_stride for row in range(self.height)
        ]
        b_offset = panel * b.panel_stride + offset
        accumulators = [[builder.alloca(ZEROS) for _ in lane_counts] for _ in a_rows]
        offsets = builder.alloca(INT64(0)), builder.alloca(b_offset.value)  # at the present k

        def emit_step() -> None:
            a_offset, b_offset = (IRInt(builder, llvm.load(offset)) for offset in offsets)
            b_row = b.pointer + b_offset
            vectors = [_load_b(b_row + i * LANES, n) for i, n in enumerate(lane_counts)]
            for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
                scalar = emit_broadcast(builder, (a_row + a_offset).load())
                for vector, accumulator in zip(vectors, row_accumulators, strict=True):
                    updated = self.multiply_add(builder, scalar, vector, llvm.load(accumulator))
                    llvm.store(updated, accumulator)
            llvm.store((a_offset + a.col_stride).hide_value(), offsets[0])
            llvm.store((b_offset + b.k_stride).hide_value(), offsets[1])

        if isinstance(self.prefetch, IRPointer):
            group_count = self.k // PREFETCH_INTERVAL
            with open_prefetch_queue(self.prefetch) as emit_slots, builder.for_range(group_count):
                emit_slots(1)
                for _ in range(PREFETCH_INTERVAL):
                    emit_step()
            with builder.for_range(self.k - group_count * PREFETCH_INTERVAL):
                emit_step()
        else:
            with builder.for_range(self.k) as k:
                self.emit_stream_prefetch(panel, k, len(lane_counts) * LANES)
                emit_step()
        tile = [list(map(llvm.load, row_accumulators)) for row_accumulators in accumulators]
        col = panel * NR + offset
        _emit_epilogue(
            builder, tile, self.c, self.c_in, builder.as_int(0), col, self.m, lane_counts
        )

    def emit_stream_prefetch(self, panel: IRInt, k: IRInt, width: int) -> None:
        pointer, k_stride, panel_stride = self.prefetch
        for offset in range(0, width, CACHE_LINE // pointer.itemsize):
            emit_prefetch(pointer + (panel * panel_stride + k * k_stride + offset))


def emit_store_tile(
    builder: IRBuilder,
    tile: list[list[Value]],
    c: Any,
    c_in: Any,
    row: IRInt,
    col: IRInt,
    m: IRInt,
    n: IRInt,
) -> None:
    """Store tile + c_in at (row, col) of c [m, n]. Only a tile at an edge pays for the masks."""
    offsets = range(0, len(tile[0]) * LANES, LANES)
    is_inside = builder.llvm.and_(row + (len(tile) - 1) < m, col + (offsets.stop - 1) < n)
    with builder.llvm.if_else(is_inside, likely=True) as (inside, at_edge):
        with inside:
            _emit_epilogue(builder, tile, c, c_in, row, col, None, [None for _ in offsets])
        with at_edge:
            _emit_epilogue(builder, tile, c, c_in, row, col, m, [n - col - i for i in offsets])


def _emit_epilogue(
    builder: IRBuilder,
    tile: list[list[Value]],
    c: Any,
    c_in: Any,
    first_row: IRInt,
    col: IRInt,
    m: IRInt | None,
    lane_counts: list[IRInt | None],
) -> None:
    """Add c_in unless it is null, and store the rows before `m`, or all rows for None."""

    def emit_stores(has_addend: bool) -> None:
        for index, vectors in enumerate(tile):
            row = first_row + index
            with nullcontext() if m is None else builder.if_then(row < m):
                for i, (vector, count) in enumerate(zip(vectors, lane_counts, strict=True)):
                    if has_addend:
                        addend = c_in.pointer + (c_in.row_stride * row + col) + i * LANES
                        vector = builder.llvm.fadd(
                            vector, emit_load(addend, count), flags=["contract"]
                        )
                    emit_store(c.pointer + (c.row_stride * row + col) + i * LANES, vector, count)

    with builder.llvm.if_else(c_in.pointer.is_not_null()) as (with_addend, without_addend):
        with with_addend:
            emit_stores(True)
        with without_addend:
            emit_stores(False)


def _load_b(pointer: IRPointer, count: IRInt | None) -> Value:
    """A float16 matrix is padded, so only float32 needs `count`."""
    is_float32 = pointer.pointer_type == FLOAT32_PTR
    return emit_load(pointer, count) if is_float32 else emit_load_float16(pointer)


def emit_load_float16(pointer: IRPointer) -> Value:
    builder, llvm = pointer.builder, pointer.builder.llvm
    if HAS_FLOAT16:
        halves = llvm.bitcast(emit_load(pointer), ir.VectorType(ir.HalfType(), LANES))
        return llvm.fpext(halves, FLOAT_VECTOR)
    # Shift the sign, exponent and mantissa into position, then correct the exponent bias.
    bits = llvm.shl(llvm.sext(emit_load(pointer), INT_VECTOR), INT_VECTOR([13] * LANES))
    bits = llvm.and_(bits, emit_broadcast(builder, INT32(0x8FFFE000)))
    return llvm.fmul(llvm.bitcast(bits, FLOAT_VECTOR), FLOAT_VECTOR([2.0**112] * LANES))


gemm_microkernel = make_microkernel("gemm_microkernel")
