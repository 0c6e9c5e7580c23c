"""What Numba lacks: pointers, SIMD vectors and a low-latency parallel loop.

With these names, a kernel reads as ordinary Python.
"""

from minigpt.kernels.numba_backend.runtime import simd_math
from minigpt.kernels.numba_backend.runtime.cpu_features import LANES
from minigpt.kernels.numba_backend.runtime.jit import (
    Float16Ptr,
    Float32Ptr,
    Float64Ptr,
    Int8Ptr,
    Int64Ptr,
    Vector,
    jitable,
)
from minigpt.kernels.numba_backend.runtime.parallel_for import parallel_for
from minigpt.kernels.numba_backend.runtime.pointer import null
from minigpt.kernels.numba_backend.runtime.simd import (
    blend_prefix,
    load,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    select_lt,
    splat,
    store,
)
from minigpt.kernels.numba_backend.runtime.thread_pool import ParallelKernel, get_workspace
from minigpt.kernels.numba_backend.runtime.views import (
    RowMajorView,
    StridedView,
    ceil_div,
    get_submatrix,
    offset_rows,
    round_up,
)

__all__ = [
    "LANES",
    "Float16Ptr",
    "Float32Ptr",
    "Float64Ptr",
    "Int8Ptr",
    "Int64Ptr",
    "ParallelKernel",
    "RowMajorView",
    "StridedView",
    "Vector",
    "blend_prefix",
    "ceil_div",
    "get_submatrix",
    "get_workspace",
    "jitable",
    "load",
    "maximum",
    "null",
    "offset_rows",
    "parallel_for",
    "prefetch",
    "reduce_max",
    "reduce_sum",
    "round_up",
    "select_lt",
    "simd_math",
    "splat",
    "store",
]
