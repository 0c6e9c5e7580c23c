"""Element-wise kernels and reductions."""

from collections.abc import Callable

import numpy as np

from minigpt.kernels import formulas
from minigpt.kernels.allocator import Array, empty
from minigpt.kernels.dispatch import NUMPY, register_kernel

CHUNK_SIZE = 1 << 14  # elements; a formula's temporary arrays then stay in cache


@register_kernel(NUMPY)
def copy(x: Array) -> Array:
    out = empty(x.shape, x.dtype)
    out[...] = x
    return out


@register_kernel(NUMPY)
def copy_(out: Array, source: Array) -> None:
    out[...] = source


@register_kernel(NUMPY)
def add(a: Array, b: Array, out: Array | None) -> Array:
    return np.add(a, b, out=empty(a.shape, a.dtype) if out is None else out)


@register_kernel(NUMPY)
def axpby_(out: Array, x: Array, x_scale: float, y: Array, y_scale: float) -> None:
    out[...] = x * x_scale + y * y_scale


@register_kernel(NUMPY)
def scale_(x: Array, factor: float | Array) -> None:
    x *= float(factor)


@register_kernel(NUMPY)
def mean(x: Array) -> Array:
    return np.asarray(x.mean(dtype=np.float64) if x.size else np.nan, x.dtype, like=x)


@register_kernel(NUMPY)
def gelu(x: Array, is_tanh: bool) -> Array:
    return _apply_chunked(formulas.gelu_tanh if is_tanh else formulas.gelu_erf, x)


@register_kernel(NUMPY)
def gelu_backward(grad: Array, x: Array, is_tanh: bool) -> Array:
    derivative = formulas.gelu_tanh_derivative if is_tanh else formulas.gelu_erf_derivative
    return _apply_chunked(lambda grad, x: grad * derivative(x), grad, x)


@register_kernel(NUMPY)
def silu(x: Array) -> Array:
    return _apply_chunked(formulas.silu, x)


@register_kernel(NUMPY)
def silu_backward(grad: Array, x: Array) -> Array:
    return _apply_chunked(lambda grad, x: grad * formulas.silu_derivative(x), grad, x)


@register_kernel(NUMPY)
def swiglu(gate: Array, up: Array) -> Array:
    return _apply_chunked(lambda gate, up: formulas.silu(gate) * up, gate, up)


@register_kernel(NUMPY)
def swiglu_backward(grad: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    grad_gate = _apply_chunked(lambda g, v, u: g * u * formulas.silu_derivative(v), grad, gate, up)
    return grad_gate, swiglu(gate, grad)


@register_kernel(NUMPY)
def dropout(x: Array, p: float, key: Array, first_row: int) -> Array:
    rows = np.arange(first_row, first_row + x.shape[0], dtype=np.uint32)[:, None]
    cols = np.arange(x.shape[1], dtype=np.uint32)
    keep_mask = formulas.hash_counter(np.uint32(int(key)), rows, cols) >= int(p * 2**32)
    out = empty(x.shape, x.dtype)
    np.multiply(x, keep_mask * x.dtype.type(1 / (1 - p)), out=out)
    return out


def _apply_chunked(formula: Callable[..., Array], *arrays: Array) -> Array:
    out = empty(arrays[0].shape, arrays[0].dtype)
    flat_out, flat_arrays = out.reshape(-1), [array.reshape(-1) for array in arrays]
    for start in range(0, out.size, CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        flat_out[chunk] = formula(*(array[chunk] for array in flat_arrays))
    return out
