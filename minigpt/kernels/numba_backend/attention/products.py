"""The three products of a block of queries. Its scores are a matrix [key, QUERY_BLOCK_SIZE].

They are too small to repay the GEMM's loops, so each inlines a tile of its own. Right operands have
rows of `pad_head_dim` floats, so that no load needs a mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from minigpt.kernels.numba_backend.gemm.microkernel import MR, emit_fma, emit_store_tile
from minigpt.kernels.numba_backend.gemm.partition import GemmShape
from minigpt.kernels.numba_backend.gemm.prefetch import open_prefetch_queue
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    RowMajorView,
    StridedView,
    ceil_div,
    jitable,
    null,
    offset_rows,
    round_up,
)
from minigpt.kernels.numba_backend.runtime.ir_builder import IRBuilder, intrinsic
from minigpt.kernels.numba_backend.runtime.jit import get_numba_type, inlined
from minigpt.kernels.numba_backend.runtime.pointer import INT64_PTR
from minigpt.kernels.numba_backend.runtime.simd import ZEROS, emit_broadcast, emit_load

QUERY_BLOCK_SIZE = 2 * LANES
PREFETCH_SLOTS_PER_TILE = 4


class QueryBlock(NamedTuple):
    position: int  # of the first query
    query_count: int
    head_dim: int
    prefetch_queue: Int64Ptr


def _make_tile_product(vector_count: int) -> Callable[..., None]:
    """Return c = c_in + a @ b for up to MR rows, in tiles of `vector_count` vectors."""

    def multiply(
        builder: IRBuilder, shape: Any, a: Any, b: Any, c: Any, c_in: Any, queue: Any
    ) -> None:
        llvm, (m, n, k), width = builder.llvm, shape, vector_count * LANES
        # Rows past the edge repeat the last one, and are not stored.
        a_rows = [a.pointer + (m - 1).minimum(row) * a.row_stride for row in range(MR)]
        with (
            open_prefetch_queue(queue) as emit_prefetch_slots,
            builder.for_range((n + (width - 1)) // width) as index,
        ):
            emit_prefetch_slots(PREFETCH_SLOTS_PER_TILE)
            sums = [[builder.alloca(ZEROS) for _ in range(vector_count)] for _ in a_rows]
            with builder.for_range(k) as p:
                b_row = b.pointer + index * width + p * b.row_stride
                vectors = [emit_load(b_row + i * LANES) for i in range(vector_count)]
                for a_row, row_sums in zip(a_rows, sums, strict=True):
                    scalar = emit_broadcast(builder, (a_row + p * a.col_stride).load())
                    for vector, total in zip(vectors, row_sums, strict=True):
                        llvm.store(emit_fma(builder, scalar, vector, llvm.load(total)), total)
            tile = [list(map(llvm.load, row_sums)) for row_sums in sums]
            emit_store_tile(builder, tile, c, c_in, builder.as_int(0), index * width, m, n)

    views = map(get_numba_type, (GemmShape, StridedView, RowMajorView, RowMajorView, RowMajorView))
    return intrinsic(types.none(*views, INT64_PTR))(multiply)


_multiply_two_vectors, _multiply_three_vectors = _make_tile_product(2), _make_tile_product(3)


@jitable
def _get_tile_width(head_dim: int) -> int:
    return (3 if ceil_div(head_dim, LANES) % 3 == 0 else 2) * LANES


@jitable
def pad_head_dim(head_dim: int) -> int:
    return round_up(head_dim, _get_tile_width(head_dim))


@jitable
def count_prefetch_slots(product_count: int, seq_len: int) -> int:
    """Estimate the slots of one head, given the number of products that loop over all keys."""
    tile_count = ceil_div(seq_len, QUERY_BLOCK_SIZE) * ceil_div(seq_len, 2 * MR)
    return product_count * tile_count * PREFETCH_SLOTS_PER_TILE


@inlined
def _multiply(
    shape: GemmShape,
    a: StridedView,
    b: RowMajorView,
    c: RowMajorView,
    c_in: RowMajorView,
    queue: Int64Ptr,
) -> None:
    if _get_tile_width(shape.n) == 3 * LANES:
        _multiply_three_vectors(shape, a, b, c, c_in, queue)
    else:
        _multiply_two_vectors(shape, a, b, c, c_in, queue)


@jitable
def compute_scores(
    keys: RowMajorView, queries_transposed: Float32Ptr, block: QueryBlock, out: Float32Ptr
) -> None:
    """out [key, query] = keys [key, D] @ queries_transposed [D, query]."""
    key_count, b = (
        block.position + block.query_count,
        RowMajorView(queries_transposed, QUERY_BLOCK_SIZE),
    )
    for key in range(0, key_count, MR):
        shape = GemmShape(min(MR, key_count - key), QUERY_BLOCK_SIZE, block.head_dim)
        a = StridedView(keys.pointer + key * keys.row_stride, keys.row_stride, 1)
        c = RowMajorView(out + key * QUERY_BLOCK_SIZE, QUERY_BLOCK_SIZE)
        _multiply_two_vectors(shape, a, b, c, RowMajorView(null(), 0), block.prefetch_queue)


@jitable
def sum_over_keys(
    weights: Float32Ptr, rows: RowMajorView, block: QueryBlock, out: RowMajorView
) -> None:
    """out [query, D] = the sum over the visible keys of weights [key, query] * rows [key, D]."""
    position, query_count, head_dim, _ = block
    for query in range(0, query_count, MR):
        m, a = min(MR, query_count - query), StridedView(weights + query, 1, QUERY_BLOCK_SIZE)
        shape, c = GemmShape(m, head_dim, position + query + m), offset_rows(out, query, 0)
        _multiply(shape, a, rows, c, RowMajorView(null(), 0), block.prefetch_queue)


@jitable
def add_over_queries(
    weights: Float32Ptr, rows: RowMajorView, block: QueryBlock, out: RowMajorView
) -> None:
    """out [key, D] += the sum over the queries of weights [key, query] * rows [query, D]."""
    position, query_count, _, _ = block
    key_count = position + query_count
    for key in range(0, key_count, MR):
        skipped = max(key - position, 0)  # queries that see none of these keys
        a = StridedView(weights + (key * QUERY_BLOCK_SIZE + skipped), QUERY_BLOCK_SIZE, 1)
        b = RowMajorView(rows.pointer + skipped * rows.row_stride, rows.row_stride)
        c = RowMajorView(out.pointer + key * out.row_stride, out.row_stride)
        _multiply(
            GemmShape(min(MR, key_count - key), out.row_stride, query_count - skipped),
            a,
            b,
            c,
            c,
            block.prefetch_queue,
        )
