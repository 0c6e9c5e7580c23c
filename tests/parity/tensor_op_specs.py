"""One `TensorOpSpec` for each op that has PyTorch's signature, so that one call serves both."""

from collections.abc import Callable
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from hypothesis.strategies import SearchStrategy

from tests.arrays import Ids, Mask, NonNegative
from tests.arrays import Normal as N
from tests.parity import strategies as draw


class TensorOpSpec(NamedTuple):
    """Each array among the arguments becomes a tensor, and a float one's gradient is compared."""

    name: str
    strategy: SearchStrategy  # of the arguments
    call: Callable | None = None  # (torch or minigpt.torch, *arguments); by default, by the name

    def run(self, torch, *arguments):
        if self.call:
            return self.call(torch, *arguments)
        owners = torch.Tensor, torch.nn.functional, torch
        owner = next(owner for owner in owners if hasattr(owner, self.name))
        return getattr(owner, self.name)(*arguments)


def specs(names, strategy):
    return [TensorOpSpec(name, strategy) for name in names.split()]


def given_array(make_strategies, min_dims=1):
    """An array, then arguments that depend on it. Those that are not strategies are constants."""

    def draw_rest(x):
        rest = (s if isinstance(s, SearchStrategy) else st.just(s) for s in make_strategies(x))
        return st.tuples(st.just(x), *rest)

    return draw.small_arrays(min_dims).flatmap(draw_rest)


def given_sizes(count, make_arguments):
    return st.tuples(*[st.integers(1, 5)] * count).map(lambda sizes: make_arguments(*sizes))


def given_dim(make_arguments):
    """An array and one of its dimensions, from which `make_arguments` derives the arguments."""
    return with_dim.map(lambda pair: make_arguments(*pair))


def resize(x, dim, size):
    return tuple(size if axis == dim % len(x.shape) else n for axis, n in enumerate(x.shape))


def assign(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def run_gru(torch, x, hidden, *weights):
    """`nn.GRU` with two layers, on the given weights."""
    gru = torch.nn.GRU(x.shape[-1], hidden.shape[-1], 2, batch_first=True)
    for (name, _), weight in zip(list(gru.named_parameters()), weights, strict=True):
        delattr(gru, name)
        setattr(gru, name, weight)
    return gru(x, hidden)


def make_gru_arguments(batch_size, seq_len, input_size, size):
    biases = [N(3 * size)] * 2
    layers = [
        (N(3 * size, n, std=0.3), N(3 * size, size, std=0.3), *biases) for n in (input_size, size)
    ]
    return N(batch_size, seq_len, input_size), N(2, batch_size, size), *layers[0], *layers[1]


def run_attention(torch, q, k, v, mask):
    is_causal = mask is None
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, enable_gqa=True
    )


@st.composite
def attention_args(source):
    queries, keys, size = (source(st.integers(1, 3)) for _ in range(3))
    mask = source(st.sampled_from([None, Mask(queries, keys), N(2, 1, queries, keys)]))
    return N(2, 4, queries, size), N(2, 2, keys, size), N(2, 2, keys, size), mask


@st.composite
def class_loss_args(source):
    """Classes are on dimension 1."""
    shape, class_count = source(draw.small_arrays(1)).shape, source(st.integers(1, 5))
    weight = source(st.sampled_from([None, NonNegative(class_count)]))
    return (
        N(shape[0], class_count, *shape[1:]),
        Ids(shape, class_count, 0.3),
        weight,
        source(reductions),
    )


def run_class_loss(name, **options):
    def call(torch, logits, targets, weight, reduction):
        weight = None if weight is None else weight.detach()
        function = getattr(torch.nn.functional, name)
        return function(logits, targets, weight, reduction=reduction, **options)

    return call


def run_in_place(name):
    return lambda _, x, *args: getattr(x.clone(), name)(*args)


