"""Sums over adjacent axes other than the last, such as the gradient of a bias."""

from math import prod

from minigpt.kernels import allocator
from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.operands import make_contiguous
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    ParallelKernel,
    ceil_div,
    load,
    parallel_for,
    store,
)
from minigpt.kernels.numpy_backend import broadcasting as reference

BLOCK_ROWS, BLOCK_COLS = 32, 2048  # of one task


@register_kernel(NUMBA)
def _sum_axes(x: Array, axes: tuple[int, ...]) -> Array:
    """Sum blocks of rows, then blocks of those sums, so the rounding error grows slowly."""
    if not (x.size and axes) or axes[-1] - axes[0] >= len(axes) or axes[-1] == x.ndim - 1:
        return reference.sum_axes(x, axes)
    leading, trailing = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    sums = make_contiguous(x).reshape(prod(leading), -1, prod(trailing))
    while True:
        rows, (matrix_count, row_count, width) = sums, sums.shape
        sums = allocator.empty((matrix_count, ceil_div(row_count, BLOCK_ROWS), width))
        _sum_blocks_kernel._launch(rows, sums, *rows.shape)
        if row_count <= BLOCK_ROWS:
            return sums.reshape(*leading, *[1] * len(axes), *trailing)


@ParallelKernel
def _sum_blocks_kernel(
    thread_id: int, x: Float32Ptr, sums: Float32Ptr, matrix_count: int, row_count: int, width: int
) -> None:
    row_blocks, col_blocks = ceil_div(row_count, BLOCK_ROWS), ceil_div(width, BLOCK_COLS)
    for task in parallel_for(thread_id, matrix_count * row_blocks * col_blocks):
        sum_index, col_block = divmod(task, col_blocks)
        matrix, row_block = divmod(sum_index, row_blocks)
        first_row, first_col = row_block * BLOCK_ROWS, col_block * BLOCK_COLS
        sum_row = sums + sum_index * width
        for row in range(first_row, min(first_row + BLOCK_ROWS, row_count)):
            x_row = x + (matrix * row_count + row) * width
            for i in range(first_col, min(first_col + BLOCK_COLS, width), LANES):
                n = width - i
                v = load(x_row + i, n)
                store(sum_row + i, v + load(sum_row + i, n) if row > first_row else v, n)
