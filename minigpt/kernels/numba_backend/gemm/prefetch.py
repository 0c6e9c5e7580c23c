"""A software prefetch queue, which the microkernel drains a few entries at a time.

The hardware prefetcher cannot predict the next block of a matrix, and prefetching a whole block at
once would stall for as long as reading it. A queue is an int64 array: a header, then addresses.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from numba import types

from minigpt.kernels.numba_backend.runtime import Float32Ptr, Int64Ptr, StridedView, jitable
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    ADDRESS,
    INT64,
    IRBuilder,
    IRInt,
    Value,
    intrinsic,
)
from minigpt.kernels.numba_backend.runtime.pointer import FLOAT32_PTR, INT64_PTR, IRPointer
from minigpt.kernels.numba_backend.runtime.simd import emit_prefetch

ENTRY_COUNT, CURSOR, RATE, HEADER_SIZE = range(4)
FIXED_POINT_ONE = 1 << 12  # CURSOR and RATE count fractions of an entry
FLOATS_PER_ENTRY = 48  # three cache lines
QUEUE_CAPACITY = 4096
QUEUE_FLOATS = 2 * (HEADER_SIZE + QUEUE_CAPACITY)


@jitable
def init_prefetch_queue(buffer: Float32Ptr) -> Int64Ptr:
    queue = _cast_to_int64_ptr(buffer)
    queue[ENTRY_COUNT], queue[CURSOR], queue[RATE] = 0, 0, 0
    return queue


@jitable
def enqueue_prefetch(queue: Int64Ptr, matrix: StridedView, row_count: int, col_count: int) -> None:
    """Add a block of `matrix` to the queue, as far as it fits."""
    pointer, row_stride, col_stride = matrix
    if col_stride != 1:
        row_count, col_count, row_stride = col_count, row_count, col_stride
    if col_count == row_stride:
        row_count, col_count = 1, row_count * col_count
    count = queue[ENTRY_COUNT]
    for row in range(row_count):
        end = min(col_count, (QUEUE_CAPACITY - count) * FLOATS_PER_ENTRY)
        for col in range(0, end, FLOATS_PER_ENTRY):
            queue[HEADER_SIZE + count] = _get_address(pointer + (row * row_stride + col))
            count += 1
    queue[ENTRY_COUNT] = count


@jitable
def set_prefetch_rate(queue: Int64Ptr, slot_count: int) -> None:
    """Spread the queue's entries over the next `slot_count` prefetch slots."""
    queue[RATE] = min(queue[ENTRY_COUNT] * FIXED_POINT_ONE // slot_count + 1, FIXED_POINT_ONE)


@contextmanager
def open_prefetch_queue(queue: IRPointer) -> Iterator[Callable[[int], None]]:
    """Hold the header in registers, and yield a function that emits some prefetch slots."""
    builder, llvm = queue.builder, queue.builder.llvm
    count, rate = (IRInt(builder, (queue + i).load()) for i in (ENTRY_COUNT, RATE))
    variable = builder.alloca((queue + CURSOR).load())

    def emit_slots(slot_count: int) -> None:
        cursor = IRInt(builder, llvm.load(variable))
        with builder.if_then(cursor < count * FIXED_POINT_ONE):
            for slot in range(slot_count):  # each prefetches the entry at the cursor
                index = (cursor + rate * slot) // FIXED_POINT_ONE
                entry = queue + ((index.minimum(count - 1) if slot else index) + HEADER_SIZE)
                address = llvm.inttoptr(entry.load(), ADDRESS)
                for offset in range(0, FLOATS_PER_ENTRY, 16):
                    emit_prefetch(IRPointer.from_address(builder, FLOAT32_PTR, address) + offset)
            llvm.store((cursor + rate * slot_count).value, variable)

    yield emit_slots
    (queue + CURSOR).store(llvm.load(variable))


@intrinsic(INT64_PTR(FLOAT32_PTR))
def _cast_to_int64_ptr(builder: IRBuilder, pointer: IRPointer) -> Value:
    return pointer.value


@intrinsic(types.int64(FLOAT32_PTR))
def _get_address(builder: IRBuilder, pointer: IRPointer) -> Value:
    return builder.llvm.ptrtoint(pointer.address, INT64)
