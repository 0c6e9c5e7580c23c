"""`torch.nn.functional`: minigpt's ops, with PyTorch's signatures and weight layout."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigpt import functional as native
from minigpt.autograd import Tensor
from minigpt.autograd.ops.common import parse_sizes
from minigpt.autograd.ops.in_place import make_in_place
from minigpt.errors import MinigptError
from minigpt.functional import (
    binary_cross_entropy_with_logits,
    gelu,
    l1_loss,
    mse_loss,
    normalize,
    one_hot,
    pad,
    scaled_dot_product_attention,
    sigmoid,
    softplus,
    tanh,
)
from minigpt.functional.layers import random_dropout
from minigpt.torch._exports import create_module_getattr

__all__ = [
    "binary_cross_entropy_with_logits", "cross_entropy", "dropout", "embedding", "gelu", "l1_loss",
    "layer_norm", "leaky_relu", "linear", "log_softmax", "mse_loss", "nll_loss", "normalize",
    "one_hot", "pad", "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu",
    "softmax", "softplus", "tanh",
]  # fmt: skip
__getattr__ = create_module_getattr(__name__)

type Op = Callable[..., Tensor]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`weight` is [out, in]."""
    if not (input.numel() and weight.numel() and weight.ndim == 2):  # the fused op takes no others
        product = input @ weight.t()
        return product if bias is None else product + bias
    return native.linear(input, weight, bias, transpose_weight=True)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    return native.embedding(input, weight, padding_idx)


# PyTorch guesses a missing `dim`, and minigpt takes the last, so here it is required.


def softmax(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return input.softmax(dim, dtype)


def log_softmax(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return input.log_softmax(dim, dtype)


# The `inplace` flag


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _select_in_place(native.relu, inplace)(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return _select_in_place(native.leaky_relu, inplace)(input, negative_slope)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _select_in_place(native.silu, inplace)(input)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _select_in_place(random_dropout, inplace)(input, p) if training else input


def _select_in_place(op: Op, inplace: bool) -> Op:
    return make_in_place(op) if inplace else op


# Normalization over several dimensions


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _normalize_rows(native.layer_norm, input, normalized_shape, [weight, bias], eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    if eps is None:
        eps = float(np.finfo(input.dtype).eps) if input.is_floating_point() else 0
    return _normalize_rows(native.rms_norm, input, normalized_shape, [weight], eps)


def _normalize_rows(
    op: Op, x: Tensor, normalized_shape: Sequence[int], weights: list[Tensor | None], eps: float
) -> Tensor:
    """Flatten the normalized dimensions into the one that `op` takes."""
    shape = parse_sizes("normalized_shape", [normalized_shape])
    shapes = [x.shape[-len(shape) :], *[weight.shape for weight in weights if weight is not None]]
    if set(shapes) != {shape}:
        raise MinigptError(f"normalized_shape is {shape}, but the input and weights have {shapes}")
    if len(shape) == 1:
        return op(x, *weights, eps)
    flat_weights = [None if weight is None else weight.flatten() for weight in weights]
    return op(x.flatten(-len(shape)), *flat_weights, eps).reshape(x.shape)


# Classes on dimension 1


def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor:
    return native.cross_entropy(*move_classes_last(input, target), weight, **options)


def nll_loss(input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
    return native.nll_loss(*move_classes_last(input, target), weight, **options)


def move_classes_last(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """[N, C, ...] -> [N, ..., C], for the input and for a target of probabilities."""
    if input.ndim <= 2:
        return input, target
    return input.movedim(1, -1), target.movedim(1, -1) if target.ndim == input.ndim else target
