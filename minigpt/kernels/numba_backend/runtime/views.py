"""Matrices as a pointer and strides, and index arithmetic. Strides count elements."""

from typing import NamedTuple

from minigpt.kernels.numba_backend.runtime.jit import Float32Ptr, jitable


class RowMajorView(NamedTuple):
    pointer: Float32Ptr
    row_stride: int


class StridedView(NamedTuple):
    """One of the two strides is 1."""

    pointer: Float32Ptr
    row_stride: int
    col_stride: int


@jitable
def get_submatrix(matrix: StridedView, row: int, col: int) -> StridedView:
    """Return the view that starts at (row, col)."""
    offset = row * matrix.row_stride + col * matrix.col_stride
    return StridedView(matrix.pointer + offset, matrix.row_stride, matrix.col_stride)


@jitable
def offset_rows(matrix: RowMajorView, row: int, col: int) -> RowMajorView:
    """Return the view that starts at (row, col). A null view stays null."""
    pointer, row_stride = matrix
    return RowMajorView(pointer + (row * row_stride + col) if pointer else pointer, row_stride)


@jitable
def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


@jitable
def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
