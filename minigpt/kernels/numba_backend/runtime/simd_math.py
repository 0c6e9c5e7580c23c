"""The primitives of `formulas.py` for SIMD vectors, which the C math library does not accept."""

import math
from collections.abc import Callable
from typing import Any

from numba.extending import overload

from minigpt.kernels import formulas
from minigpt.kernels.numba_backend.runtime.cpu_features import LANES
from minigpt.kernels.numba_backend.runtime.ir_builder import IRBuilder, Value, intrinsic
from minigpt.kernels.numba_backend.runtime.jit import JIT_OPTIONS, Vector, jitable
from minigpt.kernels.numba_backend.runtime.simd import (
    FLOAT_VECTOR,
    INT_VECTOR,
    TYPE_SUFFIX,
    VECTOR,
    select_lt,
)

EXP_UNDERFLOW_THRESHOLD = -60.0  # exp returns 0 below this, since subnormal floats are slow
ROUNDING_MAGIC = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127 in the low mantissa bits
# 2 ** r = 1 + C1 r + ... + C5 r ** 5 to within 1e-7, fitted for r in [-1/2, 1/2].
C1, C2, C3, C4, C5 = 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272
A1, A2, A3, A4, A5 = 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429  # for erf


def _register_overload(primitive: Any) -> Callable[[Callable[[Vector], Vector]], None]:
    def decorate(function: Callable[[Vector], Vector]) -> None:
        overload(primitive, jit_options=dict(JIT_OPTIONS), strict=False)(lambda x: function)

    return decorate


@intrinsic(VECTOR(VECTOR))
def _make_power_of_two(builder: IRBuilder, rounded: Value) -> Value:
    """Return 2 ** n, given n + ROUNDING_MAGIC, by shifting the low bits into the exponent."""
    bits = builder.llvm.shl(builder.llvm.bitcast(rounded, INT_VECTOR), INT_VECTOR([23] * LANES))
    return builder.llvm.bitcast(bits, FLOAT_VECTOR)


@intrinsic(VECTOR(VECTOR))
def _vector_sqrt(builder: IRBuilder, x: Value) -> Value:
    return builder.call(f"llvm.sqrt.{TYPE_SUFFIX}", FLOAT_VECTOR, x)


@intrinsic(VECTOR(VECTOR))
def _vector_abs(builder: IRBuilder, x: Value) -> Value:
    return builder.call(f"llvm.fabs.{TYPE_SUFFIX}", FLOAT_VECTOR, x)


@_register_overload(formulas.sqrt)
def _sqrt(x: Vector) -> Vector:
    return _vector_sqrt(x)


@_register_overload(formulas.absolute)
def _absolute(x: Vector) -> Vector:
    return _vector_abs(x)


@_register_overload(formulas.exp)
def _exp(x: Vector) -> Vector:
    """For x <= 0. Range reduction to 2 ** (n + r), with an integer n and |r| <= 1/2."""
    power = x * (1 / math.log(2))
    rounded = power + ROUNDING_MAGIC
    r = power - (rounded - ROUNDING_MAGIC)
    polynomial = 1 + r * (C1 + r * (C2 + r * (C3 + r * (C4 + r * C5))))
    return select_lt(x, EXP_UNDERFLOW_THRESHOLD, 0, polynomial * _make_power_of_two(rounded))


@_register_overload(formulas.sigmoid_2x)
def _sigmoid_2x(x: Vector) -> Vector:
    decay = formulas.exp(_vector_abs(x) * -2)
    return select_lt(x, 0, decay, 1) * (1 / (1 + decay))  # the derivative reuses this division


@_register_overload(formulas.normal_cdf)
def _normal_cdf(x: Vector) -> Vector:
    """Formula 7.1.26 of Abramowitz and Stegun (1964), which is within 1e-7."""
    t = 1 / (1 + _vector_abs(x) * (0.3275911 * 0.5**0.5))
    polynomial = A1 + t * (A2 + t * (A3 + t * (A4 + t * A5)))
    tail = 0.5 * t * polynomial * formulas.exp(x * x * -0.5)
    return select_lt(x, 0, tail, 1 - tail)


for _formula in formulas.COMPOSITE_FORMULAS:
    jitable(_formula)
