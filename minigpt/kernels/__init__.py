"""Kernels take arrays and return arrays. All threads and buffers live in this package.

`api` validates the operands and dispatches. `numpy_backend` defines every kernel, and
`numba_backend` has a compiled float32 form of the hot ones, with the same signature.
"""

# First of all, to record the state of the source files before any of them is loaded.
from minigpt.kernels import source_snapshot  # noqa: F401
from minigpt.kernels.allocator import FLOAT32, Array, Shape, empty, zeros
from minigpt.kernels.api.arrays import (
    asarray,
    concatenate,
    copy,
    copy_,
    empty_like,
    reshape,
    zeros_like,
)
from minigpt.kernels.api.attention import attention, attention_backward, store_kv_
from minigpt.kernels.api.broadcasting import binary, broadcast_shapes, sum_axes, where
from minigpt.kernels.api.elementwise import (
    add,
    axpby_,
    dropout,
    gelu,
    gelu_backward,
    mean,
    scale_,
    silu,
    silu_backward,
    swiglu,
    swiglu_backward,
)
from minigpt.kernels.api.layers import (
    causal_softmax,
    cross_entropy_,
    embedding,
    layer_norm,
    layer_norm_backward,
    quantized_embedding,
    rms_norm,
    rms_norm_backward,
    scatter_add_rows_,
    softmax,
    softmax_backward,
)
from minigpt.kernels.api.matmul import (
    batched_matmul,
    linear_weight_backward,
    matmul,
    quantized_matmul,
    sum_columns,
)
from minigpt.kernels.api.memory import get_address, prevent_replay, read_on_host, view_strided
from minigpt.kernels.api.optimizers import (
    clip_grad_norm_,
    foreach_adamw_,
    foreach_axpby_,
    foreach_scale_,
    foreach_sum_of_squares,
    matrix_polynomial_,
    normalize_matrices_,
)
from minigpt.kernels.api.rotary import rope, rope_tables
from minigpt.kernels.config import (
    get_backend,
    get_cpu_count,
    get_num_threads,
    get_settings,
    has_numba,
    matmul_precision,
    set_num_threads,
    use_backend,
)
from minigpt.kernels.formulas import AdamWParams
from minigpt.kernels.graph import Graph, make_replayable
from minigpt.kernels.kv_layout import KVLayout
from minigpt.kernels.precision import (
    PRECISIONS,
    autocast,
    has_bfloat16,
    list_native_precisions,
    resolve_precision,
)
from minigpt.kernels.quantization import QuantizedMatrix

__all__ = [
    "FLOAT32",
    "PRECISIONS",
    "AdamWParams",
    "Array",
    "Graph",
    "KVLayout",
    "QuantizedMatrix",
    "Shape",
    "add",
    "asarray",
    "attention",
    "attention_backward",
    "autocast",
    "axpby_",
    "batched_matmul",
    "binary",
    "broadcast_shapes",
    "causal_softmax",
    "clip_grad_norm_",
    "concatenate",
    "copy",
    "copy_",
    "cross_entropy_",
    "dropout",
    "embedding",
    "empty",
    "empty_like",
    "foreach_adamw_",
    "foreach_axpby_",
    "foreach_scale_",
    "foreach_sum_of_squares",
    "gelu",
    "gelu_backward",
    "get_address",
    "get_backend",
    "get_cpu_count",
    "get_num_threads",
    "get_settings",
    "has_bfloat16",
    "has_numba",
    "layer_norm",
    "layer_norm_backward",
    "linear_weight_backward",
    "list_native_precisions",
    "make_replayable",
    "matmul",
    "matmul_precision",
    "matrix_polynomial_",
    "mean",
    "normalize_matrices_",
    "prevent_replay",
    "quantized_embedding",
    "quantized_matmul",
    "read_on_host",
    "reshape",
    "resolve_precision",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_tables",
    "scale_",
    "scatter_add_rows_",
    "set_num_threads",
    "silu",
    "silu_backward",
    "softmax",
    "softmax_backward",
    "store_kv_",
    "sum_axes",
    "sum_columns",
    "swiglu",
    "swiglu_backward",
    "use_backend",
    "view_strided",
    "where",
    "zeros",
    "zeros_like",
]
