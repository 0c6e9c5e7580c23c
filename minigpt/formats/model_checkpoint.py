"""A model on disk, validated against its files' headers before any weight is allocated."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from minigpt import nn
from minigpt.errors import MinigptError
from minigpt.formats.safetensors_io import FLOAT_DTYPES, TensorFile
from minigpt.formats.weight_mapping import LM_HEAD_KEY, get_embedding_key, strip_wrapper_prefixes
from minigpt.kernels import Array, Shape
from minigpt.models import (
    CausalLM,
    ModelConfig,
    build_model,
    create_meta_model,
    create_model,
    get_linear_weight_names,
    get_weights,
)
from minigpt.text import Tokenizer


@dataclass(frozen=True)
class LazyTensor:
    file: TensorFile
    name: str  # as stored in the file
    transposed: bool = False  # whether the file stores it as [out, in]

    @property
    def stored_shape(self) -> Shape:
        return self.file.shapes[self.name]

    @property
    def stored_dtype(self) -> str:
        return self.file.dtypes[self.name]

    def read(self) -> Array:
        array = self.file.read(self.name)
        return array.T if self.transposed else array

    def read_into(self, out: Array) -> None:
        self.file.read_into(self.name, out.T if self.transposed else out)

    def check_header(self, shape: Shape) -> None:
        expected = shape[::-1] if self.transposed else shape
        subject = f"{self.file.path}: tensor {self.name!r}"
        if self.stored_shape != expected:
            raise MinigptError(
                f"{subject} has shape {self.stored_shape}, but the config needs {expected}"
            )
        if self.stored_dtype not in FLOAT_DTYPES:
            raise MinigptError(
                f"{subject} is {self.stored_dtype}; use a copy of the model that is not quantized"
            )


@dataclass(frozen=True)
class StoredWeights:
    """Tensors that match `config`, by the model's own weight names."""

    config: ModelConfig
    tensors: Mapping[str, LazyTensor]
    zero_shapes: Mapping[str, Shape] = field(default_factory=dict)  # biases that the file omits

    @property
    def dtypes(self) -> list[str]:
        return sorted({FLOAT_DTYPES[tensor.stored_dtype] for tensor in self.tensors.values()})

    def read(self, name: str) -> Array:
        if name in self.zero_shapes:
            return np.zeros(self.zero_shapes[name], np.float32)
        return self.tensors[name].read()

    def load_model(self, weight_dtype: str = "float32") -> CausalLM:
        """Read the weights into a model in eval mode that holds them as `weight_dtype`."""
        if weight_dtype != "float32" or self.zero_shapes:
            return build_model(self.config, self.read, weight_dtype)
        with nn.skip_init():  # reading in place avoids a temporary copy of each tensor
            model = create_model(self.config)
        for name, array in get_weights(model).items():
            self.tensors[name].read_into(array)
        return model.eval()


class ModelCheckpoint(NamedTuple):
    weights: StoredWeights
    tokenizer: Tokenizer


def index_tensors(
    files: Iterable[TensorFile], get_model_name: Callable[[str], str | None]
) -> dict[str, LazyTensor]:
    """Key each tensor by `get_model_name(stored_name)`, and skip it if that is None."""
    tensors = {}
    for file in files:
        for stored_name in file.shapes:
            name = get_model_name(strip_wrapper_prefixes(stored_name))
            if name in tensors:
                raise MinigptError(f"{file.path}: unexpected second copy of tensor {name!r}")
            if name is not None:
                tensors[name] = LazyTensor(file, stored_name)
    return tensors


def validate_weights(
    config: ModelConfig,
    tensors: Mapping[str, LazyTensor],
    source: object,
    *,
    transposes_linear: bool,
    omits_biases: bool = False,
    get_stored_name: Callable[[str], str] = str,
) -> StoredWeights:
    """Reject a missing, unexpected or wrongly shaped tensor by name. `source` is for messages."""
    remaining = dict(tensors)
    if config.num_hidden_layers > len(remaining):  # even a meta model takes time for each layer
        raise MinigptError(
            f"{source} has {len(remaining)} tensors, too few for the config's "
            f"{config.num_hidden_layers} layers; are these the right weights?"
        )
    model = create_meta_model(config)
    if config.tie_word_embeddings and not _merge_tied_head(remaining, get_embedding_key(model)):
        config = replace(config, tie_word_embeddings=False)
        model = create_meta_model(config)

    transposed_names = get_linear_weight_names(model) if transposes_linear else set()
    bias_names = _get_bias_names(model) if omits_biases else set()
    matched, zero_shapes = {}, {}
    for name, weight in model.named_weights():
        if name in remaining:
            matched[name] = replace(remaining.pop(name), transposed=name in transposed_names)
            matched[name].check_header(weight.shape)
        elif name in bias_names:
            zero_shapes[name] = weight.shape
        else:
            raise MinigptError(
                f"{source}: tensor {get_stored_name(name)!r} is missing; "
                "are these the right weights?"
            )
    if remaining:
        raise MinigptError(
            f"{source}: unexpected tensor {remaining[min(remaining)].name!r}, "
            f"which is not a parameter of this {config.model_type} model"
        )
    return StoredWeights(config, matched, zero_shapes)


def get_matrix_shape(tensors: Mapping[str, LazyTensor], source: object, *names: str) -> Shape:
    """Return the stored shape of the first of `names` that is a matrix."""
    for name in names:
        if name in tensors and len(tensors[name].stored_shape) == 2:
            return tensors[name].stored_shape
    raise MinigptError(f"{source}: tensor {names[0]!r} is missing, or is not a matrix")


def _merge_tied_head(tensors: dict[str, LazyTensor], embedding_key: str) -> bool:
    """Keep one tensor for the embedding and the head, or return False if the two differ."""
    if LM_HEAD_KEY in tensors:
        embedding, head = tensors.get(embedding_key), tensors[LM_HEAD_KEY]
        if embedding and not np.array_equal(embedding.read(), head.read()):
            return False
        tensors.setdefault(embedding_key, tensors.pop(LM_HEAD_KEY))
    return True


def _get_bias_names(model: CausalLM) -> set[str]:
    bias_ids = {id(getattr(module, "bias", None)) for _, module in model.named_modules()}
    return {name for name, parameter in model.named_parameters() if id(parameter) in bias_ids}
