"""The backward pass of an embedding lookup."""

from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.operands import is_writable_contiguous, make_contiguous
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    ParallelKernel,
    ceil_div,
    load,
    parallel_for,
    store,
)
from minigpt.kernels.numpy_backend import embedding as reference

COLS_PER_TASK = 48  # tasks split the columns, so no two add to the same element


@register_kernel(NUMBA)
def _scatter_add_rows_(target: Array, ids: Array, rows: Array) -> None:
    if not is_writable_contiguous(target):
        return reference.scatter_add_rows_(target, ids, rows)
    _scatter_add_kernel._launch(target, make_contiguous(ids), make_contiguous(rows), *rows.shape)


@ParallelKernel
def _scatter_add_kernel(
    thread_id: int, target: Float32Ptr, ids: Int64Ptr, rows: Float32Ptr, row_count: int, width: int
) -> None:
    for task in parallel_for(thread_id, ceil_div(width, COLS_PER_TASK)):
        for row in range(row_count):
            source, sums = rows + row * width, target + ids[row] * width
            for i in range(task * COLS_PER_TASK, min((task + 1) * COLS_PER_TASK, width), LANES):
                n = width - i
                store(sums + i, load(sums + i, n) + load(source + i, n), n)
