"""LayerNorm and RMSNorm over the last axis. A task is a range of rows.

RMSNorm is LayerNorm with a mean of 0 and no bias, so the two share their kernels.
"""

import math
from typing import NamedTuple

import numpy as np

from minigpt.kernels import allocator
from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.elementwise import (
    count_row_tasks,
    get_row_range,
    sum_partials,
)
from minigpt.kernels.numba_backend.operands import make_contiguous
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    ParallelKernel,
    blend_prefix,
    ceil_div,
    jitable,
    load,
    parallel_for,
    reduce_sum,
    splat,
    store,
)

BACKWARD_ROWS_PER_TASK = 64  # each task writes its own partial gradient of the weight and bias


class Moments(NamedTuple):
    mean: np.float32
    mean_correction: np.float32  # the rounding error of `mean`
    rstd: np.float32  # the reciprocal standard deviation


@register_kernel(NUMBA)
def _layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    out, width = allocator.empty(x.shape), len(weight)
    x, weight, bias = make_contiguous(x), make_contiguous(weight), make_contiguous(bias)
    _forward_kernel._launch(x, weight, bias, eps, out, x.size // width, width)
    return out


@register_kernel(NUMBA)
def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    out, width = allocator.empty(x.shape), len(weight)
    x, weight = make_contiguous(x), make_contiguous(weight)
    _forward_kernel._launch(x, weight, None, eps, out, x.size // width, width)
    return out


@ParallelKernel
def _forward_kernel(
    thread_id: int,
    x: Float32Ptr,
    weight: Float32Ptr,
    bias: Float32Ptr,  # null for RMSNorm
    eps: float,
    out: Float32Ptr,
    row_count: int,
    width: int,
) -> None:
    for task in parallel_for(thread_id, count_row_tasks(row_count, width)):
        for row in get_row_range(task, row_count, width):
            x_row, out_row = x + row * width, out + row * width
            mean, mean_correction, rstd = _compute_moments(x_row, width, eps, bool(bias))
            for i in range(0, width, LANES):
                n = width - i
                x_hat = (load(x_row + i, n) - mean - mean_correction) * rstd
                shift = load(bias + i, n) if bias else splat(0)
                store(out_row + i, x_hat * load(weight + i, n) + shift, n)


@register_kernel(NUMBA)
def _layer_norm_backward(
    grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    return _launch_backward(grad, x, weight, eps, is_centered=True)


@register_kernel(NUMBA)
def _rms_norm_backward(grad: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    return _launch_backward(grad, x, weight, eps, is_centered=False)[:2]


def _launch_backward(
    grad: Array, x: Array, weight: Array, eps: float, is_centered: bool
) -> tuple[Array, Array, Array]:
    width = len(weight)
    row_count, grad_x = x.size // width, allocator.empty(x.shape)
    partials = allocator.empty((ceil_div(row_count, BACKWARD_ROWS_PER_TASK), 2, width))
    grad, x, weight = make_contiguous(grad), make_contiguous(x), make_contiguous(weight)
    _backward_kernel._launch(grad, x, weight, eps, is_centered, grad_x, partials, row_count, width)
    grad_weight, grad_bias = sum_partials(partials, allocator.empty((2, width)))
    return grad_x, grad_weight, grad_bias


@ParallelKernel
def _backward_kernel(
    thread_id: int,
    grad: Float32Ptr,
    x: Float32Ptr,
    weight: Float32Ptr,
    eps: float,
    is_centered: bool,
    grad_x: Float32Ptr,
    partials: Float32Ptr,
    row_count: int,
    width: int,
) -> None:
    inv_width = np.float32(1 / width)
    for task in parallel_for(thread_id, ceil_div(row_count, BACKWARD_ROWS_PER_TASK)):
        grad_weight, grad_bias = partials + 2 * task * width, partials + (2 * task + 1) * width
        for i in range(0, 2 * width, LANES):
            store(grad_weight + i, 0, 2 * width - i)
        first_row = task * BACKWARD_ROWS_PER_TASK
        for row in range(first_row, min(first_row + BACKWARD_ROWS_PER_TASK, row_count)):
            x_row, grad_row, grad_x_row = x + row * width, grad + row * width, grad_x + row * width
            mean, mean_correction, rstd = _compute_moments(x_row, width, eps, is_centered)
            sum_grad, sum_grad_x_hat = splat(0), splat(0)
            for i in range(0, width, LANES):
                n = width - i
                x_hat = blend_prefix(n, (load(x_row + i, n) - mean - mean_correction) * rstd, 0)
                g = load(grad_row + i, n)
                store(grad_weight + i, load(grad_weight + i, n) + g * x_hat, n)
                if is_centered:
                    store(grad_bias + i, load(grad_bias + i, n) + g, n)
                g *= load(weight + i, n)
                sum_grad += g
                sum_grad_x_hat += g * x_hat
            mean_grad = reduce_sum(sum_grad) * inv_width if is_centered else np.float32(0)
            mean_grad_x_hat = reduce_sum(sum_grad_x_hat) * inv_width
            for i in range(0, width, LANES):
                n = width - i
                x_hat = (load(x_row + i, n) - mean - mean_correction) * rstd
                g = load(grad_row + i, n) * load(weight + i, n)
                store(grad_x_row + i, (g - mean_grad - x_hat * mean_grad_x_hat) * rstd, n)


@jitable
def _compute_moments(row: Float32Ptr, width: int, eps: float, is_centered: bool) -> Moments:
    """The corrected two-pass algorithm (Chan, Golub and LeVeque, 1983)."""
    inv_width = np.float32(1 / width)
    total = splat(0)
    if is_centered:
        for i in range(0, width, LANES):
            total += load(row + i, width - i)
    mean = reduce_sum(total) * inv_width
    total, sum_of_squares = splat(0), splat(0)
    for i in range(0, width, LANES):
        centered = blend_prefix(width - i, load(row + i, width - i) - mean, 0)
        total += centered
        sum_of_squares += centered * centered
    correction = reduce_sum(total) * inv_width if is_centered else np.float32(0)
    variance = abs(reduce_sum(sum_of_squares) * inv_width - correction * correction)
    return Moments(mean, correction, np.float32(1) / math.sqrt(variance + np.float32(eps)))
