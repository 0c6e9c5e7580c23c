"""How kernels address an array of heads [B, H, T, D]."""

from typing import NamedTuple

from minigpt.kernels.allocator import Array
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    RowMajorView,
    jitable,
    load,
    store,
)
from minigpt.kernels.numpy_backend.elementwise import copy

MIN_PARALLEL_FMAS = 1 << 15


class HeadsView(NamedTuple):
    """An array [B, H, T, D] whose last axis is contiguous. Strides are in bytes."""

    pointer: Float32Ptr
    batch_stride: int
    head_stride: int
    position_stride: int
    channel_stride: int


class AttentionShape(NamedTuple):
    batch_size: int
    head_count: int
    seq_len: int
    head_dim: int
    kv_head_count: int
    max_key_count: int


def view_heads(x: Array) -> HeadsView:
    if x.strides[3] != 4 or not x.flags.aligned:
        x = copy(x)
    return HeadsView(x, *x.strides)


@jitable
def get_head(view: HeadsView, row: int, head: int) -> RowMajorView:
    """Return one head as a matrix [T, D]."""
    offset = row * view.batch_stride + head * view.head_stride
    return RowMajorView(view.pointer + (offset >> 2), view.position_stride >> 2)


@jitable
def copy_rows(source: RowMajorView, row_count: int, width: int, target: RowMajorView) -> None:
    for start in range(0, row_count, 16):  # rows are short, so the inner loop goes down a column
        for i in range(0, width, LANES):
            for row in range(start, min(start + 16, row_count)):
                vector = load(source.pointer + (row * source.row_stride + i), width - i)
                store(target.pointer + (row * target.row_stride + i), vector, width - i)
