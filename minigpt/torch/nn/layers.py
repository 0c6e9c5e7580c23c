"""The layers, with PyTorch's signatures, weight layout and default initialization.

`options` are `device` and `dtype`.
"""

from collections.abc import Sequence
from typing import Any

from minigpt import nn
from minigpt.autograd import Tensor
from minigpt.autograd.ops.common import parse_sizes
from minigpt.autograd.ops.creation import full, zeros
from minigpt.autograd.ops.random import randn
from minigpt.nn import Parameter, init
from minigpt.torch.nn import functional as F
from minigpt.torch.nn.modules import Module
from minigpt.validation import validate_float, validate_int


def create_uniform_parameter(shape: Sequence[int], fan_in: int, **options: Any) -> Parameter:
    """PyTorch's default: uniform within 1 / sqrt(fan_in) of zero."""
    return Parameter(init.uniform_(zeros(shape, **options), -(fan_in**-0.5), fan_in**-0.5))


class Linear(Module):
    """x @ weight.T + bias. The weight is [out, in]."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, **options: Any
    ) -> None:
        self.in_features = validate_int("in_features", in_features, 1)
        self.out_features = validate_int("out_features", out_features, 1)
        self.weight = create_uniform_parameter([out_features, in_features], in_features, **options)
        self.bias = (
            create_uniform_parameter([out_features], in_features, **options) if bias else None
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class Embedding(Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        **options: Any,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = Parameter(randn(num_embeddings, embedding_dim, **options))
        self.padding_idx = padding_idx
        if padding_idx is not None:
            self.weight.detach()[padding_idx] = 0

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"


class _Norm(Module):
    def __init__(
        self, shape: int | Sequence[int], eps: Any, elementwise_affine: bool, **options: Any
    ) -> None:
        self.normalized_shape = parse_sizes("normalized_shape", [shape])
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = self._create_parameter(1.0, **options)

    def _create_parameter(self, value: float, **options: Any) -> Parameter | None:
        if not self.elementwise_affine:
            return None
        return Parameter(full(self.normalized_shape, value, **options))

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        )


class LayerNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, **options)
        self.bias = self._create_parameter(0.0, **options) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, **options)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class Dropout(Module, nn.Dropout):
    """Unlike minigpt's, its masks follow `manual_seed` at the time of each call."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = validate_float("p", p, maximum=1, interval="[]"), inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"
