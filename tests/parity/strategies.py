"""Hypothesis strategies for the arguments of each op, and for models."""

from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

from minigpt import GPTConfig
from tests.arrays import FixedPoint, Ids, Normal, Quantized

seeds = st.integers(0, 999)
small_counts = st.integers(1, 4)
widths = st.integers(1, 67)  # beyond a vector of 16 lanes and a tile of 48 columns
seq_lens = st.integers(1, 35)
batch_shapes = array_shapes(min_dims=0, max_dims=2, max_side=5)
stds = st.sampled_from([1.0, 0.01, 4.0])  # an activation's nonlinear, linear and saturated range
ignored_fractions = st.sampled_from([0.0, 0.4])
attention_scales = st.sampled_from([None, 0.3])
weight_dtypes = st.sampled_from(["float16", "int8"])


@st.composite
def arrays(draw):
    return Normal(*draw(batch_shapes), draw(widths), std=draw(stds))


def small_arrays(min_dims=0):
    return array_shapes(min_dims=min_dims, max_dims=4, max_side=5).map(lambda s: Normal(*s))


any_arrays = arrays() | small_arrays()


def axes(x):
    return st.integers(-len(x.shape), len(x.shape) - 1)


@st.composite
def broadcast_args(draw):
    if draw(st.booleans()):
        return (draw(arrays()),) * 2
    shapes = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=5))
    return tuple(Normal(*shape) for shape in shapes.input_shapes)


@st.composite
def matmul_args(draw):
    batches = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=2, max_side=3))
    a_batch, b_batch = batches.input_shapes
    m, k, n, transposed = draw(seq_lens), draw(widths), draw(widths), draw(st.booleans())
    return Normal(*a_batch, m, k), Normal(*b_batch, *((n, k) if transposed else (k, n))), transposed


@st.composite
def linear_args(draw):
    x, n, transposed = draw(arrays()), draw(widths), draw(st.booleans())
    weight = Normal(n, x.shape[-1]) if transposed else Normal(x.shape[-1], n)
    return x, weight, draw(st.sampled_from([Normal(n), None])), transposed


@st.composite
def quantized_linear_args(draw):
    x, weight, bias, transposed = draw(linear_args())
    return FixedPoint(*x.shape), Quantized(*weight.shape, draw(weight_dtypes), transposed), bias


@st.composite
def reshape_args(draw):
    x = draw(small_arrays(1))
    return x, draw(st.permutations([*x.shape[1:], -1]))


@st.composite
def transpose_args(draw):
    x = draw(small_arrays(1))
    return x, draw(axes(x)), draw(axes(x))


@st.composite
def narrow_args(draw):
    x = draw(small_arrays(1))
    axis = draw(axes(x))
    start = draw(st.integers(0, x.shape[axis] - 1))
    return x, axis, start, draw(st.integers(1, x.shape[axis] - start))


@st.composite
def chunk_args(draw):
    """The arguments of `chunk`, then the indices of the chunks that the result depends on."""
    part, chunks = draw(small_arrays(1)), draw(small_counts)
    shape, dim = list(part.shape), draw(axes(part))
    shape[dim] *= chunks
    used_indices = draw(st.lists(st.integers(0, chunks - 1), min_size=1, max_size=4))
    return Normal(*shape), chunks, dim, used_indices


@st.composite
def reduction_args(draw):
    x = draw(small_arrays(1))
    axis_lists = st.lists(axes(x), min_size=1, unique_by=lambda axis: axis % len(x.shape))
    return x, draw(st.none() | axes(x) | axis_lists.map(tuple)), draw(st.booleans())


@st.composite
def split_heads_args(draw, projection_count=1):
    """[B, T, projection_count * C], and a number of heads that divides C."""
    n_head = draw(small_counts)
    width = projection_count * n_head * draw(st.integers(1, 19))
    return Normal(draw(small_counts), draw(seq_lens), width), n_head


@st.composite
def attention_args(draw):
    batch_size, kv_head_count, group_size = (draw(st.integers(1, 3)) for _ in range(3))
    head_shape = draw(seq_lens), draw(st.integers(1, 19))
    q = Normal(batch_size, kv_head_count * group_size, *head_shape)
    kv = Normal(batch_size, kv_head_count, *head_shape)
    return q, kv, kv, draw(attention_scales)


