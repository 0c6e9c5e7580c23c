"""PyTorch references for the ops that have no direct equivalent there."""

import numpy as np
import torch
from torch.nn import functional as T

from minigpt import Tensor
from minigpt import functional as F


def matmul(a, b, transpose_b):
    return a @ (b.mT if transpose_b else b)


def linear(x, weight, bias, transpose_weight):
    return T.linear(x, weight if transpose_weight else weight.T, bias)  # PyTorch's is [out, in]


def quantized_linear(x, weight, bias):
    return linear(x, _dequantize(weight, x.dtype), bias, weight.transposed)


def quantized_embedding(ids, weight):
    return T.embedding(ids, _dequantize(weight, torch.float64))


def _dequantize(weight, dtype):
    """Decode the documented storage format without `QuantizedMatrix.dequantize`."""
    panels = torch.tensor(weight.panels).to(dtype).mT.flatten(1, 2)  # [N / 48, K, 48]
    if weight.weight_dtype == "int8":
        panels *= torch.tensor(weight.scales).to(dtype).repeat_interleave(32, dim=1)
    matrix = torch.cat(panels.unbind(), dim=1)[: weight.k, : weight.n]
    return matrix.T if weight.transposed else matrix


def chunk(x, chunks, dim, used_indices):
    parts = x.chunk(chunks, dim)
    return sum(parts[index] * (index + 1) for index in used_indices)


def split_heads(x, n_head):
    return torch.stack(x.chunk(n_head, dim=-1), dim=1)


def merge_heads(x):
    return torch.cat(x.unbind(dim=1), dim=-1)


def gelu(x, approximate):
    return T.gelu(x, approximate=approximate)


def causal_softmax(scores):
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(diagonal=1)
    return scores.masked_fill(is_future, -torch.inf).softmax(dim=-1)


def attention(q, k, v, scale):
    """`scaled_dot_product_attention(is_causal=True, enable_gqa=True)`, which hides some NaNs."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return causal_softmax(q @ k.mT * (scale or q.shape[-1] ** -0.5)) @ v


def attention_weights(qkv, n_head, scale):
    q, k, _ = (split_heads(part, n_head) for part in qkv.chunk(3, dim=-1))
    return causal_softmax(q @ k.mT * (scale or q.shape[-1] ** -0.5))


def causal_attention(qkv, n_head, scale):
    q, k, v = (split_heads(part, n_head) for part in qkv.chunk(3, dim=-1))
    return merge_heads(attention(q, k, v, scale))


def layer_norm(x, weight, bias, eps):
    return T.layer_norm(x, weight.shape, weight, bias, eps)


def dropout(x, p, key, first_row=0):
    """The random bits are minigpt's own, so PyTorch is given its mask."""
    keep_mask = F.dropout(Tensor(np.ones(x.shape)), p, key, first_row).data != 0
    return x * torch.tensor(keep_mask) / (1 - p)


def cross_entropy(logits, targets):
    return T.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.reshape(-1))


def head_cross_entropy(x, head, targets):
    weight = head if isinstance(head, torch.Tensor) else _dequantize(head, x.dtype)
    return cross_entropy(T.linear(x, weight), targets)


def rope(x, positions):
    """Multiply the complex numbers x[i] + j x[i + D / 2] by exp(j * position / (i + 1))."""
    pairs = torch.complex(*x.chunk(2, dim=-1))
    angles = positions.double()[..., None, :, None] / torch.arange(1, pairs.shape[-1] + 1)
    rotated = pairs * torch.exp(1j * angles).to(pairs.dtype)
    return torch.cat([rotated.real, rotated.imag], dim=-1)
