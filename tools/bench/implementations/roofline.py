"""The two hardware limits of the roofline model: peak FMA throughput and memory bandwidth.

They are measured in the same rounds as the other cases, since both vary on a shared machine.
"""

import numpy as np

from minigpt import kernels
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    ParallelKernel,
    load,
    parallel_for,
    prefetch,
    splat,
    store,
)
from tools.bench.implementations import PreparedBenchmark

CHAINS = 12  # independent sums: enough to hide the latency of every unit
ROUNDS = 200_000


def prepare_fma_peak(flop_count: int) -> PreparedBenchmark:
    """Execute `flop_count` FLOPs on register operands."""
    task_count = max(round(flop_count / (2 * LANES * CHAINS * ROUNDS)), 1)
    values = np.zeros((task_count, CHAINS * LANES), np.float32)
    _multiply_add_kernel._launch(values, task_count)  # a warm-up, so that compilation is not timed
    return PreparedBenchmark([], lambda: _multiply_add_kernel._launch(values, task_count))


@ParallelKernel
def _multiply_add_kernel(thread_id: int, values: Float32Ptr, task_count: int) -> None:
    for task in parallel_for(thread_id, task_count):
        pointer = values + task * CHAINS * LANES
        x = load(pointer, LANES)
        a, b, c, d, e, f, g, h, i, j, k, m = (
            x + 1,
            x + 2,
            x + 3,
            x + 4,
            x + 5,
            x + 6,
            x - 1,
            x - 2,
            x - 3,
            x - 4,
            x - 5,
            x - 6,
        )
        for _ in range(ROUNDS):
            a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
            g, h, i, j, k, m = g * x + x, h * x + x, i * x + x, j * x + x, k * x + x, m * x + x
        store(pointer, a + b + c + d + e + f + g + h + i + j + k + m, LANES)


def prepare_memory_bandwidth(byte_count: int, repeat_count: int) -> PreparedBenchmark:
    """Read an array of `byte_count` bytes `repeat_count` times, in four streams per thread."""
    thread_count = kernels.get_num_threads()
    stream_length = byte_count // (16 * thread_count) // 16 * 16
    values = kernels.zeros((4 * thread_count * stream_length,))
    values.fill(1)
    sums = kernels.zeros((thread_count, LANES))

    def read_array(count: int = repeat_count) -> None:
        for _ in range(count):
            _read_kernel._launch(values, stream_length, sums, thread_count)

    read_array(1)  # a warm-up, so that compilation is not timed
    return PreparedBenchmark([], read_array)


@ParallelKernel
def _read_kernel(
    thread_id: int, values: Float32Ptr, length: int, sums: Float32Ptr, thread_count: int
) -> None:
    for task in parallel_for(thread_id, thread_count):
        total = splat(0)
        for i in range(0, length, 16):  # one load for each cache line
            for stream in range(4):
                pointer = values + ((4 * task + stream) * length + i)
                prefetch(pointer + 512)
                total += load(pointer, LANES)
        store(sums + task * LANES, total, LANES)
