"""LayerNorm (Ba, Kiros and Hinton, 2016) and RMSNorm (Zhang and Sennrich, 2019), over rows."""

import numpy as np

from minigpt.kernels.allocator import Array, empty
from minigpt.kernels.dispatch import NUMPY, register_kernel
from minigpt.kernels.numpy_backend.matmul import sum_columns


@register_kernel(NUMPY)
def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    out, _ = _normalize(x, eps)
    out *= weight
    out += bias
    return out


@register_kernel(NUMPY)
def layer_norm_backward(
    grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    x_hat, rstd = _normalize(x, eps)
    grad_x = np.multiply(grad, x_hat, out=empty(x.shape, x.dtype))
    grad_weight = sum_columns(grad_x)
    # With g = grad * weight: grad_x = (g - mean(g) - x_hat * mean(g * x_hat)) * rstd
    np.multiply(grad, weight, out=grad_x)
    x_hat *= np.vecdot(grad_x, x_hat)[..., None] / x.shape[-1]
    grad_x -= grad_x.mean(axis=-1, keepdims=True)
    grad_x -= x_hat
    grad_x *= rstd
    return grad_x, grad_weight, sum_columns(grad)


@register_kernel(NUMPY)
def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    out = np.multiply(x, _compute_inverse_rms(x, eps), out=empty(x.shape, x.dtype))
    out *= weight
    return out


@register_kernel(NUMPY)
def rms_norm_backward(grad: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    inverse_rms = _compute_inverse_rms(x, eps)
    normalized = np.multiply(x, inverse_rms, out=empty(x.shape, x.dtype))
    grad_x = np.multiply(grad, normalized, out=empty(x.shape, x.dtype))
    grad_weight = sum_columns(grad_x)
    # With g = grad * weight: grad_x = (g - normalized * mean(g * normalized)) * inverse_rms
    np.multiply(grad, weight, out=grad_x)
    normalized *= np.vecdot(grad_x, normalized)[..., None] / x.shape[-1]
    grad_x -= normalized
    grad_x *= inverse_rms
    return grad_x, grad_weight


def _normalize(x: Array, eps: float) -> tuple[Array, Array]:
    """Return x_hat, with mean 0 and variance 1, and rstd, the reciprocal standard deviation."""
    x_hat = np.subtract(x, x.mean(axis=-1, keepdims=True), out=empty(x.shape, x.dtype))
    x_hat -= x_hat.mean(axis=-1, keepdims=True)  # the rounding error of a large mean
    rstd = _compute_inverse_rms(x_hat, eps)
    x_hat *= rstd
    return x_hat, rstd


def _compute_inverse_rms(x: Array, eps: float) -> Array:
    mean_square: Array = np.vecdot(x, x)[..., None] / x.shape[-1]
    return 1 / np.sqrt(mean_square + eps)
