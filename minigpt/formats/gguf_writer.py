"""GGUF, llama.cpp's file format. An architecture adds one function to ARCHITECTURE_ADAPTERS."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import gguf

from minigpt.errors import MinigptError
from minigpt.formats.atomic_write import write_atomically
from minigpt.formats.gguf_tokenizer import add_tokenizer, check_requirements
from minigpt.formats.weight_mapping import (
    convert_dtype,
    convert_weights,
    get_weight_mapping,
    map_weight_name,
)
from minigpt.kernels import Array
from minigpt.models import CausalLM, GPTConfig, LlamaConfig, ModelConfig, get_linear_weight_names
from minigpt.text import Tokenizer

GGML_TYPES = frozendict(float32="F32", float16="F16", bfloat16="BF16")
POSITION_EMBEDDING_KEY = "position_embd.weight"
CONTEXT_MULTIPLE = 256  # llama.cpp rounds its context length up to a multiple of this
MIN_CONTEXT_LENGTH = 512  # the default of llama.cpp's API


def write_gguf(path: Path, model: CausalLM, tokenizer: Tokenizer, dtype: str) -> None:
    config, mapping = model.config, get_weight_mapping(model.config)
    if (adapt := ARCHITECTURE_ADAPTERS.get(mapping.gguf_architecture)) is None:
        raise MinigptError(f"{config.model_type} has no GGUF export; use the hf format")
    try:
        writer = gguf.GGUFWriter(None, mapping.gguf_architecture)
    except ImportError:
        raise MinigptError("GGUF export needs one more package: pip install gguf") from None
    _add_config(writer, config, dtype)
    token_count = add_tokenizer(writer, tokenizer, config.vocab_size)

    transposed_names, tensors, model_names = get_linear_weight_names(model), {}, {}
    for name, array in convert_weights(model, "float32").items():
        gguf_name = map_weight_name(name, mapping.gguf_names) or name
        tensors[gguf_name] = array.T if name in transposed_names else array
        model_names[gguf_name] = name
    if token_count > config.vocab_size:  # the added end token's logit is the mean of the others
        for name in tensors.keys() & {"token_embd.weight", "output.weight"}:
            tensors[name] = np.vstack([tensors[name], tensors[name].mean(axis=0)])
    adapt(writer, config, tensors)
    for name, array in tensors.items():
        # llama.cpp adds these to float32 activations without converting them.
        tensor_dtype = "float32" if array.ndim == 1 or name == POSITION_EMBEDDING_KEY else dtype
        converted = convert_dtype(model_names.get(name, name), array, tensor_dtype)
        ggml_type = gguf.GGMLQuantizationType[GGML_TYPES[tensor_dtype]]
        writer.add_tensor(name, np.ascontiguousarray(converted), raw_dtype=ggml_type)

    with write_atomically(path) as temp_path:
        try:
            writer.write_header_to_file(temp_path)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _adapt_gpt2(writer: gguf.GGUFWriter, config: GPTConfig, tensors: dict[str, Array]) -> None:
    check_requirements(
        {
            "tanh GELU, not the erf form": config.gelu_approximation == "tanh",
            "scale_attn_weights=True": config.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx=False": not config.scale_attn_by_inverse_layer_idx,
        }
    )
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    # llama.cpp aborts at a position that has no row, so the last row fills its rounded context.
    context_length = config.n_positions + -config.n_positions % CONTEXT_MULTIPLE
    context_length = max(context_length, MIN_CONTEXT_LENGTH)
    padding = (0, context_length - config.n_positions), (0, 0)
    tensors[POSITION_EMBEDDING_KEY] = np.pad(tensors[POSITION_EMBEDDING_KEY], padding, "edge")
    writer.add_context_length(context_length)


def _adapt_llama(writer: gguf.GGUFWriter, config: LlamaConfig, tensors: dict[str, Array]) -> None:
    _add_llama_family_config(writer, config)
    # llama.cpp's RoPE pairs channels 2i and 2i + 1 of a Llama, so interleave each head's halves.
    for name, array in tensors.items():
        if name.split(".")[-2] in ("attn_q", "attn_k"):
            halves = array.reshape(-1, 2, config.head_dim // 2, *array.shape[1:])
            tensors[name] = halves.swapaxes(1, 2).reshape(array.shape)
    if config.rope_type == "llama3":  # stored as a divisor for each frequency
        unscaled = replace(config, rope_scaling=None).compute_rope_frequencies()
        tensors["rope_freqs.weight"] = unscaled / config.compute_rope_frequencies()


def _adapt_qwen(writer: gguf.GGUFWriter, config: LlamaConfig, tensors: dict[str, Array]) -> None:
    attention_width = config.num_attention_heads * config.head_dim
    check_requirements(
        {
            "a Qwen without attention_bias": not config.attention_bias,
            "a Qwen without llama3 rope_scaling": config.rope_type != "llama3",
            "a qwen2 whose head_dim is hidden_size / num_attention_heads": (
                config.model_type != "qwen2" or attention_width == config.hidden_size
            ),
        }
    )
    _add_llama_family_config(writer, config)


def _add_llama_family_config(writer: gguf.GGUFWriter, config: LlamaConfig) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    if config.rope_scaling and config.rope_type == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling["factor"])


# Each adds the architecture's own metadata, and edits the tensors, which have GGUF's names.
type ArchitectureAdapter = Callable[[gguf.GGUFWriter, Any, dict[str, Array]], None]
ARCHITECTURE_ADAPTERS: Mapping[str, ArchitectureAdapter] = frozendict(
    gpt2=_adapt_gpt2, llama=_adapt_llama, qwen2=_adapt_qwen, qwen3=_adapt_qwen
)


def _add_config(writer: gguf.GGUFWriter, config: ModelConfig, dtype: str) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    prefix = "ALL" if dtype == "float32" else "MOSTLY"
    writer.add_file_type(gguf.LlamaFileType[f"{prefix}_{GGML_TYPES[dtype]}"])
