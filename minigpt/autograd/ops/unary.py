"""Element-wise functions of one tensor. Each names its NumPy function and its backward function."""

from collections.abc import Callable
from math import log as ln
from math import pi
from typing import Any

import numpy as np
lazy from scipy import special

from minigpt import kernels
from minigpt.autograd.dtypes import is_float, promote_to_float
from minigpt.autograd.ops.common import call_numpy
from minigpt.autograd.recording import record
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor

type Function = Callable[[Array], Any]
type Backward = Callable[[Array, Array], Any]


def _apply_saving_input(function: Function, x: Tensor, backward: Backward) -> Tensor:
    """`backward(grad, x)` reads the input."""
    data, out = x.data, call_numpy(function, x.data)
    return record(out, (x,), lambda grad: (backward(grad, data),), saved=(x,), owns_grads=True)


def _apply_saving_output(function: Function, x: Tensor, backward: Backward) -> Tensor:
    """`backward(grad, y)` reads the result."""
    y = call_numpy(function, x.data)
    return record(y, (x,), lambda g: (backward(g, y),), (), saves_output=True, owns_grads=True)


def _apply_step_function(function: Function, x: Tensor) -> Tensor:
    """A piecewise constant function, whose gradient is zero."""
    return record(call_numpy(function, x.data), (x,), lambda g: (np.zeros_like(g),), saved=())


def exp(x: Tensor) -> Tensor:
    return _apply_saving_output(np.exp, promote_to_float(x), lambda grad, y: grad * y)


def expm1(x: Tensor) -> Tensor:
    return _apply_saving_output(np.expm1, promote_to_float(x), lambda grad, y: grad * (y + 1))


def log(x: Tensor) -> Tensor:
    return _apply_saving_input(np.log, promote_to_float(x), lambda grad, x: grad / x)


def log2(x: Tensor) -> Tensor:
    return _apply_saving_input(np.log2, promote_to_float(x), lambda grad, x: grad / (x * ln(2)))


def log10(x: Tensor) -> Tensor:
    return _apply_saving_input(np.log10, promote_to_float(x), lambda grad, x: grad / (x * ln(10)))


def log1p(x: Tensor) -> Tensor:
    return _apply_saving_input(np.log1p, promote_to_float(x), lambda grad, x: grad / (x + 1))


def sqrt(x: Tensor) -> Tensor:
    return _apply_saving_output(np.sqrt, promote_to_float(x), lambda grad, y: grad / (2 * y))


def rsqrt(x: Tensor) -> Tensor:
    return _apply_saving_output(
        lambda x: 1 / np.sqrt(x), promote_to_float(x), lambda grad, y: -0.5 * grad * y * y * y
    )


def sin(x: Tensor) -> Tensor:
    return _apply_saving_input(np.sin, promote_to_float(x), lambda grad, x: grad * np.cos(x))


def cos(x: Tensor) -> Tensor:
    return _apply_saving_input(np.cos, promote_to_float(x), lambda grad, x: -grad * np.sin(x))


def tanh(x: Tensor) -> Tensor:
    return _apply_saving_output(np.tanh, promote_to_float(x), lambda grad, y: grad * (1 - y * y))


def sigmoid(x: Tensor) -> Tensor:
    return _apply_saving_output(
        lambda x: 1 / (1 + np.exp(-x)), promote_to_float(x), lambda grad, y: grad * y * (1 - y)
    )


def erf(x: Tensor) -> Tensor:
    return _apply_saving_input(
        special.erf, promote_to_float(x), lambda g, x: g * np.exp(-x * x) * (2 / pi**0.5)
    )


def relu(x: Tensor) -> Tensor:
    def backward(grad: Array, y: Array) -> Array:
        return kernels.where(call_numpy(np.less_equal, y, 0), np.zeros_like(y, shape=()), grad)

    return _apply_saving_output(lambda x: np.maximum(x, 0), x, backward)


def abs(x: Tensor) -> Tensor:
    return _apply_saving_input(np.abs, x, lambda grad, x: grad * _get_sign(x))


def sign(x: Tensor) -> Tensor:
    return _apply_step_function(_get_sign, x)


def _get_sign(x: Array) -> Array:
    """Unlike `np.sign`, this is 0 for NaN."""
    return np.subtract(x > 0, x < 0, dtype=x.dtype) if x.dtype.kind != "b" else x.copy()


def floor(x: Tensor) -> Tensor:
    return _apply_step_function(np.floor, x)


def ceil(x: Tensor) -> Tensor:
    return _apply_step_function(np.ceil, x)


def round(x: Tensor, *, decimals: int = 0) -> Tensor:
    """Halves round to the even neighbour."""
    return (
        _apply_step_function(lambda x: np.round(x, decimals), x) if is_float(x.dtype) else x.clone()
    )


def square(x: Tensor) -> Tensor:
    return x**2


def reciprocal(x: Tensor) -> Tensor:
    return 1 / x
