"""Comparisons and logic. Their results have no gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigpt.autograd.dtypes import Operand, promote
from minigpt.autograd.ops.common import call_numpy
from minigpt.autograd.recording import wrap_array
lazy from minigpt.autograd.tensor import Tensor

type UnaryOp = Callable[[Tensor], Tensor]
type BinaryOp = Callable[[Operand, Operand], Tensor]


def _define_binary(ufunc: Callable[..., Any]) -> BinaryOp:
    def apply_ufunc(x: Operand, other: Operand) -> Tensor:
        x, other = promote(x, other)
        return wrap_array(call_numpy(ufunc, x.data, other.data))

    return apply_ufunc


def _define_unary(ufunc: Callable[..., Any]) -> UnaryOp:
    def apply_ufunc(x: Tensor) -> Tensor:
        return wrap_array(call_numpy(ufunc, x.data))

    return apply_ufunc


eq: BinaryOp = _define_binary(np.equal)
ne: BinaryOp = _define_binary(np.not_equal)
lt: BinaryOp = _define_binary(np.less)
le: BinaryOp = _define_binary(np.less_equal)
gt: BinaryOp = _define_binary(np.greater)
ge: BinaryOp = _define_binary(np.greater_equal)

logical_and: BinaryOp = _define_binary(np.logical_and)
logical_or: BinaryOp = _define_binary(np.logical_or)
logical_xor: BinaryOp = _define_binary(np.logical_xor)
logical_not: UnaryOp = _define_unary(np.logical_not)

bitwise_and: BinaryOp = _define_binary(np.bitwise_and)
bitwise_or: BinaryOp = _define_binary(np.bitwise_or)
bitwise_xor: BinaryOp = _define_binary(np.bitwise_xor)
bitwise_not: UnaryOp = _define_unary(np.invert)

isnan: UnaryOp = _define_unary(np.isnan)
isinf: UnaryOp = _define_unary(np.isinf)
isfinite: UnaryOp = _define_unary(np.isfinite)


def isclose(
    x: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |x - other| <= atol + rtol * |other|."""
    x, other = promote(x, other)
    return wrap_array(call_numpy(np.isclose, x.data, other.data, rtol, atol, equal_nan))


def allclose(
    x: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(isclose(x, other, rtol, atol, equal_nan).all())


def equal(x: Tensor, other: Tensor) -> bool:
    return x.shape == other.shape and bool(eq(x, other).all())