@st.composite
def packed_attention_args(draw):
    return *draw(split_heads_args(projection_count=3)), draw(attention_scales)


@st.composite
def cached_attention_args(draw):
    q, k, v, _ = draw(attention_args())
    return q, k, v, draw(split_points(q.shape[2]))


def split_points(seq_len):
    """The sorted positions at which to split a sequence into chunks."""
    return st.sets(st.integers(1, seq_len), max_size=5).map(lambda ends: sorted(ends - {seq_len}))


@st.composite
def causal_softmax_args(draw):
    seq_len = draw(seq_lens)
    return (Normal(*draw(batch_shapes), seq_len, seq_len, std=draw(stds)),)


@st.composite
def embedding_args(draw):
    vocab_size = draw(st.integers(1, 9))  # small, so that ids repeat
    return Ids(draw(batch_shapes), vocab_size), Normal(vocab_size, draw(widths))


@st.composite
def quantized_embedding_args(draw):
    weight = Quantized(draw(widths), draw(widths), draw(weight_dtypes), transposed=True)
    return Ids(draw(batch_shapes), weight.shape[0]), weight


@st.composite
def layer_norm_args(draw):
    x = draw(arrays())
    return x, Normal(x.shape[-1]), Normal(x.shape[-1]), draw(st.sampled_from([1e-5, 0.1]))


@st.composite
def rms_norm_args(draw):
    x, weight, _, eps = draw(layer_norm_args())
    return x, weight, eps


@st.composite
def rope_args(draw):
    """x [B, H, T, D], and positions [T] or [B, T]."""
    batch_size, seq_len = draw(small_counts), draw(seq_lens)
    x = Normal(batch_size, draw(small_counts), seq_len, 2 * draw(st.integers(1, 19)))
    return x, Ids(draw(st.sampled_from([(seq_len,), (batch_size, seq_len)])), 8192)


@st.composite
def dropout_args(draw):
    p, key = draw(st.sampled_from([0.1, 0.5, 0.0])), draw(st.tuples(*[small_counts] * 3))
    return draw(any_arrays), p, key, draw(st.integers(0, 99))


@st.composite
def cross_entropy_args(draw):
    logits = draw(arrays())
    return logits, Ids(logits.shape[:-1], logits.shape[-1], draw(ignored_fractions))


@st.composite
def head_cross_entropy_args(draw):
    x, vocab_size = draw(arrays()), draw(widths)
    head = Normal(vocab_size, x.shape[-1], std=0.3)
    return x, head, Ids(x.shape[:-1], vocab_size, draw(ignored_fractions))


@st.composite
def quantized_head_cross_entropy_args(draw):
    x, head, targets = draw(head_cross_entropy_args())
    return (
        FixedPoint(*x.shape),
        Quantized(*head.shape, draw(weight_dtypes), transposed=True),
        targets,
    )


@st.composite
def configs(draw, min_head_dim=1):
    n_head = draw(small_counts)
    return GPTConfig(
        vocab_size=draw(widths),
        n_positions=draw(seq_lens),
        n_layer=draw(st.integers(1, 3)),
        n_head=n_head,
        n_embd=n_head * draw(st.integers(min_head_dim, 13)),
        n_inner=draw(st.none() | widths),
        activation_function=draw(st.sampled_from(["gelu_new", "gelu"])),
        tie_word_embeddings=draw(st.booleans()),
        layer_norm_epsilon=draw(st.sampled_from([1e-5, 1e-2])),
        scale_attn_weights=not draw(st.booleans()),
        scale_attn_by_inverse_layer_idx=draw(st.booleans()),
    )


@st.composite
def model_cases(draw, dtype):
    """A config, and specs for the ids and targets of a batch.

    LayerNorm over two or three elements amplifies rounding errors without bound, so such hidden
    sizes are drawn only in float64.
    """
    config = draw(configs(min_head_dim=1 if dtype == "float64" else 5))
    shape = draw(small_counts), config.n_positions - draw(st.integers(0, config.n_positions - 1))
    vocab_size = config.vocab_size
    return config, Ids(shape, vocab_size), Ids(shape, vocab_size, draw(ignored_fractions))
