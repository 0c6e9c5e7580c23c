"""Opens a model by its path or hub id, in any supported format, and validates its tokenizer."""

from contextvars import ContextVar
from os import PathLike
from pathlib import Path

from minigpt.errors import MinigptError
from minigpt.formats.custom_module import reject_custom_model
from minigpt.formats.hf_tokenizer import TOKENIZER_FILENAME, read_tokenizer
from minigpt.formats.huggingface import (
    ALPHABET_KEY,
    open_hf_weights,
    open_weight_files,
    read_config,
)
from minigpt.formats.model_checkpoint import ModelCheckpoint
from minigpt.formats.nanogpt import is_nanogpt, open_nanogpt
from minigpt.formats.peft_adapter import Adapter, find_adapter
from minigpt.formats.repository import CONFIG_FILENAME, resolve_model_path
from minigpt.formats.safetensors_io import TensorFile
from minigpt.formats.state_dict_options import StateDictOptions
from minigpt.formats.tinygpt import is_tinygpt, open_tinygpt
from minigpt.text import Tokenizer
from minigpt.validation import format_option

VOCAB_PADDING_MULTIPLE = 64
# The base of an adapter may be another adapter, so the chain is checked for cycles.
_open_adapter_paths: ContextVar[tuple[Path, ...]] = ContextVar("open_adapter_paths", default=())


def open_model(
    model: str | PathLike[str],
    n_head: int | None = None,
    alphabet: str | None = None,
    gelu: str | None = None,
    base: str | PathLike[str] | None = None,
) -> ModelCheckpoint:
    """Locate and validate a model without reading its weights. The options are those of `load`."""
    options = StateDictOptions(n_head, alphabet, gelu)
    repository, file_path = resolve_model_path(model)
    if adapter := find_adapter(repository, file_path):
        checkpoint = _open_adapted_model(adapter, base)
        options.check_match(checkpoint.weights.config, checkpoint.tokenizer)
        return checkpoint
    if base is not None:
        raise MinigptError(f"{model} is not an adapter; omit {format_option('base')}")
    # The config comes first, so that the weights of an unsupported model are not downloaded.
    has_config = repository.has_file(CONFIG_FILENAME)
    if has_config and not file_path:
        reject_custom_model(repository)
    config = read_config(repository) if has_config and not file_path else None
    files = [TensorFile(file_path)] if file_path else open_weight_files(repository)
    if is_tinygpt(files[0]):
        checkpoint = open_tinygpt(files[0], options)
    elif is_nanogpt(files[0], repository):
        checkpoint = open_nanogpt(files[0], repository, options)
    elif file_path and not has_config:
        raise MinigptError(
            f"{file_path} is not a TinyGPT or nanoGPT state dict, "
            f"so it needs its {CONFIG_FILENAME} in the same directory"
        )
    else:
        weights = open_hf_weights(config or read_config(repository), files, file_path or repository)
        checkpoint = ModelCheckpoint(weights, read_tokenizer(repository))
        trained_alphabet = files[0].metadata.get(ALPHABET_KEY, alphabet)
        is_from_transformers = "transformers_version" in repository.read_json(CONFIG_FILENAME)
        if trained_alphabet is None and is_from_transformers:  # there, unused rows are common
            trained_alphabet = checkpoint.tokenizer.alphabet
        check_alphabet(checkpoint.tokenizer, weights.config.vocab_size, trained_alphabet)
    options.check_match(checkpoint.weights.config, checkpoint.tokenizer)
    return checkpoint


def load_tokenizer(model: str | PathLike[str]) -> Tokenizer:
    """Load only a model's tokenizer, without downloading its weights."""
    repository, file_path = resolve_model_path(model)
    is_tokenizer = file_path is None or file_path.name == TOKENIZER_FILENAME
    if is_tokenizer and not find_adapter(repository, file_path):
        return read_tokenizer(repository)
    return open_model(model).tokenizer


def _open_adapted_model(adapter: Adapter, base: str | PathLike[str] | None) -> ModelCheckpoint:
    repository = adapter.repository
    if (path := repository.path.resolve()) in _open_adapter_paths.get():
        raise MinigptError(f"the adapter {repository} is its own base model")
    with _open_adapter_paths.set((*_open_adapter_paths.get(), path)):
        if base is None and repository.has_file(CONFIG_FILENAME):  # as in transformers
            weights = open_hf_weights(read_config(repository), open_weight_files(repository), path)
            return ModelCheckpoint(adapter.merge_into(weights), read_tokenizer(repository))
        base_name = adapter.base_name if base is None else base
        try:
            weights, tokenizer = open_model(base_name)
        except MinigptError as error:
            raise MinigptError(f"cannot open the base model of {repository}: {error}") from None
    if base is None:
        adapter.check_base(weights)
    if repository.has_file(TOKENIZER_FILENAME):  # it may have gained a chat template
        tokenizer = read_tokenizer(repository)
    return ModelCheckpoint(adapter.merge_into(weights), tokenizer)


def check_alphabet(tokenizer: Tokenizer, row_count: int, trained_alphabet: str | None) -> None:
    """Reject the character vocabulary of another model, whose ids would be shifted.

    If the weights do not record `trained_alphabet`, only the size can be compared.
    """
    if tokenizer.alphabet is None:
        return
    character_count, remedy = len(tokenizer.alphabet), "use the tokenizer that it was trained with"
    if trained_alphabet is not None and tokenizer.alphabet != trained_alphabet:
        raise MinigptError(
            f"the tokenizer's {character_count} characters are not the model's "
            f"{len(trained_alphabet)}; {remedy}"
        )
    padded_size = tokenizer.vocab_size + -tokenizer.vocab_size % VOCAB_PADDING_MULTIPLE
    has_unused_rows = row_count > tokenizer.vocab_size and row_count != padded_size
    if character_count > row_count or (has_unused_rows and trained_alphabet is None):
        if has_unused_rows:
            remedy += ", or confirm this one with load(alphabet=) or `minigpt export --alphabet`"
        raise MinigptError(
            f"the tokenizer has {character_count} characters, but the model's token embedding "
            f"has {row_count} rows; {remedy}"
        )
