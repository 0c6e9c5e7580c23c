"""Preparing arrays to be passed as pointers."""

from minigpt.kernels.allocator import Array
from minigpt.kernels.numba_backend.strided import copy


def make_contiguous(x: Array) -> Array:
    return x if x.flags.c_contiguous else copy(x)


def is_writable_contiguous(x: Array) -> bool:
    return x.flags.carray
