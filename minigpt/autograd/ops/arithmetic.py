"""Arithmetic on two operands, which broadcast and are promoted to one dtype."""

import numpy as np

from minigpt import kernels
from minigpt.autograd.dtypes import BOOL, FLOAT32, Operand, is_float, promote
from minigpt.autograd.engine import ignore_float_errors
from minigpt.autograd.ops.common import call_numpy, unbroadcast
from minigpt.autograd.recording import record
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import validate_choice
lazy from minigpt.autograd.tensor import Tensor

# Primitives


def add(x: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """x + alpha * other."""
    if not (
        isinstance(x, Tensor) and isinstance(other, Tensor) and x.data.dtype == other.data.dtype
    ):
        x, other = promote(x, other)
    if alpha != 1:
        return add(x, other * alpha)
    a, b = x.data, other.data
    a_shape, b_shape = a.shape, b.shape
    is_dense = a_shape == b_shape and a.flags.c_contiguous  # as in the residual stream
    out = kernels.add(a, b) if is_dense else _apply_binary("add", a, b)

    def backward(grad: Array) -> tuple[Array, Array]:
        return unbroadcast(grad, a_shape), unbroadcast(grad, b_shape)

    return record(out, (x, other), backward, saved=())


def sub(x: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """x - alpha * other."""
    x, other = promote(x, other)
    if alpha != 1 or x.dtype == BOOL:
        return add(x, -other, alpha=alpha)
    a_shape, b_shape, other_needs_grad = x.shape, other.shape, other.requires_grad

    def backward(grad: Array) -> tuple[Array, Array | None]:
        return unbroadcast(grad, a_shape), -unbroadcast(grad, b_shape) if other_needs_grad else None

    return record(_apply_binary("subtract", x.data, other.data), (x, other), backward, saved=())


def mul(x: Operand, other: Operand) -> Tensor:
    x, other = promote(x, other)
    out, a_shape, b_shape = _apply_binary("multiply", x.data, other.data), x.shape, other.shape
    # Each operand is kept only for the gradient of the other.
    a, b = x.data if other.requires_grad else None, other.data if x.requires_grad else None

    def backward(grad: Array) -> tuple[Array | None, Array | None]:
        grad_a = None if b is None else unbroadcast(_apply_binary("multiply", grad, b), a_shape)
        return grad_a, None if a is None else unbroadcast(
            _apply_binary("multiply", grad, a), b_shape
        )

    saved = [other] * x.requires_grad + [x] * other.requires_grad
    return record(out, (x, other), backward, saved, owns_grads=True)


def div(x: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """x / other. With `rounding_mode`, "floor" or "trunc", integers stay integers."""
    if rounding_mode is not None:
        validate_choice("rounding_mode", rounding_mode, ("floor", "trunc"))
        return _divide_rounded(rounding_mode, *promote(x, other))
    x, other = promote(x, other, minimum=FLOAT32)
    a_shape, b = x.shape, other.data
    a = x.data if other.requires_grad else None

    def backward(grad: Array) -> tuple[Array, Array | None]:
        scaled_grad = _apply_binary("divide", grad, b)
        if a is None:
            return unbroadcast(scaled_grad, a_shape), None
        terms = _apply_binary("multiply", scaled_grad, _apply_binary("divide", a, b))
        return unbroadcast(scaled_grad, a_shape), -unbroadcast(terms, b.shape)

    saved = [other] + [x] * other.requires_grad
    return record(_apply_binary("divide", x.data, b), (x, other), backward, saved, owns_grads=True)


def pow(x: Operand, exponent: Operand) -> Tensor:
    factor_count = exponent if isinstance(exponent, (int, float)) else None
    x, exponent = promote(x, exponent)
    if factor_count in (2, 3):  # many times faster than the C library's pow
        return x * x if factor_count == 2 else x * x * x
    a, b, exponent_needs_grad = x.data, exponent.data, exponent.requires_grad

    def backward(grad: Array) -> tuple[Array, Array | None]:
        # The masks make a gradient 0 where its formula has 0 * inf.
        base = a.astype(np.float64) if exponent_needs_grad else a  # large terms may then cancel
        grad_a = unbroadcast(np.where(b == 0, 0, base ** (b - 1) * b * grad), a.shape)
        if not exponent_needs_grad:
            return grad_a, None
        terms = grad * np.where((a == 0) & (b >= 0), 0, base**b * np.log(base))
        return grad_a, unbroadcast(terms, b.shape)

    return record(call_numpy(np.power, a, b), (x, exponent), backward, saved=(x, exponent))


def remainder(x: Operand, other: Operand) -> Tensor:
    """The result has the sign of `other`, as with Python's %."""
    x, other = promote(x, other)
    _check_divisor(other)
    a, b = x.data, other.data

    def backward(grad: Array) -> tuple[Array, Array]:
        return unbroadcast(grad, a.shape), unbroadcast(-grad * (a // b), b.shape)

    saved = (x, other) * other.requires_grad
    return record(call_numpy(np.remainder, a, b), (x, other), backward, saved)


def _divide_rounded(rounding_mode: str, x: Tensor, other: Tensor) -> Tensor:
    _check_divisor(other)
    a, b = x.data, other.data
    if rounding_mode == "floor":
        out = call_numpy(np.floor_divide, a, b)
    elif is_float(x.dtype):
        out = call_numpy(np.trunc, _apply_binary("divide", a, b))
    else:
        out = call_numpy(np.floor_divide, a - call_numpy(np.fmod, a, b), b)
    return record(out, (x, other), lambda _: (np.zeros_like(a), np.zeros_like(b)), saved=())


def _check_divisor(divisor: Tensor) -> None:
    if divisor.dtype == BOOL:
        raise MinigptError("cannot divide bool tensors with rounding; call .long() on one")
    if not (is_float(divisor.dtype) or divisor.data.all()):
        raise MinigptError("integer division by zero")


@ignore_float_errors
def _apply_binary(op: str, a: Array, b: Array) -> Array:
    return kernels.binary(op, a, b)


# Compositions


def neg(x: Tensor) -> Tensor:
    if x.dtype == BOOL:
        raise MinigptError("cannot negate or subtract bool tensors; invert a mask with ~")
    return x * -1


def scale(x: Tensor, factor: float) -> Tensor:
    return x * float(factor)


def floor_divide(x: Operand, other: Operand) -> Tensor:
    return div(x, other, rounding_mode="floor")


def addcmul(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return x + value * tensor1 * tensor2


def addcdiv(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return x + value * tensor1 / tensor2


def lerp(x: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return x + (end - x) * weight
