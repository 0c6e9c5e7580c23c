"""The known mistakes of a port. Dimensions: positions T, heads H, head size D, hidden size C.

A mistake replaces attributes of the model's own module, such as `eps` or `forward`. Several on one
module apply in the order of the table, so one that discards `forward` precedes those that wrap it.
They use differentiable ops, so that the gradients of a port with a forward mistake can be checked.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from minigpt import functional as F
from minigpt import nn
from minigpt.autograd import Tensor, record
from minigpt.functional.rotary import compute_rope_tables
from minigpt.kernels import Array
from minigpt.models import gpt2, llama
from minigpt.verify.diagnosis.graph import CallSite, Loss, ModuleGraph
from minigpt.verify.unfused_attention import UnfusedAttention

type Attributes = dict[str, Any]


class PatchContext(NamedTuple):
    """The argument `c` of a record's functions."""

    graph: ModuleGraph
    site: CallSite
    module: Any
    forward: Callable[..., Tensor]  # of `module`, with any mistakes from earlier in the table
    value: Any
    ids: Array  # [1, T]
    decode_start: int  # the first decoding step's position, or 0 if the trace has none

    @property
    def config(self) -> Any:
        return self.graph.model.config

    @property
    def positions(self) -> Array:
        return np.arange(self.ids.shape[1])


@dataclass(frozen=True, kw_only=True, eq=False)
class Mistake:
    description: str  # may contain {actual} and {expected}
    modules: tuple[type[nn.Module], ...]
    patch: Callable[[PatchContext], Attributes]
    condition: Callable[[PatchContext], object] = lambda c: True  # whether it applies to a module
    get_values: Callable[[PatchContext], Sequence[Any]] = lambda c: [None]
    get_expected: Callable[[PatchContext], Any] = lambda c: None
    format_value: Callable[[PatchContext, Any], str] = lambda c, value: str(value)
    affected_weights: Sequence[str] = ()  # a port may lack these, or hold them in another form
    is_fitted: bool = False  # the value is any positive number, and `get_values` are guesses
    is_repeatable: bool = False  # a module can make it with several values at once
    is_backward: bool = False  # it changes only gradients

    def describe(self, c: PatchContext) -> str:
        actual, expected = (self.format_value(c, x) for x in (c.value, self.get_expected(c)))
        return self.description.format(actual=actual, expected=expected)


class Hypothesis(NamedTuple):
    """That a port makes `mistake` at each of `sites`."""

    mistake: Mistake
    sites: tuple[CallSite, ...]
    value: Any


# Patches for several kinds of module


def _map_output(c: PatchContext, function: Callable[[Tensor], Tensor]) -> Attributes:
    return {"forward": lambda *args: function(c.forward(*args))}


