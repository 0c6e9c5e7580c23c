"""Products with few rows, as in decoding. Their time is that of reading B once from memory."""

import numpy as np

from minigpt.kernels.numba_backend.gemm.microkernel import MR, NR, PanelView, make_microkernel
from minigpt.kernels.numba_backend.gemm.partition import GemmShape
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    ParallelKernel,
    RowMajorView,
    StridedView,
    ceil_div,
    load,
    null,
    parallel_for,
    prefetch,
    reduce_sum,
    splat,
)

MAX_GEMV_ROWS = 16
MIN_PARALLEL_ELEMENTS = 3 << 15  # of B
K_UNROLL = 8  # rows of B that are read together
STREAM_COUNT = 4  # the same for a single row of A
PREFETCH_DISTANCE_FLOATS = 320  # in each of those streams
PREFETCH_COUNT = ceil_div(4 * LANES, 16)  # the cache lines in four vectors

_stream_float32 = make_microkernel("stream_float32", streaming=True)


@ParallelKernel
def gemv_row_major(
    thread_id: int,
    a: Float32Ptr,
    b: Float32Ptr,
    bias: Float32Ptr,
    partials: Float32Ptr,
    shape: GemmShape,
    k_splits: int,
) -> None:
    """Each task takes a range of B's rows, so that it reads sequentially."""
    m, n, k = shape
    pass_count = ceil_div(m, MR)
    for k_split in parallel_for(thread_id, k_splits):
        k_start, k_end = k * k_split // k_splits, k * (k_split + 1) // k_splits
        if m == 1:  # a few long streams, far apart, get the most memory bandwidth
            k_stride = ceil_div(k_end - k_start, STREAM_COUNT)
            starts = range(k_start, k_start + k_stride)
            lookahead = PanelView(b + PREFETCH_DISTANCE_FLOATS, k_stride * n, NR)
        else:  # more rows of B at once save stores to C; prefetch the next ones in memory order
            k_stride, starts = 1, range(k_start, k_end, K_UNROLL)
            share = ceil_div(NR, pass_count)  # of the prefetches, so that memory never idles
            lookahead = PanelView(b + K_UNROLL * n, share, K_UNROLL * share)
        for p in starts:
            b_rows = PanelView(b + p * n, k_stride * n, NR)
            for row in range(0, m, MR):
                next_pointer = lookahead.pointer + (p * n + row // MR * K_UNROLL * n // pass_count)
                next_b = PanelView(next_pointer, lookahead.k_stride, lookahead.panel_stride)
                c = RowMajorView(partials + (k_split * m + row) * n, n)
                c_in = c if p > k_start else RowMajorView(bias if k_split == 0 else null(), 0)
                a_rows = StridedView(a + (row * k + p), k, k_stride)
                tile = GemmShape(min(m - row, MR), n, min(ceil_div(k_end - p, k_stride), K_UNROLL))
                _stream_float32(tile, a_rows, b_rows, c, c_in, next_b)


@ParallelKernel
def gemv_col_major(
    thread_id: int,
    a: Float32Ptr,
    b: Float32Ptr,
    bias: Float32Ptr,
    out: Float32Ptr,
    shape: GemmShape,
) -> None:
    """B's columns are contiguous, as in an output head, so each result is a dot product."""
    m, n, k = shape
    cols_per_task = 4 * (MIN_PARALLEL_ELEMENTS // 4 // k + 1)
    for task in parallel_for(thread_id, ceil_div(n, cols_per_task)):
        for j0 in range(task * cols_per_task, min((task + 1) * cols_per_task, n), 4):
            j1, j2, j3 = min(j0 + 1, n - 1), min(j0 + 2, n - 1), min(j0 + 3, n - 1)
            prefetch_ptr, prefetch_stride = b + (j0 + 4) * k, ceil_div(LANES, ceil_div(m, 2))
            for row in range(0, m, 2):  # two rows at once give enough sums to hide FMA's latency
                next_row = min(row + 1, m - 1)
                s0, s1, s2, s3 = t0, t1, t2, t3 = splat(0), splat(0), splat(0), splat(0)
                for p in range(0, k, LANES):
                    for _ in range(PREFETCH_COUNT):
                        prefetch(prefetch_ptr)
                        prefetch_ptr = prefetch_ptr + 4 // PREFETCH_COUNT * prefetch_stride
                    x, y = load(a + (row * k + p), k - p), load(a + (next_row * k + p), k - p)
                    b0, b1 = load(b + (j0 * k + p), k - p), load(b + (j1 * k + p), k - p)
                    b2, b3 = load(b + (j2 * k + p), k - p), load(b + (j3 * k + p), k - p)
                    s0, s1, s2, s3 = s0 + x * b0, s1 + x * b1, s2 + x * b2, s3 + x * b3
                    t0, t1, t2, t3 = t0 + y * b0, t1 + y * b1, t2 + y * b2, t3 + y * b3
                for col, sums, next_sums in (j0, s0, t0), (j1, s1, t1), (j2, s2, t2), (j3, s3, t3):
                    addend = bias[col] if bias else np.float32(0)
                    out[row * n + col] = reduce_sum(sums) + addend
                    out[next_row * n + col] = reduce_sum(next_sums) + addend
