"""nanoGPT state dicts: GPT-2's names, with [out, in] matrices, erf GELU and optional biases."""

import json
import logging
import re

from minigpt.errors import MinigptError
from minigpt.formats.hf_tokenizer import TOKENIZER_FILENAME, VOCAB_FILENAME, read_tokenizer
from minigpt.formats.huggingface import index_hf_tensors, read_config
from minigpt.formats.model_checkpoint import (
    LazyTensor,
    ModelCheckpoint,
    get_matrix_shape,
    validate_weights,
)
from minigpt.formats.repository import CONFIG_FILENAME, HubRepository, LocalRepository
from minigpt.formats.safetensors_io import TensorFile
from minigpt.formats.state_dict_options import StateDictOptions
from minigpt.formats.weight_mapping import LM_HEAD_KEY
from minigpt.models import ARCHITECTURES, GPTConfig, ModelConfig
from minigpt.text import Tokenizer

logger = logging.getLogger(__name__)

GPT2_REPO_ID = "openai-community/gpt2"
GPT2_VOCAB_SIZES = (50257, 50304)  # nanoGPT pads the vocabulary to a multiple of 64


def is_nanogpt(file: TensorFile, repository: LocalRepository) -> bool:
    """Return whether a GPT-2's QKV projection is [3C, C]. transformers stores it as [C, 3C]."""
    is_gpt2 = repository.read_json(CONFIG_FILENAME).get("model_type") in (None, "gpt2")
    return is_gpt2 and any(
        name.endswith("attn.c_attn.weight") and len(shape) == 2 and shape[0] == 3 * shape[1]
        for name, shape in file.shapes.items()
    )


def open_nanogpt(
    file: TensorFile, repository: LocalRepository, options: StateDictOptions
) -> ModelCheckpoint:
    tensors = index_hf_tensors([file], ARCHITECTURES["gpt2"].weight_mapping)
    config = _resolve_config(file, tensors, repository, options)
    has_biases = any(name.endswith(".bias") for name in tensors)
    weights = validate_weights(
        config, tensors, file.path, transposes_linear=True, omits_biases=not has_biases
    )
    return ModelCheckpoint(weights, _resolve_tokenizer(file, repository, options, config))


def _resolve_config(
    file: TensorFile,
    tensors: dict[str, LazyTensor],
    repository: LocalRepository,
    options: StateDictOptions,
) -> ModelConfig:
    """Use the checkpoint's `model_args`, else config.json, else `options`."""
    try:
        model_args = dict(json.loads(file.metadata.get("model_args", "null")) or {})
    except (ValueError, TypeError) as error:
        raise MinigptError(
            f"{file.path} has corrupt metadata ({error}); convert it again"
        ) from None
    if not model_args and repository.has_file(CONFIG_FILENAME):
        return read_config(repository)
    vocab_size, hidden_size = get_matrix_shape(tensors, file.path, "wte.weight", LM_HEAD_KEY)
    return GPTConfig(
        vocab_size,
        n_positions=get_matrix_shape(tensors, file.path, "wpe.weight")[0],
        n_layer=len({match[0] for name in tensors if (match := re.match(r"h\.\d+", name))}),
        n_head=model_args.get("n_head") or options.require_n_head(file.path),
        n_embd=hidden_size,
        activation_function=options.activation_function,
        dropout=model_args.get("dropout", 0.0),
    )


def _resolve_tokenizer(
    file: TensorFile, repository: LocalRepository, options: StateDictOptions, config: ModelConfig
) -> Tokenizer:
    """Use `alphabet`, else the tokenizer files beside the weights, else GPT-2's as nanoGPT does."""
    if options.alphabet is None:
        if repository.find_file(TOKENIZER_FILENAME, VOCAB_FILENAME):
            return read_tokenizer(repository)
        if config.vocab_size in GPT2_VOCAB_SIZES:
            logger.info("%s has no tokenizer; using that of %s", file.path, GPT2_REPO_ID)
            return read_tokenizer(HubRepository(GPT2_REPO_ID))
    return options.create_tokenizer(file.path, config.vocab_size)
