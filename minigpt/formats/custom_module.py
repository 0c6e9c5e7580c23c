"""The directory of a module that no registered architecture describes.

It holds the weights, the tokenizer and the context length, but no code: the caller supplies that.
"""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats import hf_tokenizer
from minigpt.formats.huggingface import WEIGHTS_FILENAME, write_model_files
from minigpt.formats.repository import CONFIG_FILENAME, LocalRepository, resolve_model_path
from minigpt.formats.safetensors_io import TensorFile
from minigpt.models import get_weights
from minigpt.text import Tokenizer
from minigpt.validation import format_value, reject_value

CUSTOM_MODEL_TYPE = "minigpt_module"  # transformers rejects it, and so never runs another function

type ModuleFactory = Callable[[int], nn.Module]  # takes the vocabulary size


class CustomModel(NamedTuple):
    module: nn.Module
    tokenizer: Tokenizer
    context: int


def save_custom_model(directory: Path, model: CustomModel) -> None:
    module, tokenizer, context = model
    config = {"model_type": CUSTOM_MODEL_TYPE, "class": type(module).__name__, "context": context}
    configs = {CONFIG_FILENAME: config | hf_tokenizer.get_special_token_ids(tokenizer)}
    write_model_files(directory, get_weights(module), configs, tokenizer, context)


def load_custom_model(path: str | PathLike[str], module: nn.Module | ModuleFactory) -> CustomModel:
    """Load the weights in `path` into `module`, or into the module that it returns."""
    repository = resolve_model_path(path).repository
    config = repository.read_json(CONFIG_FILENAME)
    if config.get("model_type") != CUSTOM_MODEL_TYPE:
        raise MinigptError(f"{repository} holds no custom module; load it without module=")
    tokenizer = hf_tokenizer.read_tokenizer(repository)
    if callable(module) and not isinstance(module, nn.Module):
        module = module(tokenizer.vocab_size)
    if not isinstance(module, nn.Module):
        reject_value(
            "module", module, "an nn.Module, or a function from the vocabulary size to one"
        )
    file = TensorFile(repository.require_file(WEIGHTS_FILENAME))
    try:  # by the names and layouts that were saved, which those of `minigpt.torch` differ from
        nn.Module.load_state_dict(module, {name: file.read(name) for name in file.shapes})
    except MinigptError as error:
        name = format_value(config.get("class"))
        raise MinigptError(f"module does not match the {name} in {repository}: {error}") from None
    return CustomModel(module.eval(), tokenizer, config.get("context", 0))


def reject_custom_model(repository: LocalRepository) -> None:
    config = repository.read_json(CONFIG_FILENAME)
    if config.get("model_type") == CUSTOM_MODEL_TYPE:
        name = format_value(config.get("class"))
        raise MinigptError(
            f"{repository} holds the weights of the custom module {name}, whose code is not saved; "
            "in Python, pass its class to minigpt.load as module="
        )
