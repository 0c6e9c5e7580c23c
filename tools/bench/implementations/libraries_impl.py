"""The libraries that could replace minigpt's own GEMM and thread pool."""

from typing import Any

import numba
import numpy as np

from minigpt.kernels.numba_backend import matmul
from minigpt.kernels.numba_backend.runtime import Float32Ptr, ParallelKernel, parallel_for
from tools.bench.implementations import PreparedBenchmark, minigpt_impl

CHUNK_SIZE = 4096
CALL_COUNT = 100


def prepare_blas_step(shape: list[Any]) -> PreparedBenchmark:
    """A step with NumPy's BLAS for the GEMM, and minigpt's compiled kernels for the rest."""
    matmul.USE_BLAS = True
    return minigpt_impl.prepare_step(shape)


@ParallelKernel
def _add_on_thread_pool(thread_id: int, x: Float32Ptr, y: Float32Ptr, chunk_count: int) -> None:
    for chunk in parallel_for(thread_id, chunk_count):
        x_chunk, y_chunk = x + chunk * CHUNK_SIZE, y + chunk * CHUNK_SIZE
        for i in range(CHUNK_SIZE):
            y_chunk[i] += x_chunk[i]


def _add_on_prange(x: Any, y: Any, chunk_count: int) -> None:
    for chunk in numba.prange(chunk_count):
        x_chunk, y_chunk = x[chunk * CHUNK_SIZE :], y[chunk * CHUNK_SIZE :]
        for i in range(CHUNK_SIZE):
            y_chunk[i] += x_chunk[i]


def prepare_additions(size: int, pool: str) -> PreparedBenchmark:
    """CALL_COUNT calls of y += x from Python. The output is the sum of y after the first round."""
    x, y = np.ones(size, np.float32), np.zeros(size, np.float32)
    add = (
        numba.njit(_add_on_prange, parallel=True)
        if pool == "prange"
        else _add_on_thread_pool._launch
    )

    def run_additions() -> None:
        for _ in range(CALL_COUNT):
            add(x, y, size // CHUNK_SIZE)

    run_additions()
    return PreparedBenchmark([float(y.sum(dtype=np.float64))], run_additions)