def _map_submodule_outputs(
    c: PatchContext, names: Sequence[str], function: Callable[[Tensor], Tensor]
) -> Attributes:
    def wrap(submodule: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: function(submodule(x))

    return {name: wrap(getattr(c.module, name)) for name in names if hasattr(c.module, name)}


def _permute(x: Tensor, rearrange: Callable[[Array], Array]) -> Tensor:
    """Move the elements of x as `rearrange` moves those of an array. The shape stays."""
    data = rearrange(x.data).reshape(x.shape)

    def backward(grad: Array) -> tuple[Array]:
        source_indices = rearrange(np.arange(grad.size).reshape(grad.shape)).ravel()
        grad_x = np.empty(grad.size)
        grad_x[source_indices] = grad.ravel()
        return (grad_x.reshape(grad.shape),)

    return record(data, (x,), backward, saved=())


def _swap_axes(x: Tensor, shape: Sequence[int], first: int, second: int) -> Tensor:
    """View the elements of x in `shape`, swap two axes, and return them in the shape of x."""
    return F.reshape(F.transpose(F.reshape(x, shape), first, second), x.shape)


def _map_gradient(x: Tensor, function: Callable[[Array], Array]) -> Tensor:
    return record(x.data, (x,), lambda grad: (np.asarray(function(grad)),), saved=())


def _scale_gradient(x: Tensor, factor: Array | float) -> Tensor:
    return _map_gradient(x, lambda grad: grad * factor)


def _find_weight_sources(c: PatchContext) -> dict[str, Any]:
    """Return the modules whose weights would fit: siblings, and this module in the first layer."""
    site, sources = c.site, {}
    if site.layer:
        sources["layer 0"] = c.graph.sites[site.role.replace("N", "0")].module
    for sibling in site.ancestors[-1].children if site.ancestors else ():
        if type(sibling.module) is type(c.module) and sibling is not site:
            sources[sibling.name.rpartition(".")[2]] = sibling.module
    return {name: m for name, m in sources.items() if m.weight.shape == c.module.weight.shape}


def _use_other_weights(c: PatchContext) -> Attributes:
    source = _find_weight_sources(c)[c.value]
    return {k: v.detach() for k, v in vars(source).items() if isinstance(v, Tensor)}


def _swap_weight_layout(c: PatchContext) -> Attributes:
    """Both ways to confuse the two layouts are the same transposition for a square weight."""
    weight = c.module.weight
    if c.value == "[in, out] is read as [out, in]":
        return {"weight": F.transpose(F.reshape(weight, weight.shape[::-1]))}
    return {"weight": F.reshape(F.transpose(weight), weight.shape)}


def _is_square(c: PatchContext) -> bool:
    return len(set(c.module.weight.shape)) == 1


# Normalization


def _normalize(norm: Any, x: Tensor, compute_rstd: Callable[[Tensor], Tensor]) -> Tensor:
    """A LayerNorm or RMSNorm in which `compute_rstd` maps the variance to the scale."""
    centered = x - x.mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else x
    rstd = compute_rstd((centered * centered).mean(-1, keepdim=True))
    return _add_bias(norm, centered * rstd * norm.weight)


def _add_bias(norm: Any, x: Tensor) -> Tensor:
    return x + norm.bias if isinstance(norm, nn.LayerNorm) else x


def _add_eps_to_std(c: PatchContext) -> Attributes:
    def compute_rstd(variance: Tensor) -> Tensor:
        return variance.sqrt().add(c.module.eps).reciprocal()

    return {"forward": lambda x: _normalize(c.module, x, compute_rstd)}


def _scale_variance(c: PatchContext, factor: float) -> Attributes:
    """x / sqrt(factor * variance + eps) is the norm of x * sqrt(factor), over sqrt(factor)."""
    scale = math.sqrt(factor)
    return {"forward": lambda x: c.forward(x * scale), "weight": c.module.weight / scale}


def _detach_variance(c: PatchContext) -> Attributes:
    def forward(x: Tensor) -> Tensor:
        surrogate = _normalize(c.module, x, lambda v: (v.detach() + c.module.eps).rsqrt())
        return surrogate + (c.forward(x).data - surrogate.data)

    return {"forward": forward}


# Activations


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "the erf form of GELU": F.gelu,
    "the tanh form of GELU": partial(F.gelu, approximate="tanh"),
    "the sigmoid form of GELU": lambda x: F.silu(x * 1.702) / 1.702,
    "SiLU": F.silu,
    "ReLU": F.relu,
    "sigmoid": F.sigmoid,
    "missing": lambda x: x,
}


def _get_activation_name(c: PatchContext) -> str:
    if isinstance(c.module, nn.SwiGLU):
        return "SiLU"
    return f"the {'tanh' if c.module.approximate == 'tanh' else 'erf'} form of GELU"


def _replace_activation(c: PatchContext) -> Attributes:
    return {"forward": lambda x, *up: math.prod(up, start=ACTIVATIONS[c.value](x))}


# Attention

QKV_ORDERS = [", ".join(order) for order in permutations("qkv")]


def _format_scale(c: PatchContext, scale: float) -> str:
    head_dim, radicand = c.config.head_dim, scale**-2
    if math.isclose(scale, 1 / head_dim, rel_tol=1e-4):
        return f"1/{head_dim}"
    if 1.5 < radicand < 5000 and math.isclose(radicand, round(radicand), rel_tol=1e-4):
        return f"1/sqrt({round(radicand)})"
    return f"{scale:.4g}"


def _list_candidate_scales(c: PatchContext) -> list[float]:
    head_dim, hidden_size = c.config.head_dim, c.config.hidden_size
    return [hidden_size**-0.5, 1.0, 1 / head_dim, head_dim**0.5, head_dim**-0.5]


