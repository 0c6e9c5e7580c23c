"""Matrix products: selects a GEMM or GEMV kernel by shape, layout and precision."""

from functools import cache
from math import prod

import numpy as np

from minigpt.kernels import allocator, config
from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.elementwise import sum_partials
from minigpt.kernels.numba_backend.gemm import float32, gemv
from minigpt.kernels.numba_backend.gemm.macrokernel import Gemm
from minigpt.kernels.numba_backend.gemm.partition import GemmShape, partition_gemm
from minigpt.kernels.numba_backend.operands import is_writable_contiguous, make_contiguous
from minigpt.kernels.numba_backend.runtime import RowMajorView, StridedView, ceil_div, get_workspace
from minigpt.kernels.numba_backend.runtime.cpu_features import (
    HAS_BFLOAT16,
    HAS_PAIR_PRODUCTS,
    IS_ARM64,
)
from minigpt.kernels.numpy_backend import matmul as reference
from minigpt.kernels.quantization import QuantizedMatrix
lazy from minigpt.kernels.numba_backend.gemm import bfloat16, int16, quantized

NO_ADDEND = RowMajorView(None, 0)
# Apple's Accelerate runs the GEMM on a matrix unit, which is several times as fast as NEON.
_BLAS_NAME = np.show_config("dicts")["Build Dependencies"]["blas"].get("name")
USE_BLAS = IS_ARM64 and _BLAS_NAME == "accelerate"


@register_kernel(NUMBA)
def _matmul(a: Array, b: Array, bias: Array | None, accumulate_into: Array | None) -> Array:
    k, n = b.shape
    m = a.size // k
    if accumulate_into is not None:
        if bias is not None or not is_writable_contiguous(accumulate_into) or _uses_numpy_gemm():
            return reference.matmul(a, b, bias, accumulate_into)
        _run_gemm(a.reshape(m, k), b, accumulate_into, RowMajorView(accumulate_into, n))
        return accumulate_into
    out = allocator.empty((*a.shape[:-1], n))
    bias = None if bias is None else make_contiguous(bias)
    is_gemv = m <= gemv.MAX_GEMV_ROWS and config.matmul_precision.get() == "float32"
    if is_gemv and b.flags.c_contiguous:
        _run_gemv_row_major(make_contiguous(a), b, bias, out, GemmShape(m, n, k))
    elif is_gemv and b.flags.f_contiguous:
        gemv.gemv_col_major._launch(make_contiguous(a), b, bias, out, GemmShape(m, n, k))
    elif _uses_numpy_gemm():
        return reference.matmul(a, b, bias, None)
    else:
        _run_gemm(a.reshape(m, k), b, out, RowMajorView(bias, 0))
    return out


@register_kernel(NUMBA)
def _quantized_matmul(a: Array, b: QuantizedMatrix, bias: Array | None) -> Array:
    out, shape = allocator.empty((*a.shape[:-1], b.n)), GemmShape(a.size // b.k, b.n, b.k)
    bias = None if bias is None else make_contiguous(bias)
    if b.scales.size:
        workspace = get_workspace(quantized.MC * quantized.get_packed_row_size(b.k))
        operands = make_contiguous(a), b.panels, b.scales, bias
        quantized.gemm_int8._launch(*operands, out, shape, workspace)
    else:
        quantized.gemm_float16._launch(make_contiguous(a), b.panels, bias, out, shape)
    return out


@register_kernel(NUMBA)
def _batched_matmul(a: Array, b: Array) -> Array:
    if not (a.size and b.size) or _uses_numpy_gemm():
        return reference.batched_matmul(a, b)
    out = allocator.empty((*a.shape[:-1], b.shape[-1]))
    _run_gemm(a, b, out, NO_ADDEND, batch_count=prod(a.shape[:-2]))
    return out


@register_kernel(NUMBA)
def _linear_weight_backward(grad: Array, x: Array) -> tuple[Array, Array]:
    if _needs_emulation():
        return reference.linear_weight_backward(grad, x)
    if USE_BLAS:  # a GEMV sums the columns faster than NumPy does
        ones = np.ones(len(grad), grad.dtype)
        return reference.batched_matmul(x.T, grad), _matmul(ones, grad, None, None)
    grads = allocator.empty((x.shape[1] + 1, grad.shape[1]))  # the last row is the bias gradient
    _run_gemm(x.T, make_contiguous(grad), grads, NO_ADDEND, compute_bias_grad=True)
    return grads[:-1], grads[-1]


@cache
def list_native_precisions() -> tuple[str, ...]:
    """The fastest first. Where both exist, bfloat16 is cheaper to pack than int16."""
    is_native = {"bfloat16": HAS_BFLOAT16, "int16": HAS_PAIR_PRODUCTS, "float32": True}
    return tuple(filter(is_native.get, is_native))


def _uses_numpy_gemm() -> bool:
    return USE_BLAS or _needs_emulation()


def _needs_emulation() -> bool:
    precision = config.matmul_precision.get()
    return precision != "float32" and precision not in list_native_precisions()


def _get_gemm() -> Gemm:
    match config.matmul_precision.get():
        case "bfloat16":
            return bfloat16.gemm
        case "int16":
            return int16.gemm
    return float32.gemm


def _run_gemv_row_major(
    a: Array, b: Array, bias: Array | None, out: Array, shape: GemmShape
) -> None:
    k_splits = config.get_num_threads() if b.size >= gemv.MIN_PARALLEL_ELEMENTS else 1
    k_splits = min(k_splits, ceil_div(shape.k, gemv.K_UNROLL))
    partials = out if k_splits == 1 else allocator.empty((k_splits, *out.shape))
    gemv.gemv_row_major._launch(a, b, bias, partials, shape, k_splits)
    if k_splits > 1:
        sum_partials(partials, out)


def _run_gemm(
    a: Array,
    b: Array,
    out: Array,
    c_in: RowMajorView,
    compute_bias_grad: bool = False,
    batch_count: int = 1,
) -> None:
    shape = GemmShape(a.shape[-2], b.shape[-1], b.shape[-2])
    kernel, blocking, workspace_size = _get_gemm()
    partition = partition_gemm(blocking, shape, batch_count, config.get_num_threads())
    k_splits, workspace = partition.k_splits, get_workspace(workspace_size)
    partials = out if k_splits == 1 else allocator.empty((k_splits, *out.shape))
    operands = _as_strided_operand(a), _as_strided_operand(b), partials, c_in
    kernel._launch(*operands, compute_bias_grad, shape, partition, batch_count, workspace)
    if k_splits > 1:
        sum_partials(partials, out)


def _as_strided_operand(x: Array) -> StridedView:
    """Describe a stack of row-major or column-major matrices, copying any other layout."""
    if x.flags.c_contiguous or not x.mT.flags.c_contiguous:
        return StridedView(make_contiguous(x), x.shape[-1], 1)
    return StridedView(x, 1, x.shape[-2])
