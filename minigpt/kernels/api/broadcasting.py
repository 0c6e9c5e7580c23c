"""Element-wise kernels whose operands broadcast, and the sums that are their gradients."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array, Shape
from minigpt.kernels.api.checks import check_array
from minigpt.kernels.dispatch import select_kernels
from minigpt.validation import reject_value

BINARY_OPS = ("add", "subtract", "multiply", "divide")  # the names of NumPy's ufuncs
BOOL = np.dtype(np.bool)


def binary(op: str, a: Array, b: Array) -> Array:
    """Apply one of BINARY_OPS to two arrays of one dtype."""
    if op not in BINARY_OPS:
        reject_value("op", op, "one of " + ", ".join(BINARY_OPS))
    check_array("b", b, a.dtype)
    return _run_in_memory_order(partial(select_kernels(a).binary, op), a, b)


def where(condition: Array, a: Array, b: Array) -> Array:
    """Return `a` where `condition` is true, and `b` elsewhere."""
    check_array("condition", condition, BOOL)
    check_array("b", b, a.dtype)
    return _run_in_memory_order(select_kernels(a).where, condition, a, b)


def sum_axes(x: Array, axes: tuple[int, ...]) -> Array:
    """Sum over `axes`, which are in increasing order. Each stays in the result, with size 1."""
    if axes != tuple(axis for axis in range(x.ndim) if axis in axes):
        raise MinigptError(f"axes must be increasing axes of shape {x.shape}, got {axes}")
    return select_kernels(x).sum_axes(x, axes)


@lru_cache(maxsize=1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise MinigptError(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _run_in_memory_order(kernel: Callable[..., Array], *operands: Array) -> Array:
    """Call `kernel(*operands, shape)`, whose result is C-contiguous.

    As in PyTorch, the result gets the axis order of the first operand that is not broadcast. So a
    transposed operand is still read sequentially.
    """
    shape = broadcast_shapes(*[x.shape for x in operands])
    leader = next((x for x in operands if x.shape == shape and all(x.strides)), None)
    if leader is None or leader.flags.c_contiguous:
        return kernel(*operands, shape)
    order = sorted(range(len(shape)), key=lambda axis: -abs(leader.strides[axis]))
    permuted = [x[(None,) * (len(shape) - x.ndim)].transpose(order) for x in operands]
    out = kernel(*permuted, tuple(shape[axis] for axis in order))
    return out.transpose([order.index(axis) for axis in range(len(shape))])
