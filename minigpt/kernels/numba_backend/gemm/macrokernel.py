"""The loops around the microkernel, for any precision. `gemm/__init__.py` shows the loop nest."""

from collections.abc import Callable
from typing import NamedTuple

from minigpt.kernels.numba_backend.gemm.microkernel import MR, PanelView
from minigpt.kernels.numba_backend.gemm.partition import (
    A_PANEL_ROWS,
    Blocking,
    GemmPartition,
    GemmShape,
    count_tasks,
    get_task_bounds,
)
from minigpt.kernels.numba_backend.gemm.prefetch import (
    QUEUE_FLOATS,
    enqueue_prefetch,
    init_prefetch_queue,
    set_prefetch_rate,
)
from minigpt.kernels.numba_backend.gemm.reduction import sum_columns
from minigpt.kernels.numba_backend.runtime import (
    Float32Ptr,
    Int64Ptr,
    ParallelKernel,
    RowMajorView,
    StridedView,
    ceil_div,
    get_submatrix,
    jitable,
    null,
    offset_rows,
    parallel_for,
)


class Gemm(NamedTuple):
    kernel: ParallelKernel
    blocking: Blocking
    workspace_size: int  # floats for each thread


class GemmOperands(NamedTuple):
    a: StridedView
    b: PanelView
    c: RowMajorView
    c_in: RowMajorView


def make_gemm_kernel(
    blocking: Blocking,
    pack_b: Callable[..., PanelView],
    macrokernel: Callable[..., None],
    fmas_per_prefetch: int,
) -> Gemm:
    """Return the kernel for out [batch_count or k_splits, m, n] = c_in + a @ b.

    With `compute_bias_grad`, each matrix of `out` has one more row, for the column sums of b.
    """
    b_block_size, a_buffer_size = blocking.b_block_size, 96 * blocking.max_kc

    def gemm(
        thread_id: int,
        a: StridedView,
        b: StridedView,
        out: Float32Ptr,
        c_in: RowMajorView,
        compute_bias_grad: bool,
        shape: GemmShape,
        partition: GemmPartition,
        batch_count: int,
        workspaces: RowMajorView,
    ) -> None:
        m, n, k = shape
        b_buffer = offset_rows(workspaces, thread_id, 0).pointer
        a_buffer, task_count = b_buffer + b_block_size, count_tasks(shape, partition)
        panels, packed_block = PanelView(b_buffer, 0, 0), (-1, -1, -1)
        fits_in_cache = (m + n) * k + m * n <= b_block_size
        for index in parallel_for(thread_id, batch_count * task_count):
            batch_index, task = divmod(index, task_count)
            a_matrix = StridedView(a.pointer + batch_index * m * k, a.row_stride, a.col_stride)
            b_matrix = StridedView(b.pointer + batch_index * k * n, b.row_stride, b.col_stride)
            bounds = get_task_bounds(task, shape, partition)
            k_split, row_start, row_end, col, nc, k_start, k_end = bounds
            c = RowMajorView(out + (batch_index + k_split) * (m + compute_bias_grad) * n, n)
            for p in range(k_start, k_end, partition.kc):
                kc, b_block = min(partition.kc, k_end - p), get_submatrix(b_matrix, p, col)
                if packed_block != (batch_index, p, col):
                    packed_block = batch_index, p, col
                    panels = pack_b(GemmShape(m, nc, kc), b_block, b_buffer, a_buffer)
                if compute_bias_grad and row_start == 0:
                    b_rows = RowMajorView(b_block.pointer, b.row_stride)
                    sum_columns(b_rows, kc, nc, offset_rows(c, m, col).pointer, p > k_start)
                addend = c if p > k_start else c_in if k_split == 0 else RowMajorView(null(), 0)

                # Predict this thread's next block, to prefetch it.
                is_last_block = p + kc == k_end
                next_task = min(task + 1, task_count - 1) if is_last_block else task
                following = get_task_bounds(next_task, shape, partition)
                next_p = following.k_start if is_last_block else p + kc
                b_rows_per_panel = ceil_div(kc, ceil_div(row_end - row_start, A_PANEL_ROWS))

                for row in range(row_start, row_end, A_PANEL_ROWS):
                    mc, c_block = min(A_PANEL_ROWS, row_end - row), offset_rows(c, row, col)
                    queue = init_prefetch_queue(a_buffer + a_buffer_size)
                    if not fits_in_cache:
                        enqueue_prefetch(queue, StridedView(c_block.pointer + MR * n, n, 1), mc, nc)
                        if row + A_PANEL_ROWS < row_end:
                            next_a = get_submatrix(a_matrix, row + A_PANEL_ROWS, p)
                        else:
                            next_a = get_submatrix(a_matrix, following.row_start, next_p)
                        enqueue_prefetch(queue, next_a, A_PANEL_ROWS, kc)
                        if packed_block != (batch_index, next_p, following.col_start):
                            b_row = next_p + (row - row_start) // A_PANEL_ROWS * b_rows_per_panel
                            next_b = get_submatrix(b_matrix, b_row, following.col_start)
                            enqueue_prefetch(queue, next_b, b_rows_per_panel, following.col_count)
                        set_prefetch_rate(queue, mc * nc * kc // fmas_per_prefetch + 1)
                    a_block = get_submatrix(a_matrix, row, p)
                    operands = GemmOperands(a_block, panels, c_block, offset_rows(addend, row, col))
                    macrokernel(GemmShape(mc, nc, kc), operands, queue, a_buffer)

    return Gemm(ParallelKernel(gemm), blocking, b_block_size + a_buffer_size + QUEUE_FLOATS)


def make_macrokernel(microkernel: Callable[..., None]) -> Callable[..., None]:
    """Return the loop over MR rows at a time, for operands that are already packed."""

    @jitable
    def macrokernel(
        shape: GemmShape, operands: GemmOperands, queue: Int64Ptr, scratch: Float32Ptr
    ) -> None:
        for row in range(0, shape.m, MR):
            c, c_in = offset_rows(operands.c, row, 0), offset_rows(operands.c_in, row, 0)
            tile_shape = GemmShape(min(MR, shape.m - row), shape.n, shape.k)
            microkernel(tile_shape, get_submatrix(operands.a, row, 0), operands.b, c, c_in, queue)

    return macrokernel
