"""Rotary position embeddings (Su et al., 2021)."""

from typing import Any

import numpy as np

from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMPY, register_kernel
from minigpt.kernels.numpy_backend.attention import allocate_heads


@register_kernel(NUMPY)
def rope_tables(
    positions: Array, frequencies: tuple[float, ...], dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    angles = np.atleast_2d(positions)[..., None] * np.array(frequencies)  # float64
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


@register_kernel(NUMPY)
def rope(x: Array, cos: Array, sin: Array, inverse: bool) -> Array:
    half, out = x.shape[3] // 2, allocate_heads(x, x.shape[1])
    cos, sin = cos[:, None], -sin[:, None] if inverse else sin[:, None]  # the same for each head
    first, second = np.s_[..., :half], np.s_[..., half:]
    out[first] = x[first] * cos - x[second] * sin
    out[second] = x[second] * cos + x[first] * sin
    return out
