"""Copying a block into the layout that the microkernel reads.

The target is workspace, with capacity to round both dimensions up to LANES.
"""

from collections.abc import Sequence
from itertools import batched, product

from numba import types

from minigpt.kernels.numba_backend.runtime import (
    LANES,
    RowMajorView,
    jitable,
    load,
    offset_rows,
    store,
)
from minigpt.kernels.numba_backend.runtime.ir_builder import IRBuilder, IRInt, Value, intrinsic
from minigpt.kernels.numba_backend.runtime.jit import get_numba_type
from minigpt.kernels.numba_backend.runtime.simd import emit_load, emit_shuffle, emit_store

_VIEW = get_numba_type(RowMajorView)


@jitable
def pack_block(source: RowMajorView, row_count: int, col_count: int, target: RowMajorView) -> None:
    for row in range(row_count):
        for col in range(0, col_count, LANES):
            vector = load(source.pointer + (row * source.row_stride + col), col_count - col)
            store(target.pointer + (row * target.row_stride + col), vector, LANES)


@jitable
def pack_block_transposed(
    source: RowMajorView, row_count: int, col_count: int, target: RowMajorView
) -> None:
    """Transpose source [row_count, col_count] into target [col_count, row_count]."""
    for row in range(0, row_count, LANES):
        for col in range(0, col_count, LANES):
            source_tile, target_tile = offset_rows(source, row, col), offset_rows(target, col, row)
            _transpose_tile(source_tile, row_count - row, col_count - col, target_tile)


@intrinsic(types.none(_VIEW, types.int64, types.int64, _VIEW))
def _transpose_tile(
    builder: IRBuilder,
    source: RowMajorView,
    row_count: IRInt,
    col_count: IRInt,
    target: RowMajorView,
) -> None:
    """Transpose LANES x LANES. Missing rows repeat the last."""

    def emit_tile(offsets: Sequence[IRInt | int], count: IRInt | None) -> None:
        vectors = [emit_load(source.pointer + offset, count) for offset in offsets]
        # First each 4 x 4 block, since shuffles within 128 bits are the cheapest, then the blocks.
        quads = [
            _emit_transpose(builder, list(rows), 1) for rows in batched(vectors, 4, strict=True)
        ]
        for i, blocks in enumerate(zip(*quads, strict=True)):
            for j, vector in enumerate(_emit_transpose(builder, list(blocks), 4)):
                emit_store(target.pointer + target.row_stride * (4 * j + i), vector)

    is_full = builder.llvm.and_(row_count > LANES - 1, col_count > LANES - 1)
    with builder.llvm.if_else(is_full, likely=True) as (full, partial):
        with full:
            emit_tile([source.row_stride * row for row in range(LANES)], None)
        with partial:
            emit_tile(
                [(row_count - 1).minimum(i) * source.row_stride for i in range(LANES)], col_count
            )


def _emit_transpose(builder: IRBuilder, vectors: list[Value], unit: int) -> list[Value]:
    """Transpose each square of len(vectors) elements of `unit` lanes, by perfect shuffles."""
    half = len(vectors) // 2
    masks = [
        [
            side * LANES + start + (first + element) * unit + lane
            for start in range(0, LANES, len(vectors) * unit)
            for element, side, lane in product(range(half), (0, 1), range(unit))
        ]
        for first in (0, half)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [emit_shuffle(builder, *pair, mask) for pair in pairs for mask in masks]
    return vectors
