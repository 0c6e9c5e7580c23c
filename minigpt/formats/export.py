"""Exports a model for transformers, PyTorch or llama.cpp."""

from os import PathLike
from pathlib import Path

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats.custom_module import CustomModel, save_custom_model
from minigpt.formats.gguf_writer import write_gguf
from minigpt.formats.huggingface import save_hf_checkpoint
from minigpt.formats.loader import check_alphabet
from minigpt.formats.safetensors_io import PICKLE_SUFFIXES
from minigpt.formats.state_dict_options import StateDictOptions
from minigpt.formats.tinygpt import write_tinygpt
from minigpt.formats.weight_mapping import check_exportable
from minigpt.models import CausalLM, is_unmodified
from minigpt.text import Tokenizer
from minigpt.validation import format_option, validate_bool, validate_choice, validate_path

EXPORT_FORMATS = ("hf", "torch", "gguf")
EXPORT_DTYPES = ("float32", "float16", "bfloat16")
FORMAT_BY_SUFFIX = frozendict({".safetensors": "torch", ".gguf": "gguf"})


def export_model(
    out: str | PathLike[str],
    model: CausalLM,
    tokenizer: Tokenizer,
    format: str | None = None,
    dtype: str = "float32",
    overwrite: bool = False,
    gelu: str | None = None,
) -> None:
    """Validate everything, then write `out`. The options are those of `LanguageModel.export`."""
    path = validate_path("out", out)
    format = validate_choice("format", format or _infer_format(path), EXPORT_FORMATS)
    validate_choice("dtype", dtype, EXPORT_DTYPES)
    model = _merge_adapters(model)
    check_exportable(model)
    check_alphabet(tokenizer, model.config.vocab_size, tokenizer.alphabet)
    StateDictOptions(gelu=gelu).check_match(model.config, tokenizer)
    _check_destination(path, overwrite)
    match format:
        case "hf":
            save_hf_checkpoint(path, model, tokenizer, dtype)
        case "torch":
            write_tinygpt(path, model, tokenizer, dtype, gelu)
        case "gguf":
            write_gguf(path, model, tokenizer, dtype)


def save_model(
    out: str | PathLike[str], model: nn.Module, tokenizer: Tokenizer, context: int, overwrite: bool
) -> None:
    """Write a Hugging Face directory or, if no config describes `model`, a custom module's."""
    if is_unmodified(merged_model := _merge_adapters(model)):
        export_model(out, merged_model, tokenizer, "hf", overwrite=overwrite)
    else:
        _check_destination(path := validate_path("out", out), overwrite)
        save_custom_model(path, CustomModel(model, tokenizer, context))


def _merge_adapters[Model: nn.Module](model: Model) -> Model:
    has_adapter = any(isinstance(module, nn.LoRALinear) for _, module in model.named_modules())
    return nn.merge_lora(model) if has_adapter else model


def _check_destination(path: Path, overwrite: bool) -> None:
    validate_bool("overwrite", overwrite)
    is_empty_directory = path.is_dir() and not any(path.iterdir())
    if path.exists(follow_symlinks=False) and not (overwrite or is_empty_directory):
        raise MinigptError(
            f"{path} exists; choose another name, or pass {format_option('overwrite', True)}"
        )


def _infer_format(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in PICKLE_SUFFIXES:
        raise MinigptError(
            f"{path} has the suffix of a pickle, which minigpt never writes; "
            "for a PyTorch state dict, end the name in .safetensors"
        )
    return FORMAT_BY_SUFFIX.get(suffix, "hf")
