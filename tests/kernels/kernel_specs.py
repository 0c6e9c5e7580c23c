"""One `KernelSpec` for each Numba kernel. test_backends.py runs every test on every spec."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from minigpt import kernels
from tests.arrays import (
    ColumnMajor,
    FixedPoint,
    Ids,
    Mask,
    NonNegative,
    Permuted,
    Quantized,
    make_arrays,
)
from tests.arrays import Normal as N


@dataclass(frozen=True)
class KernelSpec:
    name: str
    make_arguments: Callable  # from one entry of `small_sizes` or `large_sizes`
    small_sizes: list  # around the edges of vectors and tiles
    large_sizes: list  # beyond the cache blocks, and split among threads
    reduction_length: Callable = lambda *_: 0  # from the same entry
    mutated_indices: tuple = ()  # of the arguments that it modifies in place
    variant: str = ""  # distinguishes two specs of one kernel
    function: Callable | None = None  # to call in place of the public function of that name

    def __str__(self):
        return f"{self.name}-{self.variant}".rstrip("-")


def make_grid(*sizes):
    return list(product(*sizes))


# Vectors have 4, 8 or 16 lanes, and tiles are up to 8 rows by 48 columns.
WIDTHS = [1, 3, 8, 15, 16, 17, 31, 47, 48, 49, 67, 97]
ROW_COUNTS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 35]

# Each pair is (small_sizes, large_sizes).
ELEMENTWISE_SIZES = make_grid([1, 3], WIDTHS), [(301, 1031)]
ROWWISE_SIZES = make_grid([1, 2, 9], WIDTHS), [(1031, 101), (3, 5003), (70, 1031)]

COLUMN_SUM_SIZES = make_grid([1, 11, 22], WIDTHS), [(1031, 19), (13, 5003)]
STRIDED_SIZES = make_grid([1, 2], [3], [1, 5], WIDTHS), [(7, 5, 131, 33), (1, 2, 3, 9001)]

# M, K, N
SMALL_GEMM_SIZES = make_grid(ROW_COUNTS, [1, 37], [1, 15, 48, 67]) + make_grid(
    [1, 11], WIDTHS, [17]
)
SMALL_GEMM_SIZES += make_grid([1, 11], [8], WIDTHS)
LARGE_GEMV_SIZES = [(1, 1031, 1109), (5, 1109, 193), (8, 131, 2063)]
LARGE_GEMM_SIZES = [(37, 2063, 101), (67, 53, 2063), (1031, 101, 67), (150, 530, 290)]
GEMM_SIZES = SMALL_GEMM_SIZES, LARGE_GEMV_SIZES + LARGE_GEMM_SIZES
REDUCED_GEMM_SIZES = SMALL_GEMM_SIZES[::3], LARGE_GEMV_SIZES + LARGE_GEMM_SIZES

# B, T, H, D
ATTENTION_SIZES = (
    make_grid([2], [1, 2, 7, 8, 9, 16, 17, 49, 67], [3], [1, 17])
    + make_grid([1], [5, 35], [2], WIDTHS),
    [(7, 64, 4, 24), (1, 301, 3, 64), (1, 1031, 1, 9), (2, 37, 1, 131)],
)

# The past length of each row, T, H, D
CACHE_SIZES = (
    make_grid([(0,), (5,), (17, 0, 48)], [1, 2, 4, 9, 35], [3], [1, 17])
    + make_grid([(15, 16)], [1, 9], [2], WIDTHS),
    [((1031, 3, 500), 1, 4, 64), ((0,), 301, 3, 24), ((130, 0), 67, 2, 33), ((900,), 5, 12, 64)],
)

ADAMW_PARAMS = kernels.AdamWParams(
    step_size=0.3, decay_factor=0.9, beta1=0.8, beta2=0.95, inv_sqrt_bias_correction2=1.7, eps=0.01
)


def make_list_kernel(name, params=None):
    """Pass each matrix as a list of blocks of rows, with different parameters for each block."""

    def call_kernel(*matrices):
        lists = [
            np.split(x, [i for i in (1, 2, 150) if i < len(x)]) if x.ndim else [x] for x in matrices
        ]
        rows = [np.multiply.outer(1 - np.arange(len(lists[0])) / 16, params)] if params else []
        result = getattr(kernels, name)(*lists, *rows)
        return None if result is None else result.astype(matrices[0].dtype)

    return call_kernel


def make_qkv(batch_size, seq_len, head_count, head_dim, group_size=1):
    kv = N(batch_size, head_count, seq_len, head_dim)
    return N(batch_size, head_count * group_size, seq_len, head_dim), kv, kv, head_dim**-0.5


def make_backward_arguments(*sizes, group_size=1):
    """The row statistics are the NumPy kernel's, in float64."""
    q, k, v, scale = make_arrays(make_qkv(*sizes, group_size), np.float32, seed=3)
    results = kernels.attention(*(x.astype(np.float64) for x in (q, k, v)), scale)
    return N(*q.shape), q, k, v, *(x.astype(np.float32) for x in results), scale


