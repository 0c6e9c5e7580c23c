"""Element-wise formulas that both backends share.

The NumPy kernels call them on arrays. The Numba kernels call them on SIMD vectors, for which
`numba_backend/runtime/simd_math.py` overloads the primitives.
"""

import math
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import special

type Values = Any  # an array or a SIMD vector

SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
GELU_CUBIC_COEFF = 0.044715
INV_SQRT_2PI = 1 / math.sqrt(2 * math.pi)


class AdamWParams(NamedTuple):
    step_size: float  # lr / bias_correction1
    decay_factor: float  # 1 - lr * weight_decay
    beta1: float
    beta2: float
    inv_sqrt_bias_correction2: float
    eps: float


# Primitives


def exp(x: Values) -> Values:
    return np.exp(x)


def sqrt(x: Values) -> Values:
    return np.sqrt(x)


def absolute(x: Values) -> Values:
    return np.abs(x)


def sigmoid_2x(x: Values) -> Values:
    return 0.5 + 0.5 * np.tanh(x)


def normal_cdf(x: Values) -> Values:
    return 0.5 + 0.5 * special.erf(x * math.sqrt(0.5))


# Composite formulas


def sigmoid_2x_derivative(x: Values) -> Values:
    """2 * s * (1 - s) for s = sigmoid(2x), written without the cancellation in 1 - s."""
    decay = exp(absolute(x) * -2)
    reciprocal = 1 / (1 + decay)
    return 2 * decay * reciprocal * reciprocal


def gelu_erf(x: Values) -> Values:
    """GELU (Hendrycks and Gimpel, 2016): x times the standard normal CDF of x."""
    return x * normal_cdf(x)


def gelu_erf_derivative(x: Values) -> Values:
    return normal_cdf(x) + x * INV_SQRT_2PI * exp(x * x * -0.5)


def gelu_tanh(x: Values) -> Values:
    """The same paper's tanh approximation, which GPT-2 uses."""
    return x * sigmoid_2x(x * (SQRT_2_OVER_PI + SQRT_2_OVER_PI * GELU_CUBIC_COEFF * (x * x)))


def gelu_tanh_derivative(x: Values) -> Values:
    square = x * x
    inner = x * (SQRT_2_OVER_PI + SQRT_2_OVER_PI * GELU_CUBIC_COEFF * square)
    inner_derivative = SQRT_2_OVER_PI + 3 * SQRT_2_OVER_PI * GELU_CUBIC_COEFF * square
    return sigmoid_2x(inner) + x * sigmoid_2x_derivative(inner) * inner_derivative


def silu(x: Values) -> Values:
    """SiLU, also called Swish (Elfwing et al., 2017): x * sigmoid(x)."""
    return x * sigmoid_2x(x * 0.5)


def silu_derivative(x: Values) -> Values:
    half = x * 0.5
    return sigmoid_2x(half) + half * sigmoid_2x_derivative(half)


def adamw(
    weight: Values, grad: Values, exp_avg: Values, exp_avg_sq: Values, params: AdamWParams
) -> tuple[Values, Values, Values]:
    """Return the updated weight, exp_avg and exp_avg_sq."""
    exp_avg = params.beta1 * exp_avg + (1 - params.beta1) * grad
    exp_avg_sq = params.beta2 * exp_avg_sq + (1 - params.beta2) * grad * grad
    denominator = sqrt(exp_avg_sq) * params.inv_sqrt_bias_correction2 + params.eps
    weight = weight * params.decay_factor - params.step_size * exp_avg / denominator
    return weight, exp_avg, exp_avg_sq


def fmix32(bits: Values) -> Values:
    """The 32-bit finalizer of MurmurHash3 (Appleby, 2011)."""
    bits = np.uint32((bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B))
    bits = np.uint32((bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35))
    return np.uint32(bits ^ bits >> np.uint32(16))


def hash_counter(key: Values, row: Values, col: Values) -> Values:
    """Counter-based random bits (Salmon et al., 2011) for one element. Arguments are uint32."""
    row_key = fmix32(np.uint32(key ^ fmix32(row)))
    return fmix32(np.uint32(row_key ^ np.uint32(col * np.uint32(0x9E3779B1))))


COMPOSITE_FORMULAS = (
    sigmoid_2x_derivative,
    gelu_erf,
    gelu_erf_derivative,
    gelu_tanh,
    gelu_tanh_derivative,
    silu,
    silu_derivative,
    adamw,
    fmix32,
    hash_counter,
)
