"""The ops behind the layers: linear, embedding, normalization and dropout."""

from collections.abc import Iterable
from zlib import crc32

import numpy as np

from minigpt import kernels
from minigpt.autograd import SparseRowGradient, Tensor, grad_enabled, record, wrap_array
from minigpt.autograd.dtypes import require_float
from minigpt.autograd.ops import matmul, reshape
from minigpt.autograd.ops.common import Dims
from minigpt.autograd.ops.random import get_rng
from minigpt.errors import MinigptError
from minigpt.functional.fusion import fusion_enabled
from minigpt.functional.ids import Ids, as_id_array, validate_ids
from minigpt.kernels import Array
from minigpt.validation import validate_float, validate_int


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, transpose_weight: bool = False
) -> Tensor:
    """x [..., in] @ weight [in, out] + bias [out]. With `transpose_weight`, weight is [out, in]."""
    if not fusion_enabled.get():
        rows = matmul(reshape(x, (-1, *x.shape[-1:])), weight, transpose_weight)
        return reshape(rows if bias is None else rows + bias, (*x.shape[:-1], -1))

    matrix = weight.data.T if transpose_weight else weight.data
    out = kernels.matmul(x.data, matrix, None if bias is None else bias.data)
    if not grad_enabled.get():  # decoding takes this path, so it skips recording
        return wrap_array(out)
    x_needs_grad, bias_needs_grad = x.requires_grad, bias is not None and bias.requires_grad
    saved_x = x.data if weight.requires_grad else None  # a frozen weight needs no input kept
    inputs = (x, weight) if bias is None else (x, weight, bias)
    input_count = len(inputs)

    def backward(grad: Array) -> tuple[Array | None, ...]:
        grad_weight = grad_bias = None
        if saved_x is not None and transpose_weight:
            grad_rows, x_rows = (array.reshape(-1, array.shape[-1]) for array in (grad, saved_x))
            grad_weight = kernels.matmul(grad_rows.T, x_rows)
        elif saved_x is not None:
            grad_weight, grad_bias = kernels.linear_weight_backward(grad, saved_x)
        if bias_needs_grad and grad_bias is None:
            grad_bias = kernels.sum_columns(grad)
        grad_x = kernels.matmul(grad, matrix.T) if x_needs_grad else None
        return (grad_x, grad_weight, grad_bias)[:input_count]

    saved = [weight] * x_needs_grad + [x] * weight.requires_grad
    return record(out, inputs, backward, saved, owns_grads=True)


def embedding(ids: Ids, table: Tensor, padding_idx: int | None = None) -> Tensor:
    """Return the rows `ids` [...] of table [V, C], as [..., C]. `padding_idx` gets no gradient."""
    shape = table.data.shape
    if len(shape) != 2:
        raise MinigptError(f"an embedding table must be a matrix, got shape {shape}")
    indices = _copy_ids(ids, shape[0]) if grad_enabled.get() else validate_ids(ids, shape[0])

    def backward(grad: Array) -> tuple[SparseRowGradient]:
        return (SparseRowGradient(shape, indices.ravel(), grad.reshape(-1, shape[1])),)

    out = record(kernels.embedding(table.data, indices), (table,), backward, saved=())
    if padding_idx is None:
        return out
    padding_id = validate_int("padding_idx", padding_idx, -shape[0], shape[0] - 1) % shape[0]
    return out.where(indices[..., None] != padding_id, out.detach())


def one_hot(ids: Tensor, num_classes: int = -1) -> Tensor:
    """ids [...] -> int64 [..., num_classes]. By default, the largest id is the last class."""
    class_count = as_id_array(ids).max(initial=0) + 1 if num_classes == -1 else num_classes
    validate_ids(ids, class_count)
    return ids.unsqueeze(-1).eq(np.arange(class_count)).to(np.int64)


@kernels.make_replayable
def _copy_ids(ids: Ids, vocab_size: int) -> Array:
    """The caller may reuse its array before the backward pass."""
    return validate_ids(ids, vocab_size).copy()


def layer_norm(x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float = 1e-5) -> Tensor:
    """Normalize each row of x [..., C] to mean 0 and variance 1, then apply gain and bias [C]."""
    require_float("layer_norm", x)
    gain = x.new_ones(x.shape[-1:]) if gain is None else gain
    bias = x.new_zeros(x.shape[-1:]) if bias is None else bias
    data, weight = x.data, gain.data
    if not eps >= 0:
        validate_float("eps", eps)

    def backward(grad: Array) -> tuple[Array, Array, Array]:
        return kernels.layer_norm_backward(grad, data, weight, eps)

    out = kernels.layer_norm(data, weight, bias.data, eps)
    return record(out, (x, gain, bias), backward, saved=(x, gain), owns_grads=True)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Divide each row of x [..., C] by sqrt(mean(x ** 2) + eps), then multiply by weight [C]."""
    require_float("rms_norm", x)
    weight = x.new_ones(x.shape[-1:]) if weight is None else weight
    data, weight_data = x.data, weight.data
    if not eps >= 0:
        validate_float("eps", eps)

    def backward(grad: Array) -> tuple[Array, Array]:
        return kernels.rms_norm_backward(grad, data, weight_data, eps)

    saved = (x, weight) if x.requires_grad else (x,)  # only the gradient of x reads the weight
    out = kernels.rms_norm(data, weight_data, eps)
    return record(out, (x, weight), backward, saved, owns_grads=True)


def normalize(x: Tensor, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide `x` by its p-norm along `dim`, or by `eps` if that is larger."""
    return x / x.norm(p, dim, keepdim=True).clamp(min=eps)


def dropout(x: Tensor, p: float, key: Iterable[int], first_row: int = 0) -> Tensor:
    """Zero each element with probability p, and scale the others by 1 / (1 - p).

    The mask depends only on `key` and the element's index. `first_row` is the index of x's first
    row in the whole batch, so a batch gets the same mask however it is split.
    """
    return hashed_dropout(x, p, hash_dropout_key(key), first_row)


def hashed_dropout(x: Tensor, p: float, hashed_key: Array, first_row: int) -> Tensor:
    if validate_float("p", p, maximum=1) == 0 or not x.data.size:
        return x
    require_float("dropout", x)

    def apply_mask(array: Array) -> Array:
        rows = array.reshape(len(array) if array.ndim else 1, -1)
        return kernels.dropout(rows, p, hashed_key, first_row).reshape(array.shape)

    return record(apply_mask(x.data), (x,), lambda grad: (apply_mask(grad),), (), owns_grads=True)


def random_dropout(x: Tensor, p: float) -> Tensor:
    """`dropout` with a key from the generator that `manual_seed` seeds. Here p may be 1."""
    if validate_float("p", p, maximum=1, interval="[]") == 1:
        return x * 0
    return dropout(x, p, _draw_key()) if p else x


@kernels.make_replayable
def _draw_key() -> Array:
    return get_rng().integers(2**63, size=1)


@kernels.make_replayable
def hash_dropout_key(key: Iterable[int]) -> Array:
    return np.array(crc32(repr([int(part) for part in key]).encode()), np.int64)
