"""Allocating and copying arrays like existing ones."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike, DTypeLike

from minigpt.kernels import allocator
from minigpt.kernels.allocator import Array, Shape
from minigpt.kernels.api.checks import check_operand
from minigpt.kernels.dispatch import select_kernels


def empty_like(array: Array, shape: Shape | None = None) -> Array:
    """Return an uninitialized, C-contiguous temporary with the dtype of `array`."""
    return allocator.empty(array.shape if shape is None else shape, array.dtype)


def zeros_like(array: Array, shape: Shape | None = None) -> Array:
    """Return a long-lived array of zeros with the dtype of `array`."""
    return allocator.zeros(array.shape if shape is None else shape, array.dtype)


def asarray(values: ArrayLike, like: Array, dtype: DTypeLike | None = None) -> Array:
    """Return `values` as an array on the device of `like`, without a copy if it already is one."""
    return np.asarray(values, dtype, like=like)


def copy(array: Array) -> Array:
    """Return a C-contiguous copy."""
    return select_kernels(array).copy(array)


def copy_(out: Array, source: Array) -> None:
    """Overwrite `out` with `source`, which has the same shape."""
    check_operand("source", source, out.shape, out.dtype)
    select_kernels(out).copy_(out, source)


def reshape(array: Array, shape: Shape) -> Array:
    """Like `array.reshape`, but a kernel makes the copy if the strides allow no view."""
    if array.flags.c_contiguous:
        return array.reshape(shape)
    try:
        return array.reshape(shape, copy=False)
    except ValueError:  # an invalid `shape` raises it again
        return copy(array).reshape(shape)


def copy_if_overlapping(operand: Array, out: Array) -> Array:
    """As in NumPy, an operand that overlaps `out` is read before `out` is written."""
    return copy(operand) if np.may_share_memory(operand, out) else operand


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    """Like `np.concatenate`, but adjacent slices of one array are joined without a copy."""
    first = parts[0]
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    if _are_adjacent(parts, axis):
        return as_strided(first, shape, first.strides, writeable=False)
    out = empty_like(first, tuple(shape))
    if any(part.dtype != first.dtype for part in parts):
        return np.concatenate(parts, axis, out=out)
    ends = list(accumulate(part.shape[axis] for part in parts))
    for target, part in zip(np.split(out, ends[:-1], axis), parts, strict=True):
        copy_(target, part)
    return out


def _are_adjacent(parts: Sequence[Array], axis: int) -> bool:
    first = parts[0]
    expected_address = first.ctypes.data
    for part in parts:
        if part.base is None or part.base is not first.base or part.dtype != first.dtype:
            return False
        if part.strides != first.strides or part.ctypes.data != expected_address:
            return False
        if _drop_axis(part.shape, axis) != _drop_axis(first.shape, axis):
            return False
        expected_address += part.shape[axis] * part.strides[axis]
    return True


def _drop_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis:][1:]
