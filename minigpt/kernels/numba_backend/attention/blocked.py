"""Attention in blocks of queries. A task is one head of one row, which fits in a core's cache.

Scores are stored as [key, query], so that softmax runs down the columns with one query in each SIMD
lane. The backward pass recomputes them, as in FlashAttention (Dao et al., 2022).
"""

import math
from typing import NamedTuple

from minigpt.kernels import formulas
from minigpt.kernels.numba_backend.attention.heads import (
    MIN_PARALLEL_FMAS,
    AttentionShape,
    HeadsView,
    copy_rows,
    get_head,
)
from minigpt.kernels.numba_backend.attention.products import (
    QUERY_BLOCK_SIZE,
    QueryBlock,
    add_over_queries,
    compute_scores,
    count_prefetch_slots,
    pad_head_dim,
    sum_over_keys,
)
from minigpt.kernels.numba_backend.gemm.packing import pack_block_transposed
from minigpt.kernels.numba_backend.gemm.prefetch import (
    QUEUE_FLOATS,
    enqueue_prefetch,
    init_prefetch_queue,
    set_prefetch_rate,
)
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    ParallelKernel,
    RowMajorView,
    StridedView,
    blend_prefix,
    jitable,
    load,
    maximum,
    offset_rows,
    parallel_for,
    splat,
    store,
)


class Workspace(NamedTuple):
    prefetch_queue: Float32Ptr
    transposed: Float32Ptr  # [D, QUERY_BLOCK_SIZE]
    scores: Float32Ptr  # [T, QUERY_BLOCK_SIZE]
    grad_scores: Float32Ptr
    block_rows: RowMajorView  # [QUERY_BLOCK_SIZE, D]
    keys: RowMajorView  # [T, D]
    values: RowMajorView
    grad_keys: RowMajorView
    grad_values: RowMajorView


