"""Matrix products: [M, K] @ [K, N] -> [M, N]."""

import numpy as np

from minigpt.kernels.allocator import FLOAT32, Array, empty
from minigpt.kernels.config import matmul_precision
from minigpt.kernels.dispatch import NUMPY, register_kernel, select_kernels
from minigpt.kernels.quantization import ACTIVATION_LIMIT, QuantizedMatrix
from minigpt.kernels.rounding import round_operand, round_to_integers


@register_kernel(NUMPY)
def matmul(a: Array, b: Array, bias: Array | None, accumulate_into: Array | None) -> Array:
    out = batched_matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    if bias is not None:
        out += bias
    return out if accumulate_into is None else np.add(accumulate_into, out, out=accumulate_into)


@register_kernel(NUMPY)
def quantized_matmul(a: Array, b: QuantizedMatrix, bias: Array | None) -> Array:
    if b.scales.size and a.dtype == FLOAT32:
        a = round_to_integers(a, ACTIVATION_LIMIT, -1)
    with matmul_precision.set("float32"):
        return matmul(a, b.dequantize_columns(np.arange(b.n)).T, bias, None)


@register_kernel(NUMPY)
def batched_matmul(a: Array, b: Array) -> Array:
    out = empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    precision = matmul_precision.get() if a.dtype == FLOAT32 else "float32"
    return np.matmul(round_operand(a, precision, -1), round_operand(b, precision, -2), out=out)


@register_kernel(NUMPY)
def linear_weight_backward(grad: Array, x: Array) -> tuple[Array, Array]:
    return batched_matmul(x.T, grad), sum_columns(grad)


@register_kernel(NUMPY)
def sum_columns(x: Array) -> Array:
    sums: Array = select_kernels(x).sum_axes(x, tuple(range(x.ndim - 1)))
    return sums.reshape(x.shape[-1:])
