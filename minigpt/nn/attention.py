"""Causal attention and RoPE as modules, so that a forward hook can see queries, keys and values."""

from typing import Protocol

from minigpt import functional as F
from minigpt.autograd import Tensor
from minigpt.functional.rotary import RopeTables
from minigpt.kernels import KVLayout
from minigpt.nn.module import Module


class Cache(Protocol):
    def update(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, KVLayout]: ...


class CausalAttention(Module):
    """softmax(q @ k.T * scale) @ v over the same and earlier positions, cached ones included."""

    supports_cache = True

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, cache: Cache | None = None) -> Tensor:
        """q [B, H, T, D], k and v [B, KV heads, T, D] -> [B, H, T, D]."""
        if cache is None:
            return F.attention(q, k, v, self.scale)
        keys, values, layout = cache.update(k, v)
        return F.attention(q, keys, values, self.scale, layout)


class RoPE(Module):
    """Rotates queries or keys [B, heads, T, D] by the angles of their positions."""

    supports_cache = True

    def forward(self, x: Tensor, tables: RopeTables) -> Tensor:
        return F.rope(x, tables.cos, tables.sin)
