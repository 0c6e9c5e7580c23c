"""Reading and writing elements by index.

A basic index (integers, slices, None and ...) gives a view. An advanced index (integer or bool
tensors, arrays and lists) gives a copy.
"""

from typing import Any, NamedTuple

import numpy as np

from minigpt import kernels
from minigpt.autograd.aliasing import check_write, mark_as_view, replace_history
from minigpt.autograd.dtypes import Operand, as_operand, as_real_array
from minigpt.autograd.engine import Gradient, SliceGradient, SparseRowGradient, allocate_zeros
from minigpt.autograd.grad_mode import grad_enabled
from minigpt.autograd.ops.common import (
    broadcast_array,
    call_numpy,
    index_along,
    normalize_dim,
    unbroadcast,
)
from minigpt.autograd.recording import record, wrap_array
from minigpt.errors import MinigptError
from minigpt.kernels import Array, Shape
from minigpt.kernels.api.checks import check_indices
from minigpt.validation import reject_value
lazy from minigpt.autograd.tensor import Tensor

type Key = tuple[Any, ...]


class _Index(NamedTuple):
    """x[key] is x[basic][advanced]. That order is PyTorch's; NumPy treats integers as advanced."""

    basic: Key
    advanced: Key | None


# Primitives


def get_item(x: Tensor, key: Any) -> Tensor:
    basic, advanced = _parse_index(x, key)
    view = _get_view(x, basic)
    if advanced is None:
        return view
    shape = view.shape

    def backward(grad: Array) -> tuple[Gradient]:
        ids = advanced[0]
        if len(shape) == len(advanced) + 1 == 2 and ids.dtype.kind == "i" and grad.size:  # rows
            return (SparseRowGradient(shape, ids.ravel() % shape[0], grad.reshape(-1, shape[1])),)
        grad_view = allocate_zeros(grad, shape)
        np.add.at(grad_view, advanced, grad)  # the gradients of a repeated index add up
        return (grad_view,)

    out = call_numpy(view.data.__getitem__, advanced)
    out = out if out.flags.c_contiguous else kernels.copy(out)
    return record(out, (view,), backward, saved=(), owns_grads=True)


def _get_view(x: Tensor, key: Key) -> Tensor:
    shape, data = x.shape, call_numpy(x.data.__getitem__, key)
    return mark_as_view(record(data, (x,), lambda g: (SliceGradient(shape, key, g),), saved=()), x)


def set_item(x: Tensor, key: Any, value: Operand) -> None:
    basic, advanced = _parse_index(x, key)
    write(_get_view(x, basic), value, advanced)


def write(x: Tensor, value: Operand, advanced: Key | None = None) -> None:
    """Overwrite `x`, or x[advanced], with `value`. It is cast and broadcast."""
    value = as_operand(value, x.dtype, x)
    check_write(x, grad_enabled.get() and (x.requires_grad or value.requires_grad))
    while value.ndim > (x.ndim if advanced is None else 1) and value.shape[0] == 1:
        value = value[0]
    key, value_shape = advanced or (...,), value.shape
    if advanced is None:
        call_numpy(kernels.copy_, x.data, broadcast_array(value.data, x.shape))
    else:
        kernels.prevent_replay()
        call_numpy(x.data.__setitem__, key, value.data)
    x.version.count += 1

    def backward(grad: Array) -> tuple[Array, Array]:
        grad_x = kernels.copy(grad)
        grad_x[key] = 0
        return grad_x, unbroadcast(grad[key], value_shape)

    if (result := record(x.data, (x, value), backward, saved=())).requires_grad:
        replace_history(x, result)


