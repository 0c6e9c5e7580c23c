"""`parallel_for` runs every task exactly once, in any state of the thread pool."""

import faulthandler
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minigpt import MinigptError, kernels
from minigpt.kernels.numba_backend.runtime import Int64Ptr, ParallelKernel, atomics, parallel_for
from minigpt.kernels.numba_backend.runtime.atomics import IS_SLEEPING, SLOT_STRIDE

TIMEOUT_SECONDS = 60


@ParallelKernel
def _count_runs_kernel(
    thread_id: int, run_counts: Int64Ptr, thread_ids: Int64Ptr, task_count: int, spin_count: int
) -> None:
    for task in parallel_for(thread_id, task_count):
        for _ in range(spin_count):
            atomics.atomic_load(0)  # takes time, and cannot be optimized away
        run_counts[task] += 1
        thread_ids[task] = thread_id


def run_tasks(task_count, spin_count=100):
    """Assert that each task runs once, and return the ids of the threads that ran one."""
    run_counts, thread_ids = np.zeros((2, task_count), np.int64)
    _count_runs_kernel._launch(run_counts, thread_ids, task_count, spin_count)
    assert (run_counts == 1).all()
    return set(thread_ids.tolist())


def is_worker_used():
    return any(run_tasks(64, 100_000) - {0} for _ in range(2000))


def are_workers_sleeping():
    return all(atomics.shared_state[IS_SLEEPING + worker_id * SLOT_STRIDE] for worker_id in (1, 2))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"{condition.__name__} timed out"
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def deadlock_watchdog():
    """No exception can end a deadlock in compiled code, so dump the stacks and exit."""
    faulthandler.dump_traceback_later(3 * TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def three_threads(deadlock_watchdog, restore_thread_count):
    kernels.set_num_threads(3)


@pytest.mark.parametrize("thread_count", [1, 2, 3, 8])
def test_parallel_for_runs_each_task_once(thread_count):
    kernels.set_num_threads(thread_count)
    for task_count in [*range(20), 1000] * 50:
        assert run_tasks(task_count) <= set(range(thread_count))
    assert [thread.name for thread in threading.enumerate()].count("minigpt") == thread_count - 1


def test_idle_workers_sleep_and_wake_for_next_job():
    run_tasks(8)
    wait_until(are_workers_sleeping)
    assert is_worker_used()


def test_parallel_for_supports_concurrent_callers():
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(run_tasks, [50] * 2000))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_thread_pool_restarts_in_child_after_fork_during_job():
    stop_event = threading.Event()

    def run_jobs():
        while not stop_event.is_set():
            run_tasks(16, 100_000)

    run_tasks(8)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_jobs)
        try:
            with multiprocessing.get_context("fork").Pool(1) as process_pool:
                assert process_pool.apply_async(is_worker_used).get(TIMEOUT_SECONDS)
        finally:
            stop_event.set()
        future.result()


@pytest.mark.parametrize("count", [0, -1, 257, 1.5])
def test_set_num_threads_rejects_invalid_count(count):
    with pytest.raises(MinigptError, match=r"in \[1, 256\]"):
        kernels.set_num_threads(count)
