"""Splitting a tensor into views along one dimension."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from minigpt import kernels
from minigpt.autograd.aliasing import mark_as_view
from minigpt.autograd.engine import allocate_zeros
from minigpt.autograd.ops.common import (
    Sizes,
    accept_numpy_keywords,
    index_along,
    normalize_dim,
    parse_int,
    parse_sizes,
    replace_size,
)
from minigpt.autograd.recording import record_outputs
from minigpt.errors import MinigptError
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor


def _split_at(x: Tensor, bounds: Sequence[int], dim: int) -> tuple[Tensor, ...]:
    """Return a view from each of `bounds` to the next. They run from 0 to the size of `dim`."""
    data, leading = x.data, (slice(None),) * dim
    shape, parts = data.shape, [data[*leading, start:end] for start, end in pairwise(bounds)]

    def backward(*grads: Array | None) -> tuple[Array]:
        like = next(grad for grad in grads if grad is not None)
        filled = [
            allocate_zeros(like, replace_size(shape, dim, end - start)) if grad is None else grad
            for grad, (start, end) in zip(grads, pairwise(bounds), strict=True)
        ]
        return (kernels.concatenate(filled, dim),)

    return tuple([mark_as_view(out, x) for out in record_outputs(parts, (x,), backward)])


def split(x: Tensor, split_size_or_sections: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Split into parts of one size, of which the last may be smaller, or of the listed sizes."""
    dim, length = _get_dim_and_length(x, dim)
    sizes = parse_sizes("split_size_or_sections", [split_size_or_sections])
    if isinstance(split_size_or_sections, (tuple, list)):
        if sum(sizes) == length and min(sizes, default=0) >= 0:
            return _split_at(x, [0, *accumulate(sizes)], dim)
    elif sizes[0] > 0 or sizes[0] == length:
        return _split_at(x, [0, *range(sizes[0], length, sizes[0] or 1), length], dim)
    raise MinigptError(f"cannot split a size of {length} into parts of {split_size_or_sections}")


def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Split into at most `chunks` parts of one size. The last one may be smaller."""
    dim, length = _get_dim_and_length(x, dim)
    if (chunks := parse_int("chunks", chunks)) < 1:
        raise MinigptError(f"cannot split a size of {length} into {chunks} chunks")
    starts = range(0, length, -(-length // chunks)) if length else [0] * chunks
    return _split_at(x, [*starts, length], dim)


@accept_numpy_keywords
def unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim, length = _get_dim_and_length(x, dim)
    return tuple(part.squeeze(dim) for part in _split_at(x, range(length + 1), dim))


@accept_numpy_keywords
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Return the `length` elements from `start` along `dim`."""
    dim, size = _get_dim_and_length(x, dim)
    first = start + size if (start := parse_int("start", start)) < 0 else start
    if not 0 <= first <= (end := first + parse_int("length", length)) <= size:
        raise MinigptError(f"cannot take {length} from {start} along a size of {size}")
    return x[index_along(dim, slice(first, end))]


def select(x: Tensor, dim: int, index: int) -> Tensor:
    return x[index_along(normalize_dim(x, dim), parse_int("index", index))]


def _get_dim_and_length(x: Tensor, dim: int) -> tuple[int, int]:
    if not x.data.ndim:
        raise MinigptError("a 0-d tensor has no dimension to split")
    return (dim := normalize_dim(x, dim)), x.data.shape[dim]
