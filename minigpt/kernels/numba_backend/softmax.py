"""Softmax over the last axis. A task is a range of rows."""

import math

from minigpt.kernels import allocator, formulas
from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.elementwise import count_row_tasks, get_row_range
from minigpt.kernels.numba_backend.operands import make_contiguous
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    ParallelKernel,
    blend_prefix,
    jitable,
    load,
    maximum,
    parallel_for,
    reduce_max,
    reduce_sum,
    splat,
    store,
)

SUM_BLOCK_SIZE = 32 * LANES  # terms summed in float32 before they join the float64 total


@register_kernel(NUMBA)
def _softmax(x: Array) -> Array:
    out = allocator.empty(x.shape)
    _softmax_kernel._launch(make_contiguous(x), out, x.size // x.shape[-1], x.shape[-1])
    return out


@ParallelKernel
def _softmax_kernel(
    thread_id: int, x: Float32Ptr, out: Float32Ptr, row_count: int, width: int
) -> None:
    for task in parallel_for(thread_id, count_row_tasks(row_count, width)):
        for row in get_row_range(task, row_count, width):
            store_softmax(x + row * width, out + row * width, width, 1.0)


@jitable
def store_softmax(x: Float32Ptr, out: Float32Ptr, width: int, scale: float) -> tuple[float, float]:
    """Set out to scale * softmax(x). Return max(x), and the sum of exp(x - max(x))."""
    maxima = splat(-math.inf)
    for i in range(0, width, LANES):
        maxima = maximum(maxima, blend_prefix(width - i, load(x + i, width - i), maxima))
    row_max, exp_sum = reduce_max(maxima), 0.0
    for start in range(0, width, SUM_BLOCK_SIZE):
        block_sum = splat(0)
        for i in range(start, min(start + SUM_BLOCK_SIZE, width), LANES):
            exponentials = formulas.exp(load(x + i, width - i) - row_max)
            store(out + i, exponentials, width - i)
            block_sum += blend_prefix(width - i, exponentials, 0)
        exp_sum += reduce_sum(block_sum)
    for i in range(0, width, LANES):
        store(out + i, load(out + i, width - i) * (scale / exp_sum), width - i)
    return row_max, exp_sum


@register_kernel(NUMBA)
def _softmax_backward(grad: Array, probabilities: Array) -> Array:
    out, width = allocator.empty(grad.shape), grad.shape[-1]
    operands = make_contiguous(grad), make_contiguous(probabilities)
    _softmax_backward_kernel._launch(*operands, out, grad.size // width, width)
    return out


@ParallelKernel
def _softmax_backward_kernel(
    thread_id: int,
    grad: Float32Ptr,
    probabilities: Float32Ptr,
    out: Float32Ptr,
    row_count: int,
    width: int,
) -> None:
    for task in parallel_for(thread_id, count_row_tasks(row_count, width)):
        for row in get_row_range(task, row_count, width):
            end, products = (row + 1) * width, splat(0)
            for i in range(row * width, end, LANES):
                products += load(grad + i, end - i) * load(probabilities + i, end - i)
            weighted_mean = reduce_sum(products)
            for i in range(row * width, end, LANES):
                n = end - i
                store(out + i, (load(grad + i, n) - weighted_mean) * load(probabilities + i, n), n)
