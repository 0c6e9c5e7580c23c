"""The thread pool's shared counters, atomic operations on them, and waiting for a change."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from minigpt.kernels import allocator
from minigpt.kernels.config import MAX_THREADS
from minigpt.kernels.numba_backend.runtime.cpu_features import FEATURES
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    ADDRESS,
    INT32,
    INT64,
    IRBuilder,
    IRInt,
    Value,
    intrinsic,
)
from minigpt.kernels.numba_backend.runtime.jit import jitable

# Indices into `shared_state`. Slots that different threads write are in different cache lines.
SLOT_STRIDE = 16
POOL_IN_USE, THREAD_COUNT = 0, 1  # THREAD_COUNT includes the calling thread
# JOB_SEQUENCE only increases, and is odd while a job is open.
JOB_SEQUENCE, JOB_THREAD_COUNT, JOB_FUNCTION, JOB_ARGUMENTS = range(SLOT_STRIDE, SLOT_STRIDE + 4)
ACTIVE_WORKERS = 2 * SLOT_STRIDE
# For thread t, add t * SLOT_STRIDE.
NEXT_TASK, IS_SLEEPING, SLEEP_LOCK = range(3 * SLOT_STRIDE, 3 * SLOT_STRIDE + 3)

SPIN_NANOSECONDS = 200_000  # longer than the Python code between two kernels
SYMBOL_NAME = "minigpt_shared_state"

shared_state = allocator.zeros(((3 + MAX_THREADS) * SLOT_STRIDE,), np.int64)
binding.add_symbol(SYMBOL_NAME, shared_state.ctypes.data)


def reset_shared_state(thread_count: int) -> None:
    """Prepare for a new pool. A thread sleeps by acquiring a lock that is already held."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p)
    allocate_lock = prototype(("PyThread_allocate_lock", ctypes.pythonapi))
    shared_state[SLOT_STRIDE:] = 0
    for thread_id in range(thread_count):
        shared_state[SLEEP_LOCK + thread_id * SLOT_STRIDE] = lock = allocate_lock()
        ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 1)


def _get_slot_address(builder: IRBuilder, slot: IRInt) -> Value:
    module = builder.llvm.module
    base = module.globals.get(SYMBOL_NAME) or ir.GlobalVariable(module, INT64, SYMBOL_NAME)
    return builder.llvm.gep(base, [slot.value])


@intrinsic(types.int64(types.int64))
def atomic_load(builder: IRBuilder, slot: IRInt) -> Value:
    return builder.llvm.load_atomic(_get_slot_address(builder, slot), "seq_cst", 8)


@intrinsic(types.none(types.int64, types.int64))
def atomic_store(builder: IRBuilder, slot: IRInt, value: IRInt) -> None:
    builder.llvm.store_atomic(value.value, _get_slot_address(builder, slot), "release", 8)


def _make_read_modify_write(operation: str) -> Any:
    @intrinsic(types.int64(types.int64, types.int64))
    def emit(builder: IRBuilder, slot: IRInt, value: IRInt) -> Value:
        address = _get_slot_address(builder, slot)
        return builder.llvm.atomic_rmw(operation, address, value.value, "seq_cst")

    return emit


# Both return the previous value.
atomic_fetch_add, atomic_exchange = _make_read_modify_write("add"), _make_read_modify_write("xchg")


@intrinsic(types.int64())
def _pause_and_get_time(builder: IRBuilder) -> Value:
    """Execute a spin-loop hint, and return the monotonic clock in nanoseconds."""
    if "sse2" in FEATURES:
        builder.call("llvm.x86.sse2.pause", None)
    now = builder.alloca(INT64(0))
    builder.call("PyTime_MonotonicRaw", INT32, now)
    return builder.llvm.load(now)


@intrinsic(types.none(types.int64))
def _acquire_lock(builder: IRBuilder, lock: IRInt) -> None:
    address = builder.llvm.inttoptr(lock.value, ADDRESS)
    builder.call("PyThread_acquire_lock", INT32, address, INT32(1))


@intrinsic(types.none(types.int64))
def _release_lock(builder: IRBuilder, lock: IRInt) -> None:
    builder.call("PyThread_release_lock", None, builder.llvm.inttoptr(lock.value, ADDRESS))


@jitable
def wait_for_change(thread_id: int, slot: int, value: int) -> int:
    """Return the slot's value once it differs from `value`. Spin at first, then sleep."""
    sleeping_slot = IS_SLEEPING + thread_id * SLOT_STRIDE
    deadline = _pause_and_get_time() + SPIN_NANOSECONDS
    while atomic_load(slot) == value:
        if _pause_and_get_time() > deadline:
            atomic_exchange(sleeping_slot, 1)
            # If `wake_thread` cleared the flag first, it has released the lock, so take it.
            if atomic_load(slot) == value or not atomic_exchange(sleeping_slot, 0):
                _acquire_lock(atomic_load(SLEEP_LOCK + thread_id * SLOT_STRIDE))
    return int(atomic_load(slot))


@jitable
def wake_thread(thread_id: int) -> None:
    """Call this after changing the slot on which the thread may be waiting."""
    sleeping_slot = IS_SLEEPING + thread_id * SLOT_STRIDE
    if atomic_load(sleeping_slot) and atomic_exchange(sleeping_slot, 0):
        _release_lock(atomic_load(SLEEP_LOCK + thread_id * SLOT_STRIDE))
