"""Reductions over dimensions. With `keepdim`, each reduced dimension stays, with size 1."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigpt import kernels
from minigpt.autograd.dtypes import INT64, promote, require_float
from minigpt.autograd.ops.common import (
    Dims,
    accept_numpy_keywords,
    broadcast_array,
    call_numpy,
    normalize_dim,
    normalize_dims,
)
from minigpt.autograd.ops.masking import where
from minigpt.autograd.recording import record, wrap_array
from minigpt.errors import MinigptError
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor

# Primitives


@accept_numpy_keywords
def sum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    x, shape, dims = _convert_terms(x, dtype), x.shape, normalize_dims(x, dim)
    total = call_numpy(kernels.sum_axes, x.data, dims)
    out = record(total, (x,), lambda grad: (broadcast_array(grad, shape),), saved=())
    return _drop_dims(out, dims, keepdim)


@accept_numpy_keywords
def cumsum(x: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    x, dim = _convert_terms(x, dtype), normalize_dim(x, dim)
    if not x.ndim:
        return x.clone()

    def accumulate(terms: Array) -> Array:
        wide_dtype = np.float64 if terms.dtype.kind == "f" else terms.dtype
        return call_numpy(np.cumsum, terms, dim, wide_dtype).astype(terms.dtype, copy=False)

    def backward(grad: Array) -> tuple[Array]:
        return (np.flip(accumulate(np.flip(grad, dim)), dim),)

    return record(accumulate(x.data), (x,), backward, saved=())


@accept_numpy_keywords
def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce_to_extreme(np.max, x, normalize_dims(x, dim), keepdim)


@accept_numpy_keywords
def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reduce_to_extreme(np.min, x, normalize_dims(x, dim), keepdim)


def _reduce_to_extreme(
    reduce: Callable[..., Any], x: Tensor, dims: tuple[int, ...], keepdim: bool
) -> Tensor:
    data, extreme = x.data, call_numpy(reduce, x.data, axis=dims, keepdims=True)

    def backward(grad: Array) -> tuple[Array]:
        is_extreme = data == extreme  # ties share the gradient equally
        return (grad / is_extreme.sum(dims, grad.dtype, keepdims=True) * is_extreme,)

    return _drop_dims(record(extreme, (x,), backward, (x,), saves_output=True), dims, keepdim)


@accept_numpy_keywords
def any(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    dims = () if dim in ((), []) else normalize_dims(x, dim)
    return wrap_array(call_numpy(np.any, x.data, axis=dims, keepdims=keepdim))


def _convert_terms(x: Tensor, dtype: DTypeLike | None) -> Tensor:
    """By default, bools are counted as integers."""
    return promote(x, minimum=INT64)[0] if dtype is None else x.to(dtype)


def _drop_dims(out: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    return out if keepdim else out.squeeze(dims)


# Compositions


@accept_numpy_keywords
def all(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return ~any(x.logical_not(), dim, keepdim)


@accept_numpy_keywords
def mean(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    require_float("mean", x := x.to(dtype=dtype))
    return sum(x, dim, keepdim) / _count_terms(x, dim)


@accept_numpy_keywords
def var(
    x: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The sum of squared deviations, divided by their count less `correction`, by default 1."""
    if isinstance(dim, bool):  # as in x.var(False)
        return var(x, None, dim, keepdim, correction=correction)
    degrees_of_freedom = _count_terms(x, dim) - (unbiased if correction is None else correction)
    return sum((x - mean(x, dim, keepdim=True)) ** 2, dim, keepdim) / max(degrees_of_freedom, 0)


def std(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The square root of `var`, with the same parameters."""
    return _compute_root(var(x, *args, **kwargs), 2)


@accept_numpy_keywords
def norm(x: Tensor, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The vector p-norm of the elements along `dim`."""
    require_float("norm", x)
    if isinstance(p := 2 if p in ("fro", None) else p, str | None):
        raise MinigptError(f"norm with p={p!r} is not supported; p must be a number or 'fro'")
    if math.isinf(p):
        return (amax if p > 0 else amin)(x.abs(), dim, keepdim)
    if p == 0:
        return sum(x != 0, dim, keepdim, dtype=x.dtype)
    return _compute_root(sum(x * x if p == 2 else x.abs() ** p, dim, keepdim), p)


def _compute_root(x: Tensor, degree: float) -> Tensor:
    """At 0 the derivative is infinite, and PyTorch takes it to be 0."""
    return where(x == 0, x.detach(), x) ** (1 / degree)


def _count_terms(x: Tensor, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in normalize_dims(x, dim))
