"""Aligned arrays, and a caching allocator for large temporary ones.

A new large array costs a page fault for every 4 kB, a third of a small training step in all. So
`empty` reuses blocks, and a block returns to its free list when its last array or view is deleted.
"""

import ctypes
import sys
import weakref
from collections import defaultdict
from contextvars import ContextVar
from itertools import count, islice
from math import prod
from pickle import PickleBuffer
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = NDArray[Any]
type Shape = tuple[int, ...]

FLOAT32 = np.dtype(np.float32)
CACHE_LINE = 64
MIN_POOLED_ELEMENTS = 4096  # malloc is faster below this
MAX_EXCESS_BYTES = 64 << 20  # idle memory allowed beyond half the peak of allocated memory
MIN_TRIM_INTERVAL, MAX_TRIM_INTERVAL = 512, 16384  # in calls of `empty`


def zeros(shape: Shape, dtype: DTypeLike = FLOAT32) -> Array:
    """Return a long-lived array that starts on a cache line. Unwritten pages use no memory."""
    block = np.zeros(prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -block.ctypes.data % CACHE_LINE)


def empty(shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> Array:
    """Return an uninitialized temporary array."""
    pool = private_pool.get() or _pool
    if (now := next(pool.clock)) >= pool.next_trim:
        pool.trim(now)
    if (element_count := prod(shape)) < MIN_POOLED_ELEMENTS:
        return np.empty(shape, dtype)
    size = element_count * dtype.itemsize
    size += -size % (1 << size.bit_length() - 4)  # eight size classes for each power of two
    free_list = pool.free_lists[size]
    try:
        block = free_list.pop().block  # the most recently freed is the most likely to be in cache
    except IndexError:
        block = pool.allocate_block(size)
    array = np.ndarray(shape, dtype, block)
    # The callback is a C method. Python code in a finalizer would swallow a KeyboardInterrupt.
    reference = pool.references[id(block)] = _BlockReference(array, free_list.append)
    reference.block, reference.allocated_at = block, now
    return array


def advance_clock(call_count: int) -> None:
    """Count calls of `empty` that a replay skips, so that idle blocks are still released."""
    next(islice(_pool.clock, call_count, call_count), None)


def get_owner(array: Array) -> Array:
    """Return the array whose memory `array` is a view of, or `array` itself."""
    base: object = array
    while (base := getattr(base, "base", None)) is not None:  # `as_strided` inserts a non-array
        array = base if isinstance(base, np.ndarray) else array
    return array


class _BlockReference(weakref.ref[Array]):
    """A weak reference to a pooled array, which joins the free list when that array is deleted."""

    __slots__ = ("allocated_at", "block")
    allocated_at: int
    block: PickleBuffer  # not an ndarray, so views keep the array alive and not just its memory


class _Pool:
    def __init__(self) -> None:
        self.free_lists: defaultdict[int, list[_BlockReference]] = defaultdict(list)  # by bytes
        self.references: dict[int, _BlockReference] = {}  # of every block, by its id
        self.reserved_bytes = self.peak_allocated_bytes = 0
        self.clock = count()
        self.trim_interval = self.next_trim = MIN_TRIM_INTERVAL
        self.trimmed_sizes: dict[int, int] = {}  # size -> the time at which a block was released

    def allocate_block(self, size: int) -> PickleBuffer:
        """Grow the pool, and release free blocks if changing shapes have accumulated too many."""
        block = PickleBuffer(zeros((size,), np.uint8))
        if self.next_trim - self.trimmed_sizes.get(size, -np.inf) <= MAX_TRIM_INTERVAL:
            # The workload's cycle is longer than the interval, so the last trim was premature.
            self.trim_interval = min(2 * self.trim_interval, MAX_TRIM_INTERVAL)
            self.trimmed_sizes.clear()
        free_lists = list(self.free_lists.items())
        self.reserved_bytes += size
        free_bytes = sum(block_size * len(free_list) for block_size, free_list in free_lists)
        self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.reserved_bytes - free_bytes)
        limit = self.peak_allocated_bytes * 3 // 2 + MAX_EXCESS_BYTES
        for block_size, free_list in free_lists:
            while free_list and self.reserved_bytes > limit:
                self._release_oldest(block_size)
        return block

    def trim(self, now: int) -> None:
        """Release the free blocks that were not allocated during the last interval."""
        self.next_trim = now + self.trim_interval
        cutoff, previous_bytes = now - self.trim_interval, self.reserved_bytes
        for size, free_list in list(self.free_lists.items()):
            while any(reference.allocated_at < cutoff for reference in free_list[:1]):
                self._release_oldest(size)
                self.trimmed_sizes[size] = now
        if self.reserved_bytes < previous_bytes:
            _trim_heap()

    def _release_oldest(self, size: int) -> None:
        try:
            reference = self.free_lists[size].pop(0)
        except IndexError:  # another thread took it
            return
        self.references.pop(id(reference.block), None)
        self.reserved_bytes -= size


class PrivatePool(_Pool):
    """Borrows blocks from the shared pool, so that no other code gets them while it exists."""

    def allocate_block(self, size: int) -> PickleBuffer:
        with private_pool.set(None):
            return PickleBuffer(empty((size,), np.dtype(np.uint8)))

    def trim(self, now: int) -> None:
        self.next_trim = sys.maxsize

    def create_alias(self, array: Array) -> Array:
        """Return a view of the same memory that does not keep its block from being reused."""
        owner = get_owner(array)
        if id(owner.base) not in self.references:
            return array
        offset = 0 if array is owner else array.ctypes.data - owner.ctypes.data
        return np.ndarray(array.shape, array.dtype, owner.base, offset, array.strides)


def _trim_heap() -> None:
    """Return freed memory to the system. glibc keeps freed blocks of up to 32 MB in its heap."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))


_pool = _Pool()
private_pool: ContextVar[PrivatePool | None] = ContextVar("private_pool", default=None)
