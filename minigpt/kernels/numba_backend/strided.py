"""Copies, arithmetic and masking on strided and broadcast operands, all in one loop nest.

Adjacent axes are merged until at most four remain. A broadcast axis has a stride of 0. Along the
last axis an operand is either contiguous or constant, and NumPy handles any other layout.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minigpt.kernels import allocator
from minigpt.kernels.allocator import FLOAT32, Array, Shape
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.graph import make_replayable
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    ParallelKernel,
    Vector,
    ceil_div,
    jitable,
    load,
    parallel_for,
    select_lt,
    splat,
    store,
)
from minigpt.kernels.numpy_backend import broadcasting, elementwise

ELEMENTS_PER_TASK = 8192
COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, WHERE = range(6)
OPCODES = frozendict(add=ADD, subtract=SUBTRACT, multiply=MULTIPLY, divide=DIVIDE)


class Axes(NamedTuple):
    """A size, an index, or a stride in elements, for each of the four axes."""

    outer: int
    middle: int
    row: int
    col: int


class Operand(NamedTuple):
    pointer: Float32Ptr
    strides: Axes


class Layout(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes


UNUSED = Operand(None, Axes(0, 0, 0, 0))
FLAT_STRIDES = Axes(0, 0, 0, 1)


@register_kernel(NUMBA)
def copy(x: Array) -> Array:
    out = allocator.empty(x.shape, x.dtype)
    if x.dtype is FLOAT32 and x.flags.carray:  # the common case, with less Python
        operands = Operand(out, FLAT_STRIDES), Operand(x, FLAT_STRIDES), UNUSED, UNUSED
        _map_kernel._launch(COPY, Axes(1, 1, 1, x.size), *operands)
        return out
    return out if x.dtype == FLOAT32 and _try_launch(COPY, out, x) else elementwise.copy(x)


@register_kernel(NUMBA)
def _copy_(out: Array, source: Array) -> None:
    is_safe = out.flags.writeable and not np.may_share_memory(out, source)
    if not (is_safe and _try_launch(COPY, out, source)):
        elementwise.copy_(out, source)


@register_kernel(NUMBA)
def _binary(op: str, a: Array, b: Array, shape: Shape) -> Array:
    out = allocator.empty(shape)
    return out if _try_launch(OPCODES[op], out, a, b) else broadcasting.binary(op, a, b, shape)


@register_kernel(NUMBA)
def _where(condition: Array, a: Array, b: Array, shape: Shape) -> Array:
    out = allocator.empty(shape)
    if _try_launch(WHERE, out, a, b, _convert_mask(condition)):
        return out
    return broadcasting.where(condition, a, b, shape)


@make_replayable
def _convert_mask(condition: Array) -> Array:
    """Return 1.0 for true and 0.0 for false, so that the mask loads as any other operand."""
    mask = allocator.empty(condition.shape)
    mask[...] = condition
    return mask


def _try_launch(opcode: int, out: Array, *inputs: Array) -> bool:
    """Run the kernel, unless the layout of an operand rules that out."""
    arrays = out, *inputs
    if (merged := _merge_axes(*[Layout(x.shape, x.strides) for x in arrays])) is None:
        return False
    operands = [*map(Operand, arrays, merged[1:], strict=True), UNUSED, UNUSED]
    _map_kernel._launch(opcode, merged[0], *operands[:4])
    return True


@lru_cache(maxsize=1024)
def _merge_axes(*layouts: Layout) -> list[Axes] | None:
    """Return the merged sizes, then each operand's strides. The first operand is the output."""
    shape = layouts[0].shape
    sizes: list[int] = []  # last axis first
    axis_strides: list[list[int]] = []  # for each of those axes, the stride of each operand
    for axis in range(-1, -len(shape) - 1, -1):
        strides = [
            x.strides[axis] if -axis <= len(x.shape) and x.shape[axis] > 1 else 0 for x in layouts
        ]
        if sizes and strides == [stride * sizes[-1] for stride in axis_strides[-1]]:
            sizes[-1] *= shape[axis]
        elif shape[axis] != 1:
            sizes.append(shape[axis])
            axis_strides.append(strides)
    while len(sizes) < 4:
        sizes.append(1)
        axis_strides.append([0] * len(layouts))
    element_strides, misalignments = np.divmod(axis_strides[::-1], FLOAT32.itemsize)
    col_strides = element_strides[-1]
    has_vector_rows = set(col_strides) <= {0, 1} and (col_strides[0] or sizes[0] == 1)
    if len(sizes) > 4 or misalignments.any() or not has_vector_rows:
        return None
    return [Axes(*values) for values in (sizes[::-1], *element_strides.T.tolist())]


@ParallelKernel
def _map_kernel(
    thread_id: int, opcode: int, sizes: Axes, out: Operand, a: Operand, b: Operand, mask: Operand
) -> None:
    size = sizes.outer * sizes.middle * sizes.row * sizes.col
    for task in parallel_for(thread_id, ceil_div(size, ELEMENTS_PER_TASK)):
        start = task * ELEMENTS_PER_TASK
        index, remaining = _unravel_index(start, sizes), min(ELEMENTS_PER_TASK, size - start)
        while remaining:
            count = min(sizes.col - index.col, remaining)
            out_row, a_row = _advance(out, index).pointer, _advance(a, index)
            b_row, mask_row = _advance(b, index), _advance(mask, index)
            for i in range(0, count, LANES):
                n = count - i
                v = _load_vector(a_row, i, n)
                if opcode == WHERE:
                    v = select_lt(0, _load_vector(mask_row, i, n), v, _load_vector(b_row, i, n))
                elif opcode != COPY:
                    v = _apply_binary(opcode, v, _load_vector(b_row, i, n))
                store(out_row + i, v, n)
            index, remaining = _get_next_row(index, sizes), remaining - count


@jitable
def _apply_binary(opcode: int, a: Vector, b: Vector) -> Vector:
    if opcode == MULTIPLY:
        return a * b
    if opcode == DIVIDE:
        return a / b
    return a + b if opcode == ADD else a - b


@jitable
def _load_vector(row: Operand, col: int, count: int) -> Vector:
    return load(row.pointer + col, count) if row.strides.col else splat(row.pointer[0])


@jitable
def _advance(operand: Operand, index: Axes) -> Operand:
    pointer, strides = operand
    offset = index.outer * strides.outer + index.middle * strides.middle + index.row * strides.row
    return Operand(pointer + (offset + index.col * strides.col), strides)


@jitable
def _unravel_index(flat_index: int, sizes: Axes) -> Axes:
    flat_row, col = divmod(flat_index, sizes.col)
    matrix, row = divmod(flat_row, sizes.row)
    return Axes(matrix // sizes.middle, matrix % sizes.middle, row, col)


@jitable
def _get_next_row(index: Axes, sizes: Axes) -> Axes:
    """Count with carries, since a division for each short row would be slow."""
    if index.row + 1 < sizes.row:
        return Axes(index.outer, index.middle, index.row + 1, 0)
    if index.middle + 1 < sizes.middle:
        return Axes(index.outer, index.middle + 1, 0, 0)
    return Axes(index.outer + 1, 0, 0, 0)
