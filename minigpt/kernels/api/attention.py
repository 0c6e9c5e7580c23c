"""Causal attention. Dimensions: batch B, queries T, heads H, KV heads G, head size D.

Query head h uses KV head h // (H / G): grouped-query attention (Ainslie et al., 2023).
"""

from functools import partial

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array
from minigpt.kernels.api.checks import check_array, check_operand
from minigpt.kernels.dispatch import select_kernels
from minigpt.kernels.graph import recording_graph
from minigpt.kernels.kv_layout import KVLayout


def attention(
    q: Array, k: Array, v: Array, scale: float, layout: KVLayout | None = None
) -> tuple[Array, Array | None]:
    """Attend from q [B, H, T, D] to k and v [B, G, T, D]. Return out [B, H, T, D] and row_stats.

    row_stats [B, H, 2, T] has each query's maximum score and its reciprocal softmax sum, for the
    backward pass. With a `layout`, k and v are a cache [slots, G, capacity, D] that already holds
    the new positions, and row_stats is None.
    """
    check_attention(q, k, v, layout)
    return select_kernels(q).attention(q, k, v, float(scale), layout)


def attention_backward(
    grad: Array, q: Array, k: Array, v: Array, out: Array, row_stats: Array, scale: float
) -> tuple[Array, Array, Array]:
    """Return the gradients of q, k and v, as adjacent slices of one array [B, H + 2G, T, D]."""
    check_attention(q, k, v, None)
    check_operand("grad", grad, q.shape, q.dtype)
    check_operand("out", out, q.shape, q.dtype)
    check_operand("row_stats", row_stats, (*q.shape[:2], 2, q.shape[2]), q.dtype)
    return select_kernels(q).attention_backward(grad, q, k, v, out, row_stats, float(scale))


def store_kv_(keys: Array, values: Array, k: Array, v: Array, layout: KVLayout) -> None:
    """Append k and v [B, G, T, D] to the rows of a cache [slots, G, capacity, D]."""
    check_attention(k, keys, values, layout)
    check_operand("v", v, k.shape, k.dtype)
    if k.shape[1] != keys.shape[1]:
        raise MinigptError(f"the cache has {keys.shape[1]} KV heads, got {k.shape[1]}")
    select_kernels(k).store_kv_(keys, values, k, v, layout)


def check_attention(q: Array, k: Array, v: Array, layout: KVLayout | None) -> None:
    if q.ndim != 4 or k.ndim != 4 or not (q.size and k.size):
        raise MinigptError(f"q and k must be [B, H, T, D], got shapes {q.shape} and {k.shape}")
    batch_size, head_count, seq_len, head_dim = q.shape
    slot_count, kv_head_count, capacity, key_dim = k.shape
    check_array("k", k, q.dtype)
    check_operand("v", v, k.shape, q.dtype)
    if layout is None:
        fits = slot_count == batch_size and capacity == seq_len
    elif isinstance(layout, KVLayout):
        sizes = batch_size, seq_len, slot_count, capacity
        fits = layout.fits(*sizes)
        if (graph := recording_graph.get()) is not None:  # the lengths change between replays
            graph.bounds_checks[layout, sizes] = partial(layout.fits, *sizes)
    else:
        raise MinigptError(f"layout must be a KVLayout or None, got {type(layout).__name__}")
    if not fits or key_dim != head_dim or head_count % kv_head_count:
        raise MinigptError(f"q of shape {q.shape} does not match k of shape {k.shape}")