def make_cache(lengths, filled_count, seq_len, head_count, head_dim):
    """Rows are in reversed slots, beside an unused one. Unfilled positions hold NaN."""
    slots = list(range(len(lengths), 0, -1))
    shape = len(lengths) + 1, head_count, max(lengths) + seq_len, head_dim
    cache = np.random.default_rng(2).standard_normal((2, *shape), np.float32)
    cache[:, 0] = np.nan
    for slot, length in zip(slots, lengths, strict=True):
        cache[:, slot, :, length + filled_count :] = np.nan
    return *cache, kernels.KVLayout(slots, lengths)


def make_cached_qkv(lengths, seq_len, head_count, head_dim):
    keys, values, layout = make_cache(lengths, seq_len, seq_len, head_count, head_dim)
    q = N(len(lengths), 2 * head_count, seq_len, head_dim)
    return q, keys, values, head_dim**-0.5, layout


def make_store_arguments(lengths, seq_len, head_count, head_dim):
    keys, values, layout = make_cache(lengths, 0, seq_len, head_count, head_dim)
    new = N(len(lengths), head_count, seq_len, head_dim)
    return keys, values, new, new, layout


def make_rope_arguments(batch_size, seq_len, head_count, pair_count, is_batched, inverse):
    table = N(batch_size if is_batched else 1, seq_len, pair_count)
    return N(batch_size, head_count, seq_len, 2 * pair_count), table, table, inverse


def make_broadcast_arguments(op, *shape):
    return op, Permuted(*shape), N(shape[0], 1, shape[2], 1 if op == "multiply" else shape[3])


def get_k(m, k, n):
    return k


def sum_sizes(*sizes):
    return sum(sizes)


def count_attention_terms(batch_size, seq_len, head_count, head_dim):
    return head_dim + 2 * seq_len


def make_quantized_arguments(weight_dtype):
    return lambda m, k, n: (FixedPoint(m, k), Quantized(k, n, weight_dtype), N(n))


