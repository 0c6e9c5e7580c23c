"""Kernels over lists of arrays, for the optimizers. One launch covers all of a model's weights.

A task is a chunk of one array. The kernel finds it in a table with a column for each array.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from minigpt.kernels import allocator, formulas
from minigpt.kernels.allocator import FLOAT32, Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.formulas import AdamWParams
from minigpt.kernels.graph import make_replayable
from minigpt.kernels.numba_backend.elementwise import CHUNK_SIZE, get_chunk_range
from minigpt.kernels.numba_backend.runtime import (
    Float32Ptr,
    Float64Ptr,
    Int64Ptr,
    ParallelKernel,
    jitable,
    load,
    parallel_for,
    reduce_sum,
    splat,
    store,
)
from minigpt.kernels.numba_backend.runtime.pointer import get_array_data
from minigpt.kernels.numpy_backend import optimizers as reference

type Arrays = Sequence[Array]

FIRST_TASK, SIZE, FIRST_OPERAND = range(3)  # rows of the table


class ArrayTable(NamedTuple):
    entries: Int64Ptr  # [FIRST_OPERAND + operands, array_count]; an operand's row has `id`s
    array_count: int
    task_count: int


def _make_table(*operands: Arrays) -> ArrayTable:
    sizes = [array.size for array in operands[0]]
    *first_tasks, task_count = accumulate((-(-size // CHUNK_SIZE) for size in sizes), initial=0)
    rows = [first_tasks, sizes, *(list(map(id, arrays)) for arrays in operands)]
    return ArrayTable(np.array(rows, np.int64), len(sizes), task_count)


@jitable
def _find_chunk(table: ArrayTable, task: int) -> tuple[int, range, int]:
    """Return the index of the task's array, the offsets of its vectors, and the array's size."""
    entries, count, _ = table
    index, end = 0, count
    while end - index > 1:  # binary search for the last array that starts at or before `task`
        middle = (index + end) // 2
        index, end = (middle, end) if entries[middle] <= task else (index, middle)
    size = entries[SIZE * count + index]
    return index, get_chunk_range(task - entries[index], size), size


@jitable
def _get_operand(table: ArrayTable, operand: int, index: int) -> Float32Ptr:
    return get_array_data(table.entries[(FIRST_OPERAND + operand) * table.array_count + index])


def _launch(
    kernel: ParallelKernel, fallback: Callable[..., None], operands: list[Arrays], params: Array
) -> None:
    """Pass row i of `params` with the i-th arrays. `fallback` takes those in any other layout."""
    is_supported = [array.dtype == FLOAT32 for array in operands[0]]
    for arrays in operands:
        is_supported = [x and a.flags.carray for x, a in zip(is_supported, arrays, strict=True)]
    if not all(is_supported):
        mask = np.array(is_supported)
        fallback(*([*compress(arrays, ~mask)] for arrays in operands), params[~mask])
        operands, params = [[*compress(arrays, mask)] for arrays in operands], params[mask]
    kernel._launch(_make_table(*operands), np.ascontiguousarray(params))


@register_kernel(NUMBA)
@make_replayable
def _foreach_adamw_(
    weights: Arrays, grads: Arrays, exp_avgs: Arrays, exp_avg_sqs: Arrays, params: Array
) -> None:
    operands = [weights, grads, exp_avgs, exp_avg_sqs]
    _launch(_adamw_kernel, reference.foreach_adamw_, operands, params)


@ParallelKernel
def _adamw_kernel(thread_id: int, table: ArrayTable, rows: Float64Ptr) -> None:
    for task in parallel_for(thread_id, table.task_count):
        index, offsets, size = _find_chunk(table, task)
        weight, grad = _get_operand(table, 0, index), _get_operand(table, 1, index)
        exp_avg, exp_avg_sq = _get_operand(table, 2, index), _get_operand(table, 3, index)
        row = rows + 6 * index
        params = AdamWParams(row[0], row[1], row[2], row[3], row[4], row[5])
        for i in offsets:
            n = size - i
            w, m, v = load(weight + i, n), load(exp_avg + i, n), load(exp_avg_sq + i, n)
            w, m, v = formulas.adamw(w, load(grad + i, n), m, v, params)
            store(weight + i, w, n)
            store(exp_avg + i, m, n)
            store(exp_avg_sq + i, v, n)


@register_kernel(NUMBA)
@make_replayable
def _foreach_axpby_(outs: Arrays, xs: Arrays, ys: Arrays, scales: Array) -> None:
    _launch(_axpby_kernel, reference.foreach_axpby_, [outs, xs, ys], scales)


@ParallelKernel
def _axpby_kernel(thread_id: int, table: ArrayTable, scales: Float64Ptr) -> None:
    for task in parallel_for(thread_id, table.task_count):
        index, offsets, size = _find_chunk(table, task)
        out = _get_operand(table, 0, index)
        x, y = _get_operand(table, 1, index), _get_operand(table, 2, index)
        x_scale, y_scale = splat(scales[2 * index]), splat(scales[2 * index + 1])
        for i in offsets:
            n = size - i
            store(out + i, load(x + i, n) * x_scale + load(y + i, n) * y_scale, n)


@register_kernel(NUMBA)
@make_replayable
def _foreach_scale_(xs: Arrays, factors: Array) -> None:
    _launch(_scale_kernel, reference.foreach_scale_, [xs], factors)


@ParallelKernel
def _scale_kernel(thread_id: int, table: ArrayTable, factors: Float64Ptr) -> None:
    for task in parallel_for(thread_id, table.task_count):
        index, offsets, size = _find_chunk(table, task)
        x, factor = _get_operand(table, 0, index), splat(factors[index])
        for i in offsets:
            store(x + i, load(x + i, size - i) * factor, size - i)


@register_kernel(NUMBA)
@make_replayable
def _foreach_sum_of_squares(xs: Arrays) -> Array:
    if not all(x.dtype == FLOAT32 and x.size and x.flags.forc for x in xs):
        return reference.foreach_sum_of_squares(xs)
    table = _make_table(xs)
    partial_sums = allocator.empty((table.task_count,))
    _sum_of_squares_kernel._launch(table, partial_sums)
    return np.add.reduceat(partial_sums, table.entries[FIRST_TASK], dtype=np.float64)


@ParallelKernel
def _sum_of_squares_kernel(thread_id: int, table: ArrayTable, partial_sums: Float32Ptr) -> None:
    for task in parallel_for(thread_id, table.task_count):
        index, offsets, size = _find_chunk(table, task)
        x, total = _get_operand(table, 0, index), splat(0)
        for i in offsets:
            v = load(x + i, size - i)
            total += v * v
        partial_sums[task] = reduce_sum(total)
