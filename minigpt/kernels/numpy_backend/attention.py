"""Causal attention. Dimensions: batch B, queries T, keys S, heads H, KV heads G, head size D."""

import numpy as np

from minigpt.kernels.allocator import Array, empty
from minigpt.kernels.dispatch import NUMPY, register_kernel
from minigpt.kernels.kv_layout import KVLayout
from minigpt.kernels.numpy_backend.softmax import apply_causal_mask_


@register_kernel(NUMPY)
def attention(
    q: Array, k: Array, v: Array, scale: float, layout: KVLayout | None
) -> tuple[Array, Array | None]:
    out = allocate_heads(q, q.shape[1])
    if layout is None:
        return out, _attend(q, k, v, scale, out)
    for row, (slot, past_length) in enumerate(layout.table.T.tolist()):
        rows, cached = np.s_[row : row + 1], np.s_[slot : slot + 1, :, : past_length + q.shape[2]]
        _attend(q[rows], k[cached], v[cached], scale, out[rows])
    return out, None


def _attend(q: Array, k: Array, v: Array, scale: float, out: Array) -> Array:
    probabilities = _compute_scores(q, k, scale)  # [B, H, T, S]
    row_max = probabilities.max(axis=-1)
    probabilities -= row_max[..., None]
    np.exp(probabilities, out=probabilities)
    inv_sum = 1 / probabilities.sum(axis=-1)
    probabilities *= inv_sum[..., None]
    _matmul_by_group(probabilities, v, out)
    return np.stack([row_max, inv_sum], axis=2)


@register_kernel(NUMPY)
def attention_backward(
    grad: Array, q: Array, k: Array, v: Array, out: Array, row_stats: Array, scale: float
) -> tuple[Array, Array, Array]:
    """The probabilities are recomputed, as in FlashAttention (Dao et al., 2022)."""
    grad_q, grad_k, grad_v = allocate_qkv_grads(q, k)
    probabilities = _compute_scores(q, k, scale)
    probabilities -= row_stats[:, :, 0, :, None]
    np.exp(probabilities, out=probabilities)
    probabilities *= row_stats[:, :, 1, :, None]

    # The softmax gradient. Its term sum(grad_probabilities * probabilities) is sum(grad * out).
    grad_scores = _matmul_by_group(grad, v.mT, empty(probabilities.shape, q.dtype))
    grad_scores -= np.vecdot(grad, out)[..., None]
    grad_scores *= probabilities
    grad_scores *= scale

    def merge_group(x: Array) -> Array:  # [B, H, T, X] -> [B, G, H / G * T, X]
        return x.reshape(*k.shape[:2], -1, x.shape[-1])

    _matmul_by_group(grad_scores, k, grad_q)
    np.matmul(merge_group(grad_scores).mT, merge_group(q), out=grad_k)
    np.matmul(merge_group(probabilities).mT, merge_group(grad), out=grad_v)
    return grad_q, grad_k, grad_v


@register_kernel(NUMPY)
def store_kv_(keys: Array, values: Array, k: Array, v: Array, layout: KVLayout) -> None:
    for row, (slot, past_length) in enumerate(layout.table.T.tolist()):
        new_positions = np.s_[slot, :, past_length : past_length + k.shape[2]]
        keys[new_positions], values[new_positions] = k[row], v[row]


def allocate_heads(q: Array, head_count: int) -> Array:
    """Return [B, head_count, T, D] with the memory order [B, T, H, D], so merging heads is free."""
    batch_size, _, seq_len, head_dim = q.shape
    return empty((batch_size, seq_len, head_count, head_dim), q.dtype).swapaxes(1, 2)


def allocate_qkv_grads(q: Array, k: Array) -> tuple[Array, Array, Array]:
    """Slice one array, so that the gradient of a fused QKV projection needs no copy."""
    k_start, v_start = q.shape[1], q.shape[1] + k.shape[1]
    grads = allocate_heads(q, v_start + k.shape[1])
    return grads[:, :k_start], grads[:, k_start:v_start], grads[:, v_start:]


def _compute_scores(q: Array, k: Array, scale: float) -> Array:
    scores = _matmul_by_group(q, k.mT, empty((*q.shape[:3], k.shape[2]), q.dtype))
    scores *= scale
    apply_causal_mask_(scores)
    return scores


def _matmul_by_group(a: Array, b: Array, out: Array) -> Array:
    """out [B, H, T, Y] = a [B, H, T, X] @ b [B, G, X, Y], with H / G heads for each KV head."""
    grouped_shape = *b.shape[:2], -1, a.shape[2]
    grouped_out = out.reshape(*grouped_shape, out.shape[3], copy=False)
    np.matmul(a.reshape(*grouped_shape, a.shape[3]), b[:, :, None], out=grouped_out)
    return out
