"""Cache block sizes, and the split of A [m, k] @ B [k, n] into tasks.

A task is a block of C. If C is small and k is large, as for a weight gradient, each thread takes a
range of k instead (split-k), and the partial results are summed afterwards.
"""

from functools import lru_cache
from typing import NamedTuple

from minigpt.kernels.numba_backend.runtime import LANES, ceil_div, jitable, round_up

MC = 512
A_PANEL_ROWS = 32
NC_ALIGNMENT = 96  # a multiple of every microkernel's NR
MIN_PARALLEL_FMAS = 1 << 18


class Blocking(NamedTuple):
    """The cache block sizes of one precision, in elements."""

    max_kc: int
    b_block_size: int  # a packed block of B stays in L2
    has_fixed_k_blocks: bool = False  # whether the blocks along k are part of the arithmetic


_FLOAT_KC = 384 if LANES == 16 else 128  # L2 is larger on processors with wider vectors
FLOAT_BLOCKING = Blocking(_FLOAT_KC, 384 * _FLOAT_KC)


class GemmShape(NamedTuple):
    m: int
    n: int
    k: int


class GemmPartition(NamedTuple):
    mc: int
    nc: int
    kc: int
    k_splits: int


class TaskBounds(NamedTuple):
    k_split: int
    row_start: int
    row_end: int
    col_start: int
    col_count: int
    k_start: int
    k_end: int


@lru_cache(maxsize=1024)
def partition_gemm(
    blocking: Blocking, shape: GemmShape, batch_count: int, thread_count: int
) -> GemmPartition:
    (m, n, k), (max_kc, b_block_size, has_fixed_k_blocks) = shape, blocking
    thread_count = min(ceil_div(thread_count, batch_count), m * n * k // MIN_PARALLEL_FMAS + 1)
    use_split_k = k > 2 * max(m, n, 256) and m * n <= 2 * b_block_size and batch_count == 1
    k_splits = min(thread_count, k // 64) if use_split_k else 1
    kc = _balance_block_size(k if has_fixed_k_blocks else ceil_div(k, k_splits), max_kc, 32)
    k_splits = min(k_splits, ceil_div(k, kc))
    nc = _balance_block_size(n, b_block_size // kc // NC_ALIGNMENT * NC_ALIGNMENT, NC_ALIGNMENT)
    if k_splits > 1 or thread_count == 1:
        return GemmPartition(_balance_block_size(m, MC, A_PANEL_ROWS), nc, kc, k_splits)
    if k <= kc and m >= (16 if n <= nc else 128) * thread_count:
        # One packed block of B serves many small tasks.
        return GemmPartition(min(round_up(ceil_div(m, thread_count), 8), 64), nc, kc, 1)
    # Every task packs its own B, so tasks are tall, and their count is a multiple of the threads'.
    row_blocks, col_blocks = ceil_div(m, MC), ceil_div(n, nc)
    while row_blocks * col_blocks % thread_count and row_blocks * col_blocks < 8 * thread_count:
        if m / row_blocks > 2 * n / col_blocks:
            row_blocks += 1
        else:
            col_blocks += 1
    mc, nc = round_up(ceil_div(m, row_blocks), 8), round_up(ceil_div(n, col_blocks), 3 * LANES)
    return GemmPartition(mc, nc, kc, 1)


def _balance_block_size(size: int, max_block_size: int, alignment: int) -> int:
    """Return the size of the fewest equal blocks that are no larger than `max_block_size`."""
    return round_up(ceil_div(size, ceil_div(size, max_block_size)), alignment)


@jitable
def count_tasks(shape: GemmShape, partition: GemmPartition) -> int:
    return partition.k_splits * ceil_div(shape.m, partition.mc) * ceil_div(shape.n, partition.nc)


@jitable
def get_task_bounds(task: int, shape: GemmShape, partition: GemmPartition) -> TaskBounds:
    (m, n, k), (mc, nc, kc, k_splits) = shape, partition
    outer_index, row_block = divmod(task, ceil_div(m, mc))
    k_split, col_block = divmod(outer_index, ceil_div(n, nc))
    row, col = row_block * mc, col_block * nc
    block_count = ceil_div(k, kc)
    k_start = block_count * k_split // k_splits * kc
    k_end = min(block_count * (k_split + 1) // k_splits * kc, k)
    return TaskBounds(k_split, row, min(row + mc, m), col, min(nc, n - col), k_start, k_end)
