"""Hugging Face model directories: config.json and the weights."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path

from minigpt.errors import MinigptError
from minigpt.formats import hf_tokenizer
from minigpt.formats.atomic_write import write_atomically, write_directory_atomically
from minigpt.formats.model_checkpoint import (
    LazyTensor,
    StoredWeights,
    index_tensors,
    validate_weights,
)
from minigpt.formats.repository import CONFIG_FILENAME, HubRepository, LocalRepository
from minigpt.formats.safetensors_io import TensorFile, format_pickle_error, write_tensors
from minigpt.formats.weight_mapping import (
    LM_HEAD_KEY,
    check_exportable,
    convert_weights,
    get_weight_mapping,
)
from minigpt.kernels import Array
from minigpt.models import (
    CausalLM,
    ModelConfig,
    WeightMapping,
    get_architecture,
    get_linear_weight_names,
)
from minigpt.text import Tokenizer

WEIGHTS_FILENAME, INDEX_FILENAME = "model.safetensors", "model.safetensors.index.json"
PICKLE_FILENAMES = ("pytorch_model.bin", "ckpt.pt")  # of transformers, and of nanoGPT
ALPHABET_KEY = "minigpt.alphabet"  # in the metadata of a character model's weights

# Every file that defines a model for transformers. One left by another model would alter this one.
MODEL_FILENAMES = (
    CONFIG_FILENAME,
    WEIGHTS_FILENAME,
    INDEX_FILENAME,
    hf_tokenizer.GENERATION_CONFIG_FILENAME,
    hf_tokenizer.TOKENIZER_FILENAME,
    hf_tokenizer.TOKENIZER_CONFIG_FILENAME,
    hf_tokenizer.SPECIAL_TOKENS_FILENAME,
    hf_tokenizer.ADDED_TOKENS_FILENAME,
    hf_tokenizer.VOCAB_FILENAME,
    hf_tokenizer.MERGES_FILENAME,
    hf_tokenizer.CHAT_TEMPLATE_FILENAME,
    "adapter_config.json",
)


def read_config(repository: LocalRepository) -> ModelConfig:
    """Read config.json. A key that changes the model's output is applied or rejected by name."""
    path, fields = repository.require_file(CONFIG_FILENAME), repository.read_json(CONFIG_FILENAME)
    try:
        return get_architecture(fields.get("model_type") or "gpt2").config_class.from_hf(fields)
    except MinigptError as error:
        raise MinigptError(f"{path}: {error}") from None


def open_weight_files(repository: LocalRepository) -> list[TensorFile]:
    path = repository.find_file(WEIGHTS_FILENAME, INDEX_FILENAME)
    if path is None:
        raise MinigptError(f"{repository} has no {WEIGHTS_FILENAME}{_get_pickle_hint(repository)}")
    if path.name == WEIGHTS_FILENAME:
        return [TensorFile(path)]
    return [TensorFile(repository.require_file(name)) for name in _read_shard_names(repository)]


def index_hf_tensors(files: list[TensorFile], mapping: WeightMapping) -> dict[str, LazyTensor]:
    def get_model_name(stored_name: str) -> str | None:
        name = stored_name.removeprefix(mapping.hf_prefix)
        return None if re.fullmatch(mapping.hf_ignored_pattern, name) else name

    return index_tensors(files, get_model_name)


def open_hf_weights(config: ModelConfig, files: list[TensorFile], source: object) -> StoredWeights:
    mapping = get_weight_mapping(config)
    tensors = index_hf_tensors(files, mapping)
    return validate_weights(config, tensors, source, transposes_linear=mapping.hf_transposes_linear)


def save_hf_checkpoint(
    directory: str | PathLike[str],
    model: CausalLM,
    tokenizer: Tokenizer,
    dtype: str = "float32",
) -> None:
    """Write a directory that transformers opens, with the weights in `dtype`."""
    check_exportable(model)
    mapping, context_length = get_weight_mapping(model.config), model.config.max_position_embeddings
    transposed_names = get_linear_weight_names(model) if mapping.hf_transposes_linear else set()
    arrays = {}
    for name, array in convert_weights(model, dtype).items():
        stored_name = name if name == LM_HEAD_KEY else mapping.hf_prefix + name
        arrays[stored_name] = array.T if name in transposed_names else array
    metadata = {"format": "pt"}  # transformers checks this
    if tokenizer.alphabet:
        metadata[ALPHABET_KEY] = tokenizer.alphabet

    token_ids = hf_tokenizer.get_special_token_ids(tokenizer)
    class_fields = {"architectures": [mapping.hf_class_name], "dtype": dtype}
    configs = {
        CONFIG_FILENAME: class_fields | model.config.to_hf() | token_ids,
        # Without `max_length`, `pipeline` generates 256 tokens, which may exceed the context.
        hf_tokenizer.GENERATION_CONFIG_FILENAME: token_ids | {"max_length": context_length},
    }
    write_model_files(Path(directory), arrays, configs, tokenizer, context_length, metadata)


def write_model_files(
    directory: Path,
    arrays: Mapping[str, Array],
    configs: Mapping[str, Mapping[str, object]],
    tokenizer: Tokenizer,
    context_length: int,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the weights, `configs` by file name, and the tokenizer's files.

    Any other file of a previous model is removed. Unrelated files stay.
    """
    tokenizer_config = hf_tokenizer.create_tokenizer_config(tokenizer, context_length)
    configs = {**configs, hf_tokenizer.TOKENIZER_CONFIG_FILENAME: tokenizer_config}
    texts = {filename: json.dumps(fields, indent=2) for filename, fields in configs.items()}
    texts[hf_tokenizer.TOKENIZER_FILENAME] = tokenizer.backend.to_str()

    previous_paths = find_model_files(directory)
    with write_directory_atomically(directory) as staging_directory:
        write_tensors(staging_directory / WEIGHTS_FILENAME, arrays, metadata)
        for filename, text in texts.items():
            with write_atomically(staging_directory / filename) as temp_path:
                temp_path.write_text(text + "\n", encoding="utf-8")
    for path in previous_paths:
        if path.name not in (WEIGHTS_FILENAME, *texts):
            path.unlink(missing_ok=True)


def find_model_files(directory: Path) -> list[Path]:
    """Return the existing MODEL_FILENAMES, weight shards and named chat templates."""
    filenames = list(MODEL_FILENAMES)
    with suppress(MinigptError):  # there is no valid index
        shard_names = _read_shard_names(LocalRepository(directory))
        filenames += [name for name in shard_names if name.endswith(".safetensors")]
    paths = [directory / filename for filename in filenames]
    paths += directory.glob(hf_tokenizer.NAMED_CHAT_TEMPLATES_PATTERN)
    return [path for path in paths if path.is_file()]


def _read_shard_names(repository: LocalRepository) -> list[str]:
    weight_map = repository.read_json(INDEX_FILENAME).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise MinigptError(
            f"{repository.path / INDEX_FILENAME} has no weight_map from tensor names to files in "
            "the same directory"
        )
    return sorted(set(names))


def _get_pickle_hint(repository: LocalRepository) -> str:
    filename = next(filter(repository.has_file, PICKLE_FILENAMES), None)
    if filename is None:
        return "; is it a complete model directory?"
    if isinstance(repository, HubRepository):
        return (
            f", and {filename} is a pickle, which minigpt never opens; run `hf download "
            f"{repository} --local-dir DIRECTORY`, then load DIRECTORY to see how to convert it"
        )
    return f", and {filename} {format_pickle_error(repository.path / filename)}"
