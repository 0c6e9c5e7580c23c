"""One `OpSpec` for each public op. test_ops.py runs every test on every spec."""

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn import functional as T

from minigpt import Tensor
from minigpt import functional as F
from minigpt.functional.rotary import compute_rope_tables
from minigpt.models import KVCache
from tests.arrays import FixedPoint, Ids, Quantized
from tests.arrays import Normal as N
from tests.parity import strategies as draw
from tests.parity import torch_ops
from tests.parity.op_spec import OpSpec

# Reduction lengths, from an op's arguments


def get_row_length(x, *_):
    return x.shape[-1]


def count_rows(x):
    return x.size // x.shape[-1]


def count_broadcast_terms(a, b):
    """A gradient sums over the axes along which its operand was broadcast."""
    return np.broadcast(a, b).size // min(a.size, b.size)


def count_matmul_terms(a, b, *_):
    """The value sums over K, and the two gradients over M and N."""
    return max(a.shape[-1], count_rows(a), np.prod(b.shape) // a.shape[-1])


def count_attention_terms(q, k, *_):
    """D for a score, T for the softmax, and T for each query head that shares a KV head."""
    return q.shape[3] + (1 + q.shape[1] // k.shape[1]) * q.shape[2]


def count_packed_attention_terms(qkv, n_head, *_):
    return qkv.shape[2] // (3 * n_head) + 2 * qkv.shape[1]


def count_layer_norm_terms(x, weight, bias, eps):
    """A row, and all rows for the weight's gradient. A small standard deviation amplifies both."""
    amplification = max(np.abs(x).max(), 1) / np.sqrt(x.var(axis=-1).min() + eps)
    return (x.shape[-1] + count_rows(x)) * max(amplification, 1)


def count_rms_norm_terms(x, weight, eps):
    amplification = max(np.abs(x).max(), 1) / np.sqrt(np.square(x).mean(axis=-1).min() + eps)
    return (x.shape[-1] + count_rows(x)) * max(amplification, 1)


def count_head_terms(x, head, _):
    return x.shape[-1] + head.shape[0] + count_rows(x)


# Adapters that return one tensor


def chunk(x, chunks, dim, used_indices=(0,)):
    """A weighted sum of some chunks. The others get no gradient, and a repeated one gets two."""
    parts = F.chunk(x, chunks, dim)
    return sum(parts[index] * (index + 1) for index in used_indices)


def rope(x, positions):
    """`F.rope` at a frequency of 1 / (i + 1) for pair i."""
    frequencies = 1 / np.arange(1, x.shape[-1] // 2 + 1)
    return F.rope(x, *compute_rope_tables(positions, frequencies, x.dtype))


def cached_attention(q, k, v, split_points):
    """`F.attention` through a `KVCache`, one chunk of positions at a time."""
    cache, outputs = KVCache(None, q.shape[0], q.shape[2]), []
    for arrays in zip(*(np.split(x.data, split_points, axis=2) for x in (q, k, v)), strict=True):
        new_q, new_k, new_v = map(Tensor, arrays)
        cache.begin_forward(None, q.shape[0], new_q.shape[2])
        keys, values, layout = cache.update(new_k, new_v)
        outputs.append(F.attention(new_q, keys, values, layout=layout).data)
        cache.end_forward(succeeded=True)
    return Tensor(np.concatenate(outputs, axis=2))


FLOAT64_MATRIX = np.ones((2, 2))  # the specs among invalid inputs become float32
INVALID_PAIRS = {"do not broadcast": (N(2, 3), N(2))}
INVALID_QKV = {
    "of 3 heads": (N(1, 2, 12), 3),
    "of 0 heads": (N(1, 2, 6), 0),
    "of 1.5 heads": (N(1, 2, 9), 1.5),
    "(2, 6)": (N(2, 6), 1),
}
LARGE_MATRIX, LARGE_QKV = N(300, 385, std=2.0), N(2, 130, 3 * 96)
LARGE_TARGETS = Ids((4, 33), 4743, ignored_fraction=0.2)
unary_args = st.tuples(draw.any_arrays)

# fmt: off
OPS = [
    OpSpec(F.add, torch.add, draw.broadcast_args(), (LARGE_MATRIX, N(385)),
           reduction_length=count_broadcast_terms, invalid_inputs=INVALID_PAIRS),
    OpSpec(F.subtract, torch.sub, draw.broadcast_args(), (LARGE_MATRIX, N(300, 1)),
           reduction_length=count_broadcast_terms, invalid_inputs=INVALID_PAIRS),
    OpSpec(F.multiply, torch.mul, draw.broadcast_args(), (LARGE_MATRIX, N(385)),
           reduction_length=count_broadcast_terms, invalid_inputs=INVALID_PAIRS),
    OpSpec(F.scale, torch.mul, st.tuples(draw.any_arrays, st.floats(-9, 9)), (LARGE_MATRIX, 0.3)),
    OpSpec(F.matmul, torch_ops.matmul, draw.matmul_args(), (N(3, 130, 770), N(3, 770, 100), False),
           reduction_length=count_matmul_terms,
           invalid_inputs={"cannot multiply": (N(2, 3), N(2, 3)), "shapes () and": (N(), N(3, 2)),
                           "do not broadcast": (N(2, 1, 1), N(3, 1, 1)),
                           "cannot mix": (N(2, 2), FLOAT64_MATRIX)}),
    OpSpec(F.linear, torch_ops.linear, draw.linear_args(),
           (N(8, 260, 770), N(770, 200), N(200), False), reduction_length=count_matmul_terms,
           invalid_inputs={"cannot multiply": (N(2, 3), N(2, 3)),
                           "bias must have shape (2,)": (N(2, 3), N(3, 2), N(3)),
                           "shapes (0, 3)": (N(0, 3), N(3, 2)),
                           "cannot mix": (N(2, 2), FLOAT64_MATRIX, N(2))}),
    OpSpec(F.quantized_linear, torch_ops.quantized_linear, draw.quantized_linear_args(),
           (FixedPoint(2, 70, 770), Quantized(770, 200, "int8"), N(200)),
           reduction_length=count_matmul_terms,
           invalid_inputs={"cannot multiply": (N(2, 3), Quantized(2, 3, "int8")),
                           "bias must have shape (2,)": (N(2, 3), Quantized(3, 2, "int8"), N(3)),
                           "must be a QuantizedMatrix": (N(2, 3), N(3, 2))}),

    OpSpec(F.reshape, torch.reshape, draw.reshape_args(), (LARGE_MATRIX, (-1, 7)),
           invalid_inputs={"cannot reshape": (N(2, 3), (4, -1))}),
    OpSpec(F.transpose, torch.transpose, draw.transpose_args(), (LARGE_MATRIX, 0, 1),
           invalid_inputs={"no dim 2": (N(2, 3), 0, 2)}),
    OpSpec(F.narrow, torch.narrow, draw.narrow_args(), (LARGE_MATRIX, 1, 5, 99),
           invalid_inputs={"take 2 from 2": (N(3), 0, 2, 2), "from -4": (N(3), 0, -4, 1),
                           "no dim": (N(3), 1, 0, 1)}),
    OpSpec(chunk, torch_ops.chunk, draw.chunk_args(), (LARGE_MATRIX, 5, 1, [0, 3, 3]),
           reduction_length=lambda x, chunks, dim, used_indices: len(used_indices),
           invalid_inputs={"0-d tensor": (N(), 2, 0), "into 0": (N(3), 0, 0),
                           "got 1.5": (N(3), 1.5, 0), "no dim 1": (N(3), 1, 1)}),
    OpSpec(F.split_heads, torch_ops.split_heads, draw.split_heads_args(), (LARGE_QKV, 4),
           invalid_inputs={"into 2 heads": (N(1, 2, 5), 2)}),
    OpSpec(F.merge_heads, torch_ops.merge_heads, st.tuples(draw.small_arrays(4)),
           (N(2, 4, 130, 24),), invalid_inputs={"got shape (1, 2, 3)": (N(1, 2, 3),)}),
    OpSpec(F.sum, torch.sum, draw.reduction_args(), (LARGE_MATRIX, 0, False),
           reduction_length=lambda x, *_: x.size, invalid_inputs={"no dim -3": (N(2, 3), -3)}),
    OpSpec(F.mean, torch.mean, draw.reduction_args(), (LARGE_MATRIX, 0, False),
           reduction_length=lambda x, *_: x.size, invalid_inputs={"no dim 2": (N(2, 3), (0, 2))}),

    OpSpec(F.tanh, torch.tanh, unary_args, (LARGE_MATRIX,)),
    OpSpec(F.relu, torch.relu, unary_args, (LARGE_MATRIX,)),
    OpSpec(F.gelu, torch_ops.gelu, st.tuples(draw.any_arrays, st.just("none")),
           (LARGE_MATRIX, "none"), invalid_inputs={"one of none, tanh": (N(2), "erf")}),
    OpSpec(F.gelu, torch_ops.gelu, st.tuples(draw.any_arrays, st.just("tanh")),
           (LARGE_MATRIX, "tanh"), variant="tanh"),
    OpSpec(F.softmax, lambda x: x.softmax(dim=-1), st.tuples(draw.arrays()), (LARGE_MATRIX,),
           reduction_length=get_row_length, invalid_inputs={"no dim 1": (N(2), 1)}),
    OpSpec(F.causal_softmax, torch_ops.causal_softmax, draw.causal_softmax_args(),
           (N(4, 130, 130),), reduction_length=get_row_length,
           invalid_inputs={"square scores": (N(2, 3),)}),

    OpSpec(F.embedding, T.embedding, draw.embedding_args(), (Ids((32, 64), 39), N(39, 96)),
           reduction_length=lambda ids, _: ids.size,
           invalid_inputs={"id 5 is outside the vocabulary of 5": ([0, 5], N(5, 2)),
                           "id -1": ([-1], N(5, 2)), "must be integers": ([1.0], N(5, 2)),
                           "must be a matrix": ([0], N(5))}),
    OpSpec(F.quantized_embedding, torch_ops.quantized_embedding, draw.quantized_embedding_args(),
           (Ids((32, 64), 139), Quantized(139, 96, "int8", transposed=True)), has_gradient=False,
           invalid_inputs={"id 5 is outside": ([5], Quantized(5, 2, "int8", transposed=True)),
                           "transposed=True": ([0], Quantized(2, 2, "int8"))}),
    OpSpec(F.layer_norm, torch_ops.layer_norm, draw.layer_norm_args(),
           (N(2050, 385, std=2.0), N(385), N(385), 1e-5), reduction_length=count_layer_norm_terms,
           invalid_inputs={"weight must have shape (3,)": (N(2, 3), N(2), N(3)),
                           "got (1,)": (N(2, 3), N(3), N(1)), "eps must": (N(2), N(2), N(2), -1),
                           "cannot mix": (FLOAT64_MATRIX, N(2), N(2))}),
    OpSpec(F.dropout, torch_ops.dropout, draw.dropout_args(), (LARGE_MATRIX, 0.1, (1, 2, 3), 0),
           invalid_inputs={"got 1": (N(2), 1, (0,)), "got -0.1": (N(2), -0.1, (0,)),
                           "got nan": (N(2), np.nan, (0,))}),
    OpSpec(F.cross_entropy, torch_ops.cross_entropy, draw.cross_entropy_args(),
           (N(20, 50257, std=3.0), Ids((20,), 50257, ignored_fraction=0.2)),
           reduction_length=get_row_length,
           invalid_inputs={"id 3 is outside": (N(1, 3), [3]), "id -1": (N(1, 3), [-1]),
                           "integers": (N(1, 3), [1.0]), "must have shape (2,)": (N(2, 3), [1]),
                           "not empty": (N(1, 0), [0])}),
    OpSpec(F.head_cross_entropy, torch_ops.head_cross_entropy, draw.head_cross_entropy_args(),
           (N(4, 33, 96), N(4743, 96, std=0.3), LARGE_TARGETS), reduction_length=count_head_terms,
           invalid_inputs={"id 4 is outside": (N(1, 3), N(4, 3), [4]),
                           "cannot multiply": (N(1, 3), N(3, 4), [0]),
                           "must have shape (1,)": (N(1, 3), N(4, 3), [0, 0]),
                           "cannot mix": (N(1, 2), FLOAT64_MATRIX, [0])}),
    OpSpec(F.head_cross_entropy, torch_ops.head_cross_entropy,
           draw.quantized_head_cross_entropy_args(),
           (FixedPoint(4, 33, 96, std=0.3), Quantized(4743, 96, "int8", transposed=True),
            LARGE_TARGETS),
           reduction_length=count_head_terms, variant="quantized",
           invalid_inputs={"transposed=True": (N(1, 2), Quantized(2, 2, "int8"), [0])}),

    OpSpec(F.attention, torch_ops.attention, draw.attention_args(),
           (N(2, 6, 130, 32), N(2, 2, 130, 32), N(2, 2, 130, 32), None),
           reduction_length=count_attention_terms,
           invalid_inputs={"must be [B, H, T, D]": (N(2, 3, 4),) * 3,
                           "(1, 3, 2, 4) does not": (N(1, 3, 2, 4), *[N(1, 2, 2, 4)] * 2),
                           "(2, 1, 2, 4) does not": (N(2, 1, 2, 4), *[N(1, 1, 2, 4)] * 2),
                           "(1, 1, 3, 4) does not": (N(1, 1, 3, 4), *[N(1, 1, 2, 4)] * 2),
                           "v must have shape": (*[N(1, 2, 2, 4)] * 2, N(1, 1, 2, 4)),
                           "cannot mix": (*[N(1, 1, 2, 2)] * 2, FLOAT64_MATRIX[None, None])}),
    OpSpec(cached_attention, lambda q, k, v, _: torch_ops.attention(q, k, v, None),
           draw.cached_attention_args(), (*[N(2, 4, 130, 24)] * 3, range(100, 130)),
           reduction_length=lambda q, *_: q.shape[3] + 2 * q.shape[2], has_gradient=False),
    OpSpec(F.attention_weights, torch_ops.attention_weights, draw.packed_attention_args(),
           (LARGE_QKV, 4, None), reduction_length=count_packed_attention_terms,
           invalid_inputs=INVALID_QKV),
    OpSpec(F.causal_attention, torch_ops.causal_attention, draw.packed_attention_args(),
           (N(1, 520, 3 * 128), 2, None), reduction_length=count_packed_attention_terms,
           invalid_inputs=INVALID_QKV),

    OpSpec(F.swiglu, lambda gate, up: T.silu(gate) * up, draw.any_arrays.map(lambda x: (x, x)),
           (LARGE_MATRIX, LARGE_MATRIX),
           invalid_inputs={"up must have shape (2, 3)": (N(2, 3), N(3)),
                           "cannot mix": (N(2, 2), FLOAT64_MATRIX)}),
    OpSpec(F.rms_norm, lambda x, weight, eps: T.rms_norm(x, weight.shape, weight, eps),
           draw.rms_norm_args(), (N(2050, 385, std=2.0), N(385), 1e-6),
           reduction_length=count_rms_norm_terms,
           invalid_inputs={"weight must have shape (3,)": (N(2, 3), N(2)),
                           "eps must": (N(2), N(2), -1), "cannot mix": (FLOAT64_MATRIX, N(2))}),
    OpSpec(rope, torch_ops.rope, draw.rope_args(), (N(2, 4, 130, 24), Ids((2, 130), 8192)),
           invalid_inputs={"an even D": (N(1, 1, 2, 3), Ids((2,), 9)),
                           "cos must have shape (2, 3, 2)": (N(2, 1, 3, 4), Ids((3, 3), 9))}),
]
# fmt: on
