"""Views: other shapes and strides over the same memory."""

from collections.abc import Sequence
from math import prod

import numpy as np

from minigpt import kernels
from minigpt.autograd.aliasing import mark_as_view
from minigpt.autograd.ops.common import (
    Dims,
    Sizes,
    accept_numpy_keywords,
    broadcast_array,
    normalize_dim,
    normalize_dims,
    parse_sizes,
    replace_size,
    unbroadcast,
)
from minigpt.autograd.recording import record
from minigpt.errors import MinigptError
lazy from minigpt.autograd.tensor import Tensor

# Primitives


def reshape(x: Tensor, *sizes: Sizes, shape: Sequence[int] | None = None) -> Tensor:
    """Return a view if the strides allow it, and otherwise a copy. One size may be -1."""
    x_shape, shape = x.data.shape, parse_sizes("shape", sizes if shape is None else shape)
    try:
        data = kernels.reshape(x.data, shape)
    except ValueError:
        data = None
    if data is None or min(shape, default=0) < -1:  # NumPy infers any negative size
        raise MinigptError(f"cannot reshape {x_shape} to {shape}")
    out = record(data, (x,), lambda grad: (kernels.reshape(grad, x_shape),), saved=())
    return mark_as_view(out, x) if np.may_share_memory(data, x.data) else out


def permute(x: Tensor, *order: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    axes = [normalize_dim(x, dim) for dim in parse_sizes("dims", order if dims is None else dims)]
    if sorted(axes) != list(range(x.ndim)):
        raise MinigptError(f"dims must list each dimension of shape {x.shape} once, got {axes}")
    inverse = [axes.index(axis) for axis in range(x.ndim)]
    out = record(x.data.transpose(axes), (x,), lambda grad: (grad.transpose(inverse),), saved=())
    return mark_as_view(out, x)


def transpose(x: Tensor, dim0: int = -2, dim1: int = -1) -> Tensor:
    """Swap two dimensions."""
    axes = normalize_dim(x, dim0), normalize_dim(x, dim1)
    if not x.data.ndim:
        return reshape(x, ())
    out = record(x.data.swapaxes(*axes), (x,), lambda grad: (grad.swapaxes(*axes),), saved=())
    return mark_as_view(out, x)


def expand(x: Tensor, *sizes: Sizes) -> Tensor:
    """Repeat dimensions of size 1, or new leading ones, with a stride of 0. -1 keeps a size."""
    x_shape, shape = x.shape, list(parse_sizes("sizes", sizes))
    for axis in range(-min(x.ndim, len(shape)), 0):
        shape[axis] = x_shape[axis] if shape[axis] == -1 else shape[axis]
    data = broadcast_array(x.data, tuple(shape))
    return mark_as_view(record(data, (x,), lambda g: (unbroadcast(g, x_shape),), saved=()), x)


# Compositions


def view(x: Tensor, *sizes: Sizes) -> Tensor:
    """Like `reshape`, but never a copy."""
    out = reshape(x, *sizes)
    if out.version is not x.version and out.data.size:
        raise MinigptError(
            f"the strides of this tensor allow no view of shape {out.shape}; use reshape()"
        )
    return out


def view_as(x: Tensor, other: Tensor) -> Tensor:
    return view(x, other.shape)


def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return reshape(x, other.shape)


def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return expand(x, other.shape)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end = normalize_dim(x, start_dim), normalize_dim(x, end_dim) + 1
    if start >= end:
        raise MinigptError(f"start_dim={start_dim} must not come after end_dim={end_dim}")
    return reshape(x, (*x.shape[:start], prod(x.shape[start:end]), *x.shape[end:]))


def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return reshape(x, replace_size(x.shape, normalize_dim(x, dim), *sizes))


@accept_numpy_keywords
def squeeze(x: Tensor, dim: Dims = None) -> Tensor:
    """Remove those of the dimensions that have size 1."""
    dims = () if dim in ((), []) else normalize_dims(x, dim)
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in dims])


@accept_numpy_keywords
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim = normalize_dim(x, dim, extra_dims=1)
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def movedim(x: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    sources, destinations = (
        [normalize_dim(x, dim) for dim in parse_sizes("dim", [dims])]
        for dims in (source, destination)
    )
    if not len(set(sources)) == len(set(destinations)) == len(sources) == len(destinations):
        raise MinigptError(f"cannot move dimensions {source} to {destination}")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return permute(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def reverse_dims(x: Tensor) -> Tensor:
    return permute(x, *reversed(range(x.ndim)))


def t(x: Tensor) -> Tensor:
    if x.ndim > 2:
        raise MinigptError(f"t() needs at most 2 dimensions, got shape {x.shape}; use transpose()")
    return reverse_dims(x)