def _mask_cached_keys(c: PatchContext, is_masked: Callable[[Array, Array], Array]) -> Attributes:
    """Mask keys in the decoding steps. A step without any key attends to nothing."""
    apply_softmax, queries = c.module.apply_softmax, c.positions[:, None]
    is_kept = (queries < c.decode_start) | ~is_masked(queries, c.positions)
    return {"apply_softmax": lambda scores, mask: apply_softmax(scores, mask & is_kept) * is_kept}


def _attend_to_empty_slot(c: PatchContext) -> Attributes:
    """A key of zeros has a score of 0, and takes its share of the softmax."""
    apply_softmax, token_count = c.module.apply_softmax, len(c.positions)
    append_column = Tensor(np.eye(token_count, token_count + 1))

    def apply_longer_softmax(scores: Tensor, mask: Array) -> Tensor:
        longer_mask = np.column_stack([mask, c.positions >= c.decode_start])
        return F.narrow(apply_softmax(scores @ append_column, longer_mask), 3, 0, token_count)

    return {"apply_softmax": apply_longer_softmax}


def _apply_softmax_over_queries(c: PatchContext) -> Attributes:
    apply_softmax = c.module.apply_softmax
    return {"apply_softmax": lambda x, mask: F.transpose(apply_softmax(F.transpose(x), mask.T))}


def _tile_kv_heads(c: PatchContext) -> Attributes:
    repeat_heads = c.module.repeat_heads

    def tile_heads(x: Tensor, head_count: int) -> Tensor:
        return _swap_axes(repeat_heads(x, head_count), (x.shape[1], -1, x.data[0, 0].size), 0, 1)

    return {"repeat_heads": tile_heads}


def _split_heads_by_reshape(c: PatchContext) -> Attributes:
    """Rearrange each projection so that the model's correct split gives the port's heads."""
    part_count = 3 if isinstance(c.module, gpt2.Attention) else 1
    token_count, head_dim = len(c.positions), c.config.head_dim

    def rearrange(x: Array) -> Array:
        parts = x.reshape(token_count, part_count, -1).swapaxes(0, 1)
        return parts.reshape(part_count, -1, token_count, head_dim).transpose(2, 0, 1, 3)

    has_norms = getattr(c.module, "q_norm", None) is not None
    names = ["c_attn", "v_proj", *(["q_norm", "k_norm"] if has_norms else ["q_proj", "k_proj"])]
    return _map_submodule_outputs(c, names, partial(_permute, rearrange=rearrange))


def _reorder_qkv(c: PatchContext) -> Attributes:
    sources = [c.value.split(", ").index(part) for part in "qkv"]

    def reorder(qkv: Tensor) -> Tensor:
        return _permute(qkv, lambda x: x.reshape(len(c.positions), 3, -1)[:, sources])

    return _map_submodule_outputs(c, ["c_attn"], reorder)


def _interleave_qkv(c: PatchContext) -> Attributes:
    shape = -1, c.config.num_attention_heads, 3, c.config.head_dim
    return _map_submodule_outputs(c, ["c_attn"], lambda qkv: _swap_axes(qkv, shape, 1, 2))


def _merge_heads_by_reshape(c: PatchContext) -> Attributes:
    shape = len(c.positions), -1, c.config.head_dim
    return _map_output(c, lambda heads: _swap_axes(heads, shape, 0, 1))


# Positions