# fmt: off
KERNELS = [
    KernelSpec("add", lambda *s: (N(*s), N(*s)), *ELEMENTWISE_SIZES),
    KernelSpec("add", lambda *s: (N(*s), N(*s), N(*s)), *ELEMENTWISE_SIZES, mutated_indices=(2,),
               variant="out"),
    KernelSpec("axpby_", lambda *s: (N(*s), N(*s), 0.9, N(*s), -0.3), *ELEMENTWISE_SIZES,
               mutated_indices=(0,)),
    KernelSpec("scale_", lambda *s: (N(*s), 0.3), *ELEMENTWISE_SIZES, mutated_indices=(0,)),
    KernelSpec("gelu", lambda *s: (N(*s, std=3), False), *ELEMENTWISE_SIZES),
    KernelSpec("gelu", lambda *s: (N(*s, std=3), True), *ELEMENTWISE_SIZES, variant="tanh"),
    KernelSpec("gelu_backward", lambda *s: (N(*s), N(*s, std=3), False), *ELEMENTWISE_SIZES),
    KernelSpec("gelu_backward", lambda *s: (N(*s), N(*s, std=3), True), *ELEMENTWISE_SIZES,
               variant="tanh"),
    KernelSpec("dropout", lambda *s: (N(*s), 0.3, 0xFEDCBA98, 5), *ROWWISE_SIZES),
    KernelSpec("foreach_sum_of_squares", lambda *s: (N(*s),), *ELEMENTWISE_SIZES, sum_sizes,
               function=make_list_kernel("foreach_sum_of_squares")),
    KernelSpec("foreach_scale_", lambda *s: (N(*s),), *ELEMENTWISE_SIZES, mutated_indices=(0,),
               function=make_list_kernel("foreach_scale_", 0.3)),
    KernelSpec("foreach_axpby_", lambda *s: (N(*s), N(*s), N(*s)), *ELEMENTWISE_SIZES,
               mutated_indices=(0,), function=make_list_kernel("foreach_axpby_", (0.9, -0.3))),
    KernelSpec("foreach_adamw_", lambda *s: (N(*s), N(*s), N(*s), NonNegative(*s)),
               *ELEMENTWISE_SIZES, mutated_indices=(0, 2, 3),
               function=make_list_kernel("foreach_adamw_", ADAMW_PARAMS)),

    KernelSpec("matmul", lambda m, k, n: (N(m, k), N(k, n)), *GEMM_SIZES, get_k),
    KernelSpec("matmul", lambda m, k, n: (N(1, m, k), N(k, n), N(n)), *GEMM_SIZES, get_k,
               variant="bias"),
    KernelSpec("matmul", lambda m, k, n: (N(m, k), ColumnMajor(k, n)), *GEMM_SIZES, get_k,
               variant="b-transposed"),
    KernelSpec("matmul", lambda m, k, n: (ColumnMajor(m, k), N(k, n), None, N(m, n)), *GEMM_SIZES,
               get_k, mutated_indices=(3,), variant="accumulate"),
    KernelSpec("matmul", lambda m, k, n: (ColumnMajor(m, k), ColumnMajor(k, n), N(n)),
               *REDUCED_GEMM_SIZES, get_k, variant="transposed"),
    KernelSpec("matmul", lambda m, k, n: (N(m, k), N(k, n), N(n), N(m, n)), REDUCED_GEMM_SIZES[0],
               [(37, 53, 67)], get_k, mutated_indices=(3,), variant="bias-accumulate"),
    KernelSpec("quantized_matmul", make_quantized_arguments("float16"), *GEMM_SIZES, get_k,
               variant="float16"),
    KernelSpec("quantized_matmul", make_quantized_arguments("int8"), *GEMM_SIZES, get_k,
               variant="int8"),
    KernelSpec("batched_matmul", lambda m, k, n: (N(2, 1, m, k), N(3, k, n)), REDUCED_GEMM_SIZES[0],
               [(67, 1031, 53), (130, 67, 130)], get_k),
    KernelSpec("linear_weight_backward", lambda m, k, n: (N(1, m, n), N(1, m, k)),
               *REDUCED_GEMM_SIZES, sum_sizes),
    KernelSpec("matmul", lambda m, k, n: (N(m, k), ColumnMajor(k, n), N(n)), *REDUCED_GEMM_SIZES,
               get_k, variant="b-transposed-bias"),

    KernelSpec("scatter_add_rows_", lambda n, c: (N(5, c), Ids((n,), 5), N(n, c)), *ROWWISE_SIZES,
               lambda n, c: n, mutated_indices=(0,)),
    KernelSpec("scatter_add_rows_", lambda n, c: (N(1009, c), Ids((n,), 1009), N(n, c)),
               *ROWWISE_SIZES, mutated_indices=(0,), variant="large-vocab"),
    # An epsilon of 0.1 keeps the small variance of a narrow row from amplifying rounding errors.
    KernelSpec("layer_norm", lambda n, c: (N(1, n, c), N(c), N(c), 0.1), *ROWWISE_SIZES,
               lambda n, c: c),
    KernelSpec("layer_norm_backward", lambda n, c: (N(1, n, c), N(1, n, c), N(c), 0.1),
               *ROWWISE_SIZES, sum_sizes),
    KernelSpec("cross_entropy_", lambda n, v: (N(n, v, std=3), Ids((n,), v), 2.5), *ROWWISE_SIZES,
               lambda n, v: v, mutated_indices=(0,)),

    KernelSpec("attention", make_qkv, *ATTENTION_SIZES, count_attention_terms),
    KernelSpec("attention", partial(make_qkv, group_size=2), *ATTENTION_SIZES,
               count_attention_terms, variant="grouped"),
    KernelSpec("attention_backward", make_backward_arguments, *ATTENTION_SIZES,
               count_attention_terms),
    KernelSpec("attention_backward", partial(make_backward_arguments, group_size=2),
               *ATTENTION_SIZES, count_attention_terms, variant="grouped"),
    KernelSpec("attention", make_cached_qkv, *CACHE_SIZES,
               lambda lengths, t, h, d: d + 2 * (max(lengths) + t), variant="cached"),
    KernelSpec("store_kv_", make_store_arguments, *CACHE_SIZES, mutated_indices=(0, 1)),

    KernelSpec("swiglu", lambda *s: (N(*s, std=3), N(*s)), *ELEMENTWISE_SIZES),
    KernelSpec("swiglu_backward", lambda *s: (N(*s), N(*s, std=3), N(*s)), *ELEMENTWISE_SIZES),
    KernelSpec("rms_norm", lambda n, c: (N(1, n, c), N(c), 0.1), *ROWWISE_SIZES, lambda n, c: c),
    KernelSpec("rms_norm_backward", lambda n, c: (N(1, n, c), N(1, n, c), N(c), 0.1),
               *ROWWISE_SIZES, sum_sizes),
    KernelSpec("rope", partial(make_rope_arguments, is_batched=True, inverse=False),
               *ATTENTION_SIZES),
    KernelSpec("rope", partial(make_rope_arguments, is_batched=False, inverse=True),
               *ATTENTION_SIZES, variant="inverse"),

    KernelSpec("silu", lambda *s: (N(*s, std=3),), *ELEMENTWISE_SIZES),
    KernelSpec("silu_backward", lambda *s: (N(*s), N(*s, std=3)), *ELEMENTWISE_SIZES),
    KernelSpec("softmax", lambda n, c: (N(n, c, std=3),), *ROWWISE_SIZES, lambda n, c: c),
    KernelSpec("softmax_backward", lambda n, c: (N(n, c), N(n, c, std=0.3)), *ROWWISE_SIZES,
               lambda n, c: c),
    KernelSpec("sum_axes", lambda n, c: (N(2, 3, n, c), (1, 2)), *COLUMN_SUM_SIZES,
               lambda n, c: 3 * n),
    KernelSpec("copy", lambda *s: (Permuted(*s),), *STRIDED_SIZES),
    KernelSpec("copy_", lambda *s: (Permuted(*s), N(*s)), *STRIDED_SIZES, mutated_indices=(0,)),
    *(KernelSpec("binary", partial(make_broadcast_arguments, op), *STRIDED_SIZES, variant=op)
      for op in ("add", "subtract", "multiply", "divide")),
    KernelSpec("where", lambda b, h, t, d: (Mask(t, d), Permuted(b, h, t, d), N(h, 1, 1)),
               *STRIDED_SIZES),
]
# fmt: on
