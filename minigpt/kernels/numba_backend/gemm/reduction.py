"""Reductions down the columns of a block, which read it a few rows at a time and in order."""

from collections.abc import Callable

from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    RowMajorView,
    Vector,
    jitable,
    load,
    splat,
    store,
)
from minigpt.kernels.numba_backend.runtime.simd_int import max_magnitude

ROW_GROUP_SIZE = 8


def _make_column_reduction(combine: Callable[[Vector, Vector], Vector]) -> Callable[..., None]:
    @jitable
    def reduce_columns(
        x: RowMajorView, row_count: int, col_count: int, out: Float32Ptr, accumulate: bool
    ) -> None:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            for col in range(0, col_count, LANES):
                pointer, n = x.pointer + (start * x.row_stride + col), col_count - col
                total = splat(0)
                if start + ROW_GROUP_SIZE <= row_count and n >= LANES:  # LLVM unrolls this case
                    for row in range(ROW_GROUP_SIZE):
                        total = combine(total, load(pointer + row * x.row_stride, LANES))
                else:
                    for row in range(min(ROW_GROUP_SIZE, row_count - start)):
                        total = combine(total, load(pointer + row * x.row_stride, n))
                if accumulate or start:
                    total = combine(total, load(out + col, n))
                store(out + col, total, n)

    return reduce_columns


@jitable
def _add(a: Vector, b: Vector) -> Vector:
    return a + b


sum_columns = _make_column_reduction(_add)
find_column_magnitudes = _make_column_reduction(max_magnitude)
