"""Rotary position embeddings. A task is a range of tokens, each with all its heads."""

from minigpt.kernels.allocator import Array
from minigpt.kernels.dispatch import NUMBA, register_kernel
from minigpt.kernels.numba_backend.attention.heads import HeadsView, get_head, view_heads
from minigpt.kernels.numba_backend.elementwise import CHUNK_SIZE
from minigpt.kernels.numba_backend.operands import make_contiguous
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    ParallelKernel,
    ceil_div,
    load,
    offset_rows,
    parallel_for,
    store,
)
from minigpt.kernels.numpy_backend.attention import allocate_heads


@register_kernel(NUMBA)
def _rope(x: Array, cos: Array, sin: Array, inverse: bool) -> Array:
    out, sign = allocate_heads(x, x.shape[1]), -1.0 if inverse else 1.0
    tables = make_contiguous(cos), make_contiguous(sin), len(cos) > 1
    _rope_kernel._launch(view_heads(x), *tables, sign, view_heads(out), *x.shape)
    return out


@ParallelKernel
def _rope_kernel(
    thread_id: int,
    x: HeadsView,
    cos: Float32Ptr,
    sin: Float32Ptr,
    has_table_per_row: bool,
    sign: float,
    out: HeadsView,
    batch_size: int,
    head_count: int,
    seq_len: int,
    head_dim: int,
) -> None:
    half, token_count = head_dim // 2, batch_size * seq_len
    tokens_per_task = CHUNK_SIZE // (head_count * head_dim) + 1
    for task in parallel_for(thread_id, ceil_div(token_count, tokens_per_task)):
        for token in range(task * tokens_per_task, min((task + 1) * tokens_per_task, token_count)):
            row, position = divmod(token, seq_len)
            table_offset = (token if has_table_per_row else position) * half
            for i in range(0, half, LANES):
                n = half - i
                c, s = load(cos + (table_offset + i), n), load(sin + (table_offset + i), n) * sign
                for head in range(head_count):
                    source = offset_rows(get_head(x, row, head), position, i).pointer
                    target = offset_rows(get_head(out, row, head), position, i).pointer
                    first, second = load(source, n), load(source + half, n)
                    store(target, first * c - second * s, n)
                    store(target + half, second * c + first * s, n)
