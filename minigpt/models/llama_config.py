"""The config of the Llama family, under the field names of transformers' LlamaConfig."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from dataclasses import fields as get_fields
from typing import Any, Self

import numpy as np

from minigpt.errors import MinigptError
from minigpt.kernels import Array
from minigpt.validation import (
    format_option,
    reject_value,
    validate_bool,
    validate_choice,
    validate_float,
    validate_int,
)

DERIVED: Any = None  # the default of a size that is computed from the other sizes

# The bias options of each `model_type`. transformers ignores the others in config.json.
BIAS_FIELDS = frozendict(llama=("attention_bias", "mlp_bias"), qwen2=(), qwen3=("attention_bias",))
ROPE_SCALING_KEYS = frozendict(
    default=(),
    linear=("factor",),
    llama3=("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
)

# The values that transformers gives the keys that config.json omits.
_LLAMA_DEFAULTS = frozendict(
    vocab_size=32000,
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
    max_position_embeddings=2048,
)
_QWEN2_DEFAULTS = _LLAMA_DEFAULTS | frozendict(
    vocab_size=151936,
    intermediate_size=22016,
    num_key_value_heads=32,
    max_position_embeddings=32768,
)
HF_DEFAULTS = frozendict(
    llama=_LLAMA_DEFAULTS, qwen2=_QWEN2_DEFAULTS, qwen3=_QWEN2_DEFAULTS | frozendict(head_dim=128)
)
HF_SUPPORTED_VALUES: Mapping[str, tuple[object, ...]] = frozendict(
    hidden_act=("silu", "swish"),  # two names of one function
    is_causal=(True,),
    partial_rotary_factor=(1,),
    rope_interleaved=(False,),
    quantization_config=(None,),
    per_layer_config=(None, {}),
)


@dataclass(frozen=True)
class LlamaConfig:
    """The default sizes are those of the `mini` preset. Other defaults are transformers'."""

    vocab_size: int
    max_position_embeddings: int = 64  # the context length
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    hidden_size: int = 96
    intermediate_size: int = DERIVED  # 8/3 * hidden_size, rounded up to a multiple of 32
    num_key_value_heads: int = DERIVED  # num_attention_heads, or a divisor of it
    head_dim: int = DERIVED  # hidden_size / num_attention_heads
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: Mapping[str, Any] | None = None  # `rope_type`, and its ROPE_SCALING_KEYS
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dropout: float = 0.0  # of the embeddings and of each residual branch, as in the GPT
    model_type: str = "llama"  # qwen2 has biases on q, k and v; qwen3 normalizes q and k

    def __post_init__(self) -> None:
        validate_choice("model_type", self.model_type, BIAS_FIELDS)
        self._resolve_sizes()
        values = vars(self)  # store Python numbers, since NumPy's do not serialize as JSON
        for name, maximum in ("dropout", 1), ("rms_norm_eps", math.inf):
            values[name] = validate_float(name, values[name], maximum=maximum)
        values["rope_theta"] = validate_float("rope_theta", self.rope_theta, interval="()")
        values["rope_scaling"] = _validate_rope_scaling(self.rope_scaling)
        validate_bool("tie_word_embeddings", self.tie_word_embeddings)
        for name in BIAS_FIELDS["llama"]:
            if validate_bool(name, values[name]) and name not in BIAS_FIELDS[self.model_type]:
                reject_value(name, True, f"False for model_type={self.model_type!r}")

    def _resolve_sizes(self) -> None:
        def resolve_size(name: str, default: int | None = None) -> int:
            size = default if getattr(self, name) is None else getattr(self, name)
            size = vars(self)[name] = validate_int(name, size, minimum=1)
            return size

        for name in "vocab_size", "max_position_embeddings", "num_hidden_layers":
            resolve_size(name)
        width, head_count = resolve_size("hidden_size"), resolve_size("num_attention_heads")
        # transformers rejects this for a Llama even if `head_dim` is given.
        if width % head_count and (self.head_dim is None or self.model_type == "llama"):
            reject_value("hidden_size", width, f"divisible by num_attention_heads={head_count}")
        resolve_size("intermediate_size", 32 * -(-width // 12))  # as many weights as GPT-2's MLP
        if head_count % resolve_size("num_key_value_heads", head_count):
            requirement = f"a divisor of num_attention_heads={head_count}"
            reject_value("num_key_value_heads", self.num_key_value_heads, requirement)
        if resolve_size("head_dim", width // head_count) % 2:
            reject_value("head_dim", self.head_dim, "even, since RoPE rotates pairs of channels")

    @classmethod
    def from_shape(
        cls, vocab_size: int, layers: int, heads: int, width: int, context: int, model_type: str
    ) -> Self:
        if width % (2 * heads):
            raise MinigptError(
                f"{model_type} needs an even head size, but {format_option('width', width)} over "
                f"{format_option('heads', heads)} is {width / heads:g}; change one of them"
            )
        return cls(vocab_size, context, layers, heads, width, model_type=model_type)

    @classmethod
    def from_hf(cls, fields: dict[str, Any]) -> Self:
        model_type = validate_choice("model_type", fields.get("model_type", "llama"), HF_DEFAULTS)
        values: dict[str, Any] = dict(HF_DEFAULTS[model_type])
        ignored_names = set(BIAS_FIELDS["llama"]) - set(BIAS_FIELDS[model_type])
        names = {field.name for field in get_fields(cls)} - ignored_names
        values |= {name: fields[name] for name in names & fields.keys()}

        # transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`.
        rope_key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
        if not isinstance(rope := fields.get(rope_key) or {}, Mapping):
            reject_value(rope_key, rope, "an object")
        if any(isinstance(value, Mapping) for value in rope.values()):
            reject_value(rope_key, rope, "the same for all layers")
        if "rope_theta" in rope:
            values["rope_theta"] = rope["rope_theta"]
        length_key = "original_max_position_embeddings"
        length = fields.get(length_key, rope.get(length_key, values["max_position_embeddings"]))
        values["rope_scaling"] = {**rope, length_key: length}

        for key, supported_values in HF_SUPPORTED_VALUES.items():
            if (value := rope.get(key, fields.get(key))) not in (None, *supported_values):
                reject_value(key, value, repr(supported_values[0]))
        config = cls(**values)
        if model_type != "llama":
            _check_full_attention(fields, config)
        return config

    def to_hf(self) -> dict[str, Any]:
        """transformers 4 and 5 both read this form of the RoPE keys."""
        rope_scaling = self.rope_scaling and dict(self.rope_scaling)
        return vars(self) | {"rope_scaling": rope_scaling, "hidden_act": "silu"}

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias or self.model_type == "qwen2"

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type == "qwen3"

    @property
    def rope_type(self) -> str:
        return self.rope_scaling["rope_type"] if self.rope_scaling else "default"

    def compute_rope_frequencies(self) -> Array:
        """Return the rotation of each pair of channels [D / 2], in radians per position."""
        exponents = np.arange(0, self.head_dim, 2) / self.head_dim
        frequencies: Array = self.rope_theta**-exponents
        if (scaling := self.rope_scaling) is None:
            return frequencies
        unscaled_fraction: Array | float = 0.0  # linear interpolation (Chen et al., 2023)
        if self.rope_type == "llama3":  # scale only the pairs that rotate slowly
            rotations = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            bounds = scaling["low_freq_factor"], scaling["high_freq_factor"]
            unscaled_fraction = np.interp(rotations, bounds, (0, 1))
        factor: float = scaling["factor"]
        return frequencies * (unscaled_fraction + (1 - unscaled_fraction) / factor)


def _validate_rope_scaling(scaling: object) -> frozendict[str, Any] | None:
    """Return the keys that the `rope_type` uses, or None if it scales nothing."""
    if scaling is None:
        return None
    if not isinstance(scaling, Mapping):
        reject_value("rope_scaling", scaling, "a dict or None")
    rope_type = scaling.get("rope_type", scaling.get("type", "default"))
    values: dict[str, Any] = {}
    for key in ROPE_SCALING_KEYS[validate_choice("rope_type", rope_type, ROPE_SCALING_KEYS)]:
        if key.endswith("factor"):
            values[key] = validate_float(f"RoPE's {key}", scaling.get(key), interval="()")
        else:
            values[key] = validate_int(f"RoPE's {key}", scaling.get(key), minimum=1)
    if rope_type == "llama3" and values["high_freq_factor"] < values["low_freq_factor"]:
        reject_value("high_freq_factor", values["high_freq_factor"], "at least low_freq_factor")
    return frozendict(rope_type=rope_type, **values) if values else None


def _check_full_attention(fields: Mapping[str, Any], config: LlamaConfig) -> None:
    """Reject a Qwen in which some layer's sliding window is shorter than the context."""
    layer_types = fields.get("layer_types")
    if layer_types is None:
        first_sliding_layer = validate_int("max_window_layers", fields.get("max_window_layers", 28))
        has_sliding_layer = first_sliding_layer < config.num_hidden_layers
    elif isinstance(layer_types, list):
        for layer_type in layer_types:
            validate_choice("layer_types", layer_type, ("full_attention", "sliding_attention"))
        has_sliding_layer = "sliding_attention" in layer_types
    else:
        reject_value("layer_types", layer_types, "a list")
    window = fields.get("sliding_window", 4096) if fields.get("use_sliding_window") else None
    context = config.max_position_embeddings
    if has_sliding_layer and window and validate_int("sliding_window", window) < context:
        raise MinigptError(
            f"use_sliding_window with sliding_window={window} is not supported; set "
            f"max_position_embeddings to {window}, up to which the window has no effect"
        )
