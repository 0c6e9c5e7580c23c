"""Matrix products: [M, K] @ [K, N] -> [M, N]."""

from typing import NoReturn

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array, Shape
from minigpt.kernels.api.arrays import copy_if_overlapping
from minigpt.kernels.api.checks import check_array, check_operand
from minigpt.kernels.dispatch import select_kernels
from minigpt.kernels.quantization import QuantizedMatrix


def matmul(
    a: Array, b: Array, bias: Array | None = None, accumulate_into: Array | None = None
) -> Array:
    """Return a [..., K] @ b [K, N] + bias [N], or add that to `accumulate_into` and return it."""
    dtype, b_shape = a.dtype, b.shape
    if len(b_shape) != 2 or a.shape[-1:] != b_shape[:1] or not (a.size and b_shape[1]):
        _reject_shapes(a.shape, b_shape)
    check_array("b", b, dtype)
    if bias is not None:
        check_operand("bias", bias, b_shape[1:], dtype)
    if accumulate_into is not None:
        check_operand("accumulate_into", accumulate_into, (*a.shape[:-1], b_shape[1]), dtype)
        a, b = copy_if_overlapping(a, accumulate_into), copy_if_overlapping(b, accumulate_into)
    return select_kernels(a).matmul(a, b, bias, accumulate_into)


def quantized_matmul(a: Array, b: QuantizedMatrix, bias: Array | None = None) -> Array:
    """Return a [..., K] @ b [K, N] + bias [N]."""
    if not isinstance(b, QuantizedMatrix):
        raise MinigptError(f"b must be a QuantizedMatrix, got {type(b).__name__}")
    if a.shape[-1:] != (b.k,) or not a.size:
        _reject_shapes(a.shape, (b.k, b.n))
    if bias is not None:
        check_operand("bias", bias, (b.n,), a.dtype)
    return select_kernels(a).quantized_matmul(a, b, bias)


def batched_matmul(a: Array, b: Array) -> Array:
    """Return a [..., M, K] @ b [..., K, N], with the leading dimensions broadcast."""
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        _reject_shapes(a.shape, b.shape)
    check_array("b", b, a.dtype)
    if a.shape[:-2] != b.shape[:-2]:
        try:
            batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise MinigptError(f"shapes {a.shape} and {b.shape} do not broadcast") from None
        a, b = (np.broadcast_to(x, batch_shape + x.shape[-2:]) for x in (a, b))
    return select_kernels(a).batched_matmul(a, b)


def linear_weight_backward(grad: Array, x: Array) -> tuple[Array, Array]:
    """Return the gradients of weight [K, N] and bias [N], given grad [..., N] and x [..., K]."""
    if grad.shape[:-1] != x.shape[:-1] or not (grad.ndim and x.ndim and grad.size and x.size):
        _reject_shapes(x.shape[::-1], grad.shape)
    check_array("x", x, grad.dtype)
    grad_rows, x_rows = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
    return select_kernels(grad).linear_weight_backward(grad_rows, x_rows)


def sum_columns(x: Array) -> Array:
    """Return the sum of x [..., N] over all axes but the last."""
    return select_kernels(x).sum_columns(x)


def _reject_shapes(a: Shape, b: Shape) -> NoReturn:
    raise MinigptError(f"cannot multiply shapes {a} and {b}; expected [..., K] and [K, N]")