@ParallelKernel
def forward_kernel(
    thread_id: int,
    q: HeadsView,
    k: HeadsView,
    v: HeadsView,
    out: HeadsView,
    row_stats: Float32Ptr,
    layout: Int64Ptr,
    scale: float,
    shape: AttentionShape,
    workspaces: RowMajorView,
) -> None:
    batch_size, head_count, seq_len, head_dim, kv_head_count, max_key_count = shape
    workspace = _partition_workspace(offset_rows(workspaces, thread_id, 0).pointer, shape)
    scores, stats = workspace.scores, RowMajorView(row_stats, seq_len)
    fma_count = batch_size * head_count * seq_len * max_key_count * head_dim
    heads_per_task = head_count if fma_count < MIN_PARALLEL_FMAS else 1
    for task in parallel_for(thread_id, batch_size * head_count // heads_per_task):
        for index in range(task * heads_per_task, (task + 1) * heads_per_task):
            row, head = divmod(index, head_count)
            slot, past_length = (layout[row], layout[batch_size + row]) if layout else (row, 0)
            kv_head, key_count = head * kv_head_count // head_count, past_length + seq_len
            keys = _pack_head(get_head(k, slot, kv_head), key_count, head_dim, workspace.keys)
            values = _pack_head(get_head(v, slot, kv_head), key_count, head_dim, workspace.values)

            queue = init_prefetch_queue(workspace.prefetch_queue)
            next_row, next_head = divmod(index + 1, head_count)
            for view in (q, out):
                _prefetch_head(queue, get_head(view, next_row, next_head), shape)
            if not layout:
                for view in (k, v):
                    next_kv_head = next_head * kv_head_count // head_count
                    _prefetch_head(queue, get_head(view, next_row, next_kv_head), shape)
            set_prefetch_rate(queue, count_prefetch_slots(1, seq_len))

            for start in range(0, seq_len, QUERY_BLOCK_SIZE):
                query_count = min(QUERY_BLOCK_SIZE, seq_len - start)
                block = QueryBlock(past_length + start, query_count, head_dim, queue)
                queries = offset_rows(get_head(q, row, head), start, 0)
                _compute_masked_scores(keys, queries, block, scale, workspace)
                _apply_softmax(scores, block, offset_rows(stats, 2 * index, start))
                sum_over_keys(
                    scores, values, block, offset_rows(get_head(out, row, head), start, 0)
                )


@ParallelKernel
def backward_kernel(
    thread_id: int,
    grad: HeadsView,
    q: HeadsView,
    k: HeadsView,
    v: HeadsView,
    grad_q: HeadsView,
    grad_k: HeadsView,
    grad_v: HeadsView,
    row_stats: Float32Ptr,
    scale: float,
    shape: AttentionShape,
    workspaces: RowMajorView,
) -> None:
    """A task is one KV head, whose query heads add to its gradients in order."""
    batch_size, head_count, seq_len, head_dim, kv_head_count, _ = shape
    workspace = _partition_workspace(offset_rows(workspaces, thread_id, 0).pointer, shape)
    _, transposed, probabilities, grad_scores, block_rows, _, _, grad_keys, grad_values = workspace
    group_size, stats = head_count // kv_head_count, RowMajorView(row_stats, seq_len)
    for task in parallel_for(thread_id, batch_size * kv_head_count):
        row, kv_head = divmod(task, kv_head_count)
        keys = _pack_head(get_head(k, row, kv_head), seq_len, head_dim, workspace.keys)
        values = _pack_head(get_head(v, row, kv_head), seq_len, head_dim, workspace.values)
        for i in range(0, seq_len * grad_keys.row_stride, LANES):
            store(grad_keys.pointer + i, 0, LANES)
            store(grad_values.pointer + i, 0, LANES)
        for head in range(kv_head * group_size, (kv_head + 1) * group_size):
            index, queue = row * head_count + head, init_prefetch_queue(workspace.prefetch_queue)
            next_row, next_head = divmod(index + 1, head_count)
            for view in (grad_k, grad_v):
                _prefetch_head(queue, get_head(view, row, kv_head), shape)
            for view in (k, v):
                _prefetch_head(queue, get_head(view, next_row, next_head // group_size), shape)
            for view in (q, grad, grad_q):
                _prefetch_head(queue, get_head(view, next_row, next_head), shape)
            set_prefetch_rate(queue, count_prefetch_slots(3, seq_len))

            for start in range(0, seq_len, QUERY_BLOCK_SIZE):
                block = QueryBlock(start, min(QUERY_BLOCK_SIZE, seq_len - start), head_dim, queue)
                queries = offset_rows(get_head(q, row, head), start, 0)
                grad_out = offset_rows(get_head(grad, row, head), start, 0)
                _compute_masked_scores(keys, queries, block, scale, workspace)
                _transpose_block(grad_out, block, transposed)
                compute_scores(values, transposed, block, grad_scores)
                block_stats = offset_rows(stats, 2 * index, start)
                _apply_softmax_backward(probabilities, grad_scores, block, scale, block_stats)
                grad_queries = offset_rows(get_head(grad_q, row, head), start, 0)
                sum_over_keys(grad_scores, keys, block, grad_queries)
                add_over_queries(
                    grad_scores, _pad_rows(queries, block, block_rows), block, grad_keys
                )
                padded_grad = _pad_rows(grad_out, block, block_rows)
                add_over_queries(probabilities, padded_grad, block, grad_values)
        copy_rows(grad_keys, seq_len, head_dim, get_head(grad_k, row, kv_head))
        copy_rows(grad_values, seq_len, head_dim, get_head(grad_v, row, kv_head))


@jitable
def _prefetch_head(queue: Int64Ptr, head: RowMajorView, shape: AttentionShape) -> None:
    matrix = StridedView(head.pointer, head.row_stride, 1)
    enqueue_prefetch(queue, matrix, shape.seq_len, shape.head_dim)


@jitable
def _compute_masked_scores(
    keys: RowMajorView, queries: RowMajorView, block: QueryBlock, scale: float, workspace: Workspace
) -> None:
    """Fill `workspace.scores`, with -inf where a key comes after its query."""
    transposed, scores = workspace.transposed, workspace.scores
    _transpose_block(queries, block, transposed)
    for i in range(0, block.head_dim * QUERY_BLOCK_SIZE, LANES):
        store(transposed + i, load(transposed + i, LANES) * scale, LANES)
    compute_scores(keys, transposed, block, scores)
    for masked_count in range(1, block.query_count):
        row = scores + (block.position + masked_count) * QUERY_BLOCK_SIZE
        for query in range(0, QUERY_BLOCK_SIZE, LANES):
            masked = blend_prefix(masked_count - query, -math.inf, load(row + query, LANES))
            store(row + query, masked, LANES)


@jitable
def _apply_softmax(scores: Float32Ptr, block: QueryBlock, stats: RowMajorView) -> None:
    """Turn scores into probabilities. Unless `stats` is null, save the row statistics."""
    for query in range(0, block.query_count, LANES):
        column, remaining = scores + query, block.query_count - query
        end = (block.position + query + min(LANES, remaining)) * QUERY_BLOCK_SIZE
        row_max, exp_sum = splat(-math.inf), splat(0)
        for i in range(0, end, QUERY_BLOCK_SIZE):
            row_max = maximum(row_max, load(column + i, LANES))
        for i in range(0, end, QUERY_BLOCK_SIZE):
            exp_scores = formulas.exp(load(column + i, LANES) - row_max)
            store(column + i, exp_scores, LANES)
            exp_sum += exp_scores
        inv_sum = 1 / exp_sum
        for i in range(0, end, QUERY_BLOCK_SIZE):
            store(column + i, load(column + i, LANES) * inv_sum, LANES)
        if stats.pointer:
            store(stats.pointer + query, row_max, remaining)
            store(stats.pointer + (stats.row_stride + query), inv_sum, remaining)


@jitable
def _apply_softmax_backward(
    scores: Float32Ptr,
    grad_scores: Float32Ptr,
    block: QueryBlock,
    scale: float,
    stats: RowMajorView,
) -> None:
    """Turn `scores` into probabilities, and their gradient into that of the dot products."""
    end = (block.position + block.query_count) * QUERY_BLOCK_SIZE
    for query in range(0, block.query_count, LANES):
        column, grad_column = scores + query, grad_scores + query
        remaining = block.query_count - query
        row_max = load(stats.pointer + query, remaining)
        inv_sum = load(stats.pointer + (stats.row_stride + query), remaining)
        weighted_mean = splat(0)
        for i in range(0, end, QUERY_BLOCK_SIZE):
            probability = formulas.exp(load(column + i, LANES) - row_max) * inv_sum
            store(column + i, probability, LANES)
            weighted_mean += load(grad_column + i, LANES) * probability
        for i in range(0, end, QUERY_BLOCK_SIZE):
            grad = (load(grad_column + i, LANES) - weighted_mean) * load(column + i, LANES)
            store(grad_column + i, grad * scale, LANES)


@jitable
def _transpose_block(rows: RowMajorView, block: QueryBlock, target: Float32Ptr) -> None:
    transposed = RowMajorView(target, QUERY_BLOCK_SIZE)
    pack_block_transposed(rows, block.query_count, block.head_dim, transposed)


@jitable
def _pad_rows(rows: RowMajorView, block: QueryBlock, buffer: RowMajorView) -> RowMajorView:
    if block.head_dim == buffer.row_stride:
        return rows
    copy_rows(rows, block.query_count, block.head_dim, buffer)
    return buffer


@jitable
def _pack_head(
    head: RowMajorView, row_count: int, head_dim: int, buffer: RowMajorView
) -> RowMajorView:
    """Return the head with contiguous, padded rows, copying it into `buffer` if necessary."""
    if head.row_stride == head_dim == buffer.row_stride:
        return head
    copy_rows(head, row_count, head_dim, buffer)
    return buffer


@jitable
def _partition_workspace(buffer: Float32Ptr, shape: AttentionShape) -> Workspace:
    width = pad_head_dim(shape.head_dim)
    scores_size, head_size = shape.max_key_count * QUERY_BLOCK_SIZE, shape.max_key_count * width
    scores = buffer + 2 * width * QUERY_BLOCK_SIZE
    heads = scores + 2 * scores_size
    return Workspace(
        heads + 4 * head_size,
        buffer,
        scores,
        scores + scores_size,
        RowMajorView(buffer + width * QUERY_BLOCK_SIZE, width),
        RowMajorView(heads, width),
        RowMajorView(heads + head_size, width),
        RowMajorView(heads + 2 * head_size, width),
        RowMajorView(heads + 3 * head_size, width),
    )


def get_workspace_size(shape: AttentionShape) -> int:
    width = pad_head_dim(shape.head_dim)
    size_per_key = 2 * QUERY_BLOCK_SIZE + 4 * width
    return 2 * width * QUERY_BLOCK_SIZE + shape.max_key_count * size_per_key + QUEUE_FLOATS
