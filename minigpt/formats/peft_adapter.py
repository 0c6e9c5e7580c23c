"""LoRA adapters in PEFT's format: adapter_config.json and adapter_model.safetensors.

PEFT stores lora_A as [rank, in] and lora_B as [out, rank], under the names that transformers gives
the modules. An adapter is merged into the weights of its base model while they are read.
"""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from minigpt import kernels, nn
from minigpt.errors import MinigptError
from minigpt.formats.atomic_write import write_atomically
from minigpt.formats.huggingface import WEIGHTS_FILENAME
from minigpt.formats.model_checkpoint import LazyTensor, StoredWeights
from minigpt.formats.repository import LocalRepository
from minigpt.formats.safetensors_io import TensorFile, format_pickle_error, write_tensors
from minigpt.formats.weight_mapping import LM_HEAD_KEY, get_embedding_key, get_weight_mapping
from minigpt.kernels import Array, Shape
from minigpt.models import CausalLM, create_meta_model, get_linear_weight_names
from minigpt.nn.lora import add_lora_update_
from minigpt.validation import format_value, validate_float, validate_int

ADAPTER_DIRECTORY = "adapter"  # in the output directory of a run
ADAPTER_CONFIG_FILENAME = "adapter_config.json"
ADAPTER_WEIGHTS_FILENAME = "adapter_model.safetensors"
ADAPTER_FILENAMES = (ADAPTER_CONFIG_FILENAME, ADAPTER_WEIGHTS_FILENAME)
PEFT_PREFIX = "base_model.model."
BASE_CHECKSUM_KEY = "minigpt.base_checksum"  # "NAME SHA-256" of one adapted weight of the base
BASE_HINT = "give the model that it was trained on to minigpt.load, as base="

# Keys that are applied here, that the stored tensors make redundant, or that affect only training.
# Any other key that is set selects a variant, such as DoRA, whose result would differ.
SUPPORTED_KEYS = frozenset(
    "peft_type peft_version task_type auto_mapping base_model_name_or_path inference_mode r "  # noqa: SIM905
    "lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules bias "
    "layers_to_transform layers_pattern modules_to_save fan_in_fan_out lora_dropout megatron_core "
    "qalora_group_size eva_config runtime_config".split()
)
# The other initializations, such as PiSSA, also change the base model's weights.
SUPPORTED_VALUES = frozendict(
    init_lora_weights=(True, "gaussian", "eva", "orthogonal"), revision=("main",)
)
_FACTOR_PATTERN = re.compile(r"(.*)\.lora_(embedding_)?A(\.weight)?")


def write_adapter(directory: Path, model: CausalLM, base_name: str | None) -> None:
    """Write the `LoRALinear` layers of `model`. `base_name` is the base model's path or hub id."""
    mapping = get_weight_mapping(model.config)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.LoRALinear)}
    arrays = {
        f"{PEFT_PREFIX}{mapping.hf_prefix}{name}.{factor}.weight": getattr(layer, factor).data.T
        for name, layer in layers.items()
        for factor in ("lora_A", "lora_B")
    }
    first_name, first_layer = next(iter(layers.items()))
    checksum = f"{first_name}.weight {_hash_weight(first_layer.weight.data)}"
    write_tensors(
        directory / ADAPTER_WEIGHTS_FILENAME, arrays, {"format": "pt", BASE_CHECKSUM_KEY: checksum}
    )
    fields = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": first_layer.rank,
        "lora_alpha": first_layer.alpha,
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        "fan_in_fan_out": not mapping.hf_transposes_linear,
        "inference_mode": True,
    }
    with write_atomically(directory / ADAPTER_CONFIG_FILENAME) as temp_path:
        temp_path.write_text(json.dumps(fields, indent=2) + "\n", "utf-8")


def find_adapter(repository: LocalRepository, file_path: Path | None) -> Adapter | None:
    """Return the adapter that a model path names, if it names one."""
    path = repository.path
    if file_path is not None and file_path.name not in ADAPTER_FILENAMES:
        return None
    if (path / ADAPTER_CONFIG_FILENAME).is_file():
        return Adapter(repository)
    # A LoRA run has no merged model while it trains, or after it was killed.
    has_adapter = (path / ADAPTER_DIRECTORY / ADAPTER_CONFIG_FILENAME).is_file()
    if has_adapter and not (path / WEIGHTS_FILENAME).exists():
        return Adapter(LocalRepository(path / ADAPTER_DIRECTORY))
    return None


