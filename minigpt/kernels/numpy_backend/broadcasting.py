"""Element-wise kernels whose operands broadcast to `shape`, and sums over axes."""

import numpy as np

from minigpt.kernels.allocator import Array, Shape
from minigpt.kernels.api.arrays import empty_like
from minigpt.kernels.dispatch import NUMPY, register_kernel


@register_kernel(NUMPY)
def binary(op: str, a: Array, b: Array, shape: Shape) -> Array:
    out = empty_like(a, shape)
    getattr(np, op)(a, b, out=out)
    return out


@register_kernel(NUMPY)
def where(condition: Array, a: Array, b: Array, shape: Shape) -> Array:
    out = empty_like(a, shape)
    out[...] = b
    np.copyto(out, a, where=condition)
    return out


@register_kernel(NUMPY)
def sum_axes(x: Array, axes: tuple[int, ...]) -> Array:
    # NumPy sums pairwise only along contiguous memory. A sequential sum needs float64.
    is_pairwise = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
    dtype = x.dtype if is_pairwise or x.dtype.kind != "f" else np.float64
    total: Array = x.sum(axis=axes, dtype=dtype, keepdims=True)[...]  # never a NumPy scalar
    return total.astype(x.dtype, copy=False)
