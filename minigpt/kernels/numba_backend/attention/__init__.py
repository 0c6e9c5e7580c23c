"""Fused causal attention. Dimensions: batch B, heads H, positions T, head size D.

`blocked.py` serves training and prefill, and `decode.py` a few new positions after a KV cache.
"""

from minigpt.kernels import allocator, config
from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.kv_layout import KVLayout
from minigpt.kernels.numba_backend.attention import blocked, decode
from minigpt.kernels.numba_backend.attention.heads import AttentionShape, view_heads
from minigpt.kernels.numba_backend.operands import make_contiguous
from minigpt.kernels.numba_backend.runtime import get_workspace
from minigpt.kernels.numpy_backend import attention as reference
from minigpt.kernels.numpy_backend.attention import allocate_heads, allocate_qkv_grads


@register_kernel(NUMBA)
def _attention(
    q: Array, k: Array, v: Array, scale: float, layout: KVLayout | None
) -> tuple[Array, Array | None]:
    shape = AttentionShape(*q.shape, *k.shape[1:3])
    out = allocate_heads(q, shape.head_count)
    views = view_heads(q), view_heads(k), view_heads(v), view_heads(out)
    if layout is not None and shape.seq_len <= decode.MAX_SEQ_LEN:
        heads_per_task = decode.count_heads_per_task(shape, config.get_num_threads())
        workspace = get_workspace(decode.get_workspace_size(shape, heads_per_task))
        decode.decode_kernel._launch(*views, layout.table, scale, shape, heads_per_task, workspace)
        return out, None
    if layout is None:
        table, row_stats = None, allocator.empty((*shape[:2], 2, shape.seq_len))
    else:
        table, row_stats = layout.table, None
    workspace = get_workspace(blocked.get_workspace_size(shape))
    blocked.forward_kernel._launch(*views, row_stats, table, scale, shape, workspace)
    return out, row_stats


@register_kernel(NUMBA)
def _attention_backward(
    grad: Array, q: Array, k: Array, v: Array, out: Array, row_stats: Array, scale: float
) -> tuple[Array, Array, Array]:
    shape, grads = AttentionShape(*q.shape, *k.shape[1:3]), allocate_qkv_grads(q, k)
    views = map(view_heads, (grad, q, k, v, *grads))
    workspace = get_workspace(blocked.get_workspace_size(shape))
    blocked.backward_kernel._launch(*views, make_contiguous(row_stats), scale, shape, workspace)
    return grads


@register_kernel(NUMBA)
def _store_kv_(keys: Array, values: Array, k: Array, v: Array, layout: KVLayout) -> None:
    if not (keys.flags.carray and values.flags.carray):
        return reference.store_kv_(keys, values, k, v, layout)
    views = view_heads(keys), view_heads(values), view_heads(k), view_heads(v)
    decode.store_kv_kernel._launch(*views, layout.table, AttentionShape(*k.shape, *keys.shape[1:3]))
