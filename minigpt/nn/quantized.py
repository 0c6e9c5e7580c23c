"""Inference-only replacements for `Linear` and `Embedding`, with float16 or int8 weights."""

from numpy.typing import ArrayLike

from minigpt import functional as F
from minigpt.autograd import Tensor
from minigpt.kernels import QuantizedMatrix
from minigpt.nn.module import Module, Parameter


class QuantizedLinear(Module):
    """x @ weight + bias. The weight is [in, out]; the bias stays float32."""

    supports_cache = True

    def __init__(self, weight: QuantizedMatrix, bias: Parameter | None) -> None:
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        return F.quantized_linear(x, self.weight, self.bias)


class QuantizedEmbedding(Module):
    """The weight is [V, C], packed along V so that `as_linear` reads it sequentially."""

    supports_cache = True

    def __init__(self, weight: QuantizedMatrix) -> None:
        self.weight = weight

    def forward(self, ids: ArrayLike) -> Tensor:
        return F.quantized_embedding(ids, self.weight)

    def as_linear(self, x: Tensor) -> Tensor:
        """Return x [..., C] @ weight.T [C, V], as an output head does."""
        return F.quantized_linear(x, self.weight)
