"""The hot kernels in Numba, for float32. Importing this package registers them all.

Each is a Python function that allocates the result, and a `@ParallelKernel` that it launches.
Those use the pointers, SIMD vectors and parallel loop of `runtime`.
"""

from minigpt.kernels.numba_backend import (  # noqa: F401
    attention,
    cross_entropy,
    elementwise,
    embedding,
    foreach,
    layer_norm,
    matmul,
    reductions,
    rotary,
    softmax,
    strided,
)
