"""Quantizing a block of an operand to pairs of int16, which fill the 32 bits of one float.

k is zero-padded to groups of 2 * LANES, in which element i pairs with element i + LANES. After its
last pair, each row of A or column of B has two more entries: its float32 scale, and the int32
correction for Winograd's inner product, which is the sum of the products of adjacent pairs.
"""

from minigpt.kernels.numba_backend.gemm.microkernel import PanelView
from minigpt.kernels.numba_backend.gemm.reduction import find_column_magnitudes
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    RowMajorView,
    Vector,
    blend_prefix,
    jitable,
    load,
    round_up,
    splat,
    store,
)
from minigpt.kernels.numba_backend.runtime.jit import inlined
from minigpt.kernels.numba_backend.runtime.simd_int import (
    add_pair_products,
    max_magnitude,
    reduce_max_magnitude,
    round_and_interleave,
    sum_alternate_lanes,
    swap_adjacent_lanes,
)
from minigpt.kernels.rounding import INT16_LIMIT, MIN_MAGNITUDE

K_GROUP_SIZE = 2 * LANES


@jitable
def count_pairs(k: int) -> int:
    return round_up(k, K_GROUP_SIZE) // 2


@jitable
def quantize_rows(source: RowMajorView, row_count: int, k: int, target: RowMajorView) -> None:
    """[row_count, k] -> [row_count, pairs + LANES]."""
    pair_count, full_k = count_pairs(k), k - k % K_GROUP_SIZE
    for row in range(row_count):  # a loop of its own, so that the rows' latencies overlap
        magnitude = find_magnitude(source.pointer + row * source.row_stride, k)
        store(target.pointer + (row * target.row_stride + pair_count), magnitude, LANES)
    for row in range(row_count):
        x, out = source.pointer + row * source.row_stride, target.pointer + row * target.row_stride
        scale, inv_scale = compute_scales(load(out + pair_count, LANES), INT16_LIMIT)
        correction = splat(0)
        for p in range(0, full_k, K_GROUP_SIZE):
            pairs = _quantize_pairs(load(x + p, LANES), load(x + (p + LANES), LANES), inv_scale)
            correction = add_pair_products(correction, pairs, swap_adjacent_lanes(pairs))
            store(out + (p >> 1), pairs, LANES)
        if full_k < k:
            first, second = (
                load(x + full_k, k - full_k),
                load(x + full_k + LANES, k - full_k - LANES),
            )
            pairs = _quantize_pairs(first, second, inv_scale)
            correction = add_pair_products(correction, pairs, swap_adjacent_lanes(pairs))
            store(out + (full_k >> 1), pairs, LANES)
        store(out + pair_count, blend_prefix(1, scale, sum_alternate_lanes(correction)), LANES)


@jitable
def quantize_columns(
    source: RowMajorView, k: int, n: int, target: PanelView, scratch: Float32Ptr
) -> None:
    """[k, n] -> panels [n / width, pairs + 2, width], where width is `target.k_stride`."""
    (x, row_stride), (_, width, panel_stride) = source, target
    scale_offset, correction_offset = count_pairs(k) * width, (count_pairs(k) + 1) * width
    find_column_magnitudes(source, k, n, scratch, False)
    for p in range(0, k, K_GROUP_SIZE):  # outermost, so that the source is read in order
        panel, offset = target.pointer, 0
        for col in range(0, n, LANES):
            column = panel + offset
            if p == 0:
                scale, inv_scale = compute_scales(load(scratch + col, n - col), INT16_LIMIT)
                store(column + scale_offset, scale, LANES)
                store(scratch + col, inv_scale, LANES)
            inv_scale = load(scratch + col, LANES)
            correction = load(column + correction_offset, LANES) if p else splat(0)
            group = RowMajorView(x + (p * row_stride + col), row_stride)
            out = RowMajorView(column + (p >> 1) * width, width)
            if p + K_GROUP_SIZE <= k and col + LANES <= n:  # with constants, LLVM drops the masks
                correction = _quantize_group(group, K_GROUP_SIZE, LANES, inv_scale, correction, out)
            else:
                correction = _quantize_group(group, k - p, n - col, inv_scale, correction, out)
            store(column + correction_offset, correction, LANES)
            offset += LANES
            if offset == width:
                panel, offset = panel + panel_stride, 0


@inlined
def _quantize_group(
    x: RowMajorView, k: int, n: int, inv_scale: Vector, correction: Vector, out: RowMajorView
) -> Vector:
    """[K_GROUP_SIZE, LANES] -> [LANES, LANES]. Return the updated `correction`."""
    previous = splat(0)
    for i in range(LANES):
        first = load(x.pointer + i * x.row_stride, n if i < k else 0)
        second = load(x.pointer + (i + LANES) * x.row_stride, n if i + LANES < k else 0)
        pairs = _quantize_pairs(first, second, inv_scale)
        store(out.pointer + i * out.row_stride, pairs, LANES)
        if i % 2:
            correction = add_pair_products(correction, previous, pairs)
        previous = pairs
    return correction


@jitable
def find_magnitude(x: Float32Ptr, size: int) -> Vector:
    """Return the largest absolute value, in every lane."""
    full_size, first, second = size - size % K_GROUP_SIZE, splat(0), splat(0)
    for i in range(0, full_size, K_GROUP_SIZE):
        first = max_magnitude(first, load(x + i, LANES))
        second = max_magnitude(second, load(x + (i + LANES), LANES))
    for i in range(full_size, size, LANES):
        first = max_magnitude(first, load(x + i, size - i))
    return reduce_max_magnitude(max_magnitude(first, second))


@jitable
def compute_scales(magnitude: Vector, limit: int) -> tuple[Vector, Vector]:
    """Return the scale and its reciprocal. An infinite scale rounds all to 0; 0 * inf is NaN."""
    magnitude = max_magnitude(magnitude, MIN_MAGNITUDE)
    return magnitude * (1 / limit), limit / magnitude


@jitable
def _quantize_pairs(first: Vector, second: Vector, inv_scale: Vector) -> Vector:
    return round_and_interleave(first * inv_scale, second * inv_scale)
