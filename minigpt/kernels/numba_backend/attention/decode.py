"""Attention of a few new positions over a KV cache, whose time is that of reading the cache once.

There are too few queries to fill a vector, so here its lanes are channels or keys. A task takes all
the queries that share a KV head, and each block of keys serves them all while it is in L1.
"""

import math
from itertools import batched

from numba import types

from minigpt.kernels import formulas
from minigpt.kernels.numba_backend.attention.heads import (
    MIN_PARALLEL_FMAS,
    AttentionShape,
    HeadsView,
    copy_rows,
    get_head,
)
from minigpt.kernels.numba_backend.gemm.microkernel import emit_fma
from minigpt.kernels.numba_backend.runtime import (
    LANES,
    Float32Ptr,
    Int64Ptr,
    ParallelKernel,
    RowMajorView,
    blend_prefix,
    jitable,
    load,
    maximum,
    offset_rows,
    parallel_for,
    prefetch,
    reduce_max,
    reduce_sum,
    round_up,
    splat,
    store,
)
from minigpt.kernels.numba_backend.runtime.ir_builder import IRBuilder, IRInt, Value, intrinsic
from minigpt.kernels.numba_backend.runtime.jit import get_numba_type, inlined
from minigpt.kernels.numba_backend.runtime.pointer import FLOAT32_PTR, IRPointer
from minigpt.kernels.numba_backend.runtime.simd import VECTOR, ZEROS, emit_load, emit_shuffle

MAX_SEQ_LEN = LANES // 2 + 1  # more queries fill enough lanes of `blocked.py`
MIN_PARALLEL_POSITIONS = 32  # for storing
PREFETCH_DISTANCE_FLOATS = 1024