def _interleave_halves(x: Tensor, head_dim: int) -> Tensor:
    """Move channels i and i + D / 2 of each head to 2i and 2i + 1."""
    return _swap_axes(x, (-1, 2, head_dim // 2), 1, 2)


def _rotate_adjacent_pairs(c: PatchContext) -> Attributes:
    def forward(x: Tensor, tables: object) -> Tensor:
        halves = _swap_axes(x, (-1, x.shape[-1] // 2, 2), 1, 2)
        return _interleave_halves(c.forward(halves, tables), x.shape[-1])

    return {"forward": forward}


def _change_rope_tables(c: PatchContext, **overrides: Any) -> Attributes:
    """Recompute the tables from the module's `positions` and `config`, which mistakes may set."""

    def forward(x: Tensor, tables: object) -> Tensor:
        frequencies = c.module.config.compute_rope_frequencies()
        return c.forward(x, compute_rope_tables(c.module.positions, frequencies, x.dtype))

    defaults = {"positions": c.positions, "config": c.config}
    current = {name: getattr(c.module, name, value) for name, value in defaults.items()}
    return current | overrides | {"forward": forward}


def _change_rope_config(c: PatchContext, **fields: Any) -> Attributes:
    return _change_rope_tables(c, config=replace(getattr(c.module, "config", c.config), **fields))


def _shift_positions(c: PatchContext, offsets: Array | int) -> Attributes:
    if isinstance(c.module, nn.RoPE):
        positions = getattr(c.module, "positions", c.positions)
        return _change_rope_tables(c, positions=positions + offsets)
    last_position = c.config.max_position_embeddings - 1
    return {"forward": lambda positions: c.forward(np.clip(positions + offsets, 0, last_position))}


def _omit_positions(c: PatchContext) -> Attributes:
    if isinstance(c.module, nn.RoPE):
        return {"forward": lambda x, tables: x}
    return _map_output(c, lambda embedding: embedding * 0)


def _encodes_positions(c: PatchContext) -> bool:
    return isinstance(c.module, nn.RoPE) or c.site.name == "wpe"


def _shift_decoded_positions(c: PatchContext, offsets: Array | int) -> Attributes:
    return _shift_positions(c, np.where(c.positions >= c.decode_start, offsets, 0))


# Residual connections

BRANCHES = "attention", "the MLP"


def _replace_residual(c: PatchContext, function: Callable[[Tensor, Tensor], Tensor]) -> Attributes:
    """Make the block add `function(x, norm(x))` to the branch `c.value`, instead of x."""
    names = [site.name.rpartition(".")[2] for site in c.site.children]
    norm_name, branch_name = names[2 * BRANCHES.index(c.value) :][:2]
    norm, branch = getattr(c.module, norm_name), getattr(c.module, branch_name)
    corrections = []

    def call_norm(x: Tensor) -> Tensor:
        normalized: Tensor = norm(x)
        corrections.append(function(x, normalized) - x)
        return normalized

    return {norm_name: call_norm, branch_name: lambda *args: branch(*args) + corrections.pop()}


# The token embedding and the loss


def _count_targets(c: PatchContext) -> int:
    return int(np.sum(c.module.get_targets(c.ids) != F.IGNORE_INDEX))


def _is_token_lookup(c: PatchContext) -> bool:
    return c.site.index == 0


def _is_tied_lookup(c: PatchContext) -> bool:
    return _is_token_lookup(c) and c.config.tie_word_embeddings


def _keep_last_occurrence(c: PatchContext) -> Attributes:
    is_repeated_later = np.triu(c.ids == c.ids.T, 1).any(axis=1, keepdims=True)  # [T, 1]
    return _map_output(c, lambda x: _scale_gradient(x, ~is_repeated_later))


def _drop_head_gradient(c: PatchContext) -> Attributes:
    is_kept = np.full((c.config.vocab_size, 1), c.value != "all rows")
    is_kept[c.ids] = False
    return {
        "as_linear": lambda x: F.linear(
            x, _scale_gradient(c.module.weight, is_kept), transpose_weight=True
        )
    }


NORMS = nn.LayerNorm, nn.RMSNorm
ATTEND = (UnfusedAttention,)
ATTENTIONS = gpt2.Attention, llama.Attention
BLOCKS = gpt2.Block, llama.Block
POSITION_ENCODERS = nn.Embedding, nn.RoPE

# Where two mistakes give the same output, the first is reported.
MISTAKES = [
    # Normalization
    Mistake(
        description="epsilon is {actual}, expected {expected}",
        modules=NORMS,
        patch=lambda c: {"eps": c.value},
        get_values=lambda c: [1e-6, 1e-5, 1e-12, 1e-3],
        get_expected=lambda c: c.module.eps,
        format_value=lambda c, eps: f"{eps:.3g}" if eps > 1e-11 else "0 or negligible",
        is_fitted=True,
    ),
    Mistake(
        description="epsilon is added after the square root, expected under it",
        modules=NORMS,
        patch=_add_eps_to_std,
    ),
    Mistake(
        description="the mean is not subtracted: this is RMSNorm, expected LayerNorm",
        modules=(nn.LayerNorm,),
        patch=lambda c: {
            "forward": lambda x: F.rms_norm(x, c.module.weight, c.module.eps) + c.module.bias
        },
    ),
    Mistake(
        description="the mean is subtracted: this is LayerNorm, expected RMSNorm",
        modules=(nn.RMSNorm,),
        patch=lambda c: {"forward": lambda x: c.forward(x - x.mean(-1, keepdim=True))},
    ),
    Mistake(
        description="the normalization is missing",
        modules=NORMS,
        patch=lambda c: {"forward": lambda x: x},
        affected_weights=("weight", "bias"),
    ),
    # Weights
    Mistake(
        description="uses the weights of {actual}",
        modules=(nn.Linear, *NORMS),
        patch=_use_other_weights,
        affected_weights=("weight", "bias"),
        get_values=lambda c: list(_find_weight_sources(c)),
    ),
    Mistake(
        description="the weight is transposed{actual}",
        modules=(nn.Linear,),
        patch=_swap_weight_layout,
        affected_weights=("weight",),
        get_values=lambda c: ["[in, out] is read as [out, in]", "[out, in] is read as [in, out]"],
        format_value=lambda c, layouts: "" if _is_square(c) else f": {layouts}",
    ),
    Mistake(
        description="the bias is missing",
        modules=(nn.Linear, nn.LayerNorm),
        patch=lambda c: {"bias": c.module.bias * 0},
        condition=lambda c: c.module.bias is not None,
        affected_weights=("bias",),
    ),
    Mistake(
        description="the output channels are permuted for RoPE on adjacent pairs, as in GGUF",
        modules=(nn.Linear,),
        patch=lambda c: _map_output(c, lambda x: _interleave_halves(x, c.config.head_dim)),
        condition=lambda c: c.site.name.endswith(("q_proj", "k_proj")),
        affected_weights=("weight", "bias"),
    ),
    Mistake(
        description="the weight is missing",
        modules=NORMS,
        patch=lambda c: {"weight": c.module.weight * 0 + 1},
        affected_weights=("weight",),
    ),
    Mistake(
        description="the gain is 1 + weight, as in Gemma, expected weight",
        modules=(nn.RMSNorm,),
        patch=lambda c: {"weight": c.module.weight + 1},
    ),
    Mistake(
        description="the variance is unbiased: it is divided by {actual}, expected {expected}",
        modules=(nn.LayerNorm,),
        patch=lambda c: _scale_variance(c, c.config.hidden_size / c.value),
        get_values=lambda c: [c.config.hidden_size - 1] * (c.config.hidden_size > 1),
        get_expected=lambda c: c.config.hidden_size,
    ),
    Mistake(
        description="the squares are summed, expected their mean",
        modules=NORMS,
        patch=lambda c: _scale_variance(c, c.module.weight.shape[0]),
    ),
    # Activations
    Mistake(
        description="the activation is {actual}, expected {expected}",
        modules=(nn.GELU, nn.SwiGLU),
        patch=_replace_activation,
        get_values=lambda c: [name for name in ACTIVATIONS if name != _get_activation_name(c)],
        get_expected=_get_activation_name,
    ),
    Mistake(
        description="gate and up are swapped, expected silu(gate) * up",
        modules=(nn.SwiGLU,),
        patch=lambda c: {"forward": lambda gate, up: c.forward(up, gate)},
    ),
    # Attention
    Mistake(
        description="attention scale is {actual}, expected {expected}",
        modules=ATTEND,
        patch=lambda c: {"scale": c.value},
        get_values=_list_candidate_scales,
        get_expected=lambda c: c.module.scale,
        format_value=_format_scale,
        is_fitted=True,
    ),
    Mistake(
        description="the causal mask is missing",
        modules=ATTEND,
        patch=lambda c: {"is_visible": lambda query, key: np.ones((len(query), len(key)), bool)},
    ),
    Mistake(
        description="the causal mask is off by one: each position sees the next",
        modules=ATTEND,
        patch=lambda c: {"is_visible": lambda query, key: key <= query + 1},
    ),
    Mistake(
        description="the causal mask is transposed: each position sees the later ones",
        modules=ATTEND,
        patch=lambda c: {"is_visible": lambda query, key: key >= query},
    ),
    Mistake(
        description="masked scores are 0, expected -inf",
        modules=ATTEND,
        patch=lambda c: {"apply_softmax": lambda scores, mask: F.softmax(scores * mask)},
    ),
    Mistake(
        description="the causal mask is applied after the softmax, expected before it",
        modules=ATTEND,
        patch=lambda c: {"apply_softmax": lambda scores, mask: F.softmax(scores) * mask},
    ),
    Mistake(
        description="the softmax is over the queries, expected over the keys",
        modules=ATTEND,
        patch=_apply_softmax_over_queries,
    ),
    Mistake(
        description="query head h reads KV head h % {actual}, expected h // {expected}",
        modules=ATTEND,
        patch=_tile_kv_heads,
        condition=lambda c: 1 < c.config.num_key_value_heads < c.config.num_attention_heads,
        get_values=lambda c: [c.config.num_key_value_heads],
        get_expected=lambda c: c.config.num_attention_heads // c.config.num_key_value_heads,
    ),
    Mistake(
        description="the heads are merged without a transpose: [H, T, D] is reshaped to [T, C]",
        modules=ATTEND,
        patch=_merge_heads_by_reshape,
    ),
    Mistake(
        description="c_attn is split in the order {actual}, expected q, k, v",
        modules=(gpt2.Attention,),
        patch=_reorder_qkv,
        get_values=lambda c: QKV_ORDERS[1:],
    ),
    Mistake(
        description="c_attn is split by head first, as [H, 3, D], expected [3, H, D]",
        modules=(gpt2.Attention,),
        patch=_interleave_qkv,
    ),
    Mistake(
        description="the heads are split without a transpose: [T, C] is reshaped to [H, T, D]",
        modules=ATTENTIONS,
        patch=_split_heads_by_reshape,
    ),
    # The KV cache
    Mistake(
        description="the cache is off by one: a decoding step also reads an empty slot",
        modules=ATTEND,
        patch=_attend_to_empty_slot,
    ),
    Mistake(
        description="the cache is off by one: decoding overwrites the last key of the prefill",
        modules=ATTEND,
        patch=lambda c: _mask_cached_keys(c, lambda query, key: key == c.decode_start - 1),
        condition=lambda c: c.decode_start,
    ),
    Mistake(
        description="the causal mask ignores the cache: a decoding step sees only the first key",
        modules=ATTEND,
        patch=lambda c: _mask_cached_keys(c, lambda query, key: key > 0),
    ),
    Mistake(
        description="the cache is not read: a decoding step sees only its own key",
        modules=ATTEND,
        patch=lambda c: _mask_cached_keys(c, lambda query, key: key < query),
    ),
    Mistake(
        description="the cache is off by one: a decoding step does not see its own key",
        modules=ATTEND,
        patch=lambda c: _mask_cached_keys(c, lambda query, key: key == query),
    ),
    Mistake(  # after the previous one, which it equals if only decoding steps show the fault
        description="the causal mask is off by one: no position sees itself",
        modules=ATTEND,
        patch=lambda c: {"is_visible": lambda query, key: key < query},
    ),
    # Positions
    Mistake(
        description="RoPE rotates in the opposite direction",
        modules=(nn.RoPE,),
        patch=lambda c: {"forward": lambda x, rope: c.forward(x, rope._replace(sin=-rope.sin))},
    ),
    Mistake(
        description="positions start at {actual}, expected 0",
        modules=POSITION_ENCODERS,
        patch=lambda c: _shift_positions(c, c.value),
        condition=_encodes_positions,
        get_values=lambda c: [1, 2],
    ),
    Mistake(
        description="the position of each decoding step is off by {actual}",
        modules=POSITION_ENCODERS,
        patch=lambda c: _shift_decoded_positions(c, c.value),
        condition=lambda c: _encodes_positions(c) and c.decode_start,
        get_values=lambda c: [1, -1],
    ),
    Mistake(
        description="every decoding step is at position 0, expected the length of the cache",
        modules=POSITION_ENCODERS,
        patch=lambda c: _shift_decoded_positions(c, -c.positions),
        condition=lambda c: _encodes_positions(c) and (c.decode_start or c.site.name == "wpe"),
    ),
    Mistake(
        description="the position encoding is missing",
        modules=POSITION_ENCODERS,
        patch=_omit_positions,
        condition=_encodes_positions,
    ),
    Mistake(
        description="RoPE pairs channels 2i and 2i + 1, expected i and i + D/2",
        modules=(nn.RoPE,),
        patch=_rotate_adjacent_pairs,
    ),
    Mistake(
        description="RoPE ignores the config's rope_scaling",
        modules=(nn.RoPE,),
        patch=lambda c: _change_rope_config(c, rope_scaling=None),
        condition=lambda c: c.config.rope_scaling,
    ),
    Mistake(
        description="RoPE's base is {actual}, expected {expected}",
        modules=(nn.RoPE,),
        patch=lambda c: _change_rope_config(c, rope_theta=c.value),
        get_values=lambda c: [1e4, 1e5, 5e5, 1e6, 1e3, 1e2],
        get_expected=lambda c: c.config.rope_theta,
        format_value=lambda c, base: f"{float(f'{base:.3g}'):.10g}",
        is_fitted=True,
    ),
    # Residual connections
    Mistake(
        description="the residual connection around {actual} is missing",
        modules=BLOCKS,
        patch=lambda c: _replace_residual(c, lambda x, normalized: x * 0),
        get_values=lambda c: BRANCHES,
        is_repeatable=True,
    ),
    Mistake(
        description="the residual around {actual} is the norm's output, expected its input",
        modules=BLOCKS,
        patch=lambda c: _replace_residual(c, lambda x, normalized: normalized),
        get_values=lambda c: BRANCHES,
        is_repeatable=True,
    ),
    # Embeddings and the loss
    Mistake(
        description="the embedding is multiplied by the square root of the hidden size",
        modules=(nn.Embedding,),
        patch=lambda c: _map_output(c, lambda x: x * math.sqrt(c.config.hidden_size)),
        condition=_is_token_lookup,
    ),
    Mistake(
        description="the head is the token embedding, expected the untied lm_head",
        modules=(nn.Embedding,),
        patch=lambda c: {"weight": c.graph.model.token_embedding.weight},
        condition=lambda c: c.site.name == "logits" and not c.config.tie_word_embeddings,
    ),
    Mistake(
        description="the targets are the inputs, expected the next tokens",
        modules=(Loss,),
        patch=lambda c: {"get_targets": lambda ids: ids},
    ),
    Mistake(
        description="the loss is a sum, expected the mean",
        modules=(Loss,),
        patch=lambda c: _map_output(c, lambda loss: loss * _count_targets(c)),
    ),
    Mistake(
        description="the loss is divided by the number of tokens, expected that of targets",
        modules=(Loss,),
        patch=lambda c: _map_output(c, lambda loss: loss * (_count_targets(c) / c.ids.size)),
    ),
    # The backward pass
    Mistake(
        description="the lookup's gradient overwrites the tied head's in {actual}, expected a sum",
        modules=(nn.Embedding,),
        patch=_drop_head_gradient,
        condition=_is_tied_lookup,
        get_values=lambda c: ["all rows", "the rows of the ids"],
        is_backward=True,
    ),
    Mistake(
        description="the tied head's gradient overwrites the lookup's, expected a sum",
        modules=(nn.Embedding,),
        patch=lambda c: _map_output(c, lambda x: _scale_gradient(x, 0)),
        condition=_is_tied_lookup,
        is_backward=True,
    ),
    Mistake(
        description="a repeated id's gradient is overwritten, expected a sum",
        modules=(nn.Embedding,),
        patch=_keep_last_occurrence,
        condition=_is_token_lookup,
        is_backward=True,
    ),
    Mistake(
        description="the gradient of the residual around {actual} is overwritten, expected a sum",
        modules=BLOCKS,
        patch=lambda c: _replace_residual(c, lambda x, normalized: x.detach()),
        get_values=lambda c: BRANCHES,
        is_repeatable=True,
        is_backward=True,
    ),
    Mistake(
        description="the weight's gradient is transposed",
        modules=(nn.Linear,),
        patch=lambda c: {"weight": _map_gradient(c.module.weight, np.transpose)},
        condition=_is_square,
        is_backward=True,
    ),
    Mistake(
        description="the backward pass treats the variance as a constant",
        modules=NORMS,
        patch=_detach_variance,
        is_backward=True,
    ),
    Mistake(
        description="the backward pass omits the attention scale",
        modules=ATTEND,
        patch=lambda c: _map_submodule_outputs(
            c, ["scores"], lambda scores: _scale_gradient(scores, 1 / c.module.scale)
        ),
        is_backward=True,
    ),
    Mistake(
        description="the gradient is multiplied by {actual}",
        modules=(Loss,),
        patch=lambda c: _map_output(c, lambda loss: _scale_gradient(loss, c.value)),
        get_values=lambda c: [float(c.ids.size - 1), 2.0],
        get_expected=lambda c: 1.0,
        format_value=lambda c, factor: f"{factor:.4g}",
        is_fitted=True,
        is_backward=True,
    ),
]