reductions = st.sampled_from(["mean", "sum", "none"])
unary = st.tuples(draw.small_arrays())
positive = unary.map(lambda args: (NonNegative(*args[0].shape),))
binary = draw.broadcast_args()
with_number = st.tuples(draw.small_arrays(), st.sampled_from([2, 3, -1, 0.5, 1.5]))
with_dim = given_array(lambda x: [draw.axes(x)])
with_dim_and_keepdim = given_array(lambda x: [draw.axes(x), st.booleans()])
same_shapes = unary.map(lambda args: args * 2)
masks = binary.map(lambda args: tuple(Mask(*x.shape) for x in args))
integers = binary.map(lambda args: tuple(Ids(x.shape, 3) for x in args))
keys = given_array(
    lambda x: [basic_indices(x.shape, allow_newaxis=True).filter(has_no_reversal)], 0
)
EQUATIONS = "bij,bjk->bik", "bij,bjk", "...j,bjk->k...", "bij,bjk,bjk->i", "bij,bjk->"


def has_no_reversal(key):
    items = key if isinstance(key, tuple) else (key,)
    return all((item.step or 1) > 0 for item in items if isinstance(item, slice))


# fmt: off
TENSOR_OPS = [
    *specs("exp expm1 sin cos tanh sigmoid erf relu abs neg sign floor ceil round square", unary),
    *specs("reciprocal silu leaky_relu softplus isnan isinf isfinite clone contiguous", unary),
    *specs("log log2 log10 log1p sqrt rsqrt", positive),
    *specs("add sub mul div maximum minimum", binary),
    *specs("remainder", with_number),
    *specs("floor_divide", integers.map(lambda args: (args[0], -2))),
    *specs("pow", with_number.map(lambda args: (NonNegative(*args[0].shape), args[1]))
           | binary.map(lambda args: (NonNegative(*args[0].shape), N(*args[1].shape, std=0.1)))),
    *specs("addcmul addcdiv lerp", binary.map(lambda args: (*args, args[0]))),
    *specs("eq ne lt le gt ge", integers | with_number),
    *specs("isclose allclose equal", integers),
    *specs("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
           masks | integers),
    *specs("logical_not bitwise_not nonzero", (masks | integers).map(lambda args: args[:1])),

    *specs("where", binary.map(lambda args: (args[0], Mask(*args[1].shape), args[1]))),
    *specs("masked_fill", given_array(lambda x: [Mask(*x.shape[1:]), -2.0])),
    *specs("masked_select", binary.map(lambda args: (args[0], Mask(*args[1].shape)))),
    *specs("clamp clip", given_array(lambda x: [st.sampled_from([-0.5, None]), 0.5])
           | binary.map(lambda args: (*args, args[1]))),
    *specs("tril triu", given_array(lambda x: [st.integers(-3, 3)], min_dims=2)),

    *specs("sum mean amax amin logsumexp",
           draw.reduction_args().filter(lambda a: a[1] is not None)),
    *specs("max min argmax argmin sort", with_dim_and_keepdim | unary),
    *specs("any all", with_dim_and_keepdim.map(lambda args: (Mask(*args[0].shape), *args[1:]))),
    *specs("var std", given_dim(lambda x, dim: (N(*resize(x, dim, 4)), dim, dim > 0))),
    *specs("norm", given_array(lambda x: [st.sampled_from([1, 2, 3, float("inf")]), draw.axes(x)])),
    *specs("normalize", given_dim(lambda x, dim: (N(*resize(x, dim, 4)), 2.0, dim))),
    *specs("cumsum softmax log_softmax argsort squeeze unsqueeze unbind", with_dim),
    *specs("topk", given_dim(lambda x, dim: (x, (x.shape[dim] + 1) // 2, dim, dim < 0))),

    *specs("matmul", draw.matmul_args().filter(lambda args: not args[2]).map(lambda args: args[:2])
           | given_sizes(2, lambda k, n: (N(k), N(2, k, n)))
           | given_sizes(2, lambda m, k: (N(2, m, k), N(k)))),
    *specs("mm", given_sizes(3, lambda m, k, n: (N(m, k), N(k, n)))),
    *specs("bmm", given_sizes(3, lambda m, k, n: (N(2, m, k), N(2, k, n)))),
    *specs("dot", given_sizes(1, lambda k: (N(k), N(k)))),
    *specs("outer", given_sizes(2, lambda m, n: (N(m), N(n)))),
    *specs("einsum", st.sampled_from(EQUATIONS).flatmap(lambda equation: given_sizes(
               3, lambda m, k, n: (equation, N(2, m, k), *[N(2, k, n)] * equation.count(","))))),

    *specs("reshape", draw.reshape_args()),
    TensorOpSpec("view", draw.reshape_args(), lambda _, x, shape: x.contiguous().view(*shape)),
    TensorOpSpec("view_as", unary, lambda _, x: x.contiguous().view_as(x.flatten())),
    TensorOpSpec("reshape_as", unary, lambda _, x: x.reshape_as(x.flatten())),
    TensorOpSpec("expand_as", binary, lambda _, a, b: a.expand_as(a + b)),
    *specs("transpose movedim", draw.transpose_args()),
    *specs("permute", given_array(lambda x: [st.permutations(range(len(x.shape)))])),
    *specs("t", given_sizes(2, lambda m, n: (N(m, n),))),
    *specs("expand", given_array(lambda x: [(2, *(3 if size == 1 else -1 for size in x.shape))])),
    *specs("flatten", with_dim),
    *specs("unflatten", given_dim(lambda x, dim: (N(*resize(x, dim, 6)), dim, (2, -1)))),
    *specs("split chunk", given_array(lambda x: [st.integers(1, 6), draw.axes(x)])),
    *specs("narrow", draw.narrow_args()),
    *specs("select", given_dim(lambda x, dim: (x, dim, -1))),

    TensorOpSpec("cat", given_dim(lambda x, dim: (x, N(*resize(x, dim, 2)), dim)),
                 lambda torch, a, b, dim: torch.cat([a, b, a], dim)),
    TensorOpSpec("stack", given_dim(lambda x, dim: (x, x, dim)),
                 lambda torch, a, b, dim: torch.stack([a, b, a], dim)),
    *specs("flip", given_dim(lambda x, dim: (x, [dim]))),
    *specs("roll", given_array(lambda x: [st.integers(-7, 7), draw.axes(x)])),
    *specs("repeat", given_array(lambda x: [st.tuples(*[st.integers(1, 2)] * (len(x.shape) + 1))])),
    *specs("repeat_interleave", given_dim(lambda x, dim: (x, 2, dim))
           | given_dim(lambda x, dim: (x, Ids((x.shape[dim],), 3), dim))),
    *specs("pad", given_array(lambda x: [st.tuples(*[st.integers(0, 2)] * 2), "constant", 1.5])),

    *specs("__getitem__", keys | given_array(lambda x: [Mask(*x.shape[:2])])
           | given_array(lambda x: [Ids((2, 3), x.shape[0])])),
    TensorOpSpec("__setitem__", keys.map(lambda args: (*args, N())),
                 lambda _, *args: assign(*args)),
    *specs("index_select", given_dim(lambda x, dim: (x, dim, Ids((4,), x.shape[dim])))),
    *specs("gather", given_dim(lambda x, dim: (x, dim, Ids(resize(x, dim, 4), x.shape[dim])))),
    *specs("scatter", given_dim(lambda x, dim: (
               x, dim, Ids(resize(x, dim, 1), x.shape[dim]), N(*resize(x, dim, 1))))),
    *specs("one_hot", unary.map(lambda args: (Ids(args[0].shape, 4), 5))),

    *(TensorOpSpec(name, same_shapes, run_in_place(name))
      for name in ("add_", "sub_", "mul_", "div_", "copy_")),
    *(TensorOpSpec(name, unary, run_in_place(name))
      for name in ("exp_", "tanh_", "sigmoid_", "relu_", "abs_", "neg_", "zero_")),

    *specs("mse_loss l1_loss binary_cross_entropy_with_logits", same_shapes),
    TensorOpSpec("cross_entropy", class_loss_args(),
                 run_class_loss("cross_entropy", label_smoothing=0.1)),
    TensorOpSpec("nll_loss", class_loss_args(), run_class_loss("nll_loss")),
    TensorOpSpec("scaled_dot_product_attention", attention_args(), run_attention),
    TensorOpSpec("gru", given_sizes(4, make_gru_arguments), run_gru),
]
# fmt: on
