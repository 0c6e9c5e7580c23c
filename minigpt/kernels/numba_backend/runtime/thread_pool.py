"""The worker threads, which run the jobs that `parallel_for` publishes.

They replace Numba's `prange`, whose speed depends on the system's OpenMP, and which aborts the
process after a fork or when two threads call it.
"""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

from minigpt.kernels import allocator, config
from minigpt.kernels.graph import recording_graph
from minigpt.kernels.numba_backend.runtime.atomics import (
    ACTIVE_WORKERS,
    JOB_SEQUENCE,
    JOB_THREAD_COUNT,
    POOL_IN_USE,
    THREAD_COUNT,
    atomic_exchange,
    atomic_fetch_add,
    atomic_load,
    reset_shared_state,
    shared_state,
    wait_for_change,
    wake_thread,
)
from minigpt.kernels.numba_backend.runtime.cpu_features import BOUNDS_CHECK
from minigpt.kernels.numba_backend.runtime.jit import JitFunction
from minigpt.kernels.numba_backend.runtime.parallel_for import run_job
from minigpt.kernels.numba_backend.runtime.views import RowMajorView

SHUTDOWN = -2  # in the JOB_SEQUENCE slot

_workers: list[threading.Thread] = []
_launched_kernels: list[ParallelKernel] = []
_pool_lock = threading.Lock()


class ParallelKernel(JitFunction):
    """A compiled function whose first parameter is `thread_id`. See `parallel_for.py`."""

    def _launch(self, *args: object) -> None:
        """Run it on the other parameters, with an array or None for each pointer.

        Nothing checks an array's dtype or size, so only call it on validated operands.
        """
        if (graph := recording_graph.get()) is not None:
            graph.record_launch(self._run_on_pool, args)
        self._run_on_pool(*args)

    @cached_property
    def _run_on_pool(self) -> Callable[..., None]:
        entry_point = self._entry_point
        with _pool_lock:
            _start_workers()
            _launched_kernels.append(self)
        return partial(entry_point, 0)


class _ThreadState(threading.local):
    workspace = allocator.zeros((0,))


_thread_state = _ThreadState()


def get_workspace(floats_per_thread: int) -> RowMajorView:
    """Return scratch memory for the caller's next kernel, with a row for each thread."""
    row_stride = floats_per_thread + -floats_per_thread % 1024  # whole pages: no false sharing
    owner = recording_graph.get() or _thread_state
    if len(owner.workspace) < (size := row_stride * config.get_num_threads()):
        owner.workspace = allocator.zeros((size,))
    return RowMajorView(owner.workspace, row_stride)


@JitFunction
def _run_worker(thread_id: int) -> None:
    """Run the worker loop until SHUTDOWN. With thread_id == 0, signal SHUTDOWN instead."""
    if thread_id == 0:
        while atomic_exchange(POOL_IN_USE, 1):
            pass
        atomic_exchange(JOB_SEQUENCE, SHUTDOWN)
        for worker_id in range(1, atomic_exchange(THREAD_COUNT, 1)):
            wake_thread(worker_id)
        return
    sequence = 0
    while sequence != SHUTDOWN:
        if sequence % 2 and thread_id < atomic_load(JOB_THREAD_COUNT):
            atomic_fetch_add(ACTIVE_WORKERS, 1)
            if atomic_load(JOB_SEQUENCE) == sequence:  # still open, so thread 0 will wait for us
                run_job(thread_id)
            atomic_fetch_add(ACTIVE_WORKERS, -1)
            wake_thread(0)
        sequence = wait_for_change(thread_id, JOB_SEQUENCE, sequence)


def _start_workers() -> None:
    thread_count = 1 if BOUNDS_CHECK else config.get_num_threads()  # only thread 0 can raise
    if _workers or thread_count == 1:
        return
    reset_shared_state(thread_count)
    for worker_id in range(1, thread_count):
        target = partial(_run_worker._entry_point, worker_id)
        worker = threading.Thread(target=target, name="minigpt", daemon=True)
        with suppress(RuntimeError):  # at interpreter exit, say; its tasks will be stolen
            worker.start()
            _workers.append(worker)
    shared_state[THREAD_COUNT], shared_state[POOL_IN_USE] = thread_count, 0


def _stop_workers() -> None:
    with _pool_lock:
        if _workers:
            _run_worker._entry_point(0)
            for worker in _workers:
                worker.join()
        _reset_pool()


def _reset_pool() -> None:
    """Make the next launch start new workers."""
    _workers.clear()
    while _launched_kernels:
        vars(_launched_kernels.pop()).pop("_run_on_pool", None)


def _reset_after_fork() -> None:
    global _pool_lock
    _pool_lock = threading.Lock()
    shared_state[THREAD_COUNT] = 1  # the workers exist only in the parent
    _reset_pool()


config.thread_count_callbacks.append(_stop_workers)
atexit.register(_stop_workers)  # or a worker could execute code that Python has freed
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
