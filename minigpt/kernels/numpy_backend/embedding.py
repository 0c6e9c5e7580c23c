"""Embedding lookups and their gradient."""

import numpy as np

from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMPY, register_kernel
from minigpt.kernels.quantization import QuantizedMatrix


@register_kernel(NUMPY)
def embedding(weight: Array, ids: Array) -> Array:
    return weight.take(ids, axis=0)


@register_kernel(NUMPY)
def quantized_embedding(weight: QuantizedMatrix, ids: Array) -> Array:
    return weight.dequantize_columns(ids)


@register_kernel(NUMPY)
def scatter_add_rows_(target: Array, ids: Array, rows: Array) -> None:
    # Sorting first is several times faster than np.add.at.
    order = np.argsort(ids, kind="stable")
    unique_ids, starts = np.unique(ids[order], return_index=True)
    target[unique_ids] += np.add.reduceat(rows[order], starts, axis=0)
