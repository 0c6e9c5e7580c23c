"""Ops that copy elements into a new arrangement: joining, repeating, rolling and padding."""

from collections.abc import Sequence
from itertools import accumulate, batched, pairwise
from typing import Any

import numpy as np

from minigpt import kernels
from minigpt.autograd.dtypes import promote
from minigpt.autograd.ops.common import (
    Dims,
    Sizes,
    accept_numpy_keywords,
    call_numpy,
    index_along,
    normalize_dim,
    normalize_dims,
    parse_sizes,
    replace_size,
)
from minigpt.autograd.recording import record, wrap_array
from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import reject_value, validate_choice
lazy from minigpt.autograd.tensor import Tensor

NUMPY_PAD_MODES = frozendict(constant=None, reflect="reflect", replicate="edge", circular="wrap")

# Primitives


@accept_numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension. As in PyTorch, a shape of (0,) always fits."""
    inputs = _promote_list(tensors)
    first = next((x for x in inputs if x.shape != (0,)), inputs[0])
    dim = 0 if first.shape == (0,) else normalize_dim(first, dim)
    empty_shape = replace_size(first.shape, dim, 0)
    inputs = [x.reshape(empty_shape) if x.shape == (0,) else x for x in inputs]
    if any(
        x.ndim != len(empty_shape) or replace_size(x.shape, dim, 0) != empty_shape for x in inputs
    ):
        raise MinigptError(f"cannot join shapes {[x.shape for x in inputs]} along dim {dim}")
    bounds = [0, *accumulate(x.shape[dim] for x in inputs)]
    keys = [index_along(dim, slice(start, end)) for start, end in pairwise(bounds)]
    out = kernels.empty_like(first.data, replace_size(first.shape, dim, bounds[-1]))
    for key, x in zip(keys, inputs, strict=True):
        kernels.copy_(out[key], x.data)
    return record(out, inputs, lambda grad: [grad[key] for key in keys], saved=())


def flip(x: Tensor, *axes: Sizes, dims: Sequence[int] | None = None) -> Tensor:
    listed_dims = parse_sizes("dims", axes if dims is None else dims)
    flipped_dims = normalize_dims(x, listed_dims) if listed_dims else ()

    def reverse(array: Array) -> Array:
        return kernels.copy(call_numpy(np.flip, array, flipped_dims))

    return record(reverse(x.data), (x,), lambda grad: (reverse(grad),), (), owns_grads=True)


def _promote_list(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not (isinstance(tensors, (tuple, list)) and tensors):
        reject_value("tensors", tensors, "a list or tuple of at least one tensor")
    return promote(*tensors)


# Compositions


@accept_numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    return cat([x.unsqueeze(dim) for x in _promote_list(tensors)], dim)


def repeat(x: Tensor, *repeats: Sizes) -> Tensor:
    """Tile `x`: [a, b] repeated 2 times is [a, b, a, b]."""
    counts = parse_sizes("repeats", repeats)
    if len(counts) < x.ndim or min(counts, default=0) < 0:
        reject_value("repeats", counts, f"a count >= 0 for each dimension of shape {x.shape}")
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    interleaved = x.reshape([n for _, size in pairs for n in (1, size)])
    tiles = interleaved.expand([n for pair in pairs for n in pair]).clone()
    return tiles.reshape([count * size for count, size in pairs])


def repeat_interleave(x: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    """Repeat each slice along `dim`: [a, b] repeated 2 times is [a, a, b, b]."""
    x, dim = (x.flatten(), 0) if dim is None else (x, normalize_dim(x, dim))
    if isinstance(repeats, Tensor):
        indices = call_numpy(np.repeat, np.arange(x.size(dim), like=x.data), repeats.data)
        return x.index_select(dim, wrap_array(indices))
    counts = replace_size((1,) * (x.ndim + 1), dim + 1, repeats)
    return repeat(x.unsqueeze(dim + 1), counts).flatten(dim, dim + 1)


def roll(x: Tensor, shifts: Sizes, dims: Dims = None) -> Tensor:
    """Shift elements towards higher indices, and wrap around. Without `dims`, `x` is flattened."""
    if dims in (None, (), []):
        return roll(x.flatten(), shifts, 0).reshape(x.shape)
    shift_list, dim_list = parse_sizes("shifts", [shifts]), parse_sizes("dims", [dims])
    if len(shift_list) != len(dim_list):
        raise MinigptError(f"shifts={shifts} and dims={dims} must have the same length")
    for shift, dim in zip(shift_list, dim_list, strict=True):
        tail_size = shift % (x.size(dim) or 1)
        head, tail = x.split([x.size(dim) - tail_size, tail_size], dim)
        x = cat([tail, head], dim)
    return x


def pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = 0) -> Tensor:
    """`pad` has a (before, after) pair for each dimension, from the last. Negative sizes crop."""
    numpy_mode: Any = NUMPY_PAD_MODES[validate_choice("mode", mode, NUMPY_PAD_MODES)]
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        reject_value("pad", pad, f"at most {x.ndim} pairs of sizes")
    if mode == "circular" and min(pad, default=0) < 0:
        reject_value("pad", pad, "sizes >= 0 in circular mode")
    for index, (before, after) in enumerate(batched(pad, 2, strict=True)):
        dim, widths = x.ndim - 1 - index, (max(before, 0), max(after, 0))
        size = x.shape[dim]
        if mode == "constant":
            head, tail = (x.new_full(replace_size(x.shape, dim, n), value or 0) for n in widths)
            x = cat([head, x, tail], dim)
        else:
            x = x[index_along(dim, call_numpy(np.pad, np.arange(size), widths, numpy_mode))]
        x = x.narrow(dim, max(-before, 0), before + size + after).contiguous()
    return x if pad else x.clone()
