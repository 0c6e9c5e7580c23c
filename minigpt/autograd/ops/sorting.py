"""Ops that find indices by value. `gather` then gives the values their gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigpt.autograd.ops.common import accept_numpy_keywords, call_numpy, normalize_dim
from minigpt.autograd.recording import wrap_array
from minigpt.validation import validate_int
lazy from minigpt.autograd.tensor import Tensor


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


@accept_numpy_keywords
def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first maximum. Without `dim`, that is an index of the flattened tensor."""
    return _find_index(np.argmax, x, dim, keepdim)


@accept_numpy_keywords
def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _find_index(np.argmin, x, dim, keepdim)


def _find_index(find: Callable[..., Any], x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    axis = None if dim is None else normalize_dim(x, dim)
    return wrap_array(call_numpy(find, x.data, axis=axis if x.ndim else None, keepdims=keepdim))


@accept_numpy_keywords
def max(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """`max(x)` is `amax`, `max(x, y)` is `maximum`, and `max(x, dim)` gives values and indices."""
    if isinstance(dim, Tensor):
        return x.maximum(dim)
    return x.amax() if dim is None else _gather_extreme(x, dim, argmax(x, dim, True), keepdim)


@accept_numpy_keywords
def min(x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return x.minimum(dim)
    return x.amin() if dim is None else _gather_extreme(x, dim, argmin(x, dim, True), keepdim)


def _gather_extreme(x: Tensor, dim: int, indices: Tensor, keepdim: bool) -> ValuesAndIndices:
    results = x.gather(dim, indices), indices
    return ValuesAndIndices(*(result if keepdim else result.squeeze(dim) for result in results))


@accept_numpy_keywords
def argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Tensor:
    """Equal elements always keep their order, whatever `stable` is. NaN is the largest value."""
    dim, keys = normalize_dim(x, dim), np.atleast_1d(x.data)
    if not descending:
        return wrap_array(np.argsort(keys, dim, kind="stable").reshape(x.shape))
    reversed_order = np.flip(np.argsort(np.flip(keys, dim), dim, kind="stable"), dim)
    return wrap_array((keys.shape[dim] - 1 - reversed_order).reshape(x.shape))


@accept_numpy_keywords
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True
) -> ValuesAndIndices:
    indices = argsort(x, dim, descending)
    return ValuesAndIndices(x.gather(dim, indices), indices)


@accept_numpy_keywords
def topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The result is always sorted. Among equal elements, the first ones are taken."""
    indices = argsort(x, dim, descending=largest)
    k = validate_int("k", k, maximum=x.size(dim) if x.ndim else 1)
    indices = indices.narrow(dim, 0, k).contiguous() if x.ndim else indices
    return ValuesAndIndices(x.gather(dim, indices), indices)
