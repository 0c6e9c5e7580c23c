"""Ops that take each element from one operand or another."""

import numpy as np

from minigpt import kernels
from minigpt.autograd.dtypes import BOOL, Operand, as_operand, as_real_array, promote
from minigpt.autograd.engine import allocate_zeros
from minigpt.autograd.ops.common import call_numpy, parse_int, unbroadcast
from minigpt.autograd.recording import record
from minigpt.errors import MinigptError
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor

# Primitives


def where(condition: Operand, input: Operand, other: Operand) -> Tensor:
    """Take `input` where `condition` is true, and `other` elsewhere."""
    if (dtype := as_real_array(condition, "a mask").dtype) != BOOL:
        raise MinigptError(f"a mask must have dtype bool, got {dtype}; compare it, as in mask == 0")
    a, b = promote(input, other, like=condition)
    mask = as_operand(condition, BOOL, a)
    is_a, a_shape, b_shape = mask.data, a.shape, b.shape
    a_needs_grad, b_needs_grad = a.requires_grad, b.requires_grad

    def backward(grad: Array) -> tuple[Array | None, Array | None]:
        zero = allocate_zeros(grad, ())
        return (
            unbroadcast(kernels.where(is_a, grad, zero), a_shape) if a_needs_grad else None,
            unbroadcast(kernels.where(is_a, zero, grad), b_shape) if b_needs_grad else None,
        )

    return record(kernels.where(is_a, a.data, b.data), (a, b), backward, (mask,), owns_grads=True)


def maximum(x: Operand, other: Operand) -> Tensor:
    return _select_extreme(np.maximum, np.less, *promote(x, other))


def minimum(x: Operand, other: Operand) -> Tensor:
    return _select_extreme(np.minimum, np.greater, *promote(x, other))


def _select_extreme(select: np.ufunc, is_discarded: np.ufunc, x: Tensor, other: Tensor) -> Tensor:
    a, b = x.data, other.data

    def backward(grad: Array) -> tuple[Array, Array]:
        grad = np.where(a == b, grad / 2, grad)  # a tie splits the gradient
        grad_a = unbroadcast(np.where(is_discarded(a, b), 0, grad), a.shape)
        return grad_a, unbroadcast(np.where(is_discarded(b, a), 0, grad), b.shape)

    return record(call_numpy(select, a, b), (x, other), backward, saved=(x, other))


# Compositions


def masked_fill(x: Tensor, mask: Operand, value: Operand) -> Tensor:
    """Replace the elements of `x` with `value` where `mask` is true."""
    return where(mask, as_operand(value, x.dtype, x), x).contiguous()


def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise MinigptError("clamp needs min or max")
    has_tensor_bound = isinstance(min, Tensor) or isinstance(max, Tensor)
    out = x if has_tensor_bound else x.detach()
    out = out if min is None else maximum(out, min)
    out = out if max is None else minimum(out, max)
    if has_tensor_bound or not x.requires_grad:
        return out
    # With numbers as bounds, PyTorch's gradient at a bound is 1 if there is one, and 0 with two.
    if min is None or max is None:
        return where(x == out, x, out)
    return where((x > min) & (x < max), x, out)


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements above a diagonal of the last two dimensions."""
    return masked_fill(x, _get_diagonal_indices(x) > parse_int("diagonal", diagonal), 0)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements below a diagonal of the last two dimensions."""
    return masked_fill(x, _get_diagonal_indices(x) < parse_int("diagonal", diagonal), 0)


def _get_diagonal_indices(x: Tensor) -> Array:
    if x.ndim < 2:
        raise MinigptError(f"tril and triu need at least 2 dimensions, got shape {x.shape}")
    rows, cols = (np.arange(size, like=x.data) for size in x.shape[-2:])
    return cols - rows[:, None]
