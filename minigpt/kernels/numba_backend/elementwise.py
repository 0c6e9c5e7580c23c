"""Element-wise kernels and reductions. A task is CHUNK_SIZE consecutive elements."""

import numpy as np

from minigpt.kernels import allocator, formulas
from minigpt.kernels.allocator import FLOAT32, Array
from minigpt.kernels.api.checks import check_operand
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.operands import is_writable_contiguous, make_contiguous
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    ParallelKernel,
    ceil_div,
    jitable,
    load,
    parallel_for,
    splat,
    store,
)
from minigpt.kernels.numpy_backend import elementwise as reference

CHUNK_SIZE = 8192


@jitable
def count_row_tasks(row_count: int, width: int) -> int:
    """A task takes the fewest whole rows that exceed CHUNK_SIZE elements."""
    return ceil_div(row_count, CHUNK_SIZE // width + 1)


@jitable
def get_row_range(task: int, row_count: int, width: int) -> range:
    rows_per_task = CHUNK_SIZE // width + 1
    return range(task * rows_per_task, min((task + 1) * rows_per_task, row_count))


@jitable
def get_chunk_range(task: int, size: int) -> range:
    """Return the offset of each vector of a task."""
    return range(task * CHUNK_SIZE, min((task + 1) * CHUNK_SIZE, size), LANES)


@register_kernel(NUMBA)
def _add(a: Array, b: Array, out: Array | None) -> Array:
    if not (out is None or is_writable_contiguous(out)):
        return reference.add(a, b, out)
    out = allocator.empty(a.shape) if out is None else out
    _axpby_kernel._launch(make_contiguous(a), 1.0, make_contiguous(b), 1.0, out, a.size)
    return out


@register_kernel(NUMBA)
def _axpby_(out: Array, x: Array, x_scale: float, y: Array, y_scale: float) -> None:
    if not is_writable_contiguous(out):
        return reference.axpby_(out, x, x_scale, y, y_scale)
    _axpby_kernel._launch(make_contiguous(x), x_scale, make_contiguous(y), y_scale, out, out.size)


@register_kernel(NUMBA)
def _scale_(x: Array, factor: float | Array) -> None:
    if not is_writable_contiguous(x):
        return reference.scale_(x, factor)
    if factor != 1:
        _axpby_kernel._launch(x, float(factor), None, 0.0, x, x.size)


@ParallelKernel
def _axpby_kernel(
    thread_id: int,
    a: Float32Ptr,
    a_scale: float,
    b: Float32Ptr,
    b_scale: float,
    out: Float32Ptr,
    size: int,
) -> None:
    for task in parallel_for(thread_id, ceil_div(size, CHUNK_SIZE)):
        for i in get_chunk_range(task, size):
            result = load(a + i, size - i) * a_scale
            if b:
                result += load(b + i, size - i) * b_scale
            store(out + i, result, size - i)


@register_kernel(NUMBA)
def _gelu(x: Array, is_tanh: bool) -> Array:
    out = allocator.empty(x.shape)
    _gelu_kernel._launch(make_contiguous(x), is_tanh, out, x.size)
    return out


@ParallelKernel
def _gelu_kernel(thread_id: int, x: Float32Ptr, is_tanh: bool, out: Float32Ptr, size: int) -> None:
    for task in parallel_for(thread_id, ceil_div(size, CHUNK_SIZE)):
        for i in get_chunk_range(task, size):
            v = load(x + i, size - i)
            store(out + i, formulas.gelu_tanh(v) if is_tanh else formulas.gelu_erf(v), size - i)


@register_kernel(NUMBA)
def _gelu_backward(grad: Array, x: Array, is_tanh: bool) -> Array:
    out = allocator.empty(x.shape)
    _gelu_backward_kernel._launch(make_contiguous(grad), make_contiguous(x), is_tanh, out, x.size)
    return out


@ParallelKernel
def _gelu_backward_kernel(
    thread_id: int, grad: Float32Ptr, x: Float32Ptr, is_tanh: bool, out: Float32Ptr, size: int
) -> None:
    for task in parallel_for(thread_id, ceil_div(size, CHUNK_SIZE)):
        for i in get_chunk_range(task, size):
            v = load(x + i, size - i)
            if is_tanh:
                derivative = formulas.gelu_tanh_derivative(v)
            else:
                derivative = formulas.gelu_erf_derivative(v)
            store(out + i, load(grad + i, size - i) * derivative, size - i)


@register_kernel(NUMBA)
def _silu(x: Array) -> Array:
    out = allocator.empty(x.shape)
    _swiglu_kernel._launch(make_contiguous(x), None, out, out.size)
    return out


@register_kernel(NUMBA)
def _swiglu(gate: Array, up: Array) -> Array:
    out = allocator.empty(gate.shape)
    _swiglu_kernel._launch(make_contiguous(gate), make_contiguous(up), out, out.size)
    return out


@ParallelKernel
def _swiglu_kernel(
    thread_id: int, gate: Float32Ptr, up: Float32Ptr, out: Float32Ptr, size: int
) -> None:
    for task in parallel_for(thread_id, ceil_div(size, CHUNK_SIZE)):
        for i in get_chunk_range(task, size):
            n = size - i
            activation = formulas.silu(load(gate + i, n))
            store(out + i, activation * load(up + i, n) if up else activation, n)


@register_kernel(NUMBA)
def _silu_backward(grad: Array, x: Array) -> Array:
    out = allocator.empty(x.shape)
    _swiglu_backward_kernel._launch(*map(make_contiguous, (grad, x)), None, out, None, x.size)
    return out


@register_kernel(NUMBA)
def _swiglu_backward(grad: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    grad_gate, grad_up = allocator.empty(gate.shape), allocator.empty(gate.shape)
    operands = map(make_contiguous, (grad, gate, up))
    _swiglu_backward_kernel._launch(*operands, grad_gate, grad_up, gate.size)
    return grad_gate, grad_up


@ParallelKernel
def _swiglu_backward_kernel(
    thread_id: int,
    grad: Float32Ptr,
    gate: Float32Ptr,
    up: Float32Ptr,
    grad_gate: Float32Ptr,
    grad_up: Float32Ptr,
    size: int,
) -> None:
    for task in parallel_for(thread_id, ceil_div(size, CHUNK_SIZE)):
        for i in get_chunk_range(task, size):
            n = size - i
            g, v = load(grad + i, n), load(gate + i, n)
            if up:
                store(grad_gate + i, g * load(up + i, n) * formulas.silu_derivative(v), n)
                store(grad_up + i, g * formulas.silu(v), n)
            else:
                store(grad_gate + i, g * formulas.silu_derivative(v), n)


@register_kernel(NUMBA)
def _dropout(x: Array, p: float, key: Array, first_row: int) -> Array:
    out = allocator.empty(x.shape)
    _dropout_kernel._launch(make_contiguous(x), p, key, first_row, out, *x.shape)
    return out


@ParallelKernel
def _dropout_kernel(
    thread_id: int,
    x: Float32Ptr,
    p: float,
    key: Int64Ptr,  # not a scalar, so that a replay reads it again
    first_row: int,
    out: Float32Ptr,
    row_count: int,
    width: int,
) -> None:
    threshold, scale, zero = np.uint32(p * 2.0**32), np.float32(1 / (1 - p)), np.float32(0)
    key_bits, chunks_per_row = np.uint32(key[0]), ceil_div(width, CHUNK_SIZE)
    for task in parallel_for(thread_id, row_count * chunks_per_row):
        row, chunk = divmod(task, chunks_per_row)
        x_row, out_row = x + row * width, out + row * width
        for i in range(chunk * CHUNK_SIZE, min((chunk + 1) * CHUNK_SIZE, width)):  # auto-vectorized
            bits = formulas.hash_counter(key_bits, np.uint32(first_row + row), np.uint32(i))
            out_row[i] = x_row[i] * (scale if bits >= threshold else zero)


def sum_partials(partials: Array, out: Array) -> Array:
    """Set out to partials[0] + partials[1] + ..., in that order whichever thread wrote each."""
    check_operand("partials", partials, (len(partials), *out.shape), FLOAT32)
    if not (out.dtype == FLOAT32 and is_writable_contiguous(out)):
        out[...] = partials.sum(axis=0)
    else:
        _sum_partials_kernel._launch(make_contiguous(partials), len(partials), out, out.size)
    return out


@ParallelKernel
def _sum_partials_kernel(
    thread_id: int, partials: Float32Ptr, partial_count: int, out: Float32Ptr, size: int
) -> None:
    for task in parallel_for(thread_id, ceil_div(size, CHUNK_SIZE)):
        for i in get_chunk_range(task, size):
            total = splat(0)
            for index in range(partial_count):
                total += load(partials + (index * size + i), size - i)
            store(out + i, total, size - i)
