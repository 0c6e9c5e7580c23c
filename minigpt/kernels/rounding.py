"""The reduced precisions of a matrix product, defined by how they round its operands.

The products of the rounded values are then summed in float32.
"""

import numpy as np
lazy import ml_dtypes

from minigpt.kernels.allocator import FLOAT32, Array

INT16_LIMIT = 2047
INT16_MAX_BLOCK_SIZE = 384  # 384 * 2047 ** 2 < 2 ** 31, so a block's sum fits in int32
MIN_MAGNITUDE = 2.0**-100  # keeps the reciprocal of a scale finite


def round_operand(x: Array, precision: str, k_axis: int) -> Array:
    """Return the float32 values that a product in `precision` multiplies in place of x."""
    if precision == "bfloat16":
        return x.astype(ml_dtypes.bfloat16).astype(FLOAT32)
    if precision == "int16" and x.size:
        k, block_size = x.shape[k_axis], get_int16_block_size(x.shape[k_axis])
        blocks = np.split(x, range(block_size, k, block_size), k_axis)
        return np.concatenate([round_to_integers(b, INT16_LIMIT, k_axis) for b in blocks], k_axis)
    return x


def get_int16_block_size(k: int) -> int:
    """Split k into the fewest equal blocks, whose size is a multiple of 32."""
    block_count = -(-k // INT16_MAX_BLOCK_SIZE)
    return -(-k // (32 * block_count)) * 32


def round_to_integers(x: Array, limit: int, axis: int) -> Array:
    """Round to multiples of max(abs(x)) / limit along `axis`: block floating point.

    The error is at most half of that step. A NaN or an infinity turns its whole block to NaN.
    """
    magnitude = np.maximum(np.abs(x).max(axis, keepdims=True), MIN_MAGNITUDE)
    with np.errstate(invalid="ignore"):
        rounded: Array = np.rint(x * (limit / magnitude)) * (magnitude * (1 / limit))
    return rounded
