"""GPT-2's config, under the field names of transformers' GPT2Config."""

import math
from dataclasses import asdict, dataclass
from dataclasses import fields as get_fields
from typing import Any, ClassVar, Self

from minigpt.validation import (
    reject_value,
    validate_bool,
    validate_choice,
    validate_float,
    validate_int,
)

GELU_APPROXIMATIONS = frozendict(
    gelu_new="tanh", gelu_pytorch_tanh="tanh", gelu_fast="tanh", gelu="none"
)

# How transformers reads config.json: an absent key has GPT-2's value, and an alias takes priority.
HF_DEFAULTS = frozendict(
    vocab_size=50257, n_positions=1024, n_layer=12, n_head=12, n_embd=768, dropout=0.1
)
HF_ALIASES = frozendict(
    hidden_size="n_embd",
    num_hidden_layers="n_layer",
    num_attention_heads="n_head",
    max_position_embeddings="n_positions",
    resid_pdrop="dropout",
)
HF_REQUIRED_VALUES = frozendict(add_cross_attention=False, is_causal=True)


@dataclass(frozen=True)
class GPTConfig:
    model_type: ClassVar[str] = "gpt2"

    vocab_size: int
    n_positions: int = 64  # the context length
    n_layer: int = 4
    n_head: int = 4
    n_embd: int = 96  # the hidden size
    n_inner: int | None = None  # the MLP's intermediate size; None is 4 * n_embd
    activation_function: str = "gelu_new"  # GELU's tanh approximation; "gelu" is the erf form
    tie_word_embeddings: bool = True  # whether the output head is the token embedding
    dropout: float = 0.0
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True  # some published GPT-2 models change these two
    scale_attn_by_inverse_layer_idx: bool = False

    def __post_init__(self) -> None:
        values = vars(self)  # store Python numbers, since NumPy's do not serialize as JSON
        sizes = ["vocab_size", "n_positions", "n_layer", "n_head", "n_embd"]
        for name in sizes if self.n_inner is None else [*sizes, "n_inner"]:
            values[name] = validate_int(name, values[name], minimum=1)
        if self.n_embd % self.n_head:
            reject_value("n_embd", self.n_embd, f"divisible by n_head={self.n_head}")
        validate_choice("activation_function", self.activation_function, GELU_APPROXIMATIONS)
        for name, maximum in ("dropout", 1), ("layer_norm_epsilon", math.inf):
            values[name] = validate_float(name, values[name], maximum=maximum)
        for name in "tie_word_embeddings", "scale_attn_weights", "scale_attn_by_inverse_layer_idx":
            validate_bool(name, values[name])

    @classmethod
    def from_shape(cls, vocab_size: int, layers: int, heads: int, width: int, context: int) -> Self:
        return cls(vocab_size, n_positions=context, n_layer=layers, n_head=heads, n_embd=width)

    @classmethod
    def from_hf(cls, fields: dict[str, Any]) -> Self:
        for key, required in HF_REQUIRED_VALUES.items():
            if fields.get(key) not in (required, None):
                reject_value(key, fields[key], repr(required))
        values: dict[str, Any] = dict(HF_DEFAULTS)
        values |= {f.name: fields[f.name] for f in get_fields(cls) if f.name in fields}
        values |= {name: fields[alias] for alias, name in HF_ALIASES.items() if alias in fields}
        return cls(**values)

    def to_hf(self) -> dict[str, Any]:
        values = asdict(self)
        dropout = values.pop("dropout")  # if absent, each of the three would be 0.1
        dropouts = {"embd_pdrop": dropout, "resid_pdrop": dropout, "attn_pdrop": 0.0}
        return {"model_type": self.model_type} | values | dropouts

    @property
    def gelu_approximation(self) -> str:
        """`tanh` or `none`, as `functional.gelu` takes it."""
        return GELU_APPROXIMATIONS[self.activation_function]

    def get_attention_scale(self, layer: int) -> float:
        scale = 1 / math.sqrt(self.head_dim) if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    # The standard names of `ModelConfig`

    @property
    def max_position_embeddings(self) -> int:
        return self.n_positions

    @property
    def hidden_size(self) -> int:
        return self.n_embd

    @property
    def intermediate_size(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def num_hidden_layers(self) -> int:
        return self.n_layer

    @property
    def num_attention_heads(self) -> int:
        return self.n_head

    @property
    def num_key_value_heads(self) -> int:
        return self.n_head

    @property
    def head_dim(self) -> int:
        return self.n_embd // self.n_head
