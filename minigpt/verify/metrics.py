"""Error metrics between tensors."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from minigpt.kernels import Array

CHUNK_SIZE = 1 << 15  # elements; a large tensor is never converted to float64 at once


def relative_error(actual: ArrayLike, expected: ArrayLike, *inputs: ArrayLike) -> float:
    """Return max |actual - expected| over the largest magnitude in `expected` and `inputs`.

    `inputs` set the scale where the exact result is zero and `actual` is only rounding error.
    A NaN or a shape mismatch gives infinity, which exceeds every tolerance.
    """
    return safe_divide(compute_max_abs_diff(actual, expected), compute_max_abs(expected, *inputs))


def compute_max_abs_diff(a: ArrayLike, b: ArrayLike) -> float:
    """Return max |a - b|, or infinity for a NaN or a shape mismatch."""
    if np.shape(a) != np.shape(b):
        return math.inf
    max_diff = 0.0
    for a_chunk, b_chunk in zip(_iter_chunks(a), _iter_chunks(b), strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            diffs = np.abs(a_chunk - b_chunk)
        diffs[a_chunk == b_chunk] = 0  # equal infinities, as in a mask
        chunk_max = float(diffs.max())
        max_diff = math.inf if math.isnan(chunk_max) else max(max_diff, chunk_max)
    return max_diff


def compute_max_abs(*arrays: ArrayLike) -> float:
    """Return the largest finite absolute value in `arrays`."""
    chunks = (np.abs(chunk) for array in arrays for chunk in _iter_chunks(array))
    return max((float(np.where(x < math.inf, x, 0).max()) for x in chunks), default=0.0)


def safe_divide(difference: float, scale: float) -> float:
    """Return `difference / scale`, with 0 / 0 as 0 and any other x / 0 as infinity."""
    if scale == 0:
        return math.inf if difference else 0.0
    return difference / scale


def _iter_chunks(array: ArrayLike) -> Iterator[Array]:
    flat = np.ravel(array)
    for start in range(0, flat.size, CHUNK_SIZE):
        chunk = flat[start : start + CHUNK_SIZE]
        yield chunk.astype(np.promote_types(chunk.dtype, np.float64))