class Adapter:
    """An adapter directory whose config is valid."""

    def __init__(self, repository: LocalRepository) -> None:
        self.repository, self.fields = repository, repository.read_json(ADAPTER_CONFIG_FILENAME)
        if (peft_type := self.fields.get("peft_type")) != "LORA":
            raise self._create_unsupported_error(f"peft_type {format_value(peft_type)}")
        for key, value in self.fields.items():
            if value and key not in SUPPORTED_KEYS and value not in SUPPORTED_VALUES.get(key, ()):
                raise self._create_unsupported_error(f"{key} {format_value(value)}")
        pickle_path = repository.path / "adapter_model.bin"
        if not repository.has_file(ADAPTER_WEIGHTS_FILENAME) and pickle_path.exists():
            hint = format_pickle_error(pickle_path).replace("model.safe", "adapter_model.safe")
            raise MinigptError(f"{pickle_path} {hint}")
        self.file = TensorFile(repository.require_file(ADAPTER_WEIGHTS_FILENAME))

    @property
    def base_name(self) -> str:
        name = self.fields.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise MinigptError(f"{self.repository} does not name its base model; {BASE_HINT}")
        return name

    def check_base(self, base: StoredWeights) -> None:
        """Reject a base model that was trained further or replaced after `write_adapter`."""
        name, _, checksum = self.file.metadata.get(BASE_CHECKSUM_KEY, "").partition(" ")
        if name and (name not in base.tensors or _hash_weight(base.read(name)) != checksum):
            raise MinigptError(
                f"{self.base_name} has changed since the adapter {self.repository} was trained on "
                f"it; {BASE_HINT}"
            )

    def merge_into(self, base: StoredWeights) -> StoredWeights:
        """Return `base` with the adapter applied. No weight is read yet."""
        config, tensors, mapping = base.config, dict(base.tensors), get_weight_mapping(base.config)

        def get_weight_name(stored_name: str) -> str:
            name = stored_name.removeprefix(PEFT_PREFIX).removeprefix(mapping.hf_prefix)
            return name.replace(".base_layer.", ".")

        # PEFT adapts the embedding and the head separately, even if the base model ties them.
        embedding_key = get_embedding_key(create_meta_model(config))
        tied_prefixes = tuple(key.removesuffix("weight") for key in (embedding_key, LM_HEAD_KEY))
        names = {stored_name: get_weight_name(stored_name) for stored_name in self.file.shapes}
        if config.tie_word_embeddings and any(n.startswith(tied_prefixes) for n in names.values()):
            config = replace(config, tie_word_embeddings=False)
            tensors[LM_HEAD_KEY] = tensors[embedding_key]
        model = create_meta_model(config)
        shapes = {name: weight.shape for name, weight in model.named_weights()}
        linear_names = get_linear_weight_names(model)

        for stored_name, name in list(names.items()):  # `modules_to_save` and trained biases
            if name in tensors:
                is_transposed = mapping.hf_transposes_linear and name in linear_names
                tensors[name] = LazyTensor(self.file, stored_name, is_transposed)
                tensors[name].check_header(shapes[name])
                del names[stored_name]
        for a_name in filter(_FACTOR_PATTERN.fullmatch, list(names)):
            module_name = _FACTOR_PATTERN.sub(r"\1", a_name)
            b_name = _FACTOR_PATTERN.sub(r"\1.lora_\2B\3", a_name)
            name = get_weight_name(module_name) + ".weight"
            if b_name in names and name in tensors and len(shapes[name]) == 2:
                update = self._open_update(module_name, a_name, b_name, name == LM_HEAD_KEY)
                update.check_shape(shapes[name])
                tensors[name] = _MergedTensor.wrap(tensors[name], update)
                del names[a_name], names[b_name]
        if names:
            raise MinigptError(
                f"{self.file.path}: tensor {min(names)!r} adapts no weight of this "
                f"{config.model_type} model; is that the right base model?"
            )
        return replace(base, config=config, tensors=tensors)

    def _open_update(self, module_name: str, a_name: str, b_name: str, is_head: bool) -> _Update:
        module_name = module_name.removeprefix(PEFT_PREFIX)
        try:
            rank = validate_int("r", self._get_value("r", "rank_pattern", module_name), 1)
            alpha = self._get_value("lora_alpha", "alpha_pattern", module_name)
            alpha = validate_float("lora_alpha", alpha)
        except (MinigptError, AttributeError, re.PatternError) as error:
            raise MinigptError(
                f"{self.repository.path / ADAPTER_CONFIG_FILENAME}: {error}"
            ) from None
        scale = alpha / (math.sqrt(rank) if self.fields.get("use_rslora") else rank)
        if is_head:  # here it is an embedding [V, C], the transpose of a linear layer's weight
            return _Update(
                LazyTensor(self.file, b_name), LazyTensor(self.file, a_name), rank, scale
            )
        left, right = (LazyTensor(self.file, name, transposed=True) for name in (a_name, b_name))
        return _Update(left, right, rank, scale)

    def _get_value(self, key: str, pattern_key: str, module_name: str) -> Any:
        """Return a module's value of `key`, which the first matching pattern overrides."""
        patterns: Mapping[str, Any] = self.fields.get(pattern_key) or {}
        matches = (v for k, v in patterns.items() if re.fullmatch(rf"(.*\.)?({k})", module_name))
        return next(matches, self.fields.get(key))

    def _create_unsupported_error(self, setting: str) -> MinigptError:
        return MinigptError(
            f"the adapter {self.repository} has {setting}, and minigpt supports only plain LoRA; "
            "merge it with PEFT's merge_and_unload(), and load the saved result"
        )


@dataclass(frozen=True)
class _Update:
    """scale * left [rows, rank] @ right [rank, columns]."""

    left: LazyTensor
    right: LazyTensor
    rank: int
    scale: float

    def check_shape(self, shape: Shape) -> None:
        self.left.check_header((shape[0], self.rank))
        self.right.check_header((self.rank, shape[1]))


@dataclass(frozen=True)
class _MergedTensor(LazyTensor):
    base: LazyTensor = field(kw_only=True)
    update: _Update = field(kw_only=True)

    @classmethod
    def wrap(cls, base: LazyTensor, update: _Update) -> LazyTensor:
        return cls(base.file, base.name, base.transposed, base=base, update=update)

    def read(self) -> Array:
        out = kernels.zeros(self.stored_shape[::-1] if self.transposed else self.stored_shape)
        self.read_into(out)
        return out

    def read_into(self, out: Array) -> None:
        self.base.read_into(out)
        left, right = (x.read().astype(out.dtype) for x in (self.update.left, self.update.right))
        add_lora_update_(out, left, right, self.update.scale)


def _hash_weight(weight: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(weight, np.float32).data).hexdigest()
