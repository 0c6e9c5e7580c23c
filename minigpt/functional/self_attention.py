"""Causal self-attention. Dimensions: batch B, positions T, heads H, KV heads G, head size D."""

import numpy as np

from minigpt import kernels
from minigpt.autograd import Tensor, mark_as_view, record, wrap_array
from minigpt.autograd.ops import chunk, matmul, reshape
from minigpt.errors import MinigptError
from minigpt.functional.activations import causal_softmax
from minigpt.functional.fusion import fusion_enabled
from minigpt.kernels import Array, KVLayout
from minigpt.kernels.api.attention import check_attention


def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, layout: KVLayout | None = None
) -> Tensor:
    """Attend from q [B, H, T, D] to the same and earlier positions of k and v [B, G, T, D].

    G divides H. Scores are multiplied by `scale`, by default 1 / sqrt(D). With a `layout`, k and v
    are what `KVCache.update` returned, and the result has no gradient.
    """
    if scale is None:
        scale = _get_default_scale(q)
    if layout is None and not fusion_enabled.get():
        check_attention(q.data, k.data, v.data, None)
        probabilities = compute_attention_probabilities(q, k, scale)  # [B, H, T, T]
        return reshape(_group_heads(probabilities, v) @ _group_heads(v, v), q.shape)

    q_data, k_data, v_data = q.data, k.data, v.data
    out, row_stats = kernels.attention(q_data, k_data, v_data, scale, layout)
    if row_stats is None:
        return wrap_array(out)

    def backward(grad: Array) -> tuple[Array, Array, Array]:
        return kernels.attention_backward(grad, q_data, k_data, v_data, out, row_stats, scale)

    return record(out, (q, k, v), backward, saved=(q, k, v), saves_output=True)


def compute_attention_probabilities(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """Return softmax(q @ k.T * scale) under the causal mask, as [B, H, T, T]."""
    scores = matmul(_group_heads(q, k), _group_heads(k, k), transpose_b=True)
    scale = _get_default_scale(q) if scale is None else scale
    return causal_softmax(reshape(scores, (*q.shape[:3], -1)) * scale)


def causal_attention(qkv: Tensor, n_head: int, scale: float | None = None) -> Tensor:
    """`attention` for concatenated queries, keys and values: [B, T, 3C] -> [B, T, C]."""
    q, k, v = _split_qkv(qkv, n_head)
    return merge_heads(attention(q, k, v, scale))


def attention_weights(qkv: Tensor, n_head: int, scale: float | None = None) -> Tensor:
    """Return the attention probabilities of `causal_attention`: [B, T, 3C] -> [B, H, T, T]."""
    q, k, _ = _split_qkv(qkv, n_head)
    return compute_attention_probabilities(q, k, scale)


def split_heads(x: Tensor, n_head: int) -> Tensor:
    """[B, T, H * D] -> [B, H, T, D], as a view."""
    shape = x.data.shape
    if (
        len(shape) != 3
        or not isinstance(n_head, (int, np.integer))
        or n_head < 1
        or shape[2] % n_head
    ):
        raise MinigptError(f"cannot split shape {shape} into {n_head} heads")
    heads = x.data.reshape(shape[0], shape[1], n_head, shape[2] // n_head).swapaxes(1, 2)
    out = record(heads, (x,), lambda grad: (grad.swapaxes(1, 2).reshape(shape),), saved=())
    return mark_as_view(out, x)


def merge_heads(x: Tensor) -> Tensor:
    """[B, H, T, D] -> [B, T, H * D]. For the result of `attention` this is a view."""
    if x.data.ndim != 4:
        raise MinigptError(f"merge_heads needs [B, H, T, D], got shape {x.shape}")
    by_position = x.data.swapaxes(1, 2)
    shape = by_position.shape
    merged = by_position.reshape(shape[0], shape[1], shape[2] * shape[3])
    out = record(merged, (x,), lambda grad: (grad.reshape(shape).swapaxes(1, 2),), saved=())
    return mark_as_view(out, x) if np.may_share_memory(merged, x.data) else out


def _split_qkv(qkv: Tensor, n_head: int) -> tuple[Tensor, ...]:
    if (
        len(qkv.shape) != 3
        or 0 in qkv.shape
        or n_head % 1
        or n_head < 1
        or qkv.shape[2] % (3 * n_head)
    ):
        raise MinigptError(f"cannot split shape {qkv.shape} into q, k and v of {n_head} heads")
    return chunk(split_heads(qkv, 3 * n_head), 3, dim=1)


def _group_heads(x: Tensor, kv: Tensor) -> Tensor:
    """[B, H, T, X] -> [B, G, H / G, T, X], so that each KV head broadcasts over its group."""
    return reshape(x, (*kv.shape[:2], -1, *x.shape[2:]))


def _get_default_scale(q: Tensor) -> float:
    return float(max(q.shape[-1:], default=1) or 1) ** -0.5  # type: ignore[no-any-return]
