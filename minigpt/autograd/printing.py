"""The text form of a tensor, in PyTorch's default format."""

from collections.abc import Callable
from itertools import batched

import numpy as np

from minigpt import kernels
from minigpt.autograd.dtypes import DEFAULT_DTYPES, FLOAT32, is_float
from minigpt.kernels import Array
lazy from minigpt.autograd.tensor import Tensor

PREFIX = "tensor("
LINE_WIDTH = 80
MAX_FULL_SIZE = 1000  # a larger tensor shows only EDGE_ITEMS at each end of each dimension
EDGE_ITEMS = 3


def format_tensor(x: Tensor) -> str:
    array = kernels.read_on_host(x.data)
    text = PREFIX + (_format_values(array) if array.size else "[]")
    suffixes = []
    if not array.size and array.ndim != 1:
        suffixes.append(f"size={x.shape}")
    if x.dtype not in (DEFAULT_DTYPES if array.size else [FLOAT32]):
        suffixes.append(f"dtype=torch.{x.dtype}")
    if x.requires_grad:
        suffixes.append("requires_grad=True" if x.is_leaf else "grad_fn=<Node>")
    for suffix in suffixes:
        fits = len(text.rpartition("\n")[2]) + len(suffix) + 4 <= LINE_WIDTH
        text += (", " if fits else ",\n" + " " * len(PREFIX)) + suffix
    return text + ")"


def _format_values(array: Array) -> str:
    is_long = [array.size > MAX_FULL_SIZE and size > 2 * EDGE_ITEMS for size in array.shape]
    for axis in np.flatnonzero(is_long):
        array = array.take([*range(EDGE_ITEMS), *range(-EDGE_ITEMS, 0)], axis)
    significant = array[np.isfinite(array) & (array != 0)] if is_float(array.dtype) else array
    format_number = _select_float_format(significant) if is_float(array.dtype) else str
    width = max((len(format_number(value)) for value in significant.ravel().tolist()), default=1)

    def format_block(block: Array, axis: int) -> str:
        if not block.ndim:
            return format_number(block.item()).rjust(width)
        items, indent = [format_block(row, axis + 1) for row in block], len(PREFIX) + axis
        if is_long[axis]:
            items.insert(EDGE_ITEMS, " ..." if block.ndim == 1 else "...")
        if block.ndim == 1:
            items_per_line = max((LINE_WIDTH - indent) // (width + 2), 1)
            items = [", ".join(line) for line in batched(items, items_per_line, strict=False)]
        separator = "," + "\n" * max(block.ndim - 1, 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"

    return format_block(array, 0)


def _select_float_format(values: Array) -> Callable[[float], str]:
    """Choose one notation for all elements, from those that are finite and not zero."""
    if values.size:
        low, high = float(abs(values).min()), float(abs(values).max())
        if high / low > 1000 or high > 1e8 or low < 1e-4:
            return "{:.4e}".format
    return ("{:#.0f}" if (values == np.ceil(values)).all() else "{:.4f}").format