@ParallelKernel
def decode_kernel(
    thread_id: int,
    q: HeadsView,
    k: HeadsView,
    v: HeadsView,
    out: HeadsView,
    layout: Int64Ptr,
    scale: float,
    shape: AttentionShape,
    heads_per_task: int,
    workspaces: RowMajorView,
) -> None:
    batch_size, head_count, seq_len, head_dim, kv_head_count, max_key_count = shape
    scores = RowMajorView(
        offset_rows(workspaces, thread_id, 0).pointer, round_up(max_key_count, LANES)
    )
    task_count = batch_size * head_count // heads_per_task
    fma_count = batch_size * head_count * seq_len * (layout[batch_size] + 1) * head_dim
    batch = task_count if fma_count < MIN_PARALLEL_FMAS else 1
    for first_task in parallel_for(thread_id, task_count // batch):
        for task in range(first_task, first_task + batch):
            row, first_head = divmod(task * heads_per_task, head_count)
            slot, past_length = layout[row], layout[batch_size + row]
            kv_head = first_head * kv_head_count // head_count
            keys, values = get_head(k, slot, kv_head), get_head(v, slot, kv_head)
            key_count = past_length + seq_len
            for key in range(0, key_count, LANES):
                block = _prefetch_after_block(keys, key)
                for head in range(heads_per_task):
                    for t in range(seq_len):
                        query = offset_rows(get_head(q, row, first_head + head), t, 0).pointer
                        products = _dot_rows(query, block, key_count - key, head_dim) * scale
                        masked = blend_prefix(past_length + t + 1 - key, products, -math.inf)
                        store(offset_rows(scores, head * seq_len + t, key).pointer, masked, LANES)
            for index in range(heads_per_task * seq_len):
                _apply_softmax(offset_rows(scores, index, 0).pointer, key_count)
            for key in range(0, key_count, LANES):
                block = _prefetch_after_block(values, key)
                for head in range(heads_per_task):
                    for t in range(seq_len):
                        weights = offset_rows(scores, head * seq_len + t, key).pointer
                        total = offset_rows(get_head(out, row, first_head + head), t, 0).pointer
                        if key + LANES <= key_count:  # with a constant count, LLVM unrolls it
                            _add_rows(weights, block, LANES, head_dim, total, key > 0)
                        else:
                            _add_rows(weights, block, key_count - key, head_dim, total, key > 0)


@inlined
def _prefetch_after_block(head: RowMajorView, key: int) -> RowMajorView:
    """Return the block of LANES rows at `key`, and prefetch a later one."""
    block = head.pointer + key * head.row_stride
    for i in range(0, LANES * head.row_stride, 16):
        prefetch(block + (PREFETCH_DISTANCE_FLOATS + i))
    return RowMajorView(block, head.row_stride)


@intrinsic(VECTOR(FLOAT32_PTR, get_numba_type(RowMajorView), types.int64, types.int64))
def _dot_rows(
    builder: IRBuilder, x: IRPointer, rows: RowMajorView, row_count: IRInt, size: IRInt
) -> Value:
    """Return x @ rows[i] in lane i. Missing rows repeat the last."""
    llvm, sums = builder.llvm, [builder.alloca(ZEROS) for _ in range(LANES)]
    pointers = [rows.pointer + (row_count - 1).minimum(i) * rows.row_stride for i in range(LANES)]

    def emit_step(offset: IRInt, count: IRInt | None) -> None:
        vector = emit_load(x + offset, count)
        for pointer, total in zip(pointers, sums, strict=True):
            row = emit_load(pointer + offset, count)
            llvm.store(emit_fma(builder, vector, row, llvm.load(total)), total)

    full_size = size // LANES * LANES
    with builder.for_range(size // LANES) as index:
        emit_step(index * LANES, None)
    with builder.if_then(size > full_size):
        emit_step(full_size, size - full_size)
    vectors, masks = list(map(llvm.load, sums)), [[*range(i, 2 * LANES, 2)] for i in (0, 1)]
    while len(vectors) > 1:  # add adjacent lanes, which merges two vectors into one
        pairs = batched(vectors, 2, strict=True)
        vectors = [llvm.fadd(*(emit_shuffle(builder, a, b, m) for m in masks)) for a, b in pairs]
    return vectors[0]


@jitable
def _apply_softmax(scores: Float32Ptr, key_count: int) -> None:
    """`scores` is padded with -inf to whole vectors."""
    maxima, sums = splat(-math.inf), splat(0)
    for i in range(0, key_count, LANES):
        maxima = maximum(maxima, load(scores + i, LANES))
    row_max = reduce_max(maxima)
    for i in range(0, key_count, LANES):
        exp_scores = formulas.exp(load(scores + i, LANES) - row_max)
        store(scores + i, exp_scores, LANES)
        sums += exp_scores
    inv_sum = 1 / reduce_sum(sums)
    for i in range(0, key_count, LANES):
        store(scores + i, load(scores + i, LANES) * inv_sum, LANES)


@inlined
def _add_rows(
    weights: Float32Ptr,
    rows: RowMajorView,
    row_count: int,
    size: int,
    out: Float32Ptr,
    accumulate: bool,
) -> None:
    for i in range(0, size, LANES):
        total = splat(0)
        for row in range(row_count):
            total += weights[row] * load(rows.pointer + (row * rows.row_stride + i), size - i)
        store(out + i, total + load(out + i, size - i) if accumulate else total, size - i)


def count_heads_per_task(shape: AttentionShape, thread_count: int) -> int:
    """Return the query heads of one KV head, or 1 if threads would then be idle."""
    has_enough_tasks = shape.batch_size * shape.kv_head_count >= thread_count
    return shape.head_count // shape.kv_head_count if has_enough_tasks else 1


def get_workspace_size(shape: AttentionShape, heads_per_task: int) -> int:
    return heads_per_task * shape.seq_len * round_up(shape.max_key_count, LANES)


@ParallelKernel
def store_kv_kernel(
    thread_id: int,
    keys: HeadsView,
    values: HeadsView,
    k: HeadsView,
    v: HeadsView,
    layout: Int64Ptr,
    shape: AttentionShape,
) -> None:
    batch_size, head_count, seq_len, head_dim, _, _ = shape
    heads_per_task = 1 if seq_len >= MIN_PARALLEL_POSITIONS else batch_size * head_count
    for task in parallel_for(thread_id, batch_size * head_count // heads_per_task):
        for index in range(task * heads_per_task, (task + 1) * heads_per_task):
            row, head = divmod(index, head_count)
            slot, past_length = layout[row], layout[batch_size + row]
            for source, cache in ((k, keys), (v, values)):
                target = offset_rows(get_head(cache, slot, head), past_length, 0)
                copy_rows(get_head(source, row, head), seq_len, head_dim, target)
