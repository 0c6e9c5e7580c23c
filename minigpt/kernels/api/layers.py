"""The kernels of the embedding, normalization and loss layers."""

from minigpt.errors import MinigptError
from minigpt.kernels.allocator import Array
from minigpt.kernels.api.arrays import copy_if_overlapping
from minigpt.kernels.api.checks import check_indices, check_operand
from minigpt.kernels.dispatch import select_kernels
from minigpt.kernels.quantization import QuantizedMatrix


def embedding(weight: Array, ids: Array) -> Array:
    """Return the rows `ids` [...] of weight [V, C], as [..., C]."""
    check_indices("ids", ids, len(weight))
    return select_kernels(weight).embedding(weight, ids)


def quantized_embedding(weight: QuantizedMatrix, ids: Array) -> Array:
    if not weight.transposed:
        raise MinigptError("an embedding weight must be quantized with transposed=True")
    check_indices("ids", ids, weight.n)
    return select_kernels(weight.panels).quantized_embedding(weight, ids)


def scatter_add_rows_(target: Array, ids: Array, rows: Array) -> None:
    """Add rows[i] to target[ids[i]], for target [V, C], ids [N] and rows [N, C]."""
    _check_rows("rows", rows, ids)
    check_operand("target", target, (*target.shape[:1], rows.shape[1]), rows.dtype)
    check_indices("ids", ids, len(target))
    select_kernels(target).scatter_add_rows_(target, ids, copy_if_overlapping(rows, target))


def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    """Normalize each row of x [..., C] to mean 0 and variance 1, then scale and shift it."""
    _check_norm(x, weight)
    check_operand("bias", bias, weight.shape, x.dtype)
    return select_kernels(x).layer_norm(x, weight, bias, float(eps))


def layer_norm_backward(
    grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    """Return the gradients of x, the weight and the bias."""
    _check_norm(x, weight)
    check_operand("grad", grad, x.shape, x.dtype)
    return select_kernels(x).layer_norm_backward(grad, x, weight, float(eps))


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    """Divide each row of x [..., C] by its root mean square, then scale it."""
    _check_norm(x, weight)
    return select_kernels(x).rms_norm(x, weight, float(eps))


def rms_norm_backward(grad: Array, x: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    """Return the gradients of x and the weight."""
    _check_norm(x, weight)
    check_operand("grad", grad, x.shape, x.dtype)
    return select_kernels(x).rms_norm_backward(grad, x, weight, float(eps))


def softmax(x: Array) -> Array:
    """Softmax over the last axis."""
    _check_softmax(x)
    return select_kernels(x).softmax(x)


def causal_softmax(scores: Array) -> Array:
    """Softmax of [..., queries, keys] in which the last query is aligned with the last key."""
    if scores.ndim < 2 or not 0 < scores.shape[-2] <= scores.shape[-1]:
        raise MinigptError(f"causal_softmax needs a key for each query, got shape {scores.shape}")
    return select_kernels(scores).causal_softmax(scores)


def softmax_backward(grad: Array, probabilities: Array) -> Array:
    _check_softmax(probabilities)
    check_operand("grad", grad, probabilities.shape, probabilities.dtype)
    return select_kernels(grad).softmax_backward(grad, probabilities)


def cross_entropy_(logits: Array, targets: Array, grad_scale: float) -> Array:
    """Return the loss of each row of logits [N, V]. Overwrite it with grad_scale * its gradient."""
    _check_rows("logits", logits, targets)
    check_indices("targets", targets, logits.shape[1])
    return select_kernels(logits).cross_entropy_(logits, targets, float(grad_scale))


def _check_softmax(x: Array) -> None:
    if not x.ndim or not x.shape[-1]:
        raise MinigptError(f"softmax needs a last axis that is not empty, got shape {x.shape}")


def _check_norm(x: Array, weight: Array) -> None:
    if not (x.ndim and x.size):
        raise MinigptError(f"cannot normalize shape {x.shape}; it needs a last axis and elements")
    check_operand("weight", weight, x.shape[-1:], x.dtype)


def _check_rows(name: str, matrix: Array, ids: Array) -> None:
    if matrix.ndim != 2 or ids.shape != matrix.shape[:1] or not matrix.shape[1]:
        raise MinigptError(f"{name} of shape {matrix.shape} must have a row for ids {ids.shape}")
