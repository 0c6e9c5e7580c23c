"""Shared by the ops: parsing dimensions and sizes, calling NumPy, and reducing a broadcast."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import numpy as np

from minigpt import kernels
from minigpt.autograd.engine import ensure_array, ignore_float_errors
from minigpt.errors import MinigptError
from minigpt.kernels import Array, Shape
from minigpt.validation import reject_value
lazy from minigpt.autograd.tensor import Tensor

type Dims = int | Sequence[int] | None  # None and () mean all
type Sizes = int | Sequence[int]  # as in both view(2, 3) and view((2, 3))

NUMPY_KEYWORDS = frozendict(axis="dim", keepdims="keepdim")


def accept_numpy_keywords[Op: Callable[..., Any]](op: Op) -> Op:
    """As in PyTorch, `axis` and `keepdims` are other names of `dim` and `keepdim`."""

    @wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        for alias, name in NUMPY_KEYWORDS.items():
            if alias in kwargs and name not in kwargs:
                kwargs[name] = kwargs.pop(alias)
        return op(*args, **kwargs)

    return cast(Op, call)


@ignore_float_errors
def call_numpy(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Array:
    """Return the result as an array. An invalid shape, index or dtype raises MinigptError."""
    try:
        return ensure_array(function(*args, **kwargs))
    except MinigptError:
        raise
    except (ValueError, IndexError, TypeError) as error:
        raise MinigptError(f"{function.__name__.strip('_')}: {error}") from None


def parse_int(name: str, value: Any) -> int:
    """Accept a Python or NumPy integer, or a tensor that holds one."""
    if not hasattr(value, "__index__"):
        reject_value(name, value, "an integer")
    return value.__index__()  # type: ignore[no-any-return]


def parse_sizes(name: str, sizes: Sequence[Any]) -> Shape:
    values = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
    return tuple([size if type(size) is int else parse_int(name, size) for size in values])


def normalize_dim(x: Tensor, dim: int, extra_dims: int = 0) -> int:
    """Return `dim` as a non-negative index. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    dim_count = x.data.ndim + extra_dims or 1
    if not -dim_count <= (dim := parse_int("dim", dim)) < dim_count:
        raise MinigptError(f"shape {x.shape} has no dim {dim}")
    return dim % dim_count


def normalize_dims(x: Tensor, dim: Dims) -> tuple[int, ...]:
    """Return distinct non-negative indices, in increasing order."""
    dims = [] if dim is None else [normalize_dim(x, i) for i in parse_sizes("dim", [dim])]
    if len(set(dims)) < len(dims):
        reject_value("dim", dim, "distinct dimensions")
    return tuple(axis for axis in range(x.ndim) if axis in dims or not dims)


def replace_size(shape: Shape, dim: int, *sizes: int) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def index_along(dim: int, index: Any) -> tuple[Any, ...]:
    """Return the key that applies `index` to dimension `dim`."""
    return (*[slice(None)] * dim, index, ...)


def broadcast_array(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else call_numpy(np.broadcast_to, array, shape)


def unbroadcast(grad: Array, shape: Shape) -> Array:
    """Sum `grad` over the axes along which an operand of `shape` was broadcast."""
    if grad.shape == shape:
        return ensure_array(grad)
    padded_shape = (1,) * (grad.ndim - len(shape)) + shape
    broadcast_axes = tuple(
        axis for axis, size in enumerate(grad.shape) if size != padded_shape[axis]
    )
    return (kernels.sum_axes(grad, broadcast_axes) if broadcast_axes else grad).reshape(shape)
