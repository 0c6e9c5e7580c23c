"""Rotary position embeddings, RoPE (Su et al., 2021). Dimensions as in `self_attention.py`."""

from typing import Any, NamedTuple

import numpy as np

from minigpt import kernels
from minigpt.autograd import Tensor, record
from minigpt.kernels import Array


class RopeTables(NamedTuple):
    cos: Array  # [B or 1, T, D / 2]
    sin: Array


def compute_rope_tables(positions: Array, frequencies: Array, dtype: np.dtype[Any]) -> RopeTables:
    """Return the cosine and sine of positions [T] or [B, T] times frequencies [D / 2]."""
    return RopeTables(*kernels.rope_tables(positions, frequencies, dtype))


def rope(x: Tensor, cos: Array, sin: Array) -> Tensor:
    """Rotate channels i and i + D / 2 of x [B, H, T, D] by the angle of cos and sin [..., i].

    cos and sin are constants [B or 1, T, D / 2]. This pairing of channels is transformers'. The
    paper, Meta's checkpoints and GGUF's `llama` pair channels 2i and 2i + 1 instead.
    """

    def backward(grad: Array) -> tuple[Array]:
        return (kernels.rope(grad, cos, sin, True),)  # a rotation's transpose is its inverse

    return record(kernels.rope(x.data, cos, sin, False), (x,), backward, saved=(), owns_grads=True)