def _parse_index(x: Tensor, key: Any) -> _Index:
    if isinstance(key, list) and any(isinstance(item, (list, tuple, slice)) for item in key):
        raise MinigptError("a nested list is an ambiguous index; pass a tuple or a tensor")
    items = [_parse_item(x, item) for item in (key if isinstance(key, tuple) else (key,))]
    basic: list[Any] = []
    advanced: list[Any] = []
    for item in items:
        if hasattr(item, "dtype"):  # a mask spans as many dimensions as it has
            basic += [slice(None)] * (item.ndim if item.dtype.kind == "b" else 1)
            advanced.append(item)
        else:
            basic.append(item)
            advanced += [] if type(item) is int else [item or slice(None)]
    basic += [] if ... in basic else [...]  # so that NumPy returns a view, never a scalar
    is_advanced = any(hasattr(item, "dtype") for item in items)
    return _Index(tuple(basic), tuple(advanced) if is_advanced else None)


def _parse_item(x: Tensor, item: Any) -> Any:
    """Return an int, a slice, None, ..., or a copy of an index array."""
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):  # its bounds may be tensors, which could change before `backward`
        bounds = item.start, item.stop, item.step
        return slice(*[int(bound) if isinstance(bound, Tensor) else bound for bound in bounds])
    array = as_real_array(item, "an index")
    if array.dtype.kind not in "ib" and (array.size or isinstance(item, Tensor)):
        reject_value("an index", item, "of signed integers or bools")
    if array.dtype.kind == "b":
        return kernels.asarray(array, x.data).copy()
    if array.ndim:
        return kernels.asarray(array, x.data).astype(np.int64)
    return int(kernels.read_on_host(array))


def nonzero(x: Tensor, *, as_tuple: bool = False) -> Any:
    """Return the indices [N, x.ndim] of the elements that are not zero, or their columns."""
    indices = wrap_array(np.argwhere(np.atleast_1d(x.data) if as_tuple else x.data))
    return indices.unbind(1) if as_tuple else indices


# Compositions


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if not x.ndim:
        return index_select(x.reshape(1), dim, index).reshape(())
    check_indices("index", index.data, x.size(dim))
    if index.ndim > 1:
        raise MinigptError(f"index must have one dimension, got shape {index.shape}")
    return x[index_along(normalize_dim(x, dim), index.flatten())]


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype.kind != "b":
        raise MinigptError(f"mask must have dtype bool, got {mask.dtype}")
    shape = kernels.broadcast_shapes(x.shape, mask.shape)
    return x.expand(shape)[mask.expand(shape)]


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """For dim=1, out[i, j, k] = x[i, index[i, j, k], k]."""
    x = _add_dim_to_scalar(x)
    return x[_expand_index(x, dim, index)].reshape(index.shape)


def scatter(
    x: Tensor, dim: int, index: Tensor, src: Operand | None = None, *, value: Any = None
) -> Tensor:
    """A copy of `x` in which, for dim=1, out[i, index[i, j, k], k] = src[i, j, k] or `value`."""
    out = _add_dim_to_scalar(x).clone()
    key = _expand_index(out, dim, index)
    source = as_operand(value if src is None else src, x.dtype, x)
    if index.data.size:
        out[key] = _crop(source, index.shape) if source.ndim else source
    return out.reshape(x.shape)


def _expand_index(x: Tensor, dim: int, index: Tensor) -> Key:
    """Return the advanced index with `index` at `dim`, and each element's position elsewhere."""
    dim, index = normalize_dim(x, dim), _add_dim_to_scalar(index)
    if not index.data.size:
        return (kernels.asarray([], x.data, np.int64),) * x.ndim
    check_indices("index", index.data, x.shape[dim])
    if index.ndim != x.ndim:
        raise MinigptError(f"index of shape {index.shape} must have {x.ndim} dimensions")
    positions = np.indices(index.shape, sparse=True)
    return (*positions[:dim], index, *positions[dim + 1 :])


def _crop(x: Tensor, shape: Shape) -> Tensor:
    for dim, size in enumerate(shape or (1,)):
        x = x.narrow(dim, 0, size)
    return x


def _add_dim_to_scalar(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)
