"""Weight names and dtypes in other programs' files. The names themselves are in the registry."""

import re
from collections import Counter
from collections.abc import Mapping
from math import prod

import numpy as np

from minigpt.errors import MinigptError
from minigpt.formats.safetensors_io import get_numpy_dtype
from minigpt.kernels import Array
from minigpt.models import (
    CausalLM,
    ModelConfig,
    WeightMapping,
    create_meta_model,
    get_architecture,
    get_weights,
    is_unmodified,
)

LM_HEAD_KEY = "lm_head.weight"  # the untied head of every `CausalLM`


def get_weight_mapping(config: ModelConfig) -> WeightMapping:
    return get_architecture(config.model_type).weight_mapping


def get_embedding_key(model: CausalLM) -> str:
    """Return the name of the token embedding's weight."""
    embedding_weight = model.token_embedding.weight
    return next(name for name, weight in model.named_weights() if weight is embedding_weight)


def count_parameters_by_component(config: ModelConfig) -> Counter[str]:
    """Count each component's parameters over all layers. A tied head has none of its own."""
    components = get_weight_mapping(config).components
    counts = Counter[str]()
    for name, parameter in create_meta_model(config).named_parameters():
        component = next(label for substring, label in components.items() if substring in name)
        counts[component] += prod(parameter.shape)
    return counts


def map_weight_name(name: str, name_map: Mapping[str, str]) -> str | None:
    """Rename a weight by `name_map`, a map of module names in which N is the layer index."""
    module_name, _, attribute = name.rpartition(".")
    match = re.search(r"\d+(?=\.)", module_name)
    layer_index = match[0] if match else "N"
    template = name_map.get(module_name.replace(layer_index, "N", 1))
    return template and f"{template.replace('N', layer_index)}.{attribute}"


def strip_wrapper_prefixes(name: str) -> str:
    """Remove what `torch.compile` and `DistributedDataParallel` add to a weight's name."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def check_exportable(model: object) -> None:
    if not is_unmodified(model):
        raise MinigptError(
            "only an unmodified model of a supported architecture can be exported, since other "
            "programs would compute something else; save this model's state_dict() instead"
        )


def convert_weights(model: CausalLM, dtype: str) -> dict[str, Array]:
    """Return every weight in `dtype`. Those that already have it are not copied."""
    return {name: convert_dtype(name, array, dtype) for name, array in get_weights(model).items()}


def convert_dtype(name: str, weight: Array, dtype: str) -> Array:
    """Cast `weight` to `dtype`, and reject a value that overflows to infinity."""
    with np.errstate(over="ignore", under="ignore"):
        converted = weight.astype(get_numpy_dtype(dtype), copy=False)
    if converted is not weight and (overflowed := weight[np.isinf(converted)]).size:
        raise MinigptError(
            f"tensor {name!r} holds {overflowed[0]:g}, too large for {dtype}; export it as float32"
        )
    return converted
