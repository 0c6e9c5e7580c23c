"""Element-wise kernels and reductions. A name that ends in an underscore works in place."""

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array
from minigpt.kernels.api.arrays import copy_if_overlapping
from minigpt.kernels.api.checks import check_operand
from minigpt.kernels.dispatch import select_kernels


def add(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return a + b, which have the same shape. `out` may be either of them."""
    check_operand("b", b, a.shape, a.dtype)
    if out is not None:
        check_operand("out", out, a.shape, a.dtype)
        a, b = (x if x is out else copy_if_overlapping(x, out) for x in (a, b))
    return select_kernels(a).add(a, b, out)


def axpby_(out: Array, x: Array, x_scale: float, y: Array, y_scale: float) -> None:
    """out = x * x_scale + y * y_scale."""
    check_operand("x", x, out.shape, out.dtype)
    check_operand("y", y, out.shape, out.dtype)
    x, y = (array if array is out else copy_if_overlapping(array, out) for array in (x, y))
    select_kernels(out).axpby_(out, x, float(x_scale), y, float(y_scale))


def scale_(x: Array, factor: float | Array) -> None:
    """x *= factor, which is a number or a 0-d array."""
    if np.shape(factor):
        raise MinigptError(f"factor must be a single number, got shape {np.shape(factor)}")
    select_kernels(x).scale_(x, factor)


def mean(x: Array) -> Array:
    """Return the mean as a 0-d array. As in PyTorch, it is NaN if there are no elements."""
    return select_kernels(x).mean(x)


def gelu(x: Array, is_tanh: bool) -> Array:
    return select_kernels(x).gelu(x, is_tanh)


def gelu_backward(grad: Array, x: Array, is_tanh: bool) -> Array:
    check_operand("grad", grad, x.shape, x.dtype)
    return select_kernels(x).gelu_backward(grad, x, is_tanh)


def silu(x: Array) -> Array:
    return select_kernels(x).silu(x)


def silu_backward(grad: Array, x: Array) -> Array:
    check_operand("grad", grad, x.shape, x.dtype)
    return select_kernels(x).silu_backward(grad, x)


def swiglu(gate: Array, up: Array) -> Array:
    """Return silu(gate) * up."""
    check_operand("up", up, gate.shape, gate.dtype)
    return select_kernels(gate).swiglu(gate, up)


def swiglu_backward(grad: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    """Return the gradients of `gate` and `up`."""
    check_operand("up", up, gate.shape, gate.dtype)
    check_operand("grad", grad, gate.shape, gate.dtype)
    return select_kernels(gate).swiglu_backward(grad, gate, up)


def dropout(x: Array, p: float, key: int | Array, first_row: int) -> Array:
    """Zero each element of x [rows, cols] with probability p, by a hash of `key` and its index."""
    if x.ndim != 2 or not 0 <= p < 1:
        raise MinigptError(f"dropout needs a matrix and p in [0, 1), got {x.shape} and p={p}")
    return select_kernels(x).dropout(x, float(p), np.asarray(key, np.int64).reshape(()), first_row)
