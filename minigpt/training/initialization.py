"""Creates the model of a run: from a preset, the caller's model factory, or `init`."""

import hashlib
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.errors import MinigptError
from minigpt.formats import ModuleFactory
from minigpt.kernels import Array, QuantizedMatrix
from minigpt.language_model import LanguageModel, load
from minigpt.models import PRESETS, CausalLM, ModelConfig, is_unmodified
from minigpt.validation import format_option, reject_value

LORA_STREAM = 0x10BA  # separates the adapters' random numbers from others of the same seed


def create_preset_config(
    name: str, arch: str, options: Mapping[str, Any], vocab_size: int
) -> ModelConfig:
    """Return the config of the preset `name`, changed by the shape options in `options`."""
    shape = {option: options.get(option) for option in ("layers", "heads", "width", "context")}
    return PRESETS[name].create_config(arch, vocab_size, **shape)


def call_model_factory(model_factory: ModuleFactory, vocab_size: int, seed: int) -> nn.Module:
    with nn.seeded(seed):
        model = model_factory(vocab_size)
    _check_trainable(model)
    return model


def load_initial_model(init: str | LanguageModel) -> LanguageModel:
    """Load `init` or, if it is in memory, copy it: training leaves the caller's model unchanged."""
    if isinstance(init, str):
        return load(init)
    _check_trainable(init.model)
    return LanguageModel(deepcopy(init.model), init.tokenizer, init.context)


def add_adapters(model: nn.Module, rank: int, alpha: float | None, seed: int) -> nn.Module:
    if not is_unmodified(model):
        raise MinigptError(
            f"{format_option('lora_rank')} needs an unmodified model of a supported architecture; "
            "for another one, omit it and call nn.add_lora(model, rank) first"
        )
    if rank > (width := model.config.hidden_size):
        reject_value("lora_rank", rank, f"at most the model's hidden size, {width}")
    with nn.seeded(seed + LORA_STREAM):
        return nn.add_lora(model, rank, alpha)


def get_frozen_weights(model: nn.Module) -> dict[str, Array]:
    """Return the live arrays of the frozen parameters and the persistent buffers."""
    return {name: weight.data for name, weight in _iter_frozen_weights(model)}


def bind_frozen_weights(model: nn.Module, weights: Mapping[str, Array]) -> None:
    for name, weight in _iter_frozen_weights(model):
        weight.data = weights[name]


def _iter_frozen_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, weight in model.named_weights():
        if isinstance(weight, Tensor) and not weight.requires_grad:
            yield name, weight


def hash_weights(weights: Mapping[str, Array]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode())
        digest.update(weights[name].ravel().data)
    return digest.hexdigest()


def _check_trainable(model: object) -> None:
    if not (isinstance(model, nn.Module) and (hasattr(model, "forward") or hasattr(model, "loss"))):
        raise MinigptError(
            "the model must be an nn.Module with forward(ids) or loss(ids, targets), "
            f"got {type(model).__name__}"
        )
    for _, weight in model.named_weights():
        if isinstance(weight, QuantizedMatrix):
            raise MinigptError(
                f"{weight.weight_dtype} weights are for inference; to train the model, load it in "
                "float32"
            )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise MinigptError("the model has no trainable parameter; set requires_grad on one")


def set_dropout(model: nn.Module, probability: float) -> None:
    for module in nn.find_dropout_modules(model):
        module.p = probability
    if isinstance(model, CausalLM):
        model.config = replace(model.config, dropout=probability)


def get_model_config(model: nn.Module) -> ModelConfig | None:
    return model.config if isinstance(model, CausalLM) else None


def get_exportable_config(model: nn.Module) -> ModelConfig | None:
    """Return the config that describes all of `model`, or None if no config does."""
    return get_model_config(model) if is_unmodified(model) else None
