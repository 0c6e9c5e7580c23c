"""The state dict of the PyTorch TinyGPT: a GPT-2 with other names and [out, in] matrices."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np

from minigpt.errors import MinigptError
from minigpt.formats.model_checkpoint import (
    ModelCheckpoint,
    get_matrix_shape,
    index_tensors,
    validate_weights,
)
from minigpt.formats.safetensors_io import TensorFile, write_tensors
from minigpt.formats.state_dict_options import StateDictOptions
from minigpt.formats.weight_mapping import (
    LM_HEAD_KEY,
    convert_weights,
    get_embedding_key,
    map_weight_name,
    strip_wrapper_prefixes,
)
from minigpt.models import CausalLM, GPTConfig, get_linear_weight_names
from minigpt.text import Tokenizer
from minigpt.validation import format_option

NAME_MAP = frozendict(  # from minigpt's module names to TinyGPT's
    {
        "wte": "tok",
        "wpe": "pos",
        "h.N.ln_1": "blocks.N.ln1",
        "h.N.attn.c_attn": "blocks.N.qkv",
        "h.N.attn.c_proj": "blocks.N.proj",
        "h.N.ln_2": "blocks.N.ln2",
        "h.N.mlp.c_fc": "blocks.N.mlp.0",
        "h.N.mlp.c_proj": "blocks.N.mlp.2",
        "ln_f": "ln",
        "lm_head": "head",
    }
)
INVERSE_NAME_MAP = frozendict({stored_name: name for name, stored_name in NAME_MAP.items()})
MASK_PATTERN = re.compile(r"blocks\.\d+\.mask")
CONFIG_KEY, TOKENIZER_KEY = "minigpt.config", "minigpt.tokenizer"  # in an export's metadata


def is_tinygpt(file: TensorFile) -> bool:
    return any(strip_wrapper_prefixes(name) in ("tok.weight", "pos.weight") for name in file.shapes)


def open_tinygpt(file: TensorFile, options: StateDictOptions) -> ModelCheckpoint:
    """Open an export, which records its config and tokenizer, or a state dict from PyTorch."""
    if CONFIG_KEY in file.metadata:
        config, tokenizer = _read_metadata(file)
    else:
        config = _infer_config(file, options)
        tokenizer = options.create_tokenizer(file.path, config.vocab_size)
    weights = validate_weights(
        config,
        index_tensors([file], _from_tinygpt_name),
        file.path,
        transposes_linear=True,
        get_stored_name=_to_tinygpt_name,
    )
    return ModelCheckpoint(weights, tokenizer)


def write_tinygpt(
    path: Path, model: CausalLM, tokenizer: Tokenizer, dtype: str, gelu: str | None
) -> None:
    config = model.config
    _check_supported(model, gelu)
    weights, transposed_names = convert_weights(model, dtype), get_linear_weight_names(model)
    weights.setdefault(LM_HEAD_KEY, weights[get_embedding_key(model)])
    arrays = {
        _to_tinygpt_name(name): array.T if name in transposed_names else array
        for name, array in weights.items()
    }
    mask = np.tri(config.max_position_embeddings, dtype=bool)
    arrays |= {f"blocks.{index}.mask": mask for index in range(config.num_hidden_layers)}
    metadata = {CONFIG_KEY: json.dumps(asdict(config)), TOKENIZER_KEY: tokenizer.to_json()}
    write_tensors(path, arrays, {"format": "pt", **metadata})


def _to_tinygpt_name(name: str) -> str:
    return map_weight_name(name, NAME_MAP) or name


def _from_tinygpt_name(stored_name: str) -> str | None:
    if MASK_PATTERN.fullmatch(stored_name):
        return None
    return map_weight_name(stored_name, INVERSE_NAME_MAP) or f"unexpected {stored_name}"


def _read_metadata(file: TensorFile) -> tuple[GPTConfig, Tokenizer]:
    try:
        config = GPTConfig(**json.loads(file.metadata[CONFIG_KEY]))
        return config, Tokenizer.from_json(file.metadata[TOKENIZER_KEY])
    except (ValueError, TypeError, KeyError) as error:
        raise MinigptError(f"{file.path} has corrupt metadata ({error}); export it again") from None


def _infer_config(file: TensorFile, options: StateDictOptions) -> GPTConfig:
    tensors = index_tensors([file], str)
    vocab_size, hidden_size = get_matrix_shape(tensors, file.path, "tok.weight", "head.weight")
    layer_indices = {name.split(".")[1] for name in tensors if name.startswith("blocks.")}
    return GPTConfig(
        vocab_size,
        n_positions=get_matrix_shape(tensors, file.path, "pos.weight")[0],
        n_layer=max(len(layer_indices), 1),
        n_head=options.require_n_head(file.path),
        n_embd=hidden_size,
        activation_function=options.activation_function,
        tie_word_embeddings=True,  # unless the stored head differs from the embedding
    )


def _check_supported(model: CausalLM, gelu: str | None) -> None:
    """Reject a model that TinyGPT would load without an error, but compute differently."""
    fields = model.config.to_hf()
    supported_values: dict[str, list[object]] = {
        "model_type": ["gpt2"],
        "n_inner": [None, 4 * model.config.hidden_size],
        "layer_norm_epsilon": [1e-5],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
    }
    for key, values in supported_values.items():
        if fields[key] not in values:
            raise MinigptError(f"TinyGPT cannot run {key}={fields[key]}; use the hf format")
    if fields["activation_function"] != "gelu" and gelu != "tanh":
        raise MinigptError(
            "this model has tanh GELU and TinyGPT has erf; in your class change nn.GELU() to "
            f'nn.GELU(approximate="tanh"), then confirm with {format_option("gelu", "tanh")}'
        )
