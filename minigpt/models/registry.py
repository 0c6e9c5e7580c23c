"""The supported architectures, by transformers' `model_type`. A new one needs one entry here."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeGuard, cast

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.kernels import Shape
from minigpt.models.base import CausalLM, ModelConfig, has_patched_method
from minigpt.models.gpt2 import GPT
from minigpt.models.gpt2_config import GPTConfig
from minigpt.models.gpt2_init import init_gpt2_weights
from minigpt.models.llama import Llama
from minigpt.models.llama_config import LlamaConfig
from minigpt.models.llama_init import init_llama_weights

_UNQUANTIZED_CLASSES = {nn.QuantizedLinear: nn.Linear, nn.QuantizedEmbedding: nn.Embedding}


@dataclass(frozen=True, kw_only=True)
class WeightMapping:
    """How the weights are named and laid out in other programs' files."""

    hf_class_name: str
    hf_prefix: str  # precedes every name but `lm_head.weight`; optional when loading
    hf_transposes_linear: bool  # whether `nn.Linear` weights are stored as [out, in]
    hf_ignored_pattern: str  # a regular expression for stored buffers that are not weights
    gguf_architecture: str
    gguf_names: Mapping[str, str]  # by module name, with N for the layer index
    components: Mapping[str, str]  # a substring of a weight's name -> its row in `minigpt info`


@dataclass(frozen=True, kw_only=True)
class Architecture:
    config_class: type[ModelConfig]
    config_from_shape: Callable[..., ModelConfig]  # (vocab_size, layers, heads, width, context)
    model_class: Callable[..., CausalLM]  # (config, seed=0, dtype="float32")
    initialize_tuned: Callable[[Any, int], None]  # (model, seed): `Recipe(start="quick")`
    weight_mapping: WeightMapping


def _create_llama_entry(model_type: str, hf_class_name: str) -> Architecture:
    return Architecture(
        config_class=LlamaConfig,
        config_from_shape=partial(LlamaConfig.from_shape, model_type=model_type),
        model_class=Llama,
        initialize_tuned=init_llama_weights,
        weight_mapping=WeightMapping(
            hf_class_name=hf_class_name,
            hf_prefix="model.",
            hf_transposes_linear=True,
            hf_ignored_pattern=r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",
            gguf_architecture=model_type,
            gguf_names={
                "embed_tokens": "token_embd",
                "layers.N.input_layernorm": "blk.N.attn_norm",
                "layers.N.self_attn.q_proj": "blk.N.attn_q",
                "layers.N.self_attn.k_proj": "blk.N.attn_k",
                "layers.N.self_attn.v_proj": "blk.N.attn_v",
                "layers.N.self_attn.q_norm": "blk.N.attn_q_norm",
                "layers.N.self_attn.k_norm": "blk.N.attn_k_norm",
                "layers.N.self_attn.o_proj": "blk.N.attn_output",
                "layers.N.post_attention_layernorm": "blk.N.ffn_norm",
                "layers.N.mlp.gate_proj": "blk.N.ffn_gate",
                "layers.N.mlp.up_proj": "blk.N.ffn_up",
                "layers.N.mlp.down_proj": "blk.N.ffn_down",
                "norm": "output_norm",
                "lm_head": "output",
            },
            components={
                "embed_tokens": "token embedding",
                "norm": "RMS norms",
                "self_attn": "attention",
                "mlp": "MLP",
                "lm_head": "head",
            },
        ),
    )


ARCHITECTURES: dict[str, Architecture] = {
    "gpt2": Architecture(
        config_class=GPTConfig,
        config_from_shape=GPTConfig.from_shape,
        model_class=GPT,
        initialize_tuned=init_gpt2_weights,
        weight_mapping=WeightMapping(
            hf_class_name="GPT2LMHeadModel",
            hf_prefix="transformer.",
            hf_transposes_linear=False,
            hf_ignored_pattern=r"h\.\d+\.attn\.(masked_)?bias",
            gguf_architecture="gpt2",
            gguf_names={
                "wte": "token_embd",
                "wpe": "position_embd",
                "h.N.ln_1": "blk.N.attn_norm",
                "h.N.attn.c_attn": "blk.N.attn_qkv",
                "h.N.attn.c_proj": "blk.N.attn_output",
                "h.N.ln_2": "blk.N.ffn_norm",
                "h.N.mlp.c_fc": "blk.N.ffn_up",
                "h.N.mlp.c_proj": "blk.N.ffn_down",
                "ln_f": "output_norm",
                "lm_head": "output",
            },
            components={
                "wte": "token embedding",
                "wpe": "position embedding",
                "ln_": "layer norms",
                "attn": "attention",
                "mlp": "MLP",
                "lm_head": "head",
            },
        ),
    ),
    "llama": _create_llama_entry("llama", "LlamaForCausalLM"),
    "qwen2": _create_llama_entry("qwen2", "Qwen2ForCausalLM"),
    "qwen3": _create_llama_entry("qwen3", "Qwen3ForCausalLM"),
}


def get_architecture(model_type: object) -> Architecture:
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise MinigptError(f"model_type is {model_type!r}, and minigpt runs only {supported}")
    return ARCHITECTURES[model_type]


def create_model(config: ModelConfig, seed: int = 0) -> CausalLM:
    """Return a randomly initialized model of the config's architecture."""
    return get_architecture(config.model_type).model_class(config, seed)


def create_meta_model(config: ModelConfig) -> CausalLM:
    """Return a model whose parameters have their names and shapes, but no memory."""
    with nn.meta_parameters():
        return create_model(config)


def is_unmodified(model: object) -> TypeGuard[CausalLM]:
    """Whether `model` computes what its config describes, so other programs can run its weights.

    Quantization, dropout rates, hooks and attributes that the architecture never reads, such as a
    name, make no difference.
    """
    if not isinstance(model, CausalLM) or model.config.model_type not in ARCHITECTURES:
        return False
    config = model.config
    model_class = ARCHITECTURES[config.model_type].model_class
    expected_shapes, expected_modules = _get_expected_structure(cast(Hashable, config), model_class)
    if _get_weight_shapes(model) != expected_shapes:
        return False
    modules = dict(model.named_modules())
    return modules.keys() == expected_modules.keys() and all(
        _is_equivalent(module, expected_modules[name]) for name, module in modules.items()
    )


@lru_cache(maxsize=8)
def _get_expected_structure(
    config: Any, model_class: object
) -> tuple[dict[str, Shape], dict[str, nn.Module]]:
    """`model_class` is part of the cache key, since a program may replace a registry entry."""
    reference = create_meta_model(config)
    return _get_weight_shapes(reference), dict(reference.named_modules())


def _get_weight_shapes(model: CausalLM) -> dict[str, Shape]:
    return {name: weight.shape for name, weight in model.named_weights()}


def _is_equivalent(module: nn.Module, expected: nn.Module) -> bool:
    """Compare the class, the scalar attributes and the list lengths of two modules."""
    module_class = type(module)
    if _UNQUANTIZED_CLASSES.get(module_class, module_class) is not type(expected):
        return False
    if has_patched_method(module):
        return False
    for name, value in vars(expected).items() if module_class is not nn.Dropout else ():
        actual = getattr(module, name, None)
        if isinstance(value, list) and len(actual or ()) != len(value):  # a repeated block
            return False
        if isinstance(value, (int, float, str)) and actual != value:
            return False
    return True
