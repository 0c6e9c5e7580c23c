"""The float32 GEMM: how it packs its operands."""

from minigpt.kernels.numba_backend.gemm.macrokernel import (
    GemmOperands,
    make_gemm_kernel,
    make_macrokernel,
)
from minigpt.kernels.numba_backend.gemm.microkernel import (
    MR,
    NR,
    PREFETCH_INTERVAL,
    PanelView,
    gemm_microkernel,
)
from minigpt.kernels.numba_backend.gemm.packing import pack_block, pack_block_transposed
from minigpt.kernels.numba_backend.gemm.partition import A_PANEL_ROWS, FLOAT_BLOCKING, GemmShape
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    RowMajorView,
    StridedView,
    get_submatrix,
    jitable,
    round_up,
)

MAX_UNPACKED_ROWS = 8 * LANES  # so few rows of A do not repay packing B
MAX_UNPACKED_STRIDE = 512  # floats; longer strides map to only a few cache sets

_run_microkernels = make_macrokernel(gemm_microkernel)


@jitable
def _pack_b(shape: GemmShape, b: StridedView, buffer: Float32Ptr, scratch: Float32Ptr) -> PanelView:
    """Pack b [k, n] as [n / NR, k, NR]."""
    m, n, k = shape
    is_row_major = b.col_stride == 1
    max_stride = MAX_UNPACKED_STRIDE if m <= MAX_UNPACKED_ROWS else 2 * NR  # as dense as a panel
    if is_row_major and b.row_stride <= max_stride:
        return PanelView(b.pointer, b.row_stride, NR)
    panel_stride = round_up(k, LANES) * NR
    k_step = 8 if is_row_major else k  # so that the source is read sequentially
    for p in range(0, k, k_step):
        for col in range(0, n, NR):
            source, width = get_submatrix(b, p, col).pointer, min(NR, n - col)
            target = RowMajorView(buffer + (col // NR * panel_stride + p * NR), NR)
            if is_row_major:
                pack_block(RowMajorView(source, b.row_stride), min(k_step, k - p), width, target)
            else:
                pack_block_transposed(RowMajorView(source, b.col_stride), width, k, target)
    return PanelView(buffer, NR, panel_stride)


@jitable
def _multiply_block(
    shape: GemmShape, operands: GemmOperands, queue: Int64Ptr, scratch: Float32Ptr
) -> None:
    a, b, c, c_in = operands
    if a.col_stride != 1:  # unpacked, a transposed A would touch a new cache line for every k
        source, target = RowMajorView(a.pointer, a.col_stride), RowMajorView(scratch, A_PANEL_ROWS)
        pack_block(source, shape.k, shape.m, target)
        a = StridedView(scratch, 1, A_PANEL_ROWS)
    _run_microkernels(shape, GemmOperands(a, b, c, c_in), queue, scratch)


gemm = make_gemm_kernel(FLOAT_BLOCKING, _pack_b, _multiply_block, MR * NR * PREFETCH_INTERVAL)
