"""Rotary position embeddings. Dimensions: batch B, heads H, positions T, head size D."""

from typing import Any

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array
from minigpt.kernels.api.checks import check_array, check_operand
from minigpt.kernels.dispatch import select_kernels


def rope_tables(positions: Array, frequencies: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return cos and sin [B or 1, T, D / 2] of positions [T] or [B, T] times frequencies [D / 2].

    This is a kernel so that a replayed decode step recomputes it from the new positions. The
    frequencies are constants of the recording.
    """
    if positions.ndim not in (1, 2) or frequencies.ndim != 1:
        raise MinigptError(
            "positions must be [T] or [B, T] and frequencies [D / 2], got shapes "
            f"{positions.shape} and {frequencies.shape}"
        )
    return select_kernels(positions).rope_tables(positions, tuple(frequencies.tolist()), dtype)


def rope(x: Array, cos: Array, sin: Array, inverse: bool) -> Array:
    """Rotate channels i and i + D / 2 of x [B, H, T, D] by cos and sin [B or 1, T, D / 2].

    With `inverse`, the angles are negated. The result has the memory order [B, T, H, D].
    """
    if x.ndim != 4 or x.shape[3] % 2 or not x.size:
        raise MinigptError(f"rope needs x [B, H, T, D] with an even D, got shape {x.shape}")
    batch_size, _, seq_len, head_dim = x.shape
    check_array("cos", cos, x.dtype)
    table_shape = 1 if cos.shape[:1] == (1,) else batch_size, seq_len, head_dim // 2
    check_operand("cos", cos, table_shape, x.dtype)
    check_operand("sin", sin, table_shape, x.dtype)
    return select_kernels(x).rope(x, cos, sin, bool(inverse))
