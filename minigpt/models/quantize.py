"""Building a model from stored weights, in float32 or quantized for inference."""

from collections.abc import Callable, Mapping
from typing import Any

from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.errors import MinigptError
from minigpt.kernels import Array, QuantizedMatrix
from minigpt.models.base import CausalLM, ModelConfig
from minigpt.models.registry import create_model
from minigpt.validation import validate_choice

WEIGHT_DTYPES = ("float32", "float16", "int8")


def build_model(
    config: ModelConfig, read: Callable[[str], Array], weight_dtype: str = "float32"
) -> CausalLM:
    """Return a model in eval mode whose weights are `read(name)`, read one at a time.

    Linear layers, the token embedding and the head are quantized. Biases, norms and position
    embeddings stay float32, since a token reads few bytes of them.
    """
    validate_choice("weights", weight_dtype, WEIGHT_DTYPES)
    with nn.skip_init():
        model = create_model(config)

    def read_weight(name: str, parameter: Tensor) -> Array:
        if (array := read(name)).shape != parameter.shape:
            raise MinigptError(
                f"tensor {name!r} has shape {array.shape}, expected {parameter.shape}"
            )
        return array

    if weight_dtype != "float32":
        _quantize_modules(model, read_weight, weight_dtype)
    for name, weight in model.named_weights():
        if isinstance(weight, Tensor):
            weight.data[...] = read_weight(name, weight)
    for parameter in model.parameters():
        parameter.requires_grad = weight_dtype == "float32"
    return model.eval()


def _quantize_modules(
    model: CausalLM, read_weight: Callable[[str, Tensor], Array], weight_dtype: str
) -> None:
    modules, embeddings = dict(model.named_modules()), (model.token_embedding, model.head)
    replacements: dict[int, nn.Module] = {}
    for name, module in modules.items():
        if type(module) is nn.Linear:  # a subclass may compute something else
            array = read_weight(f"{name}.weight", module.weight)
            weight = QuantizedMatrix.quantize(array, weight_dtype)
            replacements[id(module)] = nn.QuantizedLinear(weight, module.bias)
        elif type(module) is nn.Embedding and module in embeddings:
            array = read_weight(f"{name}.weight", module.weight)
            weight = QuantizedMatrix.quantize(array, weight_dtype, transposed=True)
            replacements[id(module)] = nn.QuantizedEmbedding(weight)
    for module in modules.values():
        vars(module).update(_replace_members(vars(module), replacements))


def _replace_members(member: Any, replacements: Mapping[int, nn.Module]) -> Any:
    """Return `member` with each module in its dicts, lists and tuples replaced, by id."""
    if type(member) is dict:
        return {key: _replace_members(item, replacements) for key, item in member.items()}
    if type(member) in (list, tuple):
        return type(member)(_replace_members(item, replacements) for item in member)
    return replacements.get(id(member), member)


def get_weight_dtype(model: CausalLM) -> str:
    """Return how the model stores its matrices: one of `WEIGHT_DTYPES`, or `float64`."""
    weight = model.head.weight
    return weight.dtype.name if isinstance(weight, Tensor) else weight.weight_dtype


def get_weights(model: nn.Module) -> dict[str, Array]:
    """Like `state_dict`, but an array that needs no conversion is not copied."""
    return {name: get_array(weight) for name, weight in model.named_weights()}


def get_array(weight: Tensor | QuantizedMatrix) -> Array:
    return weight.data if isinstance(weight, Tensor) else weight.dequantize()


def get_linear_weight_names(model: nn.Module) -> set[str]:
    """Return the names of the [in, out] matrices, which PyTorch and GGUF store transposed."""
    linear_types = nn.Linear | nn.QuantizedLinear
    return {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, linear_types)}
